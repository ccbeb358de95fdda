"""One numbering of steps for all ranks. Each rank's profiler counts on its own, and may have been started apart."""

from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np
import polars as pl

from tracelens.model.intervals import ints
from tracelens.model.notes import Note
from tracelens.model.run import TABLES, RankTimeline


def numbered_alike(timelines: list[RankTimeline]) -> list[RankTimeline]:
    reference = max(timelines, key=lambda timeline: timeline.info.step_source == "markers")
    return [_like(timeline, reference) for timeline in timelines]


def _like(timeline: RankTimeline, reference: RankTimeline) -> RankTimeline:
    steps, reference_steps = timeline.steps, reference.steps
    source = timeline.info.step_source
    if source == reference.info.step_source and steps["step"].equals(reference_steps["step"]):
        return timeline
    # Hosts' clocks agree to well within a step, if they agree at all.
    middles = ints(steps["host_start"] + (steps["host_end"] - steps["host_start"]) // 2)
    at = np.searchsorted(ints(reference_steps["host_start"]), middles, "right") - 1
    inside = (at >= 0) & (middles < reference_steps["host_end"][-1])
    shifts = Counter((ints(reference_steps["step"])[at] - ints(steps["step"]))[inside].tolist())
    if shifts:
        shift = shifts.most_common(1)[0][0]
    else:
        shift = (
            0 if set(steps["step"]) & set(reference_steps["step"]) else reference_steps["step"][0] - steps["step"][0]
        )
    tables = {name: getattr(timeline, name) for name in TABLES}
    tables = {name: table.with_columns(pl.col("^step$") + shift) for name, table in tables.items()}
    if source != reference.info.step_source:  # its windows are cut elsewhere, so they cannot be averaged in
        tables["steps"] = tables["steps"].with_columns(partial=True)
        note = Note("unmarked_rank", "It has no step markers, so it is left out of the averages.")
    elif shift:
        note = Note("renumbered", f"Its steps are renumbered by {shift:+} to line up with rank {reference.rank}'s.")
    else:
        return timeline
    return replace(timeline, info=msgspec.structs.replace(timeline.info, notes=(*timeline.info.notes, note)), **tables)
