"""Edits that change how many bytes move, or how fast. Each also gives the bytes that it keeps in memory."""

from dataclasses import replace

from tracelens.analysis.link_prior import bus_factor, default_latency
from tracelens.model.terms import REDUCTIONS, Kind, Phase, Traffic
from tracelens.timeline.tensors import WIDTHS
from tracelens.whatif.assumptions import Assumptions
from tracelens.whatif.edit import Edit, Inapplicable
from tracelens.whatif.program import Program, Transfer
from tracelens.whatif.schedule import with_transfers

STATE_BYTES = 16  # a parameter: fp32 weight, gradient and two Adam moments


def edit_traffic(program: Program, edit: Edit, given: Assumptions) -> tuple[Program, int]:
    kept = 0
    if edit.keep_parameters:
        regathers = [own for own in _parameters(program, Kind.ALL_GATHER) if own.phase is Phase.BACKWARD]
        program, size = _without(program, regathers, "no parameters are gathered again in backward")
        kept += size
    if edit.reduce_last_only:
        last = max((own.micro_batch for own in program.transfers), default=0)
        early = [own for own in _gradients(program) if own.micro_batch < last]
        program, size = _without(program, early, "no gradients are reduced before the last micro-batch")
        kept += size if any(own.kind is Kind.REDUCE_SCATTER for own in early) else 0
    if edit.bf16_reduce:
        wide = {own.key for own in _gradients(program) if own.dtype == "fp32"}
        if not wide:
            raise Inapplicable("no gradients are reduced in fp32")
        halved = [
            replace(_quicker(own, 2, given), payload=(own.payload or 0) // 2) if own.key in wide else own
            for own in program.transfers
        ]
        program = replace(program, transfers=halved)
    if edit.shard_size is not None:
        program, size = _hybrid(program, edit.shard_size, given)
        kept += size
    if edit.bandwidth_scale != 1:
        if sum(own.payload is None for own in program.transfers) > len(program.transfers) / 2:
            raise Inapplicable("most collectives have no size, so latency cannot be told from bandwidth")
        program = replace(program, transfers=[_quicker(own, edit.bandwidth_scale, given) for own in program.transfers])
    return program, kept


def _parameters(program: Program, kind: Kind) -> list[Transfer]:
    return [own for own in program.transfers if own.carries_parameters and own.kind is kind]


def _gradients(program: Program) -> list[Transfer]:
    return [
        own
        for own in program.transfers
        if own.kind in REDUCTIONS and (own.carries_parameters or own.traffic is Traffic.HSDP)
    ]


def _without(program: Program, gone: list[Transfer], otherwise: str) -> tuple[Program, int]:
    if not gone:
        raise Inapplicable(otherwise)
    keys = {own.key for own in gone}
    size = sum(own.payload or 0 for own in gone if own.micro_batch == gone[0].micro_batch)
    return with_transfers(program, [own for own in program.transfers if own.key not in keys], gone), size


def _moving_time(transfer: Transfer, given: Assumptions) -> float:
    """The part of a transfer that more bandwidth would shorten."""
    alpha, beta = given.links.get((transfer.axis, transfer.kind), (0.0, None))
    moving = (beta or 0) * (transfer.payload or 0)
    if not moving:
        return 0.0
    # What exceeds the model may be waiting for ranks that are not simulated.
    explained = transfer.duration if transfer.complete else min(transfer.duration, alpha + moving)
    return explained * moving / (alpha + moving)


def _quicker(transfer: Transfer, factor: float, given: Assumptions) -> Transfer:
    return replace(transfer, duration=transfer.duration - _moving_time(transfer, given) * (1 - 1 / factor))


def _hybrid(program: Program, shards: int, given: Assumptions) -> tuple[Program, int]:
    """Gather and scatter within `shards` ranks, then all-reduce each shard between the replicas."""
    gathers, scatters = _parameters(program, Kind.ALL_GATHER), _parameters(program, Kind.REDUCE_SCATTER)
    ranks = given.sizes.get(scatters[0].axis) if scatters else None
    if not ranks:
        raise Inapplicable("no FSDP group of known size was found")
    if not 1 < shards < ranks or ranks % shards:
        raise Inapplicable(f"groups of {shards} do not split the FSDP group of {ranks} ranks")
    alpha, beta = given.link(scatters[0].axis, Kind.REDUCE_SCATTER)
    measured = (bus_factor(Kind.REDUCE_SCATTER, ranks) or 1) / beta
    leaves_network = shards <= (given.ranks_per_node or 0) < ranks and not given.on_cpu
    inner = max(given.node_bandwidth, measured) if leaves_network else measured
    # Every rank of a node reduces its own shard at once, and they share the node's network.
    outer = measured / shards if leaves_network else measured
    sharded, transfers = {own.key for own in gathers + scatters}, []
    for own in program.transfers:
        if own.key not in sharded:
            transfers.append(own)
            continue
        payload = own.payload or 0
        within = payload * (bus_factor(own.kind, shards) or 1) / inner
        transfers.append(replace(own, duration=own.duration - _moving_time(own, given) + within))
        if own.kind is Kind.REDUCE_SCATTER:
            across = payload / shards * (bus_factor(Kind.ALL_REDUCE, ranks // shards) or 1) / outer
            phase_end = program.phases[Phase.BACKWARD, own.micro_batch][1]
            transfers.append(
                replace(
                    own,
                    key=("replicas", own.key),
                    row=None,
                    channel="replicas" if leaves_network else own.channel,
                    kind=Kind.ALL_REDUCE,
                    traffic=Traffic.HSDP,
                    payload=payload // shards,
                    issue=own.issue.shifted(1e-9),
                    wait=max(phase_end, own.wait or own.issue).shifted(0.9),
                    start_delay=within if leaves_network else 0,
                    duration=min(alpha, default_latency(Kind.ALL_REDUCE, ranks // shards, given.on_cpu)) + across,
                    before=0,
                    after=0,
                )
            )
    once = [own for own in scatters if own.micro_batch == scatters[0].micro_batch]
    parameters = sum((own.payload or 0) // WIDTHS.get(own.dtype or "", 4) for own in once)
    return replace(program, transfers=transfers), int(STATE_BYTES * parameters * (1 / shards - 1 / ranks))
