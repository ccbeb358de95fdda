import time
from itertools import count, islice

import pytest

from tracelens.model.threads import MOST_THREADS, on_threads


def test_results_keep_their_order_whichever_ends_first():
    def slow_at_first(number):
        time.sleep(0.02 * (number == 0))
        return number * number

    assert list(on_threads(slow_at_first, range(6))) == [0, 1, 4, 9, 16, 25]


def test_it_runs_only_a_few_items_ahead():
    numbers = count()
    assert list(islice(on_threads(str, numbers), 2)) == ["0", "1"]
    assert next(numbers) <= 2 + MOST_THREADS


def test_an_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(on_threads(lambda number: 1 / number, [2, 1, 0, 4]))
