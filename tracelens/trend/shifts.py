"""Where a series of measurements left its level, by more than its noise could.

A running median sets one-offs aside. The rest is cut into level and sloping pieces by least squares, with a price on
each cut, each slope and each value that is left between two pieces. The cheapest of all ways to cut it is taken.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import log, sqrt
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ShiftKind = Literal["step", "drift", "spike", "unconfirmed"]  # the last is at the end: it may yet be a step or a spike

LASTING = 3  # values at a new level
ENOUGH = 2 * LASTING
SHORTEST_DRIFT = 6  # values
SMALLEST = 0.02  # of the level: a smaller shift is not reported, however sure
LEAST_NOISE = 0.004  # of the level
SET_ASIDE, SHARP, SPIKE = 3, 3, 6  # times the noise
SMALLEST_SPIKE = 0.05  # of the level
MOST_CORRELATION = 0.6


class Shift(NamedTuple):
    kind: ShiftKind
    first: int  # the place of the first value that shows it
    last: int  # where a drift or a spike ends, and how far a step's new level holds
    before: float
    after: float


class _Piece(NamedTuple):
    first: int
    last: int
    start: float  # the fitted value at `first`
    end: float

    def at(self, place: int) -> float:
        return self.start + (self.end - self.start) * (place - self.first) / (self.last - self.first)

    def among(self, places: NDArray[np.intp]) -> list[int]:
        return [place for place in places.tolist() if self.first <= place <= self.last]


class Shifts(NamedTuple):
    shifts: list[Shift]  # in order
    noise: float  # the standard deviation of a value, as a share of the level
    resolution: float  # a smaller step could be missed; as a share of the level


def find_shifts(values: Sequence[float], least_noise: float = 0) -> Shifts | None:
    """None with too few values. They are positive, and `least_noise` is what is known of their error from elsewhere."""
    series = np.asarray(values, np.float64)
    if len(series) < ENOUGH or (level := float(np.median(series))) <= 0:
        return None
    noise = max(_scatter(series), least_noise, LEAST_NOISE * level)
    doubted = noise * (1 + ENOUGH / len(series))  # few values can agree by chance
    usual = _usual_places(series, SET_ASIDE * doubted)
    draft = _pieces(usual, series[usual], doubted)
    residuals = np.array([series[place] - piece.at(place) for piece in draft for place in piece.among(usual)])
    lasting_noise = doubted * _wander(residuals, noise)
    pieces = _pieces(usual, series[usual], lasting_noise)
    shifts = sorted(
        [*_lasting(series, pieces, doubted), *_one_offs(series, pieces, doubted)], key=lambda shift: shift.first
    )
    briefest_step = lasting_noise * sqrt((1 / LASTING + 1 / (len(series) - LASTING)) * _price(len(series)))
    briefest_step *= doubted / noise  # among few values, a step also swells the noise that it is judged by
    return Shifts(shifts, noise / level, max(briefest_step / level, SMALLEST) + noise / level)


def _scatter(series: Floats) -> float:
    """From the differences of neighbours, which a shift hardly touches."""
    differences = np.diff(series)
    sizes = np.abs(differences - np.median(differences))
    # The median size is safe from shifts but is itself noisy, so it only chooses the differences that count.
    ordinary = sizes[sizes <= 5 * np.median(sizes)]
    return sqrt(float(np.mean(ordinary**2)) / 2)


def _usual_places(series: Floats, tolerance: float) -> NDArray[np.intp]:
    """Those near the running median. Without the common slope, the ends of a drift are near it too."""
    level = series - np.median(np.diff(series)) * np.arange(len(series))
    medians = np.median(np.lib.stride_tricks.sliding_window_view(level, 2 * LASTING - 1), axis=1)
    distances = np.abs(level - np.pad(medians, LASTING - 1, "edge"))
    return np.flatnonzero(distances <= max(tolerance, np.sort(distances)[LASTING - 1]))


def _wander(residuals: Floats, noise: float) -> float:
    """How much less a mean of many values is worth where each value's noise carries over to the next."""
    carried = float(residuals[1:] @ residuals[:-1]) / max(float(residuals @ residuals), len(residuals) * noise**2)
    correlation = min(max(carried, 0), MOST_CORRELATION)
    return sqrt(1 + correlation) / (1 - correlation)


def _price(total: int) -> float:
    """Of a cut or a slope, in squared noise. It grows with the places at which chance could make one."""
    return 6 + 2 * log(total)


def _pieces(places: NDArray[np.intp], values: Floats, noise: float) -> list[_Piece]:
    total, level = len(values), float(np.median(values))
    x, y = places.astype(np.float64), (values - level) / noise
    sums = np.pad(np.cumsum([np.ones(total), x, y, x * x, x * y, y * y], axis=1), ((0, 0), (1, 0)))
    price = _price(total)
    costs = np.append(0.0, np.full(total, np.inf))  # of the best fit of the values before each place
    costs[1:LASTING] = price * np.arange(1, LASTING)
    endings: dict[int, tuple[int, _Piece]] = {}  # that fit's last piece and where it starts, unless it ends in a gap
    for stop in range(LASTING, total + 1):
        n, sx, sy, sxx, sxy, syy = sums[:, stop, None] - sums[:, : stop - LASTING + 1]
        covariance, variance = sxy - sx * sy / n, sxx - sx * sx / n
        saved = np.where(n >= SHORTEST_DRIFT, np.maximum(covariance**2 / variance - price, 0), 0)
        candidates = costs[: len(n)] + price + syy - sy * sy / n - saved
        start = int(np.argmin(candidates))
        if stop > LASTING and costs[stop - 1] + price < candidates[start]:
            costs[stop] = costs[stop - 1] + price
            continue
        slope = covariance[start] / variance[start] if saved[start] else 0.0
        ends = level + noise * (sy[start] / n[start] + slope * (x[[start, stop - 1]] - sx[start] / n[start]))
        costs[stop] = candidates[start]
        endings[stop] = start, _Piece(int(places[start]), int(places[stop - 1]), *ends.tolist())
    pieces, stop = [], total
    while stop:
        stop, piece = endings.get(stop, (stop - 1, None))
        pieces += [piece] if piece else []
    return pieces[::-1]


def _lasting(series: Floats, pieces: Sequence[_Piece], noise: float) -> Iterator[Shift]:
    """Small moves in one direction add up to one drift."""
    for (kind, _), run in groupby(_moves(series, pieces, noise), lambda move: (move[0].kind, move[1])):
        moves = [move for move, _ in run]
        whole = moves[0]._replace(last=moves[-1].last, after=moves[-1].after)
        yield from (shift for shift in (moves if kind == "step" else [whole]) if _is_notable(shift.before, shift.after))


def _moves(series: Floats, pieces: Sequence[_Piece], noise: float) -> Iterator[tuple[Shift, bool]]:
    """Each jump and each slope, and whether it belongs to a rise."""
    for previous, piece in zip([None, *pieces], pieces, strict=False):
        slope = piece.end - piece.start
        if previous:
            jump, slope_beside = piece.start - previous.end, slope or previous.end - previous.start
            if _is_notable(previous.end, piece.start) and (not slope_beside or abs(jump) > SHARP * noise):
                first = piece.first  # or a value just before it that is already on its way
                while first - 1 > previous.last and (series[first - 1] - previous.end) * np.sign(jump) > SHARP * noise:
                    first -= 1
                yield Shift("step", first, piece.last, previous.end, piece.start), jump > 0
            else:
                yield Shift("drift", piece.first, piece.first, previous.end, piece.start), (slope_beside or jump) > 0
        if slope:
            yield Shift("drift", piece.first, piece.last, piece.start, piece.end), slope > 0


def _is_notable(before: float, after: float) -> bool:
    return abs(after - before) >= SMALLEST * before


def _one_offs(series: Floats, pieces: Sequence[_Piece], noise: float) -> Iterator[Shift]:
    def expected(place: int) -> float:
        """Between two pieces, any value from the one's to the other's is expected."""
        earlier = next((piece for piece in reversed(pieces) if piece.first <= place), pieces[0])
        later = next((piece for piece in pieces if piece.last >= place), pieces[-1])
        return sorted([earlier.at(place), float(series[place]), later.at(place)])[1]

    def direction(place: int) -> float:
        excess = series[place] - (level := expected(place))
        return float(np.sign(excess)) if abs(excess) > max(SPIKE * noise, SMALLEST_SPIKE * level) else 0.0

    for sign, run in groupby(range(len(series)), direction):
        if sign:
            places = list(run)
            kind: ShiftKind = "unconfirmed" if places[-1] == len(series) - 1 else "spike"
            yield Shift(kind, places[0], places[-1], expected(places[0]), float(np.median(series[places])))
