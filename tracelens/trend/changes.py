"""What changed among comparable recordings, and what changed with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt
from statistics import median, stdev
from typing import Literal

from tracelens.trend.recording import Recording
from tracelens.trend.shifts import LASTING, Shift, ShiftKind, Shifts, find_shifts

PARTS = ("compute", "exposed_comm", "exposed_copy", "idle")
NEARBY = 5  # recordings on each side of a change, whose medians say what changed with it
NOTABLE_BANDWIDTH = 0.1  # of what it was

Figure = Literal["step", "memory"]


@dataclass(frozen=True)
class Change:
    figure: Figure  # a typical step's ns, or the peak's allocated bytes
    kind: ShiftKind
    first: Recording
    last: Recording
    before: float
    after: float
    # For a change of the step:
    parts: tuple[tuple[str, float, float], ...] = ()  # each before and after; first the one that moved most with it
    bandwidth: tuple[float, float] | None = None  # before and after, where it moved against the step
    newly_late: tuple[int, ...] = ()

    @property
    def lasts(self) -> bool:
        return self.kind in ("step", "drift")

    @property
    def share(self) -> float:
        return self.after / self.before - 1


def step_shifts(recordings: Sequence[Recording]) -> Shifts | None:
    return find_shifts([recording.times.span for recording in recordings], _error_within(recordings))


def step_changes(recordings: Sequence[Recording], shifts: Sequence[Shift]) -> list[Change]:
    return [_of_step(recordings, shift, shifts) for shift in shifts]


def memory_changes(recordings: Sequence[Recording]) -> list[Change]:
    measured = [recording for recording in recordings if recording.peak_allocated]
    peaks = find_shifts([recording.peak_allocated or 0 for recording in measured])
    return [
        Change("memory", kind, measured[first], measured[last], before, after)
        for kind, first, last, before, after in (peaks.shifts if peaks else ())
    ]


def _error_within(recordings: Sequence[Recording]) -> float:
    """How far the scatter of its own steps alone moves a usual recording's typical step."""
    errors = [stdev(samples) / sqrt(len(samples)) for each in recordings if len(samples := each.samples) > 1]
    return median(errors or [0])


def _of_step(recordings: Sequence[Recording], shift: Shift, shifts: Sequence[Shift]) -> Change:
    before, after = ([recordings[place] for place in side] for side in _sides(shift, shifts, len(recordings)))
    direction = 1 if shift.after > shift.before else -1
    parts = [(part, _median_time(before, part), _median_time(after, part)) for part in PARTS]
    return Change(
        "step",
        shift.kind,
        recordings[shift.first],
        recordings[shift.last],
        shift.before,
        shift.after,
        tuple(sorted(parts, key=lambda part: (part[1] - part[2]) * direction)),
        _bandwidth(before, after, direction),
        tuple(sorted(_mostly_late(after) - _mostly_late(before))) if direction > 0 else (),
    )


def _sides(shift: Shift, shifts: Sequence[Shift], total: int) -> tuple[Sequence[int], Sequence[int]]:
    """The places that stand for the time before a shift, and for the shift itself."""
    within = range(shift.first, shift.last + 1)
    if shift.kind == "drift":
        return within[:LASTING], within[-LASTING:]
    began = max((other.first for other in shifts if other.kind == "step" and other.first < shift.first), default=0)
    return range(began, shift.first)[-NEARBY:] or range(within.stop, total)[:NEARBY], within[:NEARBY]


def _median_time(recordings: Sequence[Recording], part: str) -> float:
    return float(median(getattr(recording.times, part) for recording in recordings))


def _bandwidth(before: Sequence[Recording], after: Sequence[Recording], direction: int) -> tuple[float, float] | None:
    """A bound includes waiting for peers, so it says nothing of the link."""
    was, now = ([each.bus.bandwidth for each in side if each.bus and not each.bus.is_bound] for side in (before, after))
    if not (was and now):
        return None
    moved = (median(was) - median(now)) * direction
    scatter = median(abs(rate - median(was)) for rate in was)
    return (median(was), median(now)) if moved >= max(NOTABLE_BANDWIDTH * median(was), 5 * scatter) else None


def _mostly_late(recordings: Sequence[Recording]) -> set[int]:
    late = [rank for recording in recordings for rank in recording.late_ranks]
    return {rank for rank in set(late) if late.count(rank) > len(recordings) / 2}
