"""Perfetto drops a slice that overlaps another on its track without lying inside it. Such spans get further tracks."""

import numpy as np

from tracelens.model.intervals import Ints


def lanes(starts: Ints, ends: Ints, nested: bool) -> Ints:
    """A lane from 0 for spans sorted by start, longer first. Only `nested` ones may hold one another."""
    ends = np.maximum(ends, starts + 1)
    lane_of = np.zeros(len(starts), np.int64)
    clashes = _crosses(starts, ends) if nested else np.r_[ends[:-1] > starts[1:], False][: len(starts)]
    if not clashes.any():
        return lane_of
    # Only the stretches of overlapping spans that hold a clash are laid out one by one.
    stretch = np.cumsum(np.r_[True, starts[1:] >= np.maximum.accumulate(ends)[:-1]])
    rows = np.flatnonzero(np.isin(stretch, stretch[clashes]))
    stacks: list[list[int]] = []  # the ends of each lane's open spans
    for row, start, end in zip(rows, starts[rows].tolist(), ends[rows].tolist(), strict=True):
        for stack in stacks:
            while stack and stack[-1] <= start:
                stack.pop()
        fitting = (at for at, stack in enumerate(stacks) if not stack or (nested and end <= stack[-1]))
        lane = next(fitting, len(stacks))
        if lane == len(stacks):
            stacks.append([])
        stacks[lane].append(end)
        lane_of[row] = lane
    return lane_of


def _crosses(starts: Ints, ends: Ints) -> np.ndarray:
    """Where spans nest, as many others are open when each ends as when it starts."""
    rows = np.arange(len(starts))
    closing = np.lexsort((-rows, ends))
    open_at_start = rows - np.searchsorted(ends[closing], starts, "right")
    open_at_end = np.searchsorted(starts, ends, "left") - np.argsort(closing) - 1
    return np.asarray(open_at_start != open_at_end)
