"""HolisticTraceAnalysis's figures beside ours, with each difference accounted for."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import polars as pl

from tracelens.analysis import Analysis
from tracelens.model import units
from tracelens.model.errors import TracelensError
from tracelens.model.intervals import Intervals
from tracelens.model.run import RankTimeline
from tracelens.model.terms import Role

DEFAULT_RANKS = 8
AGREEMENT = 1e-5  # of the span, and at least a microsecond: HTA holds times as floats
OVERLAP_AGREEMENT = 1e-4  # HTA rounds it to a hundredth of a percent
LONGEST_ERROR = 160

REASONS = {
    "rounding": "HTA rounds each event inwards to whole microseconds",
    "last_step": "HTA leaves out the last profiler step",
    "unlaunched": "HTA leaves out work whose launch it did not see within the steps",
    "sync_events": "HTA counts stream synchronisation records as busy time",
    "host_ops": "HTA takes host ops that name a stream, such as Triton launches, for kernels",
    "memsets": "HTA counts memsets as memory work, and tracelens as compute",
    "kernel_types": "kernels that the two tools class differently",
    "lost_events": "tracelens leaves stretches whose device events were lost out of the span",
    "unexplained": "what remains",
}


@dataclass(frozen=True)
class Figures:
    """Of a whole trace, in HTA's terms. Times are ns, and compute + non_compute + idle = span."""

    span: float
    compute: float
    non_compute: float  # exposed communication and exposed copies
    idle: float
    overlap: float | None  # the share of communication that compute hides; None without any


@dataclass(frozen=True)
class Difference:
    key: str  # of REASONS
    change: Figures
    kernels: tuple[str, ...] = ()  # the longest of those that it is about


@dataclass(frozen=True)
class RankCheck:
    """`hta` and all the differences add up to `ours`."""

    rank: int
    hta: Figures
    differences: tuple[Difference, ...]  # the last is what is unexplained
    ours: Figures

    @property
    def agrees(self) -> bool:
        rest, allowed = self.differences[-1].change, max(AGREEMENT * self.ours.span, 1000)
        times = (rest.span, rest.compute, rest.non_compute, rest.idle)
        return max(map(abs, times)) <= allowed and abs(rest.overlap or 0) <= OVERLAP_AGREEMENT


@dataclass(frozen=True)
class Crosscheck:
    hta_version: str
    ranks: tuple[RankCheck, ...]
    warnings: tuple[str, ...]

    @property
    def agrees(self) -> bool:
        return all(rank.agrees for rank in self.ranks)


def require_hta() -> None:
    if find_spec("hta") is None:
        raise TracelensError("crosscheck needs HolisticTraceAnalysis: pip install HolisticTraceAnalysis")


def crosscheck(analysis: Analysis, ranks: Sequence[int] = ()) -> Crosscheck:
    """Of `ranks`, or of the first few. Raises TracelensError if HTA is absent, or fails on all of them."""
    require_hta()
    run = analysis.run
    if run.on_cpu:
        raise TracelensError(f"{run.label}: is a CPU run, and HolisticTraceAnalysis measures only GPU kernels")
    if absent := sorted(set(ranks) - set(run.ranks)):
        raise TracelensError(f"{run.label}: has no {units.ranks(absent)}, only {units.ranks(list(run.ranks))}")
    checked_ranks = sorted(set(ranks)) or list(run.ranks)[:DEFAULT_RANKS]
    checks, warnings, hta_version = [], [], ""
    for rank in checked_ranks:
        try:
            result = _run_hta(run.ranks[rank])
        except TracelensError as error:
            warnings.append(str(error))
            continue
        hta_version = result["version"]
        checks.append(_account(analysis, rank, result))
    if not checks:
        raise TracelensError(warnings[0])
    if not ranks and len(checked_ranks) < len(run.ranks):
        warnings.append(
            f"Only the first {len(checked_ranks)} of {len(run.ranks):,} ranks are checked; --rank picks others."
        )
    return Crosscheck(hta_version, tuple(checks), tuple(warnings))


def _run_hta(timeline: RankTimeline) -> dict[str, Any]:
    source = timeline.info.source
    if source.member is not None or source.part is not None or not source.path.endswith((".json", ".gz")):
        raise TracelensError(f"{source.label}: HolisticTraceAnalysis reads only .json and .gz files of one rank")
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "result.json")
        # -P keeps the working folder, which may be the traces' own, off the import path.
        command = [sys.executable, "-P", "-m", f"{__name__}_worker", os.path.abspath(source.path), str(output)]
        quiet = subprocess.DEVNULL
        status = subprocess.run(command, stdin=quiet, stdout=quiet, stderr=quiet, check=False).returncode
        stopped = {"error": f"it stopped with status {status}"}
        result: dict[str, Any] = json.loads(output.read_text()) if status == 0 and output.exists() else stopped
    if "error" in result:
        cause = " ".join(result["error"].split())[:LONGEST_ERROR]
        raise TracelensError(f"{source.label}: HolisticTraceAnalysis failed: {cause}")
    return result


def _account(analysis: Analysis, rank: int, result: Mapping[str, Any]) -> RankCheck:
    """HTA's own code undoes its simplifications; then our table goes from HTA's kernel types to ours.

    The two meet at the same definition, from different parsers and arithmetic. Any gap is left as unexplained.
    """
    stages = {key: Figures(**figures) for key, figures in result["stages"].items()}
    name, role = pl.col("name").cast(pl.String), pl.col("role")
    work = analysis.run.ranks[rank].work.with_columns(
        theirs=name.replace_strict(result["types"], default="OTHER", return_dtype=pl.String),
        ours=pl.when(role == Role.COMM)
        .then(pl.lit("COMMUNICATION"))
        .otherwise(pl.when(role == Role.COPY).then(pl.lit("MEMORY")).otherwise(pl.lit("COMPUTATION"))),
    )
    is_memset = name.str.starts_with("Memset") & (pl.col("ours") == "COMPUTATION")
    work = work.with_columns(memsets=pl.when(is_memset).then("ours").otherwise("theirs"))
    retyped = (
        work.filter(pl.col("memsets") != pl.col("ours"))
        .group_by(name)
        .agg(time=(pl.col("end") - pl.col("start")).sum())
    )
    kernels = tuple(retyped.sort("time", "name", descending=True)["name"].head(3))

    times = analysis.whole_times.filter(rank=rank).row(0, named=True)
    ours = Figures(
        span=times["span"],
        compute=times["compute"],
        non_compute=times["exposed_comm"] + times["exposed_copy"],
        idle=times["idle"],
        overlap=1 - times["exposed_comm"] / times["comm"] if times["comm"] else None,
    )
    as_hta, with_memsets, as_ours = (_measure(work, column) for column in ("theirs", "memsets", "ours"))
    with_lost = replace(ours, span=ours.span + times["unrecorded"], idle=ours.idle + times["unrecorded"])
    differences = (
        *_successive(stages),
        Difference("memsets", _change(as_hta, with_memsets)),
        Difference("kernel_types", _change(with_memsets, as_ours), kernels),
        Difference("lost_events", _change(with_lost, ours)),
        Difference("unexplained", _change(_change(with_lost, as_ours), _change(stages["host_ops"], as_hta))),
    )
    return RankCheck(rank, stages["default"], differences, ours)


def _successive(stages: Mapping[str, Figures]) -> Iterator[Difference]:
    for before, (key, after) in zip(stages.values(), list(stages.items())[1:], strict=False):
        yield Difference(key, _change(before, after))


def _measure(work: pl.DataFrame, types: str) -> Figures:
    busy = Intervals.of(work)
    compute, comm = (Intervals.of(work.filter(pl.col(types) == kind)) for kind in ("COMPUTATION", "COMMUNICATION"))
    span = work.select(pl.col("end").max() - pl.col("start").min()).item()
    overlap = (comm & compute).length / comm.length if comm.length else None
    return Figures(span, compute.length, busy.length - compute.length, span - busy.length, overlap)


def _change(before: Figures, after: Figures) -> Figures:
    """A missing overlap counts as none, so that the changes add up."""
    return Figures(
        span=after.span - before.span,
        compute=after.compute - before.compute,
        non_compute=after.non_compute - before.non_compute,
        idle=after.idle - before.idle,
        overlap=None if before.overlap is after.overlap is None else (after.overlap or 0) - (before.overlap or 0),
    )
