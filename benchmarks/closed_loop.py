"""Do predictions come true? Record the example trainer, apply the recommended plan, and time both.

Example: python -m benchmarks.closed_loop --sweep
"""

import argparse
import gzip
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fixtures.trainer.model import SHAPES
from fixtures.trainer.ranks import run_ranks
from fixtures.trainer.timing import TRACED_STEPS, Timing, time_interleaved
from fixtures.trainer.train import Setup, train
from tracelens import TracelensError
from tracelens.model.plan import Plan, read_plan, write_plan
from tracelens.model.terms import Flavour

BASELINE = "unbucketed"
RECORDED_STEPS = 9
SWEEP_MB = (1, 4, 16)
LOSS_TOLERANCE = 1e-5  # relative: another fusion may round differently
ISSUED = re.compile(r"_c10d_functional::(all_gather|reduce_scatter)")
COLUMNS = (
    "model",
    "link",
    "schedule",
    "collectives, predicted / run",
    "before, ms",
    "predicted, ms",
    "measured, ms (quartiles)",
    "step time",
    "error",
    "loss",
)


@dataclass(frozen=True)
class Candidate:
    plan: Plan
    ratio: float | None = None  # predicted step time / the baseline's
    collectives: int | None = None


@dataclass(frozen=True)
class Case:
    shape: str
    link_mbit: float | None

    @property
    def link(self) -> str:
        return f"{self.link_mbit:g} Mbit/s" if self.link_mbit else "loopback"

    @property
    def folder(self) -> str:
        return f"{self.shape}-{self.link_mbit:g}mbit" if self.link_mbit else f"{self.shape}-loopback"


def ask(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "tracelens", *map(str, arguments), "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise TracelensError(f"`tracelens {arguments[0]}` failed: {' '.join(result.stderr.split())}")
    return json.loads(result.stdout)


def chosen(trace: Path, folder: Path, given: Plan | None) -> Candidate | None:
    """The given plan, else the recommended one. None if tracelens finds no schedule that gains."""
    file = folder / "plan.json"
    if given:
        write_plan(given, file)
    else:
        (folder / "recommend.json").write_text(json.dumps(ask("recommend", trace, "--plan", file), indent=2))
    if not file.exists():
        return None
    plan = read_plan(file)
    if plan.prediction is None:
        return Candidate(plan)
    return Candidate(plan, plan.prediction.ratio, plan.prediction.collectives_per_step)


def swept(trace: Path) -> Iterator[tuple[str, Candidate]]:
    for bucket_mb in SWEEP_MB:
        for flags in ([], ["--reorder"]):
            answer = ask("predict", trace, "--bucket-mb", bucket_mb, *flags)
            plan = Plan(flavour=Flavour.SIMPLE_FSDP, on_cpu=True, bucket_mb=float(bucket_mb), reorder=bool(flags))
            name = f"bucket{bucket_mb}{'-reorder' if flags else ''}"
            yield name, Candidate(plan, answer["ratio"], answer["collectives_per_step"])


def measure(case: Case, given: Plan | None, sweep: bool, rounds: int, output: Path) -> Iterator[list[str]]:
    """The table's rows for one model on one link."""
    folder = output / case.folder
    trace = folder / "recorded"
    run_ranks(partial(train, Setup(case.shape), RECORDED_STEPS, trace), case.link_mbit)
    candidates = {}
    if candidate := chosen(trace, folder, given):
        candidates["given" if given else "recommended"] = candidate
    else:
        yield [case.shape, case.link, "none recommended", *[""] * (len(COLUMNS) - 3)]
    if sweep:
        candidates.update(swept(trace))
    if not candidates:
        return

    setups = {BASELINE: Setup(case.shape)} | {name: Setup(case.shape, plan=c.plan) for name, c in candidates.items()}
    timings = run_ranks(partial(time_interleaved, setups, rounds, folder), case.link_mbit)
    kept = {name: asdict(timing) | {"collectives": collectives_run(folder / name)} for name, timing in timings.items()}
    for name, candidate in candidates.items():
        kept[name] |= {"predicted_ratio": candidate.ratio, "predicted_collectives": candidate.collectives}
    (folder / "measured.json").write_text(json.dumps({"version": 1, "schedules": kept}, indent=2))
    for name, candidate in candidates.items():
        label = f"{name}: " if name in ("given", "recommended") else ""
        figures = compared(candidate, timings[BASELINE], timings[name], kept[name]["collectives"])
        yield [case.shape, case.link, label + described(candidate.plan), *figures]


def collectives_run(trace: Path) -> float:
    """Counted without tracelens. A stale compile cache, or an option without effect, shows here."""
    events = json.loads(gzip.decompress((trace / "rank0.json.gz").read_bytes()))["traceEvents"]
    return sum(bool(ISSUED.match(event["name"])) for event in events) / TRACED_STEPS


def described(plan: Plan) -> str:
    caps = [*plan.first_buckets_mb, plan.bucket_mb] if plan.bucket_mb else []
    parts = {
        f"{' then '.join(f'{cap:g}' for cap in caps)} MiB": caps,
        f"{len(plan.module_groups)} module groups": plan.module_groups,
        "reorder": plan.reorder,
        "weights kept": plan.reshard_after_forward is False,
        f"{plan.reduce_dtype} reductions": plan.reduce_dtype,
    }
    return ", ".join(text for text, applies in parts.items() if applies) or "unchanged"


def compared(candidate: Candidate, before: Timing, after: Timing, collectives: float) -> list[str]:
    """A prediction is a ratio. It is applied to the baseline as timed here, with the profiler off."""
    before_ms = statistics.median(before.step_ms)
    low, after_ms, high = statistics.quantiles(after.step_ms, method="inclusive")
    predicted_ms = None if candidate.ratio is None else candidate.ratio * before_ms
    return [
        f"{'none' if candidate.collectives is None else candidate.collectives} / {collectives:g}",
        f"{before_ms:.0f}",
        "none" if predicted_ms is None else f"{predicted_ms:.0f}",
        f"{after_ms:.0f} ({low:.0f}-{high:.0f})",
        f"{after_ms / before_ms - 1:+.0%}",
        "" if predicted_ms is None else f"{predicted_ms / after_ms - 1:+.1%}",
        loss_verdict(before.losses, after.losses),
    ]


def loss_verdict(before: list[float], after: list[float]) -> str:
    for step, (expected, seen) in enumerate(zip(before, after, strict=True)):
        if not math.isclose(expected, seen, rel_tol=LOSS_TOLERANCE):
            return f"differs from step {step}: {seen:.6g} against {expected:.6g}"
    return "unchanged"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", type=Path, metavar="FILE", help="apply this plan in place of the recommended one")
    parser.add_argument("--sweep", action="store_true", help=f"also try {SWEEP_MB} MiB, with and without reordering")
    parser.add_argument("--link-mbit", type=float, default=1000, metavar="RATE", help="in Mbit/s (default: 1000)")
    parser.add_argument("--links", nargs="+", choices=("loopback", "limited"), default=["loopback", "limited"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["small", "wide"])
    parser.add_argument("--rounds", type=int, default=11, help="timed steps of each schedule (default: 11)")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="for traces and times (default: a new one)")
    given = parser.parse_args()
    if given.rounds < 2 or not 0 < given.link_mbit < math.inf:
        parser.error("--rounds must be at least 2, and --link-mbit above 0")
    if given.output and given.output.exists() and (not given.output.is_dir() or any(given.output.iterdir())):
        parser.error(f"{given.output}: is not an empty folder")
    return given


def run(given: argparse.Namespace) -> None:
    plan = read_plan(given.plan) if given.plan else None
    output = given.output or Path(tempfile.mkdtemp(prefix="tracelens-closed-loop-"))
    rows = [list(COLUMNS), ["---"] * len(COLUMNS)]
    try:
        for shape in dict.fromkeys(given.shapes):
            for link in dict.fromkeys(given.links):
                case = Case(shape, given.link_mbit if link == "limited" else None)
                print(f"measuring {shape} on {case.link}, into {output / case.folder}", file=sys.stderr)
                rows.extend(measure(case, plan, given.sweep, given.rounds, output))
    finally:  # what was measured before a failure is still worth having
        if rows[2:]:
            table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
            print(table, end="")
            (output / "table.md").write_text(table)


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except TracelensError as error:
        print(f"closed_loop: {error}", file=sys.stderr)
        sys.exit(2)
