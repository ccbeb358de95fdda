"""gloo's worker threads. Its spans name no process group, but each group has threads of its own."""

from collections.abc import Iterable
from itertools import pairwise

from tracelens.model.events import Header

CALLING_THREAD = -1  # the pool of sends and receives, which run on no worker
WIDEST_PAIR = 8  # thread ids; other processes take some of those between a group's two workers


def worker_pools(header: Header, workers: Iterable[int]) -> dict[int, int]:
    """The pool of each worker thread, numbered from 0.

    A group starts its socket thread and then its workers, so their ids are nearer to each other than to any other's.
    """
    threads = sorted(workers)
    communicating = [group for group in header.groups if group.communicates]
    if len(communicating) <= 1:
        return dict.fromkeys(threads, 0)
    leaders = {thread: thread for thread in threads}
    paired: set[int] = set()
    for first, second in sorted(pairwise(threads), key=lambda pair: pair[1] - pair[0]):
        if second - first == 1 or (second - first <= WIDEST_PAIR and not {first, second} & paired):
            leaders[second] = leaders[first]
            paired |= {first, second}
    numbers = {leader: number for number, leader in enumerate(dict.fromkeys(leaders.values()))}
    return {thread: numbers[leader] for thread, leader in leaders.items()}
