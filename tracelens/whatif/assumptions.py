"""What an edited step costs that the trace cannot show directly."""

from dataclasses import dataclass
from typing import Literal

import polars as pl

from tracelens.analysis import Analysis
from tracelens.model.terms import Flavour, Kind
from tracelens.model.units import KIB, MIB
from tracelens.whatif.edit import Inapplicable

Outlook = Literal["worst", "expected", "best"]
OUTLOOKS: tuple[Outlook, ...] = ("worst", "expected", "best")

# Each triple is (worst, expected, best) for the gain of an edit. docs/predictions.md gives the reasons.
GPU_SLOWDOWN, CPU_SLOWDOWN = (1.3, 1.1, 1.0), (1.25, 1.05, 1.0)
GPU_COPY, CPU_COPY = (0.003, 0.0013, 0.0007), (0.6, 0.25, 0.1)  # ns a byte
PROFILER_EVENT = (0.0, 600.0, 3_000.0)  # ns
NODE_BANDWIDTH = (80.0, 200.0, 400.0)  # bus GB/s within a node
GLOO_GATHER_SURCHARGE = (0.45, 0.33, 0.15)  # on a gather's bytes beyond GLOO_GATHER_FREE, between two ranks
GLOO_GATHER_FREE = 0.75 * MIB
GLOO_WAKE_UP = 1_500_000.0  # ns
LARGEST_PROFILER_SHARE = 0.3


@dataclass(frozen=True)
class Assumptions:
    flavour: Flavour
    on_cpu: bool
    links: dict[tuple[str, Kind], tuple[float, float | None]]  # alpha and beta, by axis and kind
    surcharges: dict[tuple[str, Kind], float]
    sizes: dict[str, int | None]  # ranks in a group, by axis
    queue_latency: float  # of a collective that runs beside compute, if more than alpha
    slowdown: float
    copy: float
    saved_copy: float  # for copies that an edit removes but the trace does not show, so no gain is overstated
    profiler_event: float
    node_bandwidth: float
    ranks_per_node: int | None
    parameters: tuple[int, ...]

    def link(self, axis: str, kind: Kind) -> tuple[float, float]:
        alpha, beta = self.links.get((axis, kind), (0.0, None))
        if beta is None:
            raise Inapplicable(f"the bandwidth of {kind.replace('_', '-')} on {axis} is unknown; give --bandwidth")
        return alpha, beta

    def time(self, axis: str, kind: Kind, payload: float) -> float:
        alpha, beta = self.link(axis, kind)
        return alpha + beta * (payload + self.surcharges.get((axis, kind), 0) * max(payload - GLOO_GATHER_FREE, 0))


def assume(analysis: Analysis, outlook: Outlook) -> Assumptions:
    index, on_cpu = OUTLOOKS.index(outlook), analysis.run.on_cpu
    slowdown = (CPU_SLOWDOWN if on_cpu else GPU_SLOWDOWN)[index]
    if analysis.slowdown:
        excess = max(analysis.slowdown.ratio - 1, 0)
        slowdown = 1 + (2 * excess + 0.05, excess, excess / 2)[index]
    links = {}
    for key, fit in analysis.fits.items():
        betas = (fit.beta_range[1], fit.beta, fit.beta_range[0] or fit.beta) if fit.beta_range else (None,) * 3
        links[key] = (fit.alpha_range[1], fit.alpha, fit.alpha_range[0])[index], betas[index]
    # Large gloo gathers leave the link idle at times, which a run of small ones cannot show. Its all-reduces, with
    # twice the bytes, keep the link full, so they give the line rate.
    surcharges: dict[tuple[str, Kind], float] = {}
    for (axis, kind), fit in analysis.fits.items():
        line = links.get((axis, Kind.REDUCE_SCATTER), (0, None))[1]
        if on_cpu and kind is Kind.ALL_GATHER and fit.ranks == 2 and line and analysis.bandwidth is None:
            links[axis, kind], surcharges[axis, kind] = (links[axis, kind][0], line / 2), GLOO_GATHER_SURCHARGE[index]
    return Assumptions(
        flavour=analysis.run.flavour,
        on_cpu=on_cpu,
        links=links,
        surcharges=surcharges,
        sizes={axis.name: axis.size for axis in analysis.axes},
        queue_latency=_queue_latency(analysis) * (1.5, 1.0, 0.5)[index],
        slowdown=slowdown,
        copy=(CPU_COPY if on_cpu else GPU_COPY)[index],
        saved_copy=(CPU_COPY if on_cpu else GPU_COPY)[-1] * index / 2,
        profiler_event=PROFILER_EVENT[index],
        node_bandwidth=NODE_BANDWIDTH[index],
        ranks_per_node=analysis.topology.ranks_per_node,
        parameters=analysis.run.first.info.parameters,
    )


def _queue_latency(analysis: Analysis) -> float:
    """A lone gloo worker leaves the link idle each time that it has to wake up; a second one would fill the gap.

    Those delays add up along a queue, so their mean counts, long tail and all.
    """
    collectives = analysis.run.first.collectives
    if not analysis.run.on_cpu or collectives["stream"].n_unique() > 1:
        return 0.0
    small = analysis.run.collectives.filter(
        pl.col("payload") <= 16 * KIB, pl.col("step").is_in(analysis.typical.counted)
    )
    return float(small.select((pl.col("end") - pl.col("start")).mean()).item()) if len(small) >= 20 else GLOO_WAKE_UP
