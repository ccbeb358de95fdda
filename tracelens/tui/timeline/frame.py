"""Lanes and axes as cells. Everything here is a binary search for each column, whatever the number of events."""

import numpy as np
import polars as pl

from tracelens.model import units
from tracelens.model.intervals import Intervals, Ints, ints
from tracelens.report.palette import COMPUTE, EXPOSED, HIDDEN
from tracelens.tui.timeline.cells import DIMMED, LIT, UNRECORDED, Cells, Floats, Ink, ink, runs
from tracelens.tui.timeline.lanes import Lane, RankLanes
from tracelens.tui.timeline.window import Window

_NAMED_FROM = 7  # columns


class Frame:
    """Draws for one window at one width."""

    def __init__(self, window: Window, width: int, glyphs_only: bool) -> None:
        self.window, self.width, self._glyphs_only = window, width, glyphs_only
        self._edges = window.edges(width)
        self._lengths = np.maximum(np.diff(self._edges), 1)
        self._middles: Ints = self._edges[:-1] + self._lengths // 2

    def _shares(self, intervals: Intervals) -> Floats:
        if not len(intervals):
            return np.zeros(self.width)
        covered = intervals.before(self._edges)
        return np.asarray((covered[1:] - covered[:-1]) / self._lengths)

    def lane(self, lane: Lane, height: int, named: bool = True) -> list[Cells]:
        """From the top line down."""
        marks = [mark for mark, _ in lane.layers]
        shares = np.array([self._shares(intervals) for _, intervals in lane.layers])
        if not shares.any():
            return [Cells(self.width, Ink.TRACK) for _ in range(height)]
        lines = [flat := Cells(self.width, Ink.TRACK)]
        edges = flat.stack(marks, shares, self._glyphs_only, with_edges=True)
        if height > 1:
            # A bar from the bottom, except that the edge of something wide is as high as the rest of it.
            lines = [Cells(self.width, Ink.TRACK) for _ in range(height)]
            tops = np.concatenate(([np.zeros(self.width)], shares.cumsum(axis=0) * height))
            for level, cells in enumerate(reversed(lines)):
                band = (tops - level).clip(0, 1)
                cells.stack(marks, band[1:] - band[:-1], self._glyphs_only, with_edges=False)
                cells.take(flat, edges)
        if named:
            self._name(lane, lines, np.array([*map(ink, marks)])[shares.argmax(axis=0)], shares.sum(axis=0))
        return lines

    def _name(self, lane: Lane, lines: list[Cells], inks: Ints, covered: Floats) -> None:
        held = np.where(covered > 0.5, lane.holding(self._middles), -1)
        top = (len(lines) - 1) // 2
        for index, first, stop in runs(held):
            if index < 0 or stop - first < (_NAMED_FROM if self._glyphs_only else 2):
                continue
            if first and held[first - 1] >= 0:
                for cells in lines:
                    self._inscribe(cells, first, "▏", stop, inks)
            if self._glyphs_only:  # a name hides the glyphs that say what it is
                stop = first + (stop - first) * 2 // 3
            if stop - first >= _NAMED_FROM:
                name, length = (
                    lane.label(index, stop - first - 1),
                    units.duration(int(lane.ends[index] - lane.starts[index])),
                )
                room = stop - first - 2
                if len(lines) == 1 and len(name) + len(length) + 3 <= room:
                    name = f"{name} · {length}"
                elif len(lines) > 1 and len(length) < room:
                    self._inscribe(lines[top + 1], first + 1, length, stop - 1, inks)
                self._inscribe(lines[top], first + 1, name, stop, inks)

    def _inscribe(self, cells: Cells, first: int, text: str, stop: int, inks: Ints) -> None:
        if self._glyphs_only:
            cells.write(first, text, Ink.TEXT, stop)
        else:
            stop = cells.write(first, text, Ink.PAGE, stop)
            cells.back[first:stop] = inks[first:stop]

    def rank(self, lanes: RankLanes) -> Cells:
        """A whole rank on one line. Hidden communication underlines the compute beside it."""
        (cells,) = self.lane(lanes["device"], 1, named=False)
        hidden = self._shares(dict(lanes["comm"].layers)[HIDDEN]) >= 0.5
        if self._glyphs_only:
            cells.glyphs[hidden] = HIDDEN.glyph
            return cells
        full = (cells.glyphs == " ") & (cells.back != Ink.TRACK)
        cells.glyphs[full], cells.front[full] = "▁", Ink.PAGE  # parts it from the next rank
        hidden &= full & (cells.back == ink(COMPUTE))
        cells.glyphs[hidden], cells.front[hidden] = "▃", ink(HIDDEN)
        return cells

    def causes(self, lanes: RankLanes, picked: tuple[int, int] | None) -> Cells:
        """Names the largest cause in each column that lost a quarter of its time."""
        cells = Cells(self.width)
        if not lanes.causes:
            return cells
        shares = np.array([self._shares(intervals) for _, _, intervals in lanes.causes])
        largest = np.where(shares.sum(axis=0) >= 0.25, shares.argmax(axis=0), -1)
        if picked:  # its pointers must not land inside a name
            first, stop = self.window.columns(*picked, self.width)
            largest[[column for column in (first - 1, stop) if 0 <= column < self.width]] = -1
        for cause, first, stop in runs(largest):
            if cause >= 0:
                mark, name, _ = lanes.causes[cause]
                cells.write(first, ("━" if mark is EXPOSED else "┄") * (stop - first), ink(mark))
                if (spare := stop - first - len(name)) >= 2:
                    cells.write(first + (spare - 2) // 2, f" {name} ", ink(mark))
                elif spare >= 0:
                    cells.write(first, name.rjust(stop - first), ink(mark))
        return cells

    def band(self, cells: Cells, intervals: Intervals, name: str) -> None:
        """A named line over the columns that `intervals` mostly cover."""
        for is_covered, first, stop in runs(ints(self._shares(intervals) >= 0.5)):
            if is_covered:
                label = f" {name} " if stop - first >= len(name) + 4 else ""
                cells.write(first, label.center(stop - first, "═"), Ink.TEXT)
                cells.back[first:stop] = Ink.TRACK

    def hatch(self, lines: list[Cells], recorded: Intervals) -> None:
        if len(recorded) == 1 and recorded.starts[0] <= self._middles[0] and self._middles[-1] < recorded.ends[0]:
            return
        missing = self._shares(recorded) < 0.5
        for cells in lines:
            blank = missing & (cells.glyphs == " ") & (cells.back == Ink.TRACK)
            cells.glyphs[blank], cells.front[blank], cells.back[blank] = UNRECORDED, Ink.FAINT, Ink.PAGE

    def spotlight(self, lines: list[Cells], matches: list[Intervals]) -> None:
        elsewhere = np.sum([self._shares(match) for match in matches], axis=0) == 0
        for cells in lines:
            cells.tint(elsewhere, DIMMED)

    def mark(self, lines: list[Cells], start: int, end: int, pointers: str) -> None:
        first, stop = self.window.columns(start, end, self.width)
        if stop <= 0 or first >= self.width:
            return
        for cells in lines:
            cells.tint(slice(max(first, 0), stop), LIT)
        cells = lines[(len(lines) - 1) // 2]
        for column, pointer in zip((first - 1, stop), pointers, strict=True):
            if 0 <= column < self.width:
                cells.write(column, pointer, Ink.TEXT)
                cells.back[column] = Ink.PAGE

    def ruler(self, origin: int, marked: tuple[int, int] | None) -> Cells:
        cells = Cells(self.width)
        if marked:
            first, stop = self.window.columns(*marked, self.width)
            cells.back[max(first, 0) : max(stop, 0)] = Ink.CURSOR
        free = 0
        for column, label in self.window.shifted(-origin).ticks(self.width):
            if column >= free:
                free = cells.write(column, f"▏{label}" if column + len(label) < self.width else "▏", Ink.MUTED) + 1
        return cells

    def brackets(self, spans: pl.DataFrame, front: int) -> Cells:
        """Spans that tile time. Each has `names`, of which the longest that fits is written."""
        cells = Cells(self.width)
        starts = ints(spans["start"])
        for index, first, stop in runs(Lane("host", spans, []).holding(self._middles)):
            if index >= 0:
                opens = starts[index] >= self._edges[0] - self._lengths[0] // 2
                cells.write(first, ("├" if opens else "─") + "─" * (stop - first - 1), Ink.FAINT)
                fits = (name for name in spans["names"][index] if len(name) < stop - first)
                if name := next(fits, None):
                    cells.write(first + 1, f" {name} " if len(name) + 3 <= stop - first else name, front)
        return cells
