"""What a collective costs: alpha + beta x payload, fitted for each axis and kind."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tracelens.analysis.topology import Topology
from tracelens.model.intervals import ints
from tracelens.model.terms import POINT_TO_POINT, REDUCTIONS, Kind

Floats = NDArray[np.float64]
Basis = Literal["fitted", "default latency", "borrowed latency", "borrowed bandwidth", "latency only", "given"]

# NCCL's own tuning model for a ring: a base, and a hop over NVLink or over the network. In ns.
RING_BASE, NVLINK_HOP, NETWORK_HOP = 6_600, 600, 2_700
GLOO_LATENCY = 300_000  # ns: two thread wake-ups and a TCP round trip
SIZE_SPREAD = 4  # the largest size over the smallest, below which alpha and beta cannot be told apart
SMALLEST_FOR_BANDWIDTH = 64 * 1024
LARGE_WITHIN = 16  # of the largest size
DRAWS = 100
SENT_WHOLE = (Kind.BROADCAST, Kind.REDUCE, *POINT_TO_POINT)  # their bus factor is 1


@dataclass(frozen=True)
class Fit:
    axis: str
    kind: Kind
    ranks: int | None
    alpha: float  # ns
    beta: float | None  # ns a byte of payload; None if only tiny messages were seen
    alpha_range: tuple[float, float]  # 90% interval
    beta_range: tuple[float, float] | None
    basis: Basis
    samples: int
    sizes: tuple[int, int]  # the smallest and largest payload seen
    is_bound: bool  # peer wait could not be taken out, so the link may be faster

    def time(self, payload: float) -> float:
        """ns for one collective. It never falls as the payload grows."""
        return self.alpha + (self.beta or 0) * payload

    def time_range(self, payload: float) -> tuple[float, float]:
        """The shortest and the longest that `time` may be."""
        fastest, slowest = self.beta_range or (0, 0)
        return self.alpha_range[0] + fastest * payload, self.alpha_range[1] + slowest * payload

    def queued_time(self, payload: float) -> float:
        """ns for a collective that follows another with no pause, when a rate-limited link has no burst to give."""
        return self.time(payload)

    @property
    def bus_bandwidth(self) -> float | None:
        """GB/s that large messages approach."""
        factor = bus_factor(self.kind, self.ranks)
        return factor / self.beta if factor and self.beta else None

    def bus_bandwidths(self, payloads: Floats) -> tuple[Floats, Floats, Floats] | None:
        """GB/s at each payload: the low end of the interval, the fit itself, and the high end."""
        factor = bus_factor(self.kind, self.ranks)
        if not factor or not self.beta or not self.beta_range:
            return None
        fastest, slowest = zip(self.alpha_range, self.beta_range, strict=True)
        low, fitted, high = (
            factor * payloads / np.maximum(alpha + beta * payloads, 1)
            for alpha, beta in (slowest, (self.alpha, self.beta), fastest)
        )
        return low, fitted, high

    @property
    def knee(self) -> float | None:
        """The payload that reaches 90% of the bandwidth."""
        return 9 * self.alpha / self.beta if self.beta else None


def bus_factor(kind: str, ranks: int | None) -> float | None:
    """As in nccl-tests: bus bandwidth = payload / time x this."""
    if kind in SENT_WHOLE:
        return 1.0
    if not ranks or kind in (Kind.BARRIER, Kind.UNKNOWN):
        return None
    return (ranks - 1) / ranks * (2 if kind == Kind.ALL_REDUCE else 1)


def default_latency(kind: Kind, ranks: int | None, on_cpu: bool, crosses_nodes: bool | None = True) -> float:
    size = ranks or 2
    hops = (size - 1) * (2 if kind is Kind.ALL_REDUCE else 1)
    return GLOO_LATENCY if on_cpu else RING_BASE + hops * (NETWORK_HOP if crosses_nodes else NVLINK_HOP)


def with_link_time(collectives: pl.DataFrame, on_cpu: bool) -> pl.DataFrame:
    """Add `link_time`: the transfer, or for gloo collectives that ran side by side, each one's share of that time."""
    if not on_cpu or collectives.is_empty():
        return collectives.with_columns(link_time="transfer")
    moving = collectives.with_columns(moving=pl.col("start").max().over("match").clip("start", "end"))
    # gloo carries a reduce-scatter as an all-reduce, which sends twice the bytes of a gather.
    sent = pl.col("payload").fill_null(0) * (1 + pl.col("kind").is_in(REDUCTIONS)) + SMALLEST_FOR_BANDWIDTH
    shares = [_shares(own.select("moving", "end", sent)) for own in moving.partition_by("rank")]
    share, whole = pl.col("share").mean().over("match"), (pl.col("end") - pl.col("moving")).mean().over("match")
    link_time = pl.when(share < 0.8 * whole).then(share).otherwise("transfer").cast(pl.Int64)
    return moving.with_columns(share=np.concatenate(shares)).with_columns(link_time=link_time).drop("moving", "share")


def _shares(spans: pl.DataFrame) -> Floats:
    """Split each moment between the spans that are running, by their weights."""
    starts, ends, weights = map(ints, spans.get_columns())
    cuts = np.unique(np.r_[starts, ends])
    first, last = np.searchsorted(cuts, starts), np.searchsorted(cuts, ends)
    running = np.cumsum(np.bincount(first, weights, len(cuts)) - np.bincount(last, weights, len(cuts)))[:-1]
    served = np.r_[0.0, np.cumsum(np.diff(cuts) / np.maximum(running, 1))]
    return np.asarray(weights * (served[last] - served[first]))


def fit_costs(
    collectives: pl.DataFrame, topology: Topology, bandwidth: float | None, latency: float | None
) -> dict[tuple[str, Kind], Fit]:
    """`bandwidth` (bus GB/s) and `latency` (ns) replace what would be fitted."""
    samples = collectives.filter(pl.col("payload") > 0, pl.col("link_time") > 0).unique("match", keep="first")
    lanes = samples.sort("axis", "kind", "match").partition_by("axis", "kind", as_dict=True)
    fits = {(axis, Kind(kind)): _fit(axis, Kind(kind), own, topology, None) for (axis, kind), own in lanes.items()}
    # A loss or a norm that is reduced on the same axis shows its latency.
    latencies = {fit.axis: fit.alpha for fit in fits.values() if fit.basis == "latency only" and not fit.is_bound}
    for (axis, kind), fit in fits.items():
        if fit.basis == "default latency" and axis in latencies:
            fits[axis, kind] = _fit(axis, kind, lanes[axis, kind], topology, latencies[axis])
    fits = {key: fit if fit.beta else _borrow(fit, list(fits.values())) for key, fit in fits.items()}
    order = list(topology.placements)
    return {key: _override(fits[key], bandwidth, latency) for key in sorted(fits, key=lambda key: order.index(key[0]))}


def _fit(axis: str, kind: Kind, samples: pl.DataFrame, topology: Topology, seen_latency: float | None) -> Fit:
    is_bound = samples["transfer_is_bound"].sum() > len(samples) / 2
    time = pl.col("link_time")
    # Waiting only ever adds, so where it is still in the times, the faster ones are nearer the truth.
    centre = time.quantile(0.25, "lower") if is_bound else time.median()
    points = (
        samples.group_by((pl.col("payload").log(2) * 4).round().alias("bin"))
        .agg(pl.col("payload").median(), time=centre, scatter=(time - time.median()).abs().median(), count=pl.len())
        .sort("payload")
    )
    sizes, times, scatter, count = (points[name].cast(pl.Float64).to_numpy() for name in points.columns[1:])
    error = np.where(count > 2, 1.86 * scatter, 0.2 * times) / np.sqrt(count)  # of a median, from the MAD
    noise = np.random.default_rng(0).standard_normal((DRAWS, len(sizes)))
    draws = np.maximum(np.vstack([times, times + error * noise]), 1.0)  # row 0 is what was measured

    ranks = samples["group_size"].drop_nulls().max()
    ranks = ranks if isinstance(ranks, int) else None
    basis: Basis = "fitted"
    separable = sizes[-1] >= SIZE_SPREAD * sizes[0] and times[-1] >= 1.5 * times[0]
    alphas, betas = _line(sizes, count, draws) if separable else (draws[:, 0], np.zeros(len(draws)))
    if sizes[-1] < SMALLEST_FOR_BANDWIDTH:
        basis, alphas, betas = "latency only", np.median(draws, axis=1), np.zeros(len(draws))
    elif betas[0] <= 0 or alphas[0] <= 0:
        basis = "borrowed latency" if seen_latency else "default latency"
        alpha = min(
            seen_latency or default_latency(kind, ranks, topology.on_cpu, topology.crosses_nodes(axis)), times.min() / 2
        )
        alphas = alpha * np.r_[1.0, np.geomspace(0.45, 2.2, DRAWS)]
        large = sizes >= sizes[-1] / 2
        betas = np.maximum(np.median((draws[:, large] - alphas[:, None]) / sizes[large], axis=1), 1e-9)
    payloads = ints(samples["payload"])
    return Fit(
        axis=axis,
        kind=kind,
        ranks=ranks,
        alpha=float(alphas[0]),
        beta=float(betas[0]) or None,
        alpha_range=_interval(alphas),
        beta_range=_interval(betas) if betas[0] else None,
        basis=basis,
        samples=len(samples),
        sizes=(int(payloads.min()), int(payloads.max())),
        is_bound=bool(is_bound),
    )


def _line(sizes: Floats, counts: Floats, times: Floats) -> tuple[Floats, Floats]:
    """Theil-Sen for each row of `times`. A pair of sizes counts by the precision of its slope."""
    low, high = np.triu_indices(len(sizes), 1)
    apart = sizes[high] - sizes[low]
    slopes = (times[:, high] - times[:, low]) / apart
    order = np.argsort(slopes, axis=1)
    # Small messages use other protocols and buffers, so the slope comes from the large ones if they are spread out.
    large = sizes[low] >= sizes[-1] / LARGE_WITHIN
    spread_out = large & (sizes[high] >= 2.5 * sizes[low])
    precision = apart**2 / (1 / counts[low] + 1 / counts[high])
    weight = np.cumsum((precision * (spread_out if spread_out.any() else 1))[order], axis=1)
    middle = np.argmax(weight >= weight[:, -1:] / 2, axis=1)
    betas = np.take_along_axis(slopes, order, axis=1)[np.arange(len(times)), middle]
    # Latency shows in the small messages; in the large ones it drowns in their scatter.
    small = sizes <= sizes[0] * SIZE_SPREAD
    small[-1] = False
    return np.median(times[:, small] - betas[:, None] * sizes[small], axis=1), betas


def _interval(draws: Floats) -> tuple[float, float]:
    low, high = np.percentile(draws, [5, 95])
    return max(float(min(low, draws[0])), 0.0), float(max(high, draws[0]))


def _borrow(fit: Fit, others: list[Fit]) -> Fit:
    """Other kinds on the same axis use the same link."""
    factor = bus_factor(fit.kind, fit.ranks)
    speeds = [other.bus_bandwidth for other in others if other.axis == fit.axis and other.bus_bandwidth]
    if not factor or not speeds:
        return fit
    beta = factor / max(speeds)
    return replace(fit, beta=beta, beta_range=(beta / 2, beta * 2), basis="borrowed bandwidth")


def _override(fit: Fit, bandwidth: float | None, latency: float | None) -> Fit:
    if bandwidth is not None:
        beta = (bus_factor(fit.kind, fit.ranks) or 1) / bandwidth
        fit = replace(fit, beta=beta, beta_range=(beta, beta), basis="given")
    if latency is not None:
        fit = replace(fit, alpha=latency, alpha_range=(latency, latency), basis="given")
    return fit
