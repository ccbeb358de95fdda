"""A grid of cells in the app's styles."""

from textual.content import Content

from tracelens.model import units
from tracelens.report.pictures.axes import round_ticks, short
from tracelens.report.pictures.cells import Grid
from tracelens.tui.widgets.bars import MUTED

__all__ = ["AXIS", "Canvas", "byte_unit", "round_ticks", "short"]

AXIS = "$text-muted 60%"


class Canvas(Grid):
    axis_style, label_style = AXIS, MUTED

    def lines(self) -> list[Content]:
        return [Content.assemble(*row) for row in self.runs()]


def byte_unit(size: float) -> int:
    return next((unit for unit in (units.GIB, units.MIB, units.KIB) if size >= 2 * unit), 1)
