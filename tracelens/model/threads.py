"""Work that spends its time in numpy, polars or zstd, on a few threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from tracelens.interpreters import cores

MOST_THREADS = 4  # the Python between those calls runs on one at a time
Item = TypeVar("Item")
Result = TypeVar("Result")


def on_threads(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`. It runs only a few items ahead, so that stopping is quick and memory stays bounded."""
    count, waiting = min(cores(), MOST_THREADS), iter(items)
    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(work, item) for item in islice(waiting, count)]
        while running:
            running += [pool.submit(work, item) for item in islice(waiting, 1)]
            yield running.pop(0).result()
