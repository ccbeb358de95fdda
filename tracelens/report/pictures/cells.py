"""A grid of styled characters for charts to draw on."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter


class Grid:
    axis_style = label_style = "dim"

    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._cells = [[(" ", "")] * width for _ in range(height)]

    def write(self, x: int, y: int, text: str, style: str = "") -> None:
        """What falls outside is left out."""
        if 0 <= y < self.height:
            for at, glyph in enumerate(text, x):
                if 0 <= at < self.width:
                    self._cells[y][at] = glyph, style

    def is_blank(self, x: int, y: int, cells: int = 1) -> bool:
        return 0 <= y < self.height and all(glyph == " " for glyph, _ in self._cells[y][max(x, 0) : x + cells])

    def label_row(self, y: int, labels: Iterable[tuple[int, str]], style: str | None = None) -> list[int]:
        """Centre each label on its x, unless it would touch an earlier one. Returns the x of those written."""
        written = []
        for x, label in labels:
            start = max(min(x - len(label) // 2, self.width - len(label)), 0)
            if self.is_blank(start - 2, y, len(label) + 4):
                self.write(start, y, label, self.label_style if style is None else style)
                written.append(x)
        return written

    def runs(self) -> list[list[tuple[str, str]]]:
        """For each row, its stretches of text with the style of each."""
        return [
            [("".join(glyph for glyph, _ in run), style) for style, run in groupby(row, itemgetter(1))]
            for row in self._cells
        ]
