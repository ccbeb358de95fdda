"""Ranks whose recording began after the others', which then waited for them in the first step."""

from dataclasses import dataclass

import polars as pl

from tracelens.model.run import Run

SHORTEST_DELAY = 1_000_000  # ns
NOTABLE_DELAY = 0.1  # of a step
UNMARKED_DELAY = 1.0  # of a step; without markers a recording seems to begin after whatever the trace does not show
WAITED = 0.5  # of the delay, which a rank that began in time must have spent waiting


@dataclass(frozen=True)
class LateStart:
    ranks: tuple[int, ...]  # that began last, and so waited for nobody
    delay: int  # ns
    steps: tuple[int, ...]  # in which the others waited


def find_late_start(run: Run) -> LateStart | None:
    """A straggler starts and ends its steps late. A rank whose profiler was slow to start only starts late."""
    steps = run.steps.filter(pl.len().over("step") == len(run.ranks))
    if len(run.ranks) < 2 or steps.is_empty():
        return None
    start, end, delay = pl.col("start"), pl.col("end"), pl.col("delay")
    recordings = steps.group_by("rank").agg(start.min(), end.max(), step_time=(end - start).median())
    ranks = recordings.with_columns(delay=pl.min_horizontal(start - start.min(), (end - start).max() - (end - start)))
    latest = ranks.sort("delay").row(-1, named=True)
    share = NOTABLE_DELAY if run.first.info.step_source == "markers" else UNMARKED_DELAY
    notable = max(share * latest["step_time"], SHORTEST_DELAY)
    if latest["delay"] < notable:
        return None
    late = ranks.filter(delay > latest["delay"] - NOTABLE_DELAY * latest["step_time"] / 2)["rank"]
    # The others run on until they first need the late rank, which with gradient accumulation is steps later.
    shared = run.collectives.filter(pl.col("matched_ranks") > 1, pl.col("step").is_in(steps["step"].implode()))
    held_up = steps.filter(start < latest["start"] - notable / 2, end > latest["start"])["step"]
    disturbed = sorted({*shared["step"].sort().head(1), *held_up})
    waits = shared.filter(~pl.col("rank").is_in(late.implode()), pl.col("step").is_in(disturbed))
    if max(waits.group_by("rank").agg(pl.col("peer_wait").sum())["peer_wait"], default=0) < WAITED * latest["delay"]:
        return None
    return LateStart(tuple(sorted(late)), latest["delay"], tuple(disturbed))
