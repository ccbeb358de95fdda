"""A page's chart, laid out in characters or for SVG."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from tracelens.report import blocks, palette
from tracelens.report.pictures.axes import TICKS, Scale, Tick, round_ticks, short, ticks_across
from tracelens.report.pictures.cell_plot import Band, CellPlot, Pen, Series, draw
from tracelens.report.pictures.cells import Grid
from tracelens.report.sheets import LONGEST_NAME, shorten

GLYPHS, MARKED_GLYPHS, BAND_GLYPH = "●■▲◆▼", "◎✕◇□△", "░"
WIDTH, HEIGHT = 76, 14
MOST_POINTS = 40  # more would hide the line
MARGIN = 0.05


class Dot(NamedTuple):
    x: float
    y: float  # from the bottom
    tip: str


class Curve(NamedTuple):
    label: str
    mark: str
    glyph: str
    line: str  # the points of an SVG polyline
    band: str  # and of a polygon
    dots: list[Dot]


@dataclass(frozen=True)
class SvgChart:
    curves: list[Curve]
    marked: list[tuple[str, Dot]]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def in_cells(chart: blocks.Chart, style: Callable[[palette.Mark], str]) -> CellPlot:
    curves, points, bands = [], [], []
    for series, glyph in zip(chart.series, cycle(GLYPHS), strict=False):
        xs, ys = _with_values(series)
        pen = Pen(shorten(series.label, LONGEST_NAME), glyph, style(series.mark))
        every = len(xs) // MOST_POINTS + 1
        curves += [Series(pen, xs, ys)] if xs else []
        points.append(Series(pen, xs[::every], ys[::every]))
        if series.band:
            lows, highs = zip(*series.band, strict=True)
            bands.append(Band(Pen("range", BAND_GLYPH, style(palette.IDLE)), series.xs, lows, highs))
    for (label, x, y), glyph in zip(chart.marked, cycle(MARKED_GLYPHS), strict=False):
        points.append(Series(Pen(shorten(label, LONGEST_NAME), glyph, style(palette.WARNING)), [x], [y]))
    across, up = _scales(chart)
    return CellPlot(
        x_title=shorten(chart.x_title),
        sizes=(across.low, across.high),
        values=(up.low, up.high),
        tick_label=chart.y_text,
        x_label=lambda x: shorten(chart.x_text(x)),
        log_x=chart.log_x,
        bands=bands,
        curves=curves,
        points=points,
    )


def in_lines(chart: blocks.Chart) -> list[list[tuple[str, str]]]:
    """Lines of text with their styles, from the title of the y axis to the legend."""
    plot, grid = in_cells(chart, lambda mark: mark.on_dark), Grid(WIDTH, HEIGHT)
    draw(plot, grid)
    legend = [part for label, glyph, style in plot.legend for part in ((glyph, style), (f" {label}  ", "dim"))]
    return [[(shorten(chart.y_title), "dim")], *grid.runs(), legend]


def in_svg(chart: blocks.Chart) -> SvgChart:
    across, up = _scales(chart)
    room = (up.high - up.low) * MARGIN
    up = Scale(max(up.low - room, 0) if up.low >= 0 else up.low - room, up.high + room)

    def outline(xs: Sequence[float], ys: Sequence[float]) -> str:
        return " ".join(f"{x:.2f},{100 - y:.2f}" for x, y in zip(across.place(xs), up.place(ys), strict=True))

    def dot(label: str, x: float, y: float) -> Dot:
        return Dot(across.at(x), up.at(y), shorten(f"{label}: {chart.y_text(y)} ({chart.x_title}: {chart.x_text(x)})"))

    curves = []
    for series, glyph in zip(chart.series, cycle(GLYPHS), strict=False):
        xs, ys = _with_values(series)
        edges = [*(low for low, _ in series.band), *(high for _, high in reversed(series.band))]
        band = outline([*series.xs, *reversed(series.xs)], edges) if edges else ""
        dots = [dot(series.label, x, y) for x, y in zip(xs, ys, strict=True)][:: len(xs) // MOST_POINTS + 1]
        curves += [Curve(series.label, series.mark.name, glyph, outline(xs, ys), band, dots)] if xs else []
    x_ticks = ticks_across(across.low, across.high, chart.log_x, 2 * TICKS)
    return SvgChart(
        curves,
        [(glyph, dot(*point)) for point, glyph in zip(chart.marked, cycle(MARKED_GLYPHS), strict=False)],
        [Tick(across.at(x), shorten(chart.x_text(x))) for x in x_ticks],
        [Tick(up.at(y), short(chart.y_text(y))) for y in round_ticks(up.low, up.high, TICKS + 1)],
    )


def _with_values(series: blocks.Series) -> tuple[list[float], list[float]]:
    pairs = [(x, y) for x, y in zip(series.xs, series.ys, strict=True) if y is not None]
    return [x for x, _ in pairs], [y for _, y in pairs]


def _scales(chart: blocks.Chart) -> tuple[Scale, Scale]:
    """Each has some extent, even where all points share a value."""
    xs = [x for series in chart.series for x in series.xs] + [point.x for point in chart.marked]
    ys = [y for series in chart.series for y in _with_values(series)[1]] + [point.y for point in chart.marked]
    ys += [end for series in chart.series for ends in series.band for end in ends] + [0.0] * chart.from_zero
    first, last, low, high = min(xs), max(xs), min(ys), max(ys)
    if first == last:
        first, last = (first / 2, last * 2) if chart.log_x else (first - 1, last + 1)
    if low == high:
        low, high = low - abs(low) * MARGIN, high + (abs(high) * MARGIN or 1)
    return Scale(first, last, chart.log_x), Scale(low, high)
