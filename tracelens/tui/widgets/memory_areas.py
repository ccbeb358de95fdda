"""A rank's memory through one step, as the layers of an area chart."""

from functools import partial

import numpy as np
import polars as pl

from tracelens.analysis.memory import MemoryPeak
from tracelens.model import units
from tracelens.model.intervals import Ints, ints
from tracelens.model.run import RankTimeline
from tracelens.model.terms import SAFE_SHARE
from tracelens.report.palette import TERM_COLOURS
from tracelens.tui.widgets.area_chart import Areas, Floats
from tracelens.tui.widgets.bars import Ink
from tracelens.tui.widgets.canvas import byte_unit
from tracelens.tui.widgets.step_areas import phase_spans

ALLOCATED = Ink("allocated", "█", "$compute")
RESERVED = Ink("reserved, unused", "░", "$compute 30%")
_GATHERED = Ink("gathered parameters", "▒", TERM_COLOURS["gathered"])
_UNREDUCED = Ink("unreduced gradients", "█", TERM_COLOURS["unreduced"])


def measured_areas(timeline: RankTimeline, peak: MemoryPeak, step: int | None, to_capacity: bool) -> Areas:
    """Without a step, all that was recorded."""
    memory = timeline.memory
    times, allocated = ints(memory["time"]), ints(memory["allocated"])
    unused = np.maximum(ints(memory["reserved"].fill_null(0)) - allocated, 0)
    start, end = (int(times[0]), int(times[-1]) + 1) if step is None else _host_window(timeline, step, times)
    capacity, top = peak.capacity or 0, max(peak.reserved or 0, peak.allocated, 1) * 1.1
    top = max(top, capacity) if to_capacity else top
    layers = 2 if peak.reserved else 1
    rules = [
        (capacity * SAFE_SHARE, f"{SAFE_SHARE:.0%}", "$warning"),
        (capacity, f"capacity {units.size(capacity)}", "$error"),
    ]
    return Areas(
        start=start,
        end=end,
        inks=(ALLOCATED, RESERVED)[:layers],
        lanes={"": partial(_at_highest, times, np.array([allocated, unused][:layers]), allocated)},
        top=top,
        tick_label=units.size,
        tick_unit=byte_unit(top),
        phases=() if step is None else phase_spans(timeline.phases, step, on_host=True),
        rules=[rule for rule in rules if 0 < rule[0] <= top],
        mark=(peak.time, peak.allocated, f"peak {units.size(peak.allocated)}") if start <= peak.time < end else None,
    )


def in_flight_areas(timeline: RankTimeline, curve: pl.DataFrame, step: int) -> Areas:
    layers = np.array([ints(curve["gathered"]), ints(curve["unreduced"])])
    start, end = _host_window(timeline, step, ints(curve["time"]))
    top = max(layers.sum(axis=0).max() * 1.05, 1)
    return Areas(
        start=start,
        end=end,
        inks=(_GATHERED, _UNREDUCED),
        lanes={"": partial(_at_highest, ints(curve["time"]), layers, layers.sum(axis=0))},
        top=top,
        tick_label=units.size,
        tick_unit=byte_unit(top),
        phases=phase_spans(timeline.phases, step, on_host=True),
    )


def _host_window(timeline: RankTimeline, step: int, changes: Ints) -> tuple[int, int]:
    """The allocator lives on the host's clock. A host that ends its step waiting for the device changes nothing."""
    edges = pl.coalesce("host_start", "start"), pl.coalesce("host_end", "end")
    start, end = timeline.steps.filter(step=step).select(edges).sum().row(0)
    inside = changes[(changes >= start) & (changes < end)].tolist()[-1:]
    last = max([*inside, *(edge for _, edge, _ in phase_spans(timeline.phases, step, on_host=True))], default=end)
    return start, min(end, last + (last - start) // 10 + 1)


def _at_highest(times: Ints, layers: Ints, level: Ints, edges: Ints) -> Floats:
    """The layers at the moment between each two edges when `level` is highest, so that no spike is lost."""
    firsts = np.searchsorted(times, edges[:-1], "right") - 1
    lasts = np.searchsorted(times, edges[1:], "left")
    sampled = np.zeros((len(layers), len(firsts)))
    for column, (first, last) in enumerate(zip(np.maximum(firsts, 0), lasts, strict=True)):
        if last > first:
            sampled[:, column] = layers[:, first + np.argmax(level[first:last])]
    return sampled
