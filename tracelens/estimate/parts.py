"""The part of the model that one GPU of a pipeline stage holds."""

from dataclasses import dataclass

from tracelens.estimate.setup import Setup
from tracelens.model.units import count


@dataclass(frozen=True)
class Part:
    layers: int
    expert_layers: int  # the last ones
    frozen_layers: int  # the first ones
    in_flight: float  # micro-batches whose activations are kept at once; interleaving keeps parts of them
    has_embedding: bool
    has_head: bool

    @property
    def description(self) -> str:
        layers = count(self.layers - self.frozen_layers, "layer")
        return layers if self.in_flight == 1 else f"{layers} × {self.in_flight:.3g} micro-batches"


def end_parts(setup: Setup) -> list[Part]:
    """The first stage and, in a pipeline, the last. No stage between them needs more than the first is given."""
    model = setup.model
    layers = -(-model.layers // setup.pp)
    expert_layers = -(-layers * model.expert_layers // model.layers)
    frozen_layers = max(setup.frozen_layers - (model.layers - layers), 0)
    if setup.pp == 1:
        return [Part(layers, expert_layers, frozen_layers, 1, True, True)]
    return [
        Part(layers, expert_layers, frozen_layers, in_flight(setup, rank), rank == 0, rank > 0)
        for rank in (0, setup.pp - 1)
    ]


def in_flight(setup: Setup, rank: int) -> float:
    """Forwards run before a pipeline rank's first backward, in whole micro-batches, as PyTorch schedules them."""
    later_ranks, stages, micro_batches = setup.pp - 1 - rank, setup.virtual_stages, setup.micro_batches
    if stages == 1:
        return min(later_ranks + 1, micro_batches)
    in_a_round = micro_batches // max(micro_batches // setup.pp, 1)
    return min(((stages - 1) * in_a_round + 2 * later_ranks + 1) / stages, micro_batches)
