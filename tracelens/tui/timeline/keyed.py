"""The canvas with its keys: zoom, pan, select, unfold and search."""

import threading
from bisect import bisect_left
from typing import ClassVar

import numpy as np
import polars as pl
from textual.binding import Binding, BindingType

from tracelens.analysis import Analysis
from tracelens.model.errors import TracelensError
from tracelens.model.intervals import Ints, ints
from tracelens.model.units import printable
from tracelens.pipeline.loader import load_host_spans
from tracelens.tui.threads import run_then
from tracelens.tui.timeline.canvas import TimeCanvas
from tracelens.tui.timeline.lanes import Pick, ranks_matching
from tracelens.tui.timeline.rows import GAP
from tracelens.tui.timeline.window import Window

_ZOOM, _PAN = 2.0, 0.2


class KeyedCanvas(TimeCanvas, can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("w,plus,equals_sign", "zoom(1)", "Zoom", key_display="w s", tooltip="Zoom in"),
        Binding("s,minus", "zoom(-1)", "Zoom out", show=False),
        Binding("a,shift+left", "pan(-1)", "Pan", key_display="a d", tooltip="Pan left"),
        Binding("d,shift+right", "pan(1)", "Pan right", show=False),
        Binding("x", "exposed(1)", "Exposed", tooltip="Next exposed stretch"),
        Binding("X", "exposed(-1)", "Previous exposed stretch", show=False),
        Binding("left_square_bracket", "step(-1)", "Previous step", show=False),
        Binding("right_square_bracket", "step(1)", "Next step", show=False),
        Binding("f", "focus_pick", "Zoom to the selection", show=False),
        Binding("0", "whole", "Show the whole run", show=False),
        Binding("left,h", "neighbour(-1)", "Select the previous event", show=False),
        Binding("right,l", "neighbour(1)", "Select the next event", show=False),
        Binding("up,k", "lane(-1)", "Lane above", show=False),
        Binding("down,j", "lane(1)", "Lane below", show=False),
        Binding("pageup", "page(-1)", "A page of ranks up", show=False),
        Binding("pagedown", "page(1)", "A page of ranks down", show=False),
        Binding("enter,space", "unfold", "Unfold", tooltip="Unfold a rank into streams, or its CPU into threads"),
    ]

    def __init__(self, analysis: Analysis, tag: str = "") -> None:
        super().__init__(analysis, tag)
        self._gone = threading.Event()
        self.matching_ranks: set[int] = set()

    def on_unmount(self) -> None:
        self._gone.set()

    def on_focus(self) -> None:
        self.refresh()

    def on_blur(self) -> None:
        self.refresh()

    def select(self, rank: int, key: str, index: int | None) -> None:
        """Put the cursor on a lane, and select one of its spans or none."""
        lanes = self.lanes(rank)
        self.pick = None if index is None else Pick(rank, key, lanes[key], index)
        self.marked = None if self.pick is None else (self.pick.start, self.pick.end)
        collective = self.pick.row.get("collective") if self.pick else None
        self.match = None if collective is None else lanes.timeline.collectives["match"][collective]
        shown = [row.key for row in self.rows if row.rank == rank]
        self.rank, self.key = rank, next(candidate for candidate in (key, "comm", "device") if candidate in shown)
        self.reveal_cursor()
        self.redraw()
        self.post_message(self.Picked(self))

    def go(self, rank: int, key: str, index: int) -> None:
        self.select(rank, key, index)
        assert self.pick
        self.move(self.window.showing(self.pick.start, self.pick.end))

    def show_collective(self, rank: int, collective: int) -> None:
        self.select(rank, "comm", self.lanes(rank)["comm"].spans["collective"].index_of(collective))
        if self.pick:
            # The other ranks may have begun it much earlier.
            peers = self.analysis.collectives.filter(pl.col("match") == pl.lit(self.match))
            self.move(Window.around(int(ints(peers["start"]).min(initial=self.pick.start)), self.pick.end, 2))

    def show_place(self, rank: int, start: int, end: int) -> None:
        self.select(rank, "compute", None)
        for key in ("comm", "why", "compute"):
            lane = self.lanes(rank)[key]
            if len(same := np.flatnonzero((lane.starts == start) & (lane.ends == end))):
                self.select(rank, key, int(same[0]))
                break
        self.marked = start, end
        length, step = end - start, self.step_window(self.analysis.typical.step).length
        self.move(
            Window.around(start, end, min(max((step - length) / max(2 * length, 1), 0.02), 2))
            if length
            else Window.around(start - step // 20, end + step // 20, 0)
        )

    @property
    def _anchor(self) -> int | None:
        """The middle of the selection, if that is in view."""
        middle = self.marked and sum(self.marked) // 2
        return middle if middle is not None and self.window.start <= middle <= self.window.end else None

    def action_zoom(self, direction: int) -> None:
        anchor = self._anchor
        self.move(self.window.zoomed(_ZOOM**direction, 0.5 if anchor is None else self.window.share(anchor)))

    def action_pan(self, direction: int) -> None:
        self.move(self.window.shifted(direction * _PAN * self.window.length))

    def action_whole(self) -> None:
        self.move(self.bounds)

    def action_focus_pick(self) -> None:
        if self.marked:
            self.move(Window.around(*self.marked, 0.25))

    def action_step(self, direction: int) -> None:
        steps = self.lanes(self.rank).timeline.steps
        here = max(int(np.searchsorted(ints(steps["start"]), self.window.at(0.5), "right")) - 1, 0)
        self.move(self.step_window(steps["step"][min(max(here + direction, 0), len(steps) - 1)]))

    def _following(self, key: str, among: Ints, direction: int) -> int | None:
        """Of some spans of a lane, the one after the selection; or with none in view, the first in view."""
        lane, pick = self.lanes(self.rank)[key], self.pick
        if pick and pick.end >= self.window.start and pick.start <= self.window.end:
            if (pick.rank, pick.key) == (self.rank, key):
                beyond = direction * (among - pick.index) > 0
            else:
                beyond = direction * (lane.starts[among] - pick.start) >= (direction < 0)
        else:
            beyond = lane.ends[among] > self.window.start if direction > 0 else lane.starts[among] < self.window.end
        return int(among[beyond][min(direction, 0)]) if beyond.any() else None

    def action_neighbour(self, direction: int) -> None:
        spans = np.arange(len(self.lanes(self.rank)[self.key].spans))
        if (index := self._following(self.key, spans, direction)) is not None:
            self.go(self.rank, self.key, index)

    def action_exposed(self, direction: int) -> None:
        """Stretches too short to see at this zoom are passed over, while there are others."""
        lane = self.lanes(self.rank)["why"]
        exposed = ~lane.spans["idle"].to_numpy()
        visible = lane.ends - lane.starts >= self.window.length / self.columns / 2
        for among in (exposed & visible, exposed):
            if (index := self._following("why", ints(np.flatnonzero(among)), direction)) is not None:
                return self.go(self.rank, "why", index)
        where = "later" if direction > 0 else "earlier"
        return self.notify(f"Rank {self.rank} has no {where} exposed communication.", timeout=2)

    def matches(self, rank: int) -> dict[str, Ints]:
        """By lane, the spans of a rank that the search finds."""
        keys = ["compute", "comm", "why", "activity"][: 4 if rank in self.unfolded else 3]
        keys += dict.fromkeys(row.key for row in self.rows if row.rank == rank and row.key.startswith("thread"))
        by_lane = {key: self.lanes(rank)[key].matches(self.query_text)[0] for key in keys}
        return {key: indexes for key, indexes in by_lane.items() if len(indexes)}

    def search(self, text: str) -> bool:
        """Dim all else, and go to the first match. It returns whether any rank has one."""
        self.query_text = text
        self.matching_ranks = set()
        if text:
            opened = {rank for rank in (*self.unfolded, *self.threaded) if self.matches(rank)}
            self.matching_ranks = ranks_matching(self.analysis, text) | opened
        if not self.next_match(1):
            self.query_text = ""
        self.redraw()
        return bool(self.query_text)

    def next_match(self, direction: int) -> bool:
        """In order of time on the cursor's rank, then on the next rank that has a match, and round again."""
        if not self.query_text:
            return False
        matches, pick = self._matches_of(self.rank), self.pick
        at = bisect_left(matches, (self.window.start,)) - (direction < 0)
        if pick and pick.rank == self.rank and (picked := (pick.start, pick.key, pick.index)) in matches:
            at = matches.index(picked) + direction
        if 0 <= at < len(matches):
            self.go(self.rank, *matches[at][1:])
            return True
        others = sorted(self.matching_ranks - {self.rank}, key=lambda rank: (rank < self.rank, rank))[::direction]
        for rank in (*others, self.rank):
            if matches := self._matches_of(rank):
                self.go(rank, *matches[min(direction, 0)][1:])
                return True
        return False

    def _matches_of(self, rank: int) -> list[tuple[int, str, int]]:
        """Each one's start, lane and index."""
        lanes = self.lanes(rank)
        return sorted(
            (start, key, index)
            for key, indexes in self.matches(rank).items()
            for start, index in zip(lanes[key].starts[indexes].tolist(), indexes.tolist(), strict=True)
        )

    def enter_lane(self, rank: int, key: str) -> None:
        """Move the cursor to a lane. A selection follows: to the same collective, or to what is at the same time."""
        lanes, anchor = self.lanes(rank), self._anchor
        index = lanes.matched(self.match) if self.match is not None and lanes[key].holds == "collectives" else None
        if index is None and self.pick and anchor is not None:
            index = lanes[key].nearest(anchor, self.window.length / 20)
        if index is None:
            kept = self.pick, self.marked, self.match
            self.select(rank, key, None)
            self.pick, self.marked, self.match = kept
        else:
            match = self.match
            self.select(rank, key, index)
            self.match = match if self.match is None and key in ("compute", "why") else self.match

    def action_lane(self, direction: int) -> None:
        onward = self.rows[self.cursor :: direction]
        if row := next(
            (other for other in onward if other.key != GAP and (other.rank, other.key) != (self.rank, self.key)), None
        ):
            self.enter_lane(row.rank, row.key)

    def action_page(self, direction: int) -> None:
        at = self.cursor + direction * max(self.size.height - len(self.axes), 1)
        self.go_to_rank(self.rows[min(max(at, 0), len(self.rows) - 1)].rank)

    def go_to_rank(self, rank: int) -> None:
        shown = [row.key for row in self.rows if row.rank == rank]
        self.enter_lane(rank, self.key if self.key in shown else shown[0])

    def action_unfold(self) -> None:
        rank = self.rank
        if self.key.startswith(("activity", "thread")):
            self.threaded ^= {rank}
            self.key = "activity"
            if rank in self.threaded and self.lanes(rank).host is None:
                self._read_threads(rank)
        else:
            self.unfolded ^= {rank}
        self.fit()
        self.call_after_refresh(self._reveal_unfolded)

    def _reveal_unfolded(self) -> None:
        """Show as much of the rank as fits, and in any case a little of what is below the cursor."""
        rank_rows, lines = (
            [at for at, row in enumerate(self.rows) if row.rank == self.rank],
            self.size.height - len(self.axes),
        )
        top = min(rank_rows[-1] + 1 - lines, max(rank_rows[0], self.cursor - lines // 2))
        self.scroll_to(y=min(max(top, self.scroll_offset.y), self.cursor), animate=False, immediate=True)

    def _read_threads(self, rank: int) -> None:
        lanes = self.lanes(rank)

        def read() -> pl.DataFrame | TracelensError:
            try:
                return load_host_spans(lanes.timeline, self._gone)
            except TracelensError as error:
                return error

        def show(host: pl.DataFrame | TracelensError) -> None:
            if isinstance(host, TracelensError):
                self.threaded.discard(rank)
                self.notify(printable(str(host)), severity="error", markup=False)
            else:
                lanes.host = host
            self.fit()
            self.call_after_refresh(self._reveal_unfolded)

        run_then(self, read, show, f"threads {rank}")
