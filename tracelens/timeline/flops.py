"""The floating-point operations of matrix products and attention calls, from their inputs' shapes."""

import re
from functools import cache
from itertools import dropwhile
from math import prod

import polars as pl

from tracelens.model.events import ATTENTION_OPS, PRODUCT_OPS
from tracelens.timeline import tensors
from tracelens.timeline.spans import Nest, Trace
from tracelens.timeline.tensors import Args

COUNTED_OPS = f"^({PRODUCT_OPS}|{ATTENTION_OPS})"
_ADDS_A_BIAS = re.compile(r"aten::(_?addmm|baddbmm)")


def counted_ops(trace: Trace) -> Nest:
    """The outermost of these ops, with `is_attention`, `flops` and `dtype`. Without shapes the last two are null."""

    @cache
    def counted(name_id: int, text: str | None) -> tuple[float | None, str | None]:
        name, args = trace.names[name_id], tensors.parse(text)
        first = int(bool(_ADDS_A_BIAS.match(name)) or name.endswith("_backward"))
        flops = _attention(args, first) if "attention" in name else _product(args, first)
        return flops, tensors.input_dtype(args, first)

    ops = trace.nest(COUNTED_OPS).outer
    rows = [counted(*row) for row in ops.select("name_id", "args").iter_rows()]
    counts = pl.DataFrame(rows, schema={"flops": pl.Float64, "dtype": pl.Categorical()}, orient="row")
    return Nest(ops.hstack(counts).with_columns(is_attention=pl.Series(trace.is_named(ops, "attention"))))


def _shapes(args: Args, first: int, count: int) -> list[tensors.Shape]:
    return [shape for position in range(first, first + count) for shape in tensors.input_shapes(args, position)]


def _product(args: Args, first: int) -> float | None:
    match _shapes(args, first, 2):
        case [(_, rows, inner), (other_inner, columns)] if inner == other_inner:  # each group takes some columns
            return 2.0 * rows * inner * columns
        case [(*batch, rows, inner), (*_, other_inner, columns)] if inner == other_inner:
            return 2.0 * prod(batch) * rows * inner * columns
    return None


def _attention(args: Args, first: int) -> float | None:
    """Backward needs twice the forward's products. The scores that a fused kernel works out again are left out."""
    match _shapes(args, first, 3), _is_causal(args):
        case [(*batch, queries, width), (*_, keys, _), (*_, value_width)], bool(causal):
            return 2.0 * prod(batch) * queries * keys * (width + value_width) * (1 + first) / (1 + causal)
    return None


def _is_causal(args: Args) -> bool | None:
    """In each of these ops' signatures, it is the first flag after the dropout probability."""
    values = args.get("Concrete Inputs")
    later = dropwhile(lambda value: not re.match(r"\d+[.e]", str(value)), values if isinstance(values, list) else ())
    return next((value == "True" for value in later if value in ("True", "False")), None)
