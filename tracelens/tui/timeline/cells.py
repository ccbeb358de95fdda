"""One line of the timeline as glyphs and colours, worked out for all of its columns at once."""

from enum import IntEnum
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color

from tracelens.model.intervals import Ints
from tracelens.model.units import printable
from tracelens.report.palette import COMPUTE, COPY, EXPOSED, HIDDEN, HOST, IDLE, PACKING, Mark

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

UNRECORDED = "╱"
_MARKS = (COMPUTE, PACKING, COPY, EXPOSED, HIDDEN, IDLE, *HOST)
_RISING, _WIDENING = np.array(list(" ▁▂▃▄▅▆▇█"), object), np.array(list(" ▏▎▍▌▋▊▉█"), object)
_WHOLE = 0.97  # of a column


class Ink(IntEnum):
    """Colours by number. Those of the marks follow."""

    PAGE = 0
    TRACK = 1
    CURSOR = 2
    TEXT = 3
    MUTED = 4
    FAINT = 5
    ACCENT = 6


_FIRST_MARK = len(Ink)
DIMMED, LIT = len(_MARKS), 2 * len(_MARKS)  # added to a mark's number


def ink(mark: Mark) -> int:
    return _FIRST_MARK + _MARKS.index(mark)


class Paints:
    """The styles of the app's theme."""

    def __init__(self, app: App[object]) -> None:
        theme, variables = app.current_theme, app.get_css_variables()
        page, text = Color.parse(variables["background"]), Color.parse(variables["foreground"])
        marks = [Color.parse(mark.colour(theme.dark)) for mark in _MARKS]
        self.glyphs_only = app.no_color
        self._colours = [
            *(page.blend(text, share) for share in (0, 0.05, 0.16, 1, 0.65, 0.3)),
            Color.parse(variables["primary"]),
            *marks,
            *(mark.blend(page, 0.72) for mark in marks),
            *(mark.blend(text, 0.45 if theme.dark else 0.3) for mark in marks),
        ]
        self._styles: dict[int, Style] = {}

    def style(self, front: int, back: int = Ink.PAGE) -> Style:
        key = front * 64 + back
        if (style := self._styles.get(key)) is None:
            style = Style(color=self._colours[front].rich_color, bgcolor=self._colours[back].rich_color)
            self._styles[key] = style
        return style


def runs(values: Ints) -> list[tuple[int, int, int]]:
    """(value, first, stop) of each run of equal values."""
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist(), len(values)]
    return [(value, *pair) for value, pair in zip(values[bounds[:-1]].tolist(), pairwise(bounds), strict=True)]


def fitted(text: str, room: int) -> str:
    """Cut to `room` columns. Characters that are not one column wide would shift time, so they become dots."""
    text = printable(text if len(text) <= room else text[: room - 1] + "…") if room > 0 else ""
    return text if text.isascii() else "".join(character if cell_len(character) == 1 else "·" for character in text)


class Cells:
    def __init__(self, width: int, back: int = Ink.PAGE) -> None:
        self.width = width
        self.glyphs = np.full(width, " ", object)
        self.front, self.back = np.full(width, int(Ink.MUTED)), np.full(width, int(back))

    def stack(self, marks: list[Mark], shares: Floats, glyphs_only: bool, with_edges: bool) -> Mask:
        """Fill each column by the share of it that each mark covers, so that area on the screen is time.

        Returns the columns that were split left from right.
        """
        inks, total = np.array([*map(ink, marks), self.back[0]]), shares.sum(axis=0)
        if glyphs_only:
            most = shares.argmax(axis=0)
            fills = np.array([mark.glyph for mark in marks], object)[most]
            self.glyphs = np.where(total >= 0.5, fills, _RISING[np.ceil(total * 6).astype(int).clip(0, 3)])
            self.front = inks[most]
            return np.zeros(self.width, np.bool_)
        # A column has two colours: its largest mark's, and the next largest share's, which may be the empty one.
        columns, empty = np.arange(self.width), len(marks)
        most = shares.argmax(axis=0)
        rest = np.concatenate((shares, [1 - total]))
        largest = rest[most, columns]
        rest[most, columns] = -1
        other = rest.argmax(axis=0)
        share = np.where(other == empty, total, largest / np.maximum(largest + rest[other, columns], 1e-9))
        eighths = np.where(total > 0, np.minimum(np.maximum(np.rint(share * 8), 1), 8), 0).astype(int)
        # Beside a full column it is the edge of something wide, and is split left from right.
        full = np.where(largest >= _WHOLE, most, -1)
        before, after = np.concatenate(((-1,), full[:-1])), np.concatenate((full[1:], (-1,)))
        first = (before == most) | (after == other)
        sideways: Mask = with_edges & (first | (before == other) | (after == most))
        swapped = np.where(sideways, ~first, other < most) & (eighths > 0)
        eighths = np.where(swapped, 8 - eighths, eighths)
        self.front, self.back = inks[np.where(swapped, other, most)], inks[np.where(swapped, most, other)]
        self.glyphs = np.where(sideways, _WIDENING[eighths], _RISING[eighths])
        self.back = np.where(eighths == 8, self.front, self.back)
        self.glyphs[eighths == 8] = " "
        return sideways

    def take(self, other: "Cells", where: Mask) -> None:
        for layer, overlay in ((self.glyphs, other.glyphs), (self.front, other.front), (self.back, other.back)):
            np.copyto(layer, overlay, where=where)

    def write(self, first: int, text: str, front: int, stop: int | None = None) -> int:
        """Returns the column after the text."""
        if not 0 <= first < self.width:
            return first
        columns = list(fitted(text, min(self.width if stop is None else stop, self.width) - first))
        self.glyphs[first : first + len(columns)] = columns
        self.front[first : first + len(columns)] = front
        return first + len(columns)

    def tint(self, where: Mask | slice, by: int) -> None:
        for inks in (self.front, self.back):
            chosen = inks[where]
            plain = _FIRST_MARK + (chosen - _FIRST_MARK) % len(_MARKS)
            inks[where] = np.where(chosen >= _FIRST_MARK, plain + by, chosen)

    def segments(self, paints: Paints) -> list[Segment]:
        # A space shows no foreground, so it can join the run before it. Fewer runs make a faster frame.
        inked = np.maximum.accumulate(np.where(self.glyphs != " ", np.arange(self.width), 0))
        glyphs = self.glyphs.tolist()
        return [
            Segment("".join(glyphs[first:stop]), paints.style(*divmod(key, 64)))
            for key, first, stop in runs(self.front[inked] * 64 + self.back)
        ]
