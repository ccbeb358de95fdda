"""Which settings fit."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from math import isqrt
from typing import Any, Literal, get_args

from tracelens.estimate.estimator import estimate
from tracelens.estimate.result import Estimate, Verdict
from tracelens.estimate.setup import Setup, valid_setup
from tracelens.estimate.shape import require_count

GPUS_PER_HOST = 8

Searched = Literal["tp", "cp", "pp", "ep", "micro_batch"]
SEARCHED: tuple[Searched, ...] = get_args(Searched)


@dataclass(frozen=True)
class Remedy:
    setting: str  # a field of Setup
    value: int | str | bool
    estimate: Estimate


def search(setup: Setup, global_batch: int, keep: Collection[Searched] = ()) -> list[Estimate]:
    """Every tp, cp, pp and micro-batch that can run `global_batch` and fill the pipeline, with its ep, best first.

    Those that fit come first, with the least model parallelism and then the largest micro-batch. The settings named in
    `keep` stay as `setup` has them.
    """
    require_count("global-batch", global_batch)

    def values(setting: Searched, of: int) -> list[int]:
        return [getattr(setup, setting)] if setting in keep else _divisors(of)

    results = []
    for tp, cp in product(values("tp", setup.model.kv_heads), values("cp", setup.seq_len)):
        for pp in values("pp", setup.gpus // (tp * cp)) if setup.gpus % (tp * cp) == 0 else ():
            dp = setup.gpus // (tp * cp * pp)
            for micro_batch in values("micro_batch", global_batch // dp) if dp and global_batch % dp == 0 else ():
                batch = {"micro_batch": micro_batch, "global_batch": global_batch}
                degrees = values("ep", _expert_count(setup)) if global_batch // (dp * micro_batch) >= pp else []
                if setups := [*filter(None, (_changed(setup, tp=tp, cp=cp, pp=pp, ep=ep, **batch) for ep in degrees))]:
                    results.append(_with_least_ep(setups))
    return sorted(results, key=_merit)


def remedies(setup: Setup) -> list[Remedy]:
    """For each setting that can make `setup` fit on its own, the smallest such change."""
    if estimate(setup).verdict is Verdict.FITS:
        return []
    fitting = []
    for setting, values in _alternatives(setup):
        for value in values:
            changed = _changed(setup, **{setting: value})
            if (
                changed
                and changed.micro_batches >= changed.pp
                and (result := estimate(changed)).verdict is Verdict.FITS
            ):
                fitting.append(Remedy(setting, value, result))
                break
    return fitting


def _alternatives(setup: Setup) -> Iterator[tuple[str, Iterable[int | str | bool]]]:
    yield "micro_batch", reversed(_divisors(setup.micro_batch))
    if setup.sharding == "fsdp":
        yield "loss", ["compiled", "fused"]
        yield "compile", ["blocks", "whole"]
        yield "reshard_after_forward", [True]
        yield "checkpointing", ["selective", "full"]
        yield "replicate", reversed(_divisors(setup.replicate))
    else:
        yield "sharding", ["fsdp"]
    yield "ep", [degree for degree in _divisors(_expert_count(setup)) if degree > setup.ep]
    for setting in ("tp", "cp", "pp"):
        yield setting, [degree for degree in _divisors(setup.gpus) if degree > getattr(setup, setting)]
    yield "gpus", [setup.gpus * factor for factor in (2, 4, 8)]


def _with_least_ep(setups: list[Setup]) -> Estimate:
    """The first that fits, as more expert parallelism means more traffic; else the one that needs least memory."""
    *lower, highest = setups
    tried = [estimate(highest)]
    for setup in lower if tried[0].verdict is not Verdict.TOO_LARGE else ():
        if (result := estimate(setup)).verdict is Verdict.FITS:
            return result
        tried.append(result)
    return min(tried, key=lambda result: result.total_bytes)


def _expert_count(setup: Setup) -> int:
    return setup.model.experts.count if setup.model.experts else 1


def _changed(setup: Setup, **settings: Any) -> Setup | None:
    return valid_setup(**(vars(setup) | settings))


def _merit(result: Estimate) -> tuple[float, ...]:
    setup, verdict = result.setup, result.verdict
    if verdict is Verdict.TOO_LARGE:
        return (2, result.total_bytes)
    ties = (setup.tp > GPUS_PER_HOST, setup.bubble, setup.cp, result.total_bytes)
    return (verdict is Verdict.RISKY, setup.model_parallel, -setup.micro_batch, *ties)


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})
