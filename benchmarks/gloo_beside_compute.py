"""What do gloo and compute cost each other when they share cores? No trainer is involved. It needs a quiet machine.

Two ranks run a queue of collectives alone, a loop of matrix products alone, and both at once, in turns.

    python -m benchmarks.gloo_beside_compute --rates 1000 3000
"""

import argparse
import time
from collections.abc import Callable
from importlib import import_module
from itertools import pairwise
from statistics import fmean, linear_regression, median
from typing import NamedTuple

import torch
from torch import distributed

from fixtures.trainer.ranks import WORLD_SIZE, run_ranks
from tracelens.model.units import KIB, MIB

QUEUES = ((4 * KIB, 64), (256 * KIB, 32), (MIB, 12), (4 * MIB, 4))  # the payload, and how many are queued
ROUNDS = 15
ALONE_SECONDS = 0.04


class Costs(NamedTuple):
    """Seconds for each collective."""

    alone: float
    beside_compute: float
    compute_lost: float


def gather(whole: torch.Tensor, shard: torch.Tensor) -> distributed.Work:
    return distributed.all_gather_into_tensor(whole, shard, async_op=True)


def reduction(whole: torch.Tensor, shard: torch.Tensor) -> distributed.Work:
    """gloo scatters by reducing the whole buffer, and only that reduction can be asked whether it has ended."""
    return distributed.all_reduce(whole, async_op=True)


def compute_until(done: Callable[[], bool]) -> float:
    """The seconds that were lost to interruptions: what the products took beyond their median."""
    left, right, out = torch.ones(128, 128), torch.ones(128, 128), torch.empty(128, 128)
    ticks = [time.perf_counter()]
    while not done():
        torch.mm(left, right, out=out)
        ticks.append(time.perf_counter())
    products = [after - before for before, after in pairwise(ticks)]
    return sum(products) - len(products) * median(products or [0])


def one_round(issue: Callable[..., distributed.Work], payload: int, count: int) -> Costs:
    buffers = [(torch.ones(payload // 4), torch.ones(payload // 4 // WORLD_SIZE)) for _ in range(count)]
    distributed.barrier()
    start = time.perf_counter()
    for work in [issue(*pair) for pair in buffers]:
        work.wait()
    alone = time.perf_counter() - start
    distributed.barrier()
    until = time.perf_counter() + ALONE_SECONDS
    usual_loss = compute_until(lambda: time.perf_counter() > until) / ALONE_SECONDS
    distributed.barrier()
    start = time.perf_counter()
    works = [issue(*pair) for pair in buffers]
    lost = compute_until(works[-1].is_completed)
    both = time.perf_counter() - start
    return Costs(alone / count, both / count, (lost - usual_loss * both) / count)


def measure() -> dict[tuple[str, int], Costs]:
    cases = [(issue, payload, count) for issue in (gather, reduction) for payload, count in QUEUES]
    rounds = [[one_round(*case) for case in cases] for _ in range(ROUNDS)]
    return {
        (issue.__name__, payload): Costs(*map(median, zip(*same, strict=True)))
        for (issue, payload, _), same in zip(cases, zip(*rounds, strict=True), strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", nargs="+", type=float, default=(1000, 3000), help="in Mbit/s; 0 is loopback")
    parser.add_argument("--workers", type=int, default=1, help="gloo's worker threads; its own default is 2")
    options = parser.parse_args()
    print("| link, Mbit/s | collective | KiB | alone, ms | beside compute, ms | compute lost, ms |")
    print("|--:|---|--:|--:|--:|--:|")
    measured = []
    for rate in options.rates:
        for (kind, payload), costs in run_ranks(measure, rate, options.workers).items():
            measured.append((payload, costs))
            print(f"| {rate:g} | {kind} | {payload // KIB} | {' | '.join(f'{time * 1e3:.2f}' for time in costs)} |")
    per_byte, fixed = linear_regression(*zip(*((size, costs.compute_lost) for size, costs in measured), strict=True))
    print(f"\nCompute loses {fixed * 1e3:.2f} ms and {per_byte * 1e9:.2f} ns a byte to each collective.")
    for payload, _ in QUEUES:
        delay = fmean(costs.beside_compute - costs.alone for size, costs in measured if size == payload)
        print(f"One of {payload // KIB} KiB takes {delay * 1e3:.2f} ms longer beside compute.")


if __name__ == "__main__":
    # The ranks unpickle their job by its module's name, and their own `__main__` is another module.
    import_module("benchmarks.gloo_beside_compute").main()
