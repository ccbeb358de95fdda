"""Finding events by name, and the span that encloses a moment."""

import re
from collections.abc import Sequence
from functools import cached_property, reduce

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracelens.model.events import Category, RankEvents
from tracelens.model.intervals import Ints, ints, take

NONE = -1


def or_null(rows: Ints) -> pl.Series:
    """Null for NONE."""
    return pl.Series(rows).set(pl.Series(rows == NONE), None)


def rows_at(rows: Ints) -> pl.Series:
    """An index for a table or a column, null for NONE. Indexing plans no query, so it is much quicker than `gather`."""
    return or_null(rows).cast(pl.UInt32) if rows.min(initial=0) == NONE else pl.Series(rows.astype(np.uint32))


class Nest:
    """Spans that nest on their threads. Look-ups give row numbers of `spans`, or NONE."""

    def __init__(self, spans: pl.DataFrame, among: NDArray[np.bool_] | None = None) -> None:
        """Choosing rows with `among` saves a copy of them."""
        order = np.arange(len(spans), dtype=np.uint32) if among is None else np.flatnonzero(among).astype(np.uint32)
        for column, sign in (("end", -1), ("start", 1), ("tid", 1)):
            order = order[np.argsort(ints(spans[column])[order] * sign, kind="stable")]
        self.spans = spans[pl.Series(order)]
        self.tids, self.starts, self.ends = (ints(self.spans[column]) for column in ("tid", "start", "end"))

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def parents(self) -> Ints:
        parents = np.arange(-1, len(self) - 1)
        parents[1:][self.tids[1:] != self.tids[:-1]] = NONE
        return self._climb(parents, self.ends, parents)

    @cached_property
    def roots(self) -> Ints:
        roots = np.where(self.parents == NONE, np.arange(len(self)), self.parents)
        while not np.array_equal(higher := roots[roots], roots):
            roots = higher
        return roots

    @cached_property
    def outer(self) -> pl.DataFrame:
        return self.spans[rows_at(np.flatnonzero(self.parents == NONE))]

    def _climb(self, rows: Ints, until: Ints, parents: Ints) -> Ints:
        """Move each of `rows` outwards, in place, to a span that lasts until its time."""
        moving = np.flatnonzero(rows != NONE)
        while len(moving := moving[self.ends[rows[moving]] < until[moving]]):
            rows[moving] = parents[rows[moving]]
            moving = moving[rows[moving] != NONE]
        return rows

    def innermost(self, tids: Ints, times: Ints, until: Ints | None = None) -> Ints:
        """The innermost span on each thread that holds the time, and lasts to `until` if that is given."""
        rows = np.full(len(times), NONE)
        for tid in self._threads:
            asked = np.flatnonzero(tids == tid)
            low, high = np.searchsorted(self.tids, tid, "left"), np.searchsorted(self.tids, tid, "right")
            begun = np.searchsorted(self.starts[low:high], times[asked], "right")
            rows[asked] = np.where(begun > 0, low + begun - 1, NONE)
        return self._climb(rows, times if until is None else until, self.parents)

    def around(self, spans: pl.DataFrame) -> Ints:
        return self.innermost(ints(spans["tid"]), ints(spans["start"]), ints(spans["end"]))

    def outermost_around(self, spans: pl.DataFrame) -> Ints:
        return take(self.roots, self.around(spans), NONE)

    def column(self, name: str, rows: Ints) -> pl.Series:
        """Values of the spans at `rows`; null for NONE."""
        return self.spans[name][rows_at(rows)]

    @cached_property
    def _threads(self) -> Ints:
        return self.tids[np.flatnonzero(np.diff(self.tids, prepend=~self.tids[:1]))]


class Trace:
    """One rank's events, with look-ups by name."""

    def __init__(self, events: RankEvents) -> None:
        self.header, self.names, self.events = events.header, events.names, events.events
        self._name_ids = self.events["name_id"].to_numpy()
        self._categories = self.events["category"].to_numpy()
        self._on_host = self.is_of(Category.OP, Category.ANNOTATION)
        self._matches: dict[str, NDArray[np.bool_]] = {}
        self._nests: dict[str, Nest] = {}

    def matches(self, pattern: str) -> NDArray[np.bool_]:
        """For each name id, whether the name holds `pattern`."""
        if pattern not in self._matches:
            hits = map(re.compile(pattern).search, self.names)
            self._matches[pattern] = np.fromiter(map(bool, hits), np.bool_, len(self.names))
        return self._matches[pattern]

    def is_named(self, events: pl.DataFrame, pattern: str) -> NDArray[np.bool_]:
        return np.asarray(self.matches(pattern)[events["name_id"].to_numpy()])

    def of(self, *categories: Category, columns: Sequence[str] = ()) -> pl.DataFrame:
        return (self.events[columns] if columns else self.events).filter(pl.Series(self.is_of(*categories)))

    def is_of(self, *categories: Category) -> NDArray[np.bool_]:
        return np.asarray(reduce(np.logical_or, (self._categories == category.value for category in categories)))

    def _named(self, pattern: str, among: NDArray[np.bool_]) -> pl.DataFrame:
        names = self.matches(pattern)
        if not names.any():
            return self.events.slice(0, 0)
        return self.events[rows_at(self.in_time_order(among & names[self._name_ids]))]

    def in_time_order(self, chosen: NDArray[np.bool_]) -> Ints:
        """The chosen rows. Those that start together keep the file's order."""
        rows = np.flatnonzero(chosen)
        return rows[np.argsort(ints(self.events["start"])[rows], kind="stable")]

    def host(self, pattern: str) -> pl.DataFrame:
        """Ops and annotations by name, in time order."""
        return self._named(pattern, self._on_host)

    def api(self, pattern: str) -> pl.DataFrame:
        """Runtime and driver calls by name, in time order."""
        return self._named(pattern, self.is_of(Category.API))

    def nest(self, pattern: str) -> Nest:
        if pattern not in self._nests:
            self._nests[pattern] = Nest(self.host(pattern))
        return self._nests[pattern]

    @cached_property
    def ops(self) -> Nest:
        return Nest(self.events["tid", "start", "end", "name_id", "shape"], self.is_of(Category.OP))

    @cached_property
    def _labels(self) -> pl.Series:
        return pl.Series(self.names, dtype=pl.String).cast(pl.Categorical)

    def labels(self, name_ids: pl.Series) -> pl.Series:
        return self._labels[name_ids]

    def calling_ops(self, spans: pl.DataFrame) -> pl.Series:
        """The op that a user would recognise around each span: the outermost ATen op, else the innermost of any."""
        ops = self.ops
        above = ops.around(spans)
        chosen, is_aten = above.copy(), self.matches(r"^aten::")
        while len(inside := np.flatnonzero(above != NONE)):
            aten = inside[is_aten[ops.spans["name_id"].to_numpy()[above[inside]]]]
            chosen[aten] = above[aten]
            above[inside] = ops.parents[above[inside]]
        return self.labels(ops.column("name_id", chosen))
