"""Memory through one step: measured where the allocator was recorded, else what the collectives keep in flight."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from tracelens.analysis import Analysis
from tracelens.model.intervals import Ints, ints, take
from tracelens.model.terms import SAFE_SHARE
from tracelens.model.units import size
from tracelens.report.pictures.axes import COLUMNS, Floats, Scale, Tick, area
from tracelens.report.pictures.timeline import Span, phase_spans

NEAR_CAPACITY = 0.3  # below it, a frame as high as the device would flatten the curve


@dataclass(frozen=True)
class MemoryPlot:
    title: str
    phases: list[Span]
    areas: list[tuple[str, str, str]]  # a mark's name, its meaning and its path, back to front
    limits: list[Tick]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


@dataclass(frozen=True)
class _Curves:
    title: str
    phases: pl.DataFrame
    origin: int
    length: int
    times: Ints
    series: list[tuple[str, str, Ints]]
    capacity: int | None = None


def memory_plots(runs: dict[str, Analysis]) -> list[MemoryPlot]:
    """On shared scales, by title prefix. Runs are only drawn together if they have the same kind of figure."""
    measured = all(analysis.memory_peaks for analysis in runs.values())
    every_curve = [(_measured if measured else _in_flight)(prefix, analysis) for prefix, analysis in runs.items()]
    curves = [curve for curve in every_curve if len(curve.times) and curve.length > 0]
    if not curves:
        return []
    x = Scale(0, max(curve.length for curve in curves))
    heights = [[_highest(curve, values, x) for *_, values in curve.series] for curve in curves]
    top = max(float(column.max()) for columns in heights for column in columns)
    capacity = max(curve.capacity or 0 for curve in curves)
    y = Scale(0, max(top, capacity * (top > NEAR_CAPACITY * capacity), 1) * 1.1)
    return [
        MemoryPlot(
            title=curve.title[0].upper() + curve.title[1:],
            phases=phase_spans(curve.phases, curve.origin, x),
            areas=[
                (mark, name, area(column / y.high))
                for (mark, name, _), column in zip(curve.series, columns, strict=True)
            ],
            limits=_limits(curve.capacity, y),
            x_ticks=x.time_ticks(),
            y_ticks=y.size_ticks(),
        )
        for curve, columns in zip(curves, heights, strict=True)
    ]


def _limits(capacity: int | None, y: Scale) -> list[Tick]:
    if not capacity or capacity > y.high:
        return []
    return [Tick(y.at(capacity), f"device, {size(capacity)}"), Tick(y.at(SAFE_SHARE * capacity), f"{SAFE_SHARE:.0%}")]


def _measured(prefix: str, analysis: Analysis) -> _Curves:
    peak = analysis.memory_peaks[0]
    table = analysis.run.ranks[peak.rank].memory
    series = [
        ("packing", "reserved", ints(table["reserved"].fill_null(0))),
        ("compute", "allocated", ints(table["allocated"])),
    ]
    times = ints(table["time"])
    if peak.step is None:
        phases, origin, length = pl.DataFrame(), int(times[0]), int(times[-1] - times[0]) + 1
    else:
        phases, origin, length = _step(analysis, peak.rank, peak.step)
    where = "the whole trace" if peak.step is None else f"step {peak.step}"
    title = f"{prefix}measured on rank {peak.rank}, {where}"
    return _Curves(title, phases, origin, length, times, series if peak.reserved else series[1:], peak.capacity)


def _in_flight(prefix: str, analysis: Analysis) -> _Curves:
    rank, step = analysis.run.first.rank, analysis.typical.step
    table = analysis.in_flight(rank)
    series = [
        ("copy", "unreduced gradients", ints(table["gathered"] + table["unreduced"])),
        ("compute", "gathered parameters", ints(table["gathered"])),
    ]
    title = f"{prefix}inferred from the collectives of rank {rank}, step {step}"
    return _Curves(title, *_step(analysis, rank, step), ints(table["time"]), series)


def _step(analysis: Analysis, rank: int, step: int) -> tuple[pl.DataFrame, int, int]:
    """Phases, start and length on the host's clock, where the allocator lives."""
    timeline = analysis.run.ranks[rank]
    start, end = timeline.steps.filter(step=step).select("host_start", "host_end").sum().row(0)
    return timeline.phases.filter(step=step).select("host_start", "host_end", "phase"), start, end - start


def _highest(curves: _Curves, values: Ints, x: Scale) -> Floats:
    """The most in each column, so that a short peak is not lost."""
    edges = curves.origin + np.linspace(0, x.high, COLUMNS, endpoint=False)
    heights = take(values, np.searchsorted(curves.times, edges, "right") - 1, 0).astype(np.float64)
    inside = (curves.times >= curves.origin) & (curves.times < curves.origin + curves.length)
    np.maximum.at(heights, np.searchsorted(edges, curves.times[inside], "right") - 1, values[inside])
    return np.where(edges < curves.origin + curves.length, heights, 0)
