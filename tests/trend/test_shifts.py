"""Seeded series with a planted shape, on a level of 100."""

from collections import Counter

import numpy as np
import pytest

from tracelens.trend.shifts import find_shifts

LASTING = {"step", "drift"}


def shapes(values, least_noise=0):
    return [shift[:3] for shift in find_shifts(values, least_noise).shifts]


def noisy(signal, trials, deviation=2):
    return 100 + np.asarray(signal) + deviation * np.random.default_rng(7).normal(size=(trials, len(signal)))


def wandering(random, length):
    """Half of each value's noise carries over to the next."""
    values = random.normal(size=length + 20) * 0.75**0.5
    for at in range(1, len(values)):
        values[at] += values[at - 1] / 2
    return values[20:]


@pytest.mark.parametrize(
    ("noise", "most"),
    [
        (lambda random, length: random.normal(size=length), 0.03),
        (lambda random, length: random.standard_t(3, length), 0.03),
        (lambda random, length: random.exponential(size=length), 0.03),
        (wandering, 0.12),
    ],
    ids=["normal", "heavy tails", "only slower", "wandering"],
)
def test_noise_is_seldom_taken_for_a_lasting_change(noise, most):
    random = np.random.default_rng(1)
    lengths = [6, 8, 12, 20, 40] * 40
    alarms = [LASTING & {kind for kind, *_ in shapes(100 + 3 * noise(random, length))} for length in lengths]
    assert sum(map(bool, alarms)) <= most * len(lengths)


@pytest.mark.parametrize(
    ("signal", "expected"),
    [
        ([0] * 12 + [20] * 8, [("step", 12)]),
        ([20] * 5 + [0] * 15, [("step", 5)]),
        ([0] * 8 + [30] * 6 + [0] * 8, [("step", 8), ("step", 14)]),
        ([0] * 9 + [40] + [0] * 10, [("spike", 9)]),
        ([0] * 9 + [40, 40] + [0] * 9, [("spike", 9)]),
        ([40] + [0] * 19, [("spike", 0)]),
        ([0] * 18 + [40, 40], [("unconfirmed", 18)]),
        ([0] * 4 + [60] + [0] * 9 + [20] * 10, [("spike", 4), ("step", 14)]),
    ],
)
def test_a_planted_shape_is_named_and_placed(signal, expected):
    answers = [[shift[:2] for shift in shapes(values)] for values in noisy(signal, 30)]
    assert answers.count(expected) >= 26


@pytest.mark.parametrize("signal", [np.linspace(0, 20, 20), [0] * 15 + list(np.linspace(0, 30, 15))])
def test_a_drift_is_not_cut_into_steps(signal):
    answers = Counter(tuple(kind for kind, *_ in shapes(values)) for values in noisy(signal, 30))
    assert answers[("drift",)] >= 26


def test_a_value_half_way_up_a_step_is_where_it_began():
    values = [22.1, 22.2, 31.1, 22.1, 22.2, 22.1, 22.2, 28.4, 37.4, 37.3, 37.3, 37.3]
    spike, step = find_shifts(values).shifts
    assert (spike[:3], step[:3]) == (("spike", 2, 2), ("step", 7, 11))
    assert (step.before, step.after) == pytest.approx((22.15, 37.3), abs=0.1)


def test_small_steps_add_up_and_a_tiny_one_is_not_reported():
    assert [kind for kind, *_ in shapes(np.repeat([100, 101.5, 103, 104.5], 20))] == ["drift"]
    assert shapes([100] * 20 + [101] * 20) == shapes([100] * 6) == []


def test_the_noise_within_recordings_counts_too():
    values = [100] * 5 + [105] * 5
    assert (shapes(values), shapes(values, least_noise=5)) == ([("step", 5, 9)], [])


def test_five_values_are_too_few():
    assert find_shifts([100, 100, 200, 200, 200]) is None


@pytest.mark.parametrize("length", [8, 30])
def test_a_step_as_large_as_the_resolution_is_mostly_seen(length):
    stated = np.median([find_shifts(values).resolution for values in noisy([0] * length, 20)])
    signal = [0] * (length // 2) + [100 * stated] * (length // 2)
    assert sum(bool(LASTING & {kind for kind, *_ in shapes(values)}) for values in noisy(signal, 40)) >= 30


def test_any_positive_series_gets_an_answer():
    random = np.random.default_rng(3)
    for length in list(range(6, 16)) * 10:
        values = random.choice([1, 2, 1e3, 1e6, 1e9], length) * random.choice([1, 1.01], length)
        for shift in find_shifts(values).shifts:
            assert 0 <= shift.first <= shift.last < length and shift.before > 0
