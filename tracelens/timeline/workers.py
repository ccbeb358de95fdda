"""gloo's worker threads. Its spans name no process group, but each group has threads of its own."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

from tracelens.model.events import Header

CALLING_THREAD = -1  # the pool of sends and receives, which run on no worker
WIDEST_PAIR = 8  # thread ids; other processes take some of those between a group's two workers


def worker_pools(header: Header, carried: Iterable[tuple[int, Hashable]]) -> dict[int, int]:
    """The pool of each worker thread, numbered from 0. `carried` has each collective's thread, and its kind and size.

    A group starts its socket thread and then its workers, so their ids are nearer to each other than to any other's.
    """
    calls: dict[int, Counter[Hashable]] = defaultdict(Counter)
    for thread, call in carried:
        calls[thread][call] += 1
    threads = sorted(calls)
    if sum(group.communicates for group in header.groups) <= 1:
        return dict.fromkeys(threads, 0)
    widest = WIDEST_PAIR if _workers_come_in_pairs(calls) else 1
    leaders = {thread: thread for thread in threads}
    paired: set[int] = set()
    for first, second in sorted(pairwise(threads), key=lambda pair: pair[1] - pair[0]):
        if second - first == 1 or (second - first <= widest and not {first, second} & paired):
            leaders[second] = leaders[first]
            paired |= {first, second}
    numbers = {leader: number for number, leader in enumerate(dict.fromkeys(leaders.values()))}
    return {thread: numbers[leader] for thread, leader in leaders.items()}


def _workers_come_in_pairs(calls: dict[int, Counter[Hashable]]) -> bool:
    """Two workers take turns, so they carry the same calls. A job may also give each group a single one."""
    return any(
        second - first == 1 or (calls[first] & calls[second]).total() > max(calls[first].total(), 12) / 4
        for first, second in pairwise(sorted(calls))
    )
