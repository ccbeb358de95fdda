"""The stages of a pipeline."""

import polars as pl

from tracelens.model.run import Run
from tracelens.model.terms import Traffic


def find_stages(run: Run, collectives: pl.DataFrame) -> dict[int, int]:
    """Each loaded rank's stage, from 0. Empty unless all of them are in a pipeline and their places are known."""
    handovers = collectives.filter(traffic=Traffic.PIPELINE.value)
    chains: dict[int, set[int]] = {}
    for rank, key, peer, peers in handovers.select("rank", "group", "peer", "peers").unique().rows():
        group = run.groups.get(key)
        # Sends on the group of all ranks tie together only those that exchange them.
        is_pipeline = group and (group.stated or group.size != run.world_size or len(run.ranks) < run.world_size)
        tied = {rank, peer, *(peers or ()), *(group.ranks if group and is_pipeline else ())} - {None}
        chain = tied.union(*(chains.get(member, ()) for member in tied))
        chains |= dict.fromkeys(chain, chain)
    if any(len(chains.get(rank, ())) < 2 for rank in run.ranks):
        return {}
    return {rank: sorted(chains[rank]).index(rank) for rank in run.ranks}
