"""Whether a run really follows a plan, and how the plan's prediction fared."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import polars as pl

from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis
from tracelens.analysis.buckets import MOVES_WEIGHTS
from tracelens.compare.noise import Noise
from tracelens.compare.rows import signed
from tracelens.compare.schedule import collectives_per_step, prefetch_depth, shown_step
from tracelens.compare.settings import captured
from tracelens.model import units
from tracelens.model.plan import Plan, StoredPrediction
from tracelens.model.run import Run
from tracelens.model.schedule import Schedule
from tracelens.model.terms import REDUCTIONS, Flavour, Kind, Phase, Traffic
from tracelens.schemes.scheme import Adherence
from tracelens.training.inductor_options import OVERLAP

Applied = Literal["yes", "partly", "no", "unknown"]
Outcome = Literal["within range", "within noise", "better", "worse", "untested"]

PADDING = 1.02  # shards are padded to one size
COUNT_SLACK = 0.15  # of the predicted number of collectives
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_REORDERING = ("reorder_for_compute_comm_overlap", f"{OVERLAP}.enable_overlap_scheduling")


@dataclass(frozen=True)
class Check:
    setting: str
    wanted: str
    found: str
    holds: bool | None  # None where the trace cannot tell


@dataclass(frozen=True)
class PlanCheck:
    applied: Applied
    checks: tuple[Check, ...]
    outcome: Outcome  # of the measured ratio against the predicted range
    predicted_ratio: float | None
    predicted_range: tuple[float, float] | None
    measured_ratio: float
    sentence: str


def check_plan(plan: Plan, a: Analysis, after: Diagnosis, noise: Noise) -> PlanCheck:
    b = after.analysis
    checks = tuple(_other_job(plan, b.run)) or tuple(_checks(plan, after, shown_step(b).filter(MOVES_WEIGHTS)))
    results = {check.holds for check in checks}
    applied: Applied = "yes" if results == {True} else "unknown"
    if False in results:
        applied = "partly" if True in results else "no"
    words = {
        "yes": "B follows the plan.",
        "partly": f"B follows only part of the plan: not {', '.join(c.setting for c in checks if c.holds is False)}.",
        "no": "B does not follow the plan.",
        "unknown": "The trace cannot tell whether B follows all of the plan." if checks else "The plan sets nothing.",
    }
    ratio, predicted = b.times.span / a.times.span, plan.prediction
    outcome: Outcome = "untested"
    if predicted is None:
        fared = "The plan holds no prediction."
    elif False in results:
        fared = f"Its prediction of {signed(predicted.ratio - 1, 'share')} is untested."
    elif predicted.baseline_collectives_per_step != round(collectives_per_step(a)):
        fared = (
            f"Its prediction is untested: it was made for a run with {predicted.baseline_collectives_per_step:,} "
            f"collectives a step, and A has {collectives_per_step(a):,.0f}."
        )
    else:
        outcome, fared = _fared(predicted, ratio, (noise.margin or 0) / a.times.span)
    return PlanCheck(
        applied=applied,
        checks=checks,
        outcome=outcome,
        predicted_ratio=predicted.ratio if predicted else None,
        predicted_range=predicted.ratio_range if predicted else None,
        measured_ratio=ratio,
        sentence=f"{words[applied]} {fared}",
    )


def _fared(predicted: StoredPrediction, ratio: float, noise: float) -> tuple[Outcome, str]:
    low, high = sorted(predicted.ratio_range)
    outcome: Outcome
    if low <= ratio <= high:
        outcome, words = "within range", "within the range"
    elif low - noise <= ratio <= high + noise:
        outcome, words = "within noise", "outside the range, by less than the steps' noise"
    else:
        outcome, words = ("better", "better than predicted") if ratio < low else ("worse", "worse than predicted")
    middle, first, last, measured = (signed(value - 1, "share") for value in (predicted.ratio, low, high, ratio))
    return outcome, f"Step time was predicted at {middle} ({first} to {last}) and measured at {measured}: {words}."


def _other_job(plan: Plan, run: Run) -> Iterator[Check]:
    if plan.on_cpu != run.on_cpu:
        yield Check("device", "CPU" if plan.on_cpu else "GPU", "CPU" if run.on_cpu else "GPU", False)
    flavours = {
        Flavour.FSDP2 if flavour is Flavour.FSDP2_COMPILED else flavour for flavour in (plan.flavour, run.flavour)
    }
    if len(flavours - {Flavour.OTHER, Flavour.UNKNOWN}) > 1:
        yield Check("flavour", plan.flavour.value, run.flavour.value, False)


def _checks(plan: Plan, after: Diagnosis, carried: pl.DataFrame) -> Iterator[Check]:
    b = after.analysis
    if plan.schedule:  # its cap and its reordering only describe the portable alternative
        yield from _exact(plan.schedule, after.schemes.follows(plan))
    elif plan.module_groups:
        yield _module_groups(plan, carried)
    elif plan.bucket_mb is not None:
        yield _bucket_size(plan, plan.bucket_mb, carried)
    if (plan.reorder or plan.prefetch) and not plan.schedule:
        yield _reordering(plan, b)
    if plan.reshard_after_forward is not None:
        gathers = carried.filter(kind=Kind.ALL_GATHER)
        again = len(gathers.filter(phase=Phase.BACKWARD))
        holds = bool(again) == plan.reshard_after_forward if gathers["phase"].count() else None
        observed = f"{units.count(again, 'gather')} in backward"
        yield Check("reshard_after_forward", str(plan.reshard_after_forward).lower(), observed, holds)
    if plan.reduce_dtype:
        dtypes = sorted(set(carried.filter(pl.col("kind").is_in(REDUCTIONS))["dtype"].drop_nulls()))
        wanted = _DTYPES[plan.reduce_dtype]
        yield Check("reduce_dtype", wanted, ", ".join(dtypes) or units.UNKNOWN, dtypes == [wanted] if dtypes else None)
    expected = plan.prediction
    if expected:
        count = collectives_per_step(b)
        keeps_count = expected.collectives_per_step == expected.baseline_collectives_per_step
        miss = abs(count - expected.collectives_per_step)
        holds = miss <= max(COUNT_SLACK * expected.collectives_per_step, 1) and (
            keeps_count or miss < abs(count - expected.baseline_collectives_per_step)
        )
        if not (keeps_count and holds):  # an unchanged count is no sign that the plan was applied
            yield Check("collectives a step", f"{expected.collectives_per_step:,}", f"{count:,.0f}", holds)


def _exact(schedule: Schedule, adherence: Adherence | None) -> Iterator[Check]:
    buckets = units.count(sum(len(graph.buckets) for graph in schedule.graphs), "bucket")
    wanted = f"{buckets} in {units.count(len(schedule.graphs), 'graph')}"
    if adherence is None:
        yield Check("buckets", wanted, "the trace does not show its graphs' collectives", None)
        return
    calls = units.count(adherence.graphs, "graph call")
    matching, in_order = adherence.with_planned_buckets, adherence.in_planned_order
    yield Check("buckets", wanted, f"as planned in {matching:,} of {calls}", matching == adherence.graphs)
    order = adherence.difference or f"as planned in {in_order:,} of {calls}"
    yield Check("their order", "each issue and wait in its turn", order, in_order == adherence.graphs)


def _bucket_size(plan: Plan, bucket_mb: float, carried: pl.DataFrame) -> Check:
    """Packing is greedy: no bucket of several tensors is over its cap, and two neighbours together always are."""
    wanted = f"up to {bucket_mb:g} MiB"
    packed = carried.filter(pl.col("traffic") != Traffic.HSDP)
    if packed.is_empty() or packed["payload"].has_nulls():
        return Check("bucket_mb", wanted, "sizes are not recorded", None)
    payload, cap = pl.col("payload"), max((bucket_mb, *plan.first_buckets_mb)) * units.MIB
    smallest_cap = min((bucket_mb, *plan.first_buckets_mb[-1:])) * units.MIB
    sequences = packed.group_by("group", "kind", "phase", "micro_batch", "region", "dtype").agg(
        too_many=pl.len() > 2 * payload.sum() / smallest_cap + 1 + len(plan.first_buckets_mb)
    )
    over = packed.filter(payload > cap * PADDING).select(pl.col("members").list.len())["members"]
    holds: bool | None = True
    if plan.flavour is Flavour.DDP:  # it closes a bucket once the cap is passed, and starts with a small one
        holds = False if len(packed) > float(packed["payload"].sum()) / cap + 2 else None if len(over) else True
    elif sequences["too_many"].any() or (over > 1).any():
        holds = False
    elif over.has_nulls():
        holds = None  # each may be one large weight
    median, largest = packed.select(payload.median().alias("median"), payload.max()).row(0)
    sizes = f"{units.count(len(packed), 'bucket')}, median {units.size(median)}, largest {units.size(largest)}"
    return Check("bucket_mb", wanted, sizes, holds)


def _module_groups(plan: Plan, carried: pl.DataFrame) -> Check:
    wanted = units.count(len(plan.module_groups), "group")
    labels = carried.filter(kind=Kind.ALL_GATHER)["module"].drop_nulls()
    if labels.is_empty() or plan.flavour is Flavour.SIMPLE_FSDP:
        return Check("module_groups", wanted, "the trace does not name each bucket's modules", None)
    labelled = {frozenset(label.split(", ")) for label in labels}
    present = sum(frozenset(group) in labelled for group in plan.module_groups)
    return Check("module_groups", wanted, f"{present:,} of them", present == len(plan.module_groups))


def _reordering(plan: Plan, b: Analysis) -> Check:
    setting, wanted = ("prefetch", plan.prefetch) if plan.prefetch else ("reorder", 1)
    demand, depth = f"gathers issued {wanted} ahead" if plan.prefetch else "gathers issued ahead", prefetch_depth(b)
    if depth is None:
        options = captured(b, "compile_options") or {}
        if any(options.get(name) for name in _REORDERING):
            return Check(setting, demand, "the option is set, but no phase has two gathers", True)
        return Check(setting, demand, "no phase has two gathers whose waits are recorded", None)
    observed = f"up to {depth:,} ahead" if depth else "each is awaited before the next is issued"
    if plan.flavour is Flavour.SIMPLE_FSDP:  # Inductor is given room in memory, and chooses the depth
        return Check(setting, demand, observed, depth > 0)
    return Check(setting, demand, observed, None if depth < wanted == 1 else depth >= wanted)
