"""A table whose cost follows the screen and not the number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from textual.content import Content
from textual.message import Message

from tracelens.report.sheets import Rows
from tracelens.tui.widgets.bars import MUTED, muted, plain, wrapped
from tracelens.tui.widgets.cursor_list import CursorList

T = TypeVar("T")

GAP, WIDEST_GAP = 2, 6
MEASURED_WHOLE, SAMPLED_ROWS = 200, 64  # of a longer table, only a sample sets the columns' widths


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    text: Callable[[T], Content | str] | None = None
    bar: Callable[[T, int], Content] | None = None  # in place of text; it gets the width that is left over
    left: bool = False
    least: int = 0  # cells; only a sample of the rows is measured
    cut_to: int | None = None  # its text may be cut this short before other columns are dropped
    spare: int = 0  # in a narrow table, the highest goes first; 0 stays
    sort: str | None = None


class Table(CursorList, Generic[T]):
    HEADER_LINES = 1

    @dataclass
    class SortAsked(Message):
        key: str

    def __init__(self, columns: Sequence[Column[T]], *, id: str, classes: str = "panel") -> None:
        super().__init__(id=id, classes=classes)
        self.columns = columns
        self.rows: Rows[T] = ()
        self.sorted_by: tuple[str, bool] | None = None  # the key, and whether it descends
        self._empty = ""
        self._wanted = [0] * len(columns)
        self._layouts: dict[int, tuple[list[tuple[Column[T], int]], int]] = {}

    def show(self, rows: Rows[T], empty: str = "") -> None:
        """`empty` is said when there are no rows."""
        self.rows, self._empty, self._layouts = rows, empty, {}
        stride = 1 if len(rows) <= MEASURED_WHOLE else len(rows) // SAMPLED_ROWS + 1
        sample = [rows[at] for at in range(len(rows) - 1, -1, -stride)]
        self._wanted = [
            max(column.least, len(self._title(column)), *(_text(column, row).cell_length for row in sample))
            for column in self.columns
        ]
        self.rows_changed()

    @property
    def selected(self) -> T | None:
        return self.rows[self.cursor] if self.row_count else None

    @property
    def row_count(self) -> int:
        return len(self.rows)

    def line_count(self, width: int) -> int:
        return self.row_count or len(wrapped(muted(self._empty), width)) - self.HEADER_LINES

    def _title(self, column: Column[T]) -> str:
        if self.sorted_by and self.sorted_by[0] == column.sort:
            return f"{column.title}{'▼' if self.sorted_by[1] else '▲'}"
        return column.title

    def _laid_out(self, width: int) -> tuple[list[tuple[Column[T], int]], int]:
        """The columns that fit with their widths, and the gap between them."""
        if width not in self._layouts:
            self._layouts[width] = _fit(self.columns, self._wanted, width)
        return self._layouts[width]

    def line(self, line: int, width: int) -> Content:
        if not self.row_count:
            return wrapped(muted(self._empty), width)[line + self.HEADER_LINES]
        columns, gap = self._laid_out(width)
        row = self.rows[line] if line >= 0 else None
        cells = []
        for column, room in columns:
            if row is None:
                cell = plain(title := self._title(column), MUTED if title == column.title else "bold $primary")
            else:
                cell = column.bar(row, room) if column.bar else _text(column, row)
            cell = cell.truncate(room, ellipsis=True)
            padding = " " * (room - cell.cell_length)
            cells.append(cell + padding if column.left or column.bar else Content(padding) + cell)
        return Content(" " * gap).join(cells)

    def clicked(self, x: int, line: int, chooses: bool) -> None:
        if line >= 0:
            super().clicked(x, line, chooses)
            return
        columns, gap = self._laid_out(self.line_width)
        for column, room in columns:
            if 0 <= x < room + gap and column.sort:
                self.post_message(self.SortAsked(column.sort))
            x -= room + gap


def _text(column: Column[T], row: T) -> Content:
    text = column.text(row) if column.text else ""
    return plain(text) if isinstance(text, str) else text


def _fit(columns: Sequence[Column[T]], wanted: list[int], width: int) -> tuple[list[tuple[Column[T], int]], int]:
    widths = {at: min(wanted[at], column.cut_to or wanted[at]) for at, column in enumerate(columns) if wanted[at]}

    def left_over() -> int:
        return width - sum(widths.values()) - GAP * (len(widths) - 1)

    for at in sorted(widths, key=lambda at: -columns[at].spare):
        if left_over() < 0 and columns[at].spare:
            del widths[at]
    for at in sorted(range(len(columns)), key=lambda at: columns[at].spare):
        if at not in widths and 0 < wanted[at] <= left_over() - GAP:
            widths[at] = wanted[at]
    widths = dict(sorted(widths.items()))
    for at in widths:
        widths[at] += max(min(wanted[at] - widths[at], left_over()), 0)
    if (bar := next((at for at in widths if columns[at].bar), None)) is not None:
        widths[bar] += max(left_over(), 0)
    gap = max(min(GAP + left_over() // max(len(widths) - 1, 1), WIDEST_GAP), 1)
    return [(columns[at], room) for at, room in widths.items()], gap
