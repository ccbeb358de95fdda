"""One cause for each idle nanosecond of a rank's steps."""

import numpy as np
import polars as pl

from tracelens.analysis.causes import activity, starved
from tracelens.analysis.exposure import Occupancy
from tracelens.model.intervals import Intervals, ints, take
from tracelens.model.run import RankTimeline
from tracelens.model.terms import POINT_TO_POINT, Activity, Flavour, IdleCause, Phase

IDLE_CAUSE = pl.Enum(IdleCause)
KERNEL_GAP = 30_000  # ns; the device's own time between two queued kernels
BROKEN_GRAPHS = 3  # compiled graphs in one forward pass, from which the model counts as broken up
FREE = r"Free|Unmap|Release"


def idle_stretches(timeline: RankTimeline, occupancy: Occupancy) -> pl.DataFrame:
    """Disjoint rows (start, end, cause) that cover the idle time of the steps exactly."""
    remaining = Intervals.of(timeline.steps) - occupancy.busy - occupancy.lost
    syncs = activity(timeline, Activity.HOST_SYNC)
    behind = remaining if timeline.info.on_cpu else starved(timeline) | _after_last_launch(timeline)
    short = remaining.ends - remaining.starts <= KERNEL_GAP
    tests = (
        (IdleCause.RECOMPILE, activity(timeline, Activity.COMPILING)),
        (IdleCause.ALLOCATOR_RETRY, _until_work_resumes(allocator_retries(timeline), occupancy)),
        (IdleCause.GC, activity(timeline, Activity.GC)),
        (IdleCause.DATA_LOADING, activity(timeline, Activity.DATA_LOADING)),
        (IdleCause.HOST_STALL, activity(timeline, Activity.STALL) & behind),
        (IdleCause.PIPELINE_BUBBLE, _after_transfers(timeline, remaining) & _until_work_resumes(syncs, occupancy)),
        (IdleCause.HOST_SYNC, _until_work_resumes(_draining(syncs, occupancy), occupancy) & behind),
        (IdleCause.GRAPH_BREAKS, graph_breaks(timeline) & behind),
        (IdleCause.HOST_BOUND, behind),
        (IdleCause.KERNEL_GAPS, Intervals(remaining.starts[short], remaining.ends[short])),
        (IdleCause.UNKNOWN, remaining),
    )
    parts = []
    for _, applies in tests:
        parts.append(remaining & applies)
        remaining -= parts[-1]
    causes = pl.Series([cause for cause, _ in tests], dtype=IDLE_CAUSE)
    columns = {
        "start": np.concatenate([part.starts for part in parts]),
        "end": np.concatenate([part.ends for part in parts]),
        "cause": causes.gather(np.repeat(np.arange(len(parts)), [len(part) for part in parts])),
    }
    return pl.DataFrame(columns).sort("start")


def allocator_retries(timeline: RankTimeline) -> Intervals:
    """The caching allocator only gives memory back to the driver when it is out of it, or told to empty its cache."""
    calls = timeline.activity.filter(activity=Activity.ALLOCATOR)
    freeing = calls.filter(pl.col("name").cast(pl.String).str.contains(FREE))
    steps = timeline.steps
    retried = Intervals.of(freeing).within(steps["host_start"], steps["host_end"]) > 0
    return Intervals.of(calls) & Intervals.union(ints(steps["host_start"])[retried], ints(steps["host_end"])[retried])


def graph_breaks(timeline: RankTimeline) -> Intervals:
    """Host time between the compiled graphs of a forward pass that has many."""
    regions, forward = activity(timeline, Activity.COMPILED_REGION), timeline.phases.filter(phase=Phase.FORWARD)
    window, starts, ends = regions.cut(forward["host_start"], forward["host_end"])
    broken = np.bincount(window, minlength=1)[window] >= BROKEN_GRAPHS
    # FSDP2's hooks run between compiled blocks by design, and so does a joint graph of which only parts are compiled.
    by_design = timeline.info.flavour is Flavour.FSDP2_COMPILED or timeline.info.joint_graph
    between = broken[1:] & (window[1:] == window[:-1]) & (not by_design)
    return Intervals.union(ends[:-1][between], starts[1:][between])


def _draining(syncs: Intervals, occupancy: Occupancy) -> Intervals:
    """A sync that finds the device idle already takes no lead away from the host."""
    waited = occupancy.busy.within(syncs.starts, syncs.ends) > KERNEL_GAP
    return Intervals(syncs.starts[waited], syncs.ends[waited])


def _until_work_resumes(calls: Intervals, occupancy: Occupancy) -> Intervals:
    resumes = take(occupancy.busy.starts, np.searchsorted(occupancy.busy.starts, calls.ends), calls.ends)
    return Intervals.union(calls.starts, resumes)


def _after_transfers(timeline: RankTimeline, idle: Intervals) -> Intervals:
    ends = timeline.collectives.filter(pl.col("kind").is_in(POINT_TO_POINT))["end"]
    follows = np.isin(idle.starts, ints(ends))
    return Intervals(idle.starts[follows], idle.ends[follows])


def _after_last_launch(timeline: RankTimeline) -> Intervals:
    main = timeline.work.filter(pl.col("stream") == timeline.info.main_stream).drop_nulls("launch")
    return Intervals.between(int(ints(main["end"]).max(initial=0)), timeline.steps["end"][-1] if len(main) else 0)
