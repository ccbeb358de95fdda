"""What each piece of work is for: its module, its floating-point operations, and whether it is recomputed."""

import numpy as np
import polars as pl

from tracelens.model.intervals import ints
from tracelens.model.terms import Phase, Role
from tracelens.timeline import names
from tracelens.timeline.modules import Change, running_modules
from tracelens.timeline.spans import NONE, Nest, Trace


def recomputing_ops(trace: Trace) -> Nest:
    """Autograd turns gradients off while it runs backward, and only a checkpoint's recomputation turns them on."""
    tracking = trace.events["tid", "start", "end", "name_id", "shape", "ordinal"].filter(
        trace.events["tracks_gradients"]
    )
    backward = trace.nest(names.BACKWARD)
    inside = (backward.around(tracking) != NONE) & ~trace.is_named(tracking, names.BACKWARD)
    return Nest(Nest(tracking.filter(inside)).outer)


def with_attribution(
    work: pl.DataFrame, anchors: pl.DataFrame, products: Nest, recomputing: Nest, changes: list[Change]
) -> pl.DataFrame:
    """`anchors` are the host spans that ran or launched the rows. An op's FLOPs go to its longest row."""
    computes = work["role"].is_in([Role.COMPUTE, Role.PACK]).to_numpy()
    product = np.where(computes, products.around(anchors), NONE)
    order = np.lexsort((ints(work["start"] - work["end"]), product))
    carries = np.zeros(len(work), np.bool_)
    carries[order[np.unique(product[order], return_index=True)[1]]] = True
    work = work.with_columns(
        module=running_modules(changes, work["moment"]),
        is_attention=products.column("is_attention", product),
        flops=products.column("flops", product) * pl.Series(carries),
        dtype=products.column("dtype", product),
        recomputed=pl.Series(recomputing.around(anchors) != NONE),
        inputs=products.column("shape", product),
    )
    return work.with_columns(recomputed=pl.col("recomputed") | _repeats_forward()) if carries.any() else work


def _repeats_forward() -> pl.Expr:
    """In a compiled graph no autograd runs, but backward needs only two products for each of the forward pass.

    Any more, with the forward product's own shapes, are recomputed. So is a forward attention call. The later chunks
    of a loss have those shapes too, but each brings its own two backward products.
    """
    in_forward, in_backward = (pl.col("phase") == phase for phase in (Phase.FORWARD, Phase.BACKWARD))
    is_product, alike = (pl.col("flops") > 0) & ~pl.col("is_attention"), ("step", "module", "flops")

    def count(rows: pl.Expr, *over: str) -> pl.Expr:
        return rows.sum().cast(pl.Int64).over(over)

    forward, later = is_product & in_forward, is_product & in_backward & ~pl.col("recomputed")
    originals = count(forward, "step", "inputs")
    is_chunk = later & (originals > 0) & (count(later, "step", "inputs") > 3 * originals)
    forward, later = forward | is_chunk, later & ~is_chunk
    repeats = later & (originals > 0)
    surplus = pl.min_horizontal(
        count(later, *alike) - 2 * count(forward, *alike),
        count(forward | repeats, *alike) - count(later & ~repeats, *alike) // 2,
    )
    forward_attention = pl.col("is_attention") & (pl.col("flops") > 0)
    attends_again = forward_attention & in_backward & (forward_attention & in_forward).any().over("step", "inputs")
    return ((repeats & (repeats.cum_sum().over(alike) <= surplus)) | attends_again).fill_null(False)
