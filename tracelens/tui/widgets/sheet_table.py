"""A report's sheet as one of the app's tables."""

from typing import ClassVar, TypeVar

from textual.content import Content

from tracelens.report import sheets
from tracelens.report.sheets import Sheet, last_number
from tracelens.tui.widgets.bars import MUTED, ink_of, plain, stacked
from tracelens.tui.widgets.responsive import titled
from tracelens.tui.widgets.table import Column, Table

T = TypeVar("T")
STYLES = {"remark": MUTED, "flag": "$warning"}
TONES = {"better": "$hidden", "worse": "$exposed", "total": "bold", "heading": "bold"}
SHORTEST_BAR, BAR_SPARE = 6, 4


class SheetTable(Table[T]):
    SHORTEST: ClassVar = {"name": 14, "text": 18}  # cells to which a column may be cut before others are dropped

    def __init__(self, sheet: Sheet[T], *, id: str, classes: str = "panel") -> None:
        super().__init__((), id=id, classes=classes)
        self.show_sheet(sheet)

    def show_sheet(self, sheet: Sheet[T], subtitle: str = "") -> None:
        toned = last_number(sheet.columns)
        columns = [
            _column(sheet, column, at == toned, self.SHORTEST.get(column.style))
            for at, column in enumerate(sheet.columns)
        ]
        if parts_of := sheet.bar:

            def bar(row: T, width: int) -> Content:
                return stacked(((ink_of(mark), share) for mark, share in parts_of(row)), 1, width)

            columns.insert(toned + 1, Column("", bar=bar, least=SHORTEST_BAR, spare=BAR_SPARE))
        self.columns = columns
        self.show(sheet.rows, sheet.empty)
        if self.has_class("panel"):
            titled(self, sheet.title, subtitle)


def _column(sheet: Sheet[T], column: sheets.Column[T], takes_tone: bool, cut_to: int | None) -> Column[T]:
    def text(row: T) -> Content:
        return plain(column.text(row), TONES.get(sheet.tone(row), "") if takes_tone else STYLES.get(column.style, ""))

    is_number = column.style == "number"
    return Column(column.title, text, left=not is_number, cut_to=cut_to, spare=column.spare, sort=column.sort)
