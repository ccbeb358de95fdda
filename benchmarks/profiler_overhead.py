"""What does the profiler add to one collective on a CPU? No trainer is involved. It needs a quiet machine.

Two ranks run matrix products with and without small collectives between them, profiled and not, in turns.

    python -m benchmarks.profiler_overhead
"""

import time
from importlib import import_module
from statistics import median

import torch
from torch import distributed
from torch.profiler import ProfilerActivity, profile

from fixtures.trainer.ranks import WORLD_SIZE, run_ranks

PAIRS, ROUNDS, ELEMENTS, LINK_MBIT = 20, 25, 32 * 1024, 1000


def seconds_a_product(with_collectives: bool) -> float:
    ops, group = torch.ops._c10d_functional, distributed.group.WORLD.group_name
    matrix, whole, shard = torch.ones(384, 384), torch.ones(ELEMENTS), torch.ones(ELEMENTS // WORLD_SIZE)
    distributed.barrier()
    start = time.perf_counter()
    for _ in range(PAIRS):
        torch.mm(matrix, matrix)
        if with_collectives:
            ops.wait_tensor(ops.all_gather_into_tensor(shard, WORLD_SIZE, group))
        torch.mm(matrix, matrix)
        if with_collectives:
            ops.wait_tensor(ops.reduce_scatter_tensor(whole, "sum", WORLD_SIZE, group))
    return (time.perf_counter() - start) / (2 * PAIRS)


def added(with_collectives: bool) -> float:
    plain = seconds_a_product(with_collectives)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True):
        return seconds_a_product(with_collectives) - plain


def measure() -> float:
    return median(added(True) - added(False) for _ in range(ROUNDS))


if __name__ == "__main__":
    # The ranks unpickle their job by its module's name, and their own `__main__` is another module.
    seconds = run_ranks(import_module("benchmarks.profiler_overhead").measure, LINK_MBIT)
    print(f"The profiler adds {seconds * 1e3:.2f} ms to each collective.")
