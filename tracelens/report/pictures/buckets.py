"""Each bucket's transfer time against its size, with the fitted cost."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from tracelens.advice import wording
from tracelens.analysis import Analysis
from tracelens.model.terms import SCALARS, Kind
from tracelens.model.units import count, duration, size
from tracelens.report.pictures.axes import Scale, Tick
from tracelens.report.sheets import shorten

MOST_POINTS, MOST_CURVES, CURVE_POINTS = 900, 6, 40
MARGIN = 1.6
SHAPES = {Kind.ALL_GATHER: "circle", Kind.REDUCE_SCATTER: "triangle", Kind.ALL_REDUCE: "square"}


class Point(NamedTuple):
    x: float
    y: float  # from the top
    shape: str
    mark: str
    tip: str


@dataclass(frozen=True)
class BucketPlot:
    points: list[Point]
    curves: list[str]  # the points of an SVG polyline
    shapes: dict[str, str]  # what each that is used stands for
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def bucket_plot(analysis: Analysis) -> BucketPlot | None:
    table = analysis.buckets.filter(pl.col("payload") > 0, pl.col("transfer") > 0)
    if table.is_empty():
        return None
    real = pl.col("payload") > SCALARS  # a loss or a norm would stretch the axis and crowd the buckets
    table = table.filter(real | ~real.any())
    sizes, times = table["payload"].to_numpy(), table["transfer"].to_numpy()
    shown = set(table.select("axis", "kind").rows())
    fitted = [fit for key, fit in analysis.fits.items() if fit.beta and key in shown][:MOST_CURVES]
    # The frame reaches down to where latency rules, to show how far the buckets are from it.
    smallest = min([sizes.min(), *(max(fit.alpha / fit.beta, 1) for fit in fitted if fit.beta)]) / MARGIN
    x = Scale(smallest, sizes.max() * MARGIN, logarithmic=True)
    shortest = min([times.min(), *(max(fit.time(smallest), 1) for fit in fitted)])
    y = Scale(shortest / MARGIN, times.max() * MARGIN, logarithmic=True)
    # Buckets that would be drawn on top of one another are one point.
    merged = (
        table.with_columns(x=x.place(sizes), y=100 - y.place(times), shows=pl.col("exposed") > pl.col("transfer") / 2)
        .sort("exposed", descending=True, maintain_order=True)
        .group_by("kind", "shows", column=pl.col("x") // 0.7, row=pl.col("y") // 1.5, maintain_order=True)
        .agg(pl.col("x", "y", "label", "payload", "transfer", "exposed").first(), count=pl.len())
        .head(MOST_POINTS)
        .reverse()
    )
    points = [
        Point(
            row["x"],
            round(row["y"], 2),
            SHAPES.get(row["kind"], "diamond"),
            "exposed" if row["shows"] else "hidden",
            f"{wording.label(row['kind'])} {shorten(row['label'], 50)}: {size(row['payload'])} in "
            f"{duration(row['transfer'])}, {duration(row['exposed'])} exposed"
            + (f", and {count(row['count'] - 1, 'bucket')} like it" if row["count"] > 1 else ""),
        )
        for row in merged.iter_rows(named=True)
    ]
    along = np.geomspace(x.low, x.high, CURVE_POINTS)
    heights = [100 - y.place([fit.time(payload) for payload in along]) for fit in fitted]
    curves = [" ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x.place(along), height, strict=True)) for height in heights]
    names = {shape: wording.label(kind) for kind, shape in SHAPES.items()} | {"diamond": "other kinds"}
    used = {point.shape for point in points}
    return BucketPlot(
        points, curves, {shape: name for shape, name in names.items() if shape in used}, x.size_ticks(), y.time_ticks()
    )
