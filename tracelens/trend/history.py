"""All that is known of a job's recordings at one moment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

from tracelens.trend.changes import Change, memory_changes, step_changes, step_shifts
from tracelens.trend.late_ranks import LateRanks, find_late_ranks
from tracelens.trend.recording import Recording, Setup
from tracelens.trend.shifts import ENOUGH, SMALLEST

Verdict = Literal["slower", "faster", "recovered", "no change", "unconfirmed", "too few"]


class LeftOut(NamedTuple):
    path: Path
    iteration: int
    cause: str
    waiting: bool  # the job may still be writing it; else it is broken

    @property
    def label(self) -> str:
        return self.path.name


@dataclass(frozen=True)
class Series:
    """The recordings of one setup."""

    recordings: Sequence[Recording]
    changes: Sequence[Change]
    late_ranks: Sequence[LateRanks]
    step: float  # median ns
    # As shares of the step, and None with too few recordings:
    noise: float | None
    resolution: float | None  # a smaller lasting change could be missed

    @classmethod
    def of(cls, recordings: Sequence[Recording]) -> "Series":
        shifts, noise, resolution = step_shifts(recordings) or ([], None, None)
        changes = [*step_changes(recordings, shifts), *memory_changes(recordings)]
        step = median(recording.times.span for recording in recordings)
        return cls(recordings, changes, find_late_ranks(recordings), step, noise, resolution)

    @property
    def setup(self) -> Setup:
        return self.recordings[0].setup

    @property
    def lasting(self) -> list[Change]:
        """The steps and drifts of the step time."""
        return [change for change in self.changes if change.figure == "step" and change.lasts]

    @property
    def unconfirmed(self) -> Change | None:
        return next((each for each in self.changes if (each.figure, each.kind) == ("step", "unconfirmed")), None)

    @property
    def net_share(self) -> float:
        """By how much the last level is above the first."""
        return self.lasting[-1].after / self.lasting[0].before - 1 if self.lasting else 0.0

    @property
    def verdict(self) -> Verdict:
        if self.noise is None:
            return "too few"
        if not self.lasting:
            return "unconfirmed" if self.unconfirmed else "no change"
        if len(self.lasting) > 1 and abs(self.net_share) < max(SMALLEST, 2 * self.noise):
            return "unconfirmed" if self.unconfirmed else "recovered"
        return "slower" if self.net_share > 0 else "faster"


@dataclass(frozen=True)
class History:
    job: Path
    entries: Sequence[Recording | LeftOut]  # oldest first
    main: Series | None  # the latest setup with enough recordings, or else the one with the most
    others: Sequence[Series]  # not comparable with it

    @classmethod
    def of(cls, job: Path, entries: Sequence[Recording | LeftOut]) -> "History":
        by_setup = defaultdict(list)
        for entry in entries:
            if isinstance(entry, Recording):
                by_setup[entry.setup].append(entry)
        every = [Series.of(recordings) for recordings in by_setup.values()]
        main = max(
            every, key=lambda each: (min(len(each.recordings), ENOUGH), each.recordings[-1].iteration), default=None
        )
        return cls(job, entries, main, [series for series in every if series is not main])

    @property
    def recordings(self) -> list[Recording]:
        return [entry for entry in self.entries if isinstance(entry, Recording)]

    @property
    def left_out(self) -> list[LeftOut]:
        return [entry for entry in self.entries if isinstance(entry, LeftOut)]

    @property
    def series(self) -> list[Series]:
        return [self.main, *self.others] if self.main else []

    @property
    def changes(self) -> list[Change]:
        changes = (change for series in self.series for change in series.changes)
        return sorted(changes, key=lambda change: change.first.iteration)

    @property
    def verdict(self) -> Verdict:
        return self.main.verdict if self.main else "too few"

    def is_comparable(self, recording: Recording) -> bool:
        return self.main is not None and recording.setup == self.main.setup
