"""A table that the terminal, Markdown, HTML, notebooks and the app each draw in their own way."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from tracelens.model.units import printable
from tracelens.report.palette import Mark

if TYPE_CHECKING:
    import polars as pl

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Row = dict[str, Any]
Style = Literal["text", "number", "name", "remark", "flag"]  # a name comes from a trace
Bar = Sequence[tuple[Mark, float]]  # stacked parts, each as a share of the full width
Headings = Sequence[tuple[str, Style]]
LONGEST_NAME, LONGEST_TEXT = 90, 700


def shorten(text: object, most: int = LONGEST_TEXT) -> str:
    """Printable, and cut in the middle: generated kernel names often differ only at the end."""
    whole = printable(str(text))
    return whole if len(whole) <= most else f"{whole[: most * 2 // 3]}…{whole[-(most // 3 - 1) :]}"


class Rows(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


@dataclass(frozen=True)
class FrameRows:
    """A row is read only when it is drawn."""

    frame: "pl.DataFrame"

    def __len__(self) -> int:
        return len(self.frame)

    def __getitem__(self, index: int, /) -> Row:
        return self.frame.row(index, named=True)


@dataclass(frozen=True)
class Column(Generic[T]):
    title: str
    value: Callable[[T], object]  # None leaves the cell empty
    style: Style = "number"
    spare: int = 0  # where the app lacks room, the highest goes first; 0 stays
    sort: str | None = None  # the column of the frame by which the app sorts
    printed: bool = True  # false for a detail that only the app shows

    def text(self, row: T) -> str:
        value = self.value(row)
        return "" if value is None else shorten(value, LONGEST_NAME if self.style == "name" else LONGEST_TEXT)


class Line(NamedTuple):
    cells: tuple[str, ...]
    tone: str = ""  # "better", "worse", "total" to stand out, or "heading" for one that names the lines below it
    bar: Bar = ()


@dataclass(frozen=True)
class Sheet(Generic[T]):
    """One without rows is left out of a page. The app says `empty` in its place."""

    title: str
    columns: Sequence[Column[T]]
    rows: Rows[T]
    note: str = ""
    empty: str = ""
    tone: Callable[[T], str] = lambda _: ""
    bar: Callable[[T], Bar] | None = None  # drawn after the last number

    def __bool__(self) -> bool:
        return len(self.rows) > 0

    @cached_property
    def printed(self) -> list[Column[T]]:
        """Without the columns that are empty throughout."""
        rows = range(len(self.rows))
        return [column for column in self.columns if column.printed and any(column.text(self.rows[at]) for at in rows)]

    @cached_property
    def lines(self) -> list[Line]:
        return [
            Line(tuple(column.text(row) for column in self.printed), self.tone(row), self.bar(row) if self.bar else ())
            for row in map(self.rows.__getitem__, range(len(self.rows)))
        ]


def last_number(columns: Sequence[Column[Any]]) -> int:
    """The column that takes a line's tone, and that its bar follows."""
    return max((at for at, column in enumerate(columns) if column.style == "number"), default=0)


def line(*cells: object, tone: str = "", bar: Bar = ()) -> Line:
    return Line(tuple("" if cell is None else str(cell) for cell in cells), tone, bar)


def sheet(title: str, headings: Headings, lines: Iterable[Line], note: str = "") -> Sheet[Line]:
    """For a table that is easier to write row by row. A line may end early."""

    def column(at: int, heading: str, style: Style) -> Column[Line]:
        return Column(heading, lambda row: "".join(row.cells[at : at + 1]), style)

    rows, columns = list(lines), [column(at, *heading) for at, heading in enumerate(headings)]
    has_bars = any(row.bar for row in rows)
    return Sheet(title, columns, rows, note, tone=lambda row: row.tone, bar=(lambda row: row.bar) if has_bars else None)


def numbers(*names: str) -> list[tuple[str, Style]]:
    return [(name, "number") for name in names]
