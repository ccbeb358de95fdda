"""Timing each process group over a range of sizes."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from tracelens.model.terms import Kind
from tracelens.model.units import KIB, MIB

SIZES = [4 * KIB * 4**power for power in range(9)]  # up to 256 MiB
REPEATS = 3
LONG_ENOUGH = 0.1  # seconds; a collective this long shows the link's rate, so no larger one is tried
FREE_SHARE = 0.25  # of the device's free memory


def time_groups() -> list[dict[str, Any]]:
    """Every rank must call this at the same point. Groups with the same ranks are timed once."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    groups: dict[tuple[int, ...], Any] = {}
    for group in distributed.distributed_c10d._world.pg_map:  # in the order of their making, which all ranks share
        if group.size() > 1 and "fake" not in distributed.get_backend_config(group):
            groups.setdefault(tuple(distributed.get_process_group_ranks(group)), group)
    return [
        {"group_size": len(ranks), "stride": ranks[1] - ranks[0], **sample}
        for ranks, group in groups.items()
        for sample in _time_group(group)
    ]


def _time_group(group: Any) -> list[dict[str, Any]]:
    on_device = torch.accelerator.is_available() and distributed.get_backend(group) != "gloo"
    device = torch.accelerator.current_accelerator() if on_device else "cpu"

    def least_of_ranks(values: list[float]) -> list[float]:
        agreed = torch.tensor(values, dtype=torch.float32, device=device)
        distributed.all_reduce(agreed, distributed.ReduceOp.MIN, group)
        return list(agreed.tolist())

    (room,) = least_of_ranks([FREE_SHARE * torch.accelerator.get_memory_info()[0] if on_device else 256 * MIB])
    samples = []
    for size in (size for size in SIZES if size <= room):
        shard = torch.zeros(max(size // 4 // group.size(), 1), device=device)
        whole = shard.repeat(group.size())
        calls = {
            Kind.ALL_GATHER: (distributed.all_gather_into_tensor, whole, shard),
            Kind.REDUCE_SCATTER: (distributed.reduce_scatter_tensor, shard, whole),
            Kind.ALL_REDUCE: (distributed.all_reduce, whole),
        }
        for kind, (collective, *tensors) in calls.items():
            # The first call sets up buffers. The last rank to arrive waits for nobody, so its time is the transfer.
            seconds = least_of_ranks([_seconds(collective, tensors, group, on_device) for _ in range(REPEATS + 1)][1:])
            samples.append({"kind": kind.value, "payload": whole.nbytes, "times_us": [1e6 * one for one in seconds]})
        if min(seconds) > LONG_ENOUGH:
            break
    return samples


def _seconds(collective: Callable[..., object], tensors: list[Any], group: Any, on_device: bool) -> float:
    if not on_device:
        start = time.perf_counter()
        collective(*tensors, group=group)
        return time.perf_counter() - start
    began, ended = torch.Event(enable_timing=True), torch.Event(enable_timing=True)
    began.record()
    collective(*tensors, group=group)
    ended.record()
    ended.synchronize()
    return float(began.elapsed_time(ended)) / 1000
