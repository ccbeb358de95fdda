"""Edits that change how many bytes move, or how fast. Each also gives the bytes that it keeps in memory."""

from dataclasses import replace

from msgspec import structs

from tracelens.analysis.link_prior import bus_factor
from tracelens.model.terms import Kind, Phase, Traffic
from tracelens.timeline.tensors import WIDTHS
from tracelens.whatif.costs import Costs, Replicas
from tracelens.whatif.edit import Edit, Inapplicable
from tracelens.whatif.step_graph import StepGraph, Transfer

STATE_BYTES = 16  # a parameter: fp32 weight, gradient and two Adam moments


def with_fewer_bytes(graph: StepGraph, edit: Edit, costs: Costs) -> tuple[StepGraph, int]:
    """These come before any schedule, as in PyTorch: it casts first, and packs afterwards."""
    kept = 0
    if edit.keep_parameters:
        regathers = [t for t in graph.transfers if t.operation == "gather" and t.phase is Phase.BACKWARD]
        graph, kept = _without(graph, regathers, "no parameters are gathered again in backward")
    if edit.reduce_last_only:
        last = max((transfer.micro_batch for transfer in _gradients(graph)), default=0)
        early = [transfer for transfer in _gradients(graph) if transfer.micro_batch < last]
        graph, size = _without(graph, early, "no gradients are reduced before the last micro-batch")
        kept += size if any(transfer.kind is Kind.REDUCE_SCATTER for transfer in early) else 0
    if edit.bf16_reduce:
        wide = {transfer for transfer in _gradients(graph) if transfer.dtype == "fp32"}
        if not wide:
            raise Inapplicable("no gradients are reduced in fp32")
        graph = replace(graph, transfers=[_halved(t, costs) if t in wide else t for t in graph.transfers])
    return graph, kept


def with_other_links(graph: StepGraph, edit: Edit, costs: Costs) -> tuple[StepGraph, int]:
    kept = 0
    if costs.replicas:
        graph = _with_replicas(graph, costs.replicas, costs)
    if edit.shard_size is not None:
        graph, kept = _hybrid(graph, edit.shard_size, costs)
    if edit.bandwidth_scale != 1:
        if sum(transfer.payload is None for transfer in graph.transfers) > len(graph.transfers) / 2:
            raise Inapplicable(
                "most collectives have no size, so latency cannot be told from bandwidth. "
                "Record with record_shapes=True"
            )
        saved = 1 - 1 / edit.bandwidth_scale
        quicker = [structs.replace(t, duration=t.duration - _moving_time(t, costs) * saved) for t in graph.transfers]
        graph = replace(graph, transfers=quicker)
    return graph, kept


def _gradients(graph: StepGraph) -> list[Transfer]:
    return [transfer for transfer in graph.transfers if transfer.operation not in (None, "gather")]


def _without(graph: StepGraph, gone: list[Transfer], otherwise: str) -> tuple[StepGraph, int]:
    if not gone:
        raise Inapplicable(otherwise)
    once = (t.size for t in gone if t.micro_batch == gone[0].micro_batch and t.operation != "replica_reduction")
    return graph.swapped(gone), sum(once)


def _explained(transfer: Transfer, costs: Costs) -> float:
    return transfer.duration - costs.hidden_wait(transfer)


def _moving_time(transfer: Transfer, costs: Costs) -> float:
    """The part of a transfer that more bandwidth would shorten."""
    fit = costs.fit(transfer)
    if not fit or not fit.beta or not transfer.size:
        return 0.0
    return _explained(transfer, costs) * fit.beta * transfer.size / (fit.alpha + fit.beta * transfer.size)


def _halved(transfer: Transfer, costs: Costs) -> Transfer:
    fit, half = costs.fit(transfer), transfer.size // 2
    saved = _explained(transfer, costs) * (1 - fit.time(half) / fit.time(transfer.size)) if fit else 0
    members = tuple(size // 2 for size in transfer.members)
    return structs.replace(transfer, duration=transfer.duration - saved, payload=half, members=members, dtype="bf16")


def _hybrid(graph: StepGraph, shards: int, costs: Costs) -> tuple[StepGraph, int]:
    """Gather and scatter within `shards` ranks, then all-reduce each shard between the replicas."""
    sharded = [t for t in graph.transfers if t.operation and t.traffic is Traffic.FSDP]
    scatters = [transfer for transfer in sharded if transfer.kind is Kind.REDUCE_SCATTER]
    fit = costs.fit(scatters[0]) if scatters else None
    if not fit or not fit.bus_bandwidth:
        raise Inapplicable("no FSDP group of known size and bandwidth was found")
    ranks, measured = scatters[0].ranks, fit.bus_bandwidth
    if not 1 < shards < ranks or ranks % shards:
        raise Inapplicable(f"groups of {shards} do not split the FSDP group of {ranks} ranks")
    in_node = costs.backend.node_bandwidth if shards <= (costs.analysis.topology.ranks_per_node or 0) < ranks else None
    inner = max(costs.pick(in_node), measured) if in_node else measured
    # Every rank of a node reduces its own shard at once, and they share the node's network.
    outer = measured / shards if in_node else measured
    latency = fit.alpha * min(2 * (ranks // shards - 1) / (ranks - 1), 1)  # a ring's grows with its hops
    changed, transfers = set(sharded), []
    for transfer in graph.transfers:
        if transfer not in changed:
            transfers.append(transfer)
            continue
        within = transfer.size * (bus_factor(transfer.kind, shards) or 1) / inner
        duration = transfer.duration - _moving_time(transfer, costs) + within
        transfers.append(structs.replace(transfer, duration=duration, link="node" if in_node else transfer.link))
        if transfer.kind is Kind.REDUCE_SCATTER:
            across = transfer.size / shards * (bus_factor(Kind.ALL_REDUCE, ranks // shards) or 1) / outer
            replica = _replica_reduction(graph, transfer, shards)
            transfers.append(structs.replace(replica, duration=latency + across, demand=across / (latency + across)))
    once = [transfer for transfer in scatters if transfer.micro_batch == scatters[0].micro_batch]
    parameters = sum(transfer.size // WIDTHS.get(transfer.dtype or "", 4) for transfer in once)
    return replace(graph, transfers=transfers), int(STATE_BYTES * parameters * (1 / shards - 1 / ranks))


def _with_replicas(graph: StepGraph, replicas: Replicas, costs: Costs) -> StepGraph:
    transfers = []
    for transfer in graph.transfers:
        transfers.append(transfer)
        if transfer.operation and transfer.traffic is Traffic.FSDP and transfer.kind is Kind.REDUCE_SCATTER:
            replica = _replica_reduction(graph, transfer, transfer.ranks)
            replica.axis, replica.ranks, replica.link = replicas
            replica.duration = costs.time(replica, replica.size, queued=True)
            replica.demand = min(costs.bytes_time(replica, replica.size) / max(replica.duration, 1), 1)
            transfers.append(replica)
    return replace(graph, transfers=transfers)


def _replica_reduction(graph: StepGraph, scatter: Transfer, shards: int) -> Transfer:
    """The all-reduce of a scatter's result, which is awaited when backward ends. Its time is still to be set."""
    awaited = scatter.wait or scatter.issue
    _, phase_end = graph.phases.get((Phase.BACKWARD, scatter.micro_batch), (awaited, awaited))
    return structs.replace(
        scatter,
        key=("replicas", scatter.key),
        row=None,
        channel="replicas",
        needs=(scatter.key,),
        kind=Kind.ALL_REDUCE,
        operation="replica_reduction",
        traffic=Traffic.HSDP,
        payload=scatter.size // shards,
        issue=scatter.issue.shifted(1e-9),
        wait=max(phase_end, awaited).shifted(0.9),
        issue_cost=0,
        wait_cost=0,
        lead_in=0,
    )
