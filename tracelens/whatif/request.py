"""The edit that a user asks for, on the command line or in a notebook."""

import math
from collections.abc import Iterable
from typing import get_args

from tracelens.model.errors import TracelensError
from tracelens.whatif.edit import Edit, Wrap
from tracelens.whatif.scaled_mesh import Cluster

MOST_RANKS = 2**20


def requested_edit(
    *,
    bucket_mb: float | None = None,
    wrap: Wrap | None = None,
    reorder: bool | None = None,
    prefetch: int | None = None,
    exact: bool = False,
    keep_parameters: bool = False,
    reduce_last_only: bool = False,
    bf16_reduce: bool = False,
    shard_size: int | None = None,
    bandwidth_scale: float = 1.0,
    on_time: Iterable[int] = (),
) -> Edit:
    """The keywords are the flags of `tracelens predict`, and errors name them as flags."""
    for flag, value in (("bucket-mb", bucket_mb), ("prefetch", prefetch), ("bandwidth-scale", bandwidth_scale)):
        if value is not None and not 0 < value < math.inf:
            raise TracelensError(f"--{flag} must be a positive number, not {value}")
    if wrap not in (None, *get_args(Wrap)):
        raise TracelensError(f"--wrap must be module or auto, not {wrap!r}")
    if wrap and bucket_mb:
        raise TracelensError("--wrap and --bucket-mb both choose the buckets: give one")
    if prefetch and reorder is False:
        raise TracelensError("--prefetch reorders, so it cannot go with --no-reorder")
    if exact and (prefetch or reorder is False):
        raise TracelensError("--exact searches the order, so it cannot go with --prefetch or --no-reorder")
    return Edit(
        bucket_mb=bucket_mb and float(bucket_mb),  # so that 4 and 4.0 write the same snippet and plan
        wrap=wrap,
        search=("places" if bucket_mb or wrap else "members") if exact else None,
        reorder=reorder,
        prefetch=prefetch,
        keep_parameters=keep_parameters,
        reduce_last_only=reduce_last_only,
        shard_size=shard_size,
        bf16_reduce=bf16_reduce,
        bandwidth_scale=bandwidth_scale,
        on_time=tuple(sorted(set(on_time))),
    )


def requested_cluster(
    world_size: int | None, gpus_per_node: int | None = None, network_bandwidth: float | None = None
) -> Cluster | None:
    """None without a world size."""
    if world_size is None:
        if gpus_per_node is not None or network_bandwidth is not None:
            raise TracelensError(
                "--gpus-per-node and --network-bandwidth describe another cluster: give --world-size too"
            )
        return None
    for flag, number, least in (("world-size", world_size, 2), ("gpus-per-node", gpus_per_node, 1)):
        if number is not None and not (isinstance(number, int) and least <= number <= MOST_RANKS):
            raise TracelensError(f"--{flag} must be a whole number from {least} to {MOST_RANKS:,}, not {number}")
    if network_bandwidth is not None and not 1e-3 <= network_bandwidth <= 1e4:
        raise TracelensError(f"--network-bandwidth must be from 0.001 to 10,000 GB/s, not {network_bandwidth}")
    return Cluster(world_size, gpus_per_node, network_bandwidth)
