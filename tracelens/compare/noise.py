"""How large a difference in step time the steps' own scatter could make."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

ENOUGH_SAMPLES = 3
TRIMMED = 0.2  # at each end, so that from five samples on one pause cannot hide a regression
PAUSE_SHARE, PAUSE_SCATTERS = 0.1, 5  # a pause exceeds the median by this share, and by this many of the others' range

# Student's t for a two-sided 95% interval, by degrees of freedom.
_T95 = {
    1e9: 1.96,
    30: 2.042,
    15: 2.131,
    10: 2.228,
    7: 2.365,
    5: 2.571,
    4: 2.776,
    3: 3.182,
    2: 4.303,
    1.5: 6.017,
    1: 12.71,
}


@dataclass(frozen=True)
class Noise:
    """Times are ns a step. A sample is one step, or the mean of one whole cycle of steps."""

    samples_a: tuple[float, ...]
    samples_b: tuple[float, ...]
    pauses: tuple[tuple[float, ...], tuple[float, ...]]  # the samples of A and of B that are too slow to be scatter
    margin: float | None  # a difference up to this is noise; None with too few samples to measure any

    @property
    def too_few(self) -> bool:
        return min(len(self.samples_a), len(self.samples_b)) < ENOUGH_SAMPLES

    def covers(self, difference: float) -> bool:
        """False where no spread was measured."""
        return self.margin is not None and abs(difference) <= self.margin


def measure_noise(a: Sequence[float], b: Sequence[float]) -> Noise:
    (steady_a, pauses_a), (steady_b, pauses_b) = _without_pauses(a), _without_pauses(b)
    return Noise(tuple(a), tuple(b), (pauses_a, pauses_b), _margin(steady_a, steady_b))


def _without_pauses(samples: Sequence[float]) -> tuple[list[float], tuple[float, ...]]:
    """A few slow steps do not move the median that is compared, if the other steps agree."""
    most = sorted(samples)[: len(samples) // 2 + 1]
    limit = most[-1] + max(PAUSE_SHARE * most[-1], PAUSE_SCATTERS * (most[-1] - most[0]))
    return [time for time in samples if time <= limit], tuple(time for time in samples if time > limit)


def _margin(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Yuen's 95% interval for the difference, and at least one standard deviation of the steps."""
    if len(a) + len(b) <= ENOUGH_SAMPLES:
        return None
    sides = [_scatter(samples) for samples in (a, b) if len(samples) > 1]
    errors = [variance / count for variance, count in sides]
    if len(sides) == 1:  # a lone step is taken to scatter as the other run's do
        error, freedom = errors[0] + sides[0][0], sides[0][1] - 1.0
    else:
        error = sum(errors)
        doubt = sum(part**2 / (count - 1) for part, (_, count) in zip(errors, sides, strict=True))
        freedom = error**2 / doubt if doubt else 1.0
    t = float(np.interp(1 / freedom, [1 / degrees for degrees in _T95], list(_T95.values())))
    spread = sqrt(sum(variance for variance, _ in sides) / len(sides))
    # On a few samples the t interval can be far wider than anything that was seen, and would excuse a real regression.
    widest = (max(a) - min(a) + max(b) - min(b)) * (1 if min(len(a), len(b)) >= ENOUGH_SAMPLES else 3)
    return min(max(t * sqrt(error), spread), widest)


def _scatter(samples: Sequence[float]) -> tuple[float, int]:
    """The winsorized variance, and the samples that trimming keeps."""
    ordered = np.sort(samples)
    cut = int(TRIMMED * len(ordered))
    untrimmed = len(ordered) - 2 * cut
    clipped = np.clip(ordered, ordered[cut], ordered[-1 - cut])
    return float(((clipped - clipped.mean()) ** 2).sum()) / (untrimmed - 1), untrimmed
