"""The estimate beside an oracle's figures, term by term."""

from typing import NamedTuple

from tracelens.estimate import Setup, estimate
from tracelens.estimate.moments import logits, moments
from tracelens.estimate.parts import end_parts
from tracelens.estimate.units import backward_units
from tracelens.estimate.weights import BF16


class Pair(NamedTuple):
    estimated: float
    measured: float

    @property
    def error(self) -> float:
        return self.estimated / self.measured - 1


def compared(setup: Setup, oracle: dict[str, int]) -> dict[str, Pair]:
    """Of the first stage."""
    stage, part = estimate(setup).stages[0], end_parts(setup)[0]
    units, terms = backward_units(setup, part), {term.key: term.bytes for term in stage.allocated}
    at_loss, *in_backward = moments(setup, part, units)
    peak, states = max(at_loss, *in_backward, key=sum), terms["parameters"] + terms["optimizer"]
    # Both oracles count the last block's output as saved.
    output = BF16 * setup.tokens * setup.model.hidden / setup.tp
    saved = part.in_flight * (units.all.kept + output)
    pairs = {"parameters": Pair(terms["parameters"], oracle["Sharded Param"])}
    if setup.compile == "whole":
        # The graphs include the head, but neither the loss nor the optimizer, whose states are as under FSDP2.
        head = output * setup.tp + BF16 * logits(setup) * setup.model.capped_logits
        # Inductor leaves out the backward graph's input, the logits' gradient. Forward ends below the loss's peak.
        backward = max(map(sum, in_backward)) - BF16 * logits(setup)
        kept_weights = 0 if setup.reshards else at_loss.gathered
        return pairs | {
            "saved activations": Pair(saved + head + kept_weights, oracle["Saved"]),
            "total": Pair(states + backward, states + oracle["Backward"]),
        }
    # The tracker files new gradients and prefetched parameters under Temp, so these cannot be told apart.
    in_passing = ("Activation", "Temp", "Unsharded Grad", "Reduce Scatter", "All Gather")
    return pairs | {
        "optimizer states": Pair(terms["optimizer"], oracle["OptState"]),
        "saved activations": Pair(saved, oracle["Saved"]),
        "gradients": Pair(peak.gradients, oracle["Sharded Grad"]),
        "gathered parameters": Pair(peak.gathered, oracle["Unsharded Param"]),
        "activations and buffers": Pair(sum(peak) - peak.gradients - peak.gathered, sum(map(oracle.get, in_passing))),
        "total": Pair(stage.allocated_bytes, oracle["Total"]),
    }


def measured(setup: Setup) -> dict[str, int]:
    from benchmarks.memory_oracle import fsdp2, inductor  # they import torch, which stored figures do not need

    return (inductor if setup.compile == "whole" else fsdp2).measure(setup)
