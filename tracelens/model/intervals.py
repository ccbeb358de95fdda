"""Exact arithmetic on sets of half-open time intervals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]
_EARLIEST, _LATEST = -(2**63), 2**63 - 1


def ints(values: ArrayLike | pl.Series) -> Ints:
    return np.asarray(values.to_numpy() if isinstance(values, pl.Series) else values, dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Intervals:
    """Sorted intervals that neither touch nor are empty. Build them with `union`, `of` or `between`."""

    starts: Ints
    ends: Ints

    @classmethod
    def union(cls, starts: ArrayLike | pl.Series, ends: ArrayLike | pl.Series) -> Self:
        first, last = ints(starts), ints(ends)
        if not (kept := last > first).all():
            first, last = first[kept], last[kept]
        if not len(first):
            return cls(first, last)
        if (first[1:] < first[:-1]).any():
            order = np.argsort(first, kind="stable")
            first, last = first[order], last[order]
        reach = np.maximum.accumulate(last)
        apart = first[1:] > reach[:-1]
        return cls(first[np.concatenate(([True], apart))], reach[np.concatenate((apart, [True]))])

    @classmethod
    def of(cls, spans: pl.DataFrame) -> Self:
        return cls.union(spans["start"], spans["end"])

    @classmethod
    def between(cls, start: int, end: int) -> Self:
        return cls.union([start], [end])

    def __len__(self) -> int:
        return len(self.starts)

    @cached_property
    def _length_before(self) -> Ints:
        return np.concatenate(([0], np.cumsum(self.ends - self.starts)))

    @property
    def length(self) -> int:
        return int(self._length_before[-1])

    def before(self, times: ArrayLike | pl.Series) -> Ints:
        """The length covered before each time."""
        at = ints(times)
        if not len(self):
            return np.zeros_like(at)
        begun = np.searchsorted(self.starts, at, side="right")
        still_to_come = np.where(begun > 0, np.maximum(self.ends[begun - 1] - at, 0), 0)
        return ints(self._length_before[begun] - still_to_come)

    def within(self, starts: ArrayLike | pl.Series, ends: ArrayLike | pl.Series) -> Ints:
        """The length covered inside each window."""
        return ints(np.maximum(self.before(ends) - self.before(starts), 0))

    def holding(self, times: ArrayLike | pl.Series) -> Ints:
        """The index of the interval that holds each time, or -1."""
        at = ints(times)
        if not len(self):
            return np.full_like(at, -1)
        index = np.searchsorted(self.starts, at, side="right") - 1
        return np.where(at < self.ends[index], index, -1)

    def cut(self, starts: ArrayLike | pl.Series, ends: ArrayLike | pl.Series) -> tuple[Ints, Ints, Ints]:
        """The pieces that lie inside each window, as (window index, start, end)."""
        low, high = ints(starts), ints(ends)
        first = np.searchsorted(self.ends, low, side="right")
        counts = np.where(high > low, np.searchsorted(self.starts, high, side="left") - first, 0)
        window = np.repeat(np.arange(len(low)), counts)
        piece = np.arange(len(window)) + np.repeat(first - (np.cumsum(counts) - counts), counts)
        return window, np.maximum(self.starts[piece], low[window]), np.minimum(self.ends[piece], high[window])

    def __or__(self, other: "Intervals") -> "Intervals":
        if not len(self) or not len(other):
            return self if len(self) else other
        # Starts and ends can be merged apart: nothing is covered between the nth end and the start after the nth.
        starts, ends = np.concatenate((self.starts, other.starts)), np.concatenate((self.ends, other.ends))
        starts.sort(kind="stable")
        ends.sort(kind="stable")
        apart = starts[1:] > ends[:-1]
        return Intervals(starts[np.concatenate(([True], apart))], ends[np.concatenate((apart, [True]))])

    def __and__(self, other: "Intervals") -> "Intervals":
        few, many = sorted((self, other), key=len)
        return Intervals(*many.cut(few.starts, few.ends)[1:])

    def __sub__(self, other: "Intervals") -> "Intervals":
        if not len(self) or not len(other):
            return self
        return self & Intervals(np.concatenate(([_EARLIEST], other.ends)), np.concatenate((other.starts, [_LATEST])))


def take(values: Ints, index: Ints, default: ArrayLike) -> Ints:
    """`values[index]`, with `default` where the index is outside them."""
    if not len(values):
        return ints(np.broadcast_to(default, index.shape).copy())
    return np.where((index >= 0) & (index < len(values)), values[np.clip(index, 0, len(values) - 1)], default)
