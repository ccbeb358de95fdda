"""Curves and points, with a legend under them."""

from textual.content import Content
from textual.widget import Widget

from tracelens.report import blocks
from tracelens.report.pictures.cell_plot import CellPlot, draw
from tracelens.report.pictures.chart import in_cells
from tracelens.tui.widgets.bars import Ink, legend, muted, wrapped
from tracelens.tui.widgets.canvas import Canvas
from tracelens.tui.widgets.responsive import titled


class _Drawn(Ink):
    """In the legend as it is in the plot, even where it is a fill."""

    def __call__(self, cells: int = 1) -> Content:
        return Content.styled(self.glyph * cells, self.style)


class Plot(Widget):
    DEFAULT_CSS = "Plot { text-wrap: nowrap; }"
    ALLOW_SELECT = False

    def __init__(self, *, id: str, classes: str | None = None) -> None:
        super().__init__(id=id, classes=classes)
        self.chart: CellPlot | None = None
        self._instead = ""

    def show(self, chart: CellPlot | None, instead: str = "") -> None:
        self.chart, self._instead = chart, instead
        self.refresh()

    def render(self) -> Content:
        width, height = self.size
        if (chart := self.chart) is None:
            return Content("\n").join(wrapped(muted(self._instead), width))
        under = legend((_Drawn(*pen) for pen in chart.legend), width)
        canvas = Canvas(width, max(height - len(under), 0))
        draw(chart, canvas)
        return Content("\n").join([*canvas.lines(), *under])


class ChartPlot(Plot):
    """A page's chart. With the class `panel`, its border names it."""

    def show_chart(self, chart: blocks.Chart | None, instead: str = "") -> None:
        self.show(in_cells(chart, lambda mark: f"${mark.name}") if chart else None, instead)
        if chart is not None and self.has_class("panel"):
            titled(self, chart.title, chart.y_title)
