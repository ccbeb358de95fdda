"""Curves and points drawn in characters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil, floor
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tracelens.model import units
from tracelens.report.pictures.axes import round_ticks, short, ticks_across
from tracelens.report.pictures.cells import Grid

_BRAILLE = 0x2800
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_CELLS_A_TICK = 9


class Pen(NamedTuple):
    label: str  # without one, it is left out of the legend
    glyph: str
    style: str


@dataclass(frozen=True)
class Series:
    ink: Pen
    sizes: ArrayLike
    values: ArrayLike


class Band(NamedTuple):
    ink: Pen
    sizes: ArrayLike
    lows: ArrayLike
    highs: ArrayLike


@dataclass(frozen=True, kw_only=True)
class CellPlot:
    x_title: str
    sizes: tuple[float, float]  # the range of x
    values: tuple[float, float]
    tick_label: Callable[[float], str]
    x_label: Callable[[float], str] = units.size
    log_x: bool = True
    bands: Sequence[Band] = ()
    levels: Sequence[tuple[Pen, float]] = ()  # horizontal lines
    uprights: Sequence[tuple[Pen, float]] = ()
    curves: Sequence[Series] = ()
    points: Sequence[Series] = ()  # later ones cover earlier ones

    @property
    def legend(self) -> list[Pen]:
        pens = [series.ink for series in (*self.points, *self.curves) if np.size(series.sizes)]
        pens += [pen for pen, _ in (*self.levels, *self.uprights)] + [band.ink for band in self.bands]
        return [pen for pen in dict.fromkeys(pens) if pen.label]


def draw(chart: CellPlot, canvas: Grid) -> None:
    rows, (low, high) = canvas.height - 2, chart.values
    if rows < 2 or high <= low:
        return
    ticks, low, high = _on_rows(low, high, rows)
    labels = [short(chart.tick_label(tick)) for tick in ticks]
    left = max(map(len, labels), default=0) + 2
    spaced = np.log2 if chart.log_x else np.asarray
    columns, (first, last) = canvas.width - left, spaced(chart.sizes)
    if columns < 4 or last <= first:
        return

    def across(sizes: ArrayLike) -> np.ndarray:
        """In cells, where a whole number is a cell's left edge."""
        return np.asarray(left + 0.5 + (spaced(np.asarray(sizes, float)) - first) / (last - first) * (columns - 1))

    def down(values: ArrayLike) -> np.ndarray:
        return np.asarray(0.5 + (high - np.asarray(values, float)) / (high - low) * (rows - 1))

    for y in range(rows):
        canvas.write(left - 1, y, "│", canvas.axis_style)
    for tick, label in zip(ticks, labels, strict=True):
        canvas.write(0, int(down(tick)), label.rjust(left - 2), canvas.label_style)
        canvas.write(left - 1, int(down(tick)), "┤", canvas.axis_style)
    canvas.write(left - 1, rows, "└" + "─" * columns, canvas.axis_style)
    sizes = ticks_across(*chart.sizes, chart.log_x, columns / _CELLS_A_TICK)
    for x in canvas.label_row(rows + 1, ((int(across(size)), short(chart.x_label(size))) for size in sizes)):
        canvas.write(x, rows, "┬", canvas.axis_style)
    canvas.write(canvas.width - len(chart.x_title) - 1, rows, f" {chart.x_title}", canvas.label_style)

    for ink, xs, lows, highs in chart.bands:
        edges = across(xs)
        for x in range(int(edges[0]), int(edges[-1]) + 1):
            top, bottom = (int(np.interp(x + 0.5, edges, down(edge))) for edge in (highs, lows))
            for y in range(max(top, 0), min(bottom + 1, rows)):
                canvas.write(x, y, ink.glyph, ink.style)
    for ink, value in chart.levels:
        canvas.write(left, int(down(value)), ink.glyph * columns, ink.style)
    for ink, size in chart.uprights:
        for y in range(rows):
            canvas.write(int(across(size)), y, ink.glyph, ink.style)
    for curve in chart.curves:
        for (x, y), dots in _braille(across(curve.sizes), down(curve.values).clip(-rows, 2 * rows)).items():
            if 0 <= y < rows:
                canvas.write(x, y, chr(_BRAILLE + dots), curve.ink.style)
    for points in chart.points:
        cells = np.column_stack([across(points.sizes), down(points.values).clip(0, rows - 1)]).astype(int)
        for x, y in np.unique(cells, axis=0).tolist():
            canvas.write(x, y, points.ink.glyph, points.ink.style)


def _on_rows(low: float, high: float, rows: int) -> tuple[list[float], float, float]:
    """Ticks, and the range widened until they are a whole number of rows apart."""
    scales = []
    for most in range(2, 9):
        ticks = round_ticks(low, high, most)
        for rows_a_tick in range(2, rows if len(ticks) > 1 else 0):
            step = ticks[1] - ticks[0]
            bottom = floor(low / step * rows_a_tick) * step / rows_a_tick
            if (top := bottom + step / rows_a_tick * (rows - 1)) >= high:
                multiples = range(ceil(bottom / step - 1e-9), floor(top / step + 1e-9) + 1)
                scales.append(([step * at for at in multiples], bottom, top))
    # A tight range is best, but more ticks are worth some slack.
    return min(
        scales,
        key=lambda scale: (scale[2] - scale[1]) * (1 + 1 / len(scale[0])),
        default=(round_ticks(low, high, 2), low, high),
    )


def _braille(xs: np.ndarray, ys: np.ndarray) -> dict[tuple[int, int], int]:
    """The dots of each cell that a line through these points passes."""
    cells: dict[tuple[int, int], int] = {}
    travelled = np.r_[0, np.cumsum(np.hypot(np.diff(xs) * 2, np.diff(ys) * 4))]
    along = np.linspace(0, travelled[-1], min(int(travelled[-1]) + 2, 4000))
    for x, y in zip(np.interp(along, travelled, xs).tolist(), np.interp(along, travelled, ys).tolist(), strict=True):
        cell = floor(x), floor(y)
        cells[cell] = cells.get(cell, 0) | _DOTS[floor(y * 4) % 4][floor(x * 2) % 2]
    return cells
