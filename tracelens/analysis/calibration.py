"""The times that `tracelens run --calibrate` stored, as further samples for the link model."""

from typing import Annotated

import msgspec
import polars as pl

from tracelens.analysis.mesh import Axis
from tracelens.model.run import KIND, Run
from tracelens.model.terms import Kind, Traffic

_SCHEMA = pl.Schema(
    {"axis": pl.String(), "kind": KIND, "group_size": pl.Int64(), "payload": pl.Int64(), "link_time": pl.Int64()}
)


class _Sample(msgspec.Struct):
    group_size: int
    stride: int
    kind: Kind
    payload: Annotated[int, msgspec.Meta(gt=0, lt=2**48)]
    times_us: list[Annotated[float, msgspec.Meta(gt=0, lt=1e12)]]


def calibration_samples(run: Run, axes: list[Axis]) -> pl.DataFrame:
    """Rows like those of measured collectives, for each axis whose groups have a timed group's layout."""
    try:
        samples = msgspec.convert(run.first.info.header.captured.get("link_samples", []), list[_Sample])
    except msgspec.ValidationError:
        samples = []
    rows = [
        (axis.name, sample.kind.value, axis.size, sample.payload, round(1000 * time))
        for axis in axes
        for sample in samples
        if (axis.size, axis.stride) == (sample.group_size, sample.stride) and axis.traffic is not Traffic.BOOKKEEPING
        for time in sample.times_us
    ]
    table = pl.DataFrame(rows, schema=_SCHEMA, orient="row")
    return table.with_columns(match=-1 - pl.int_range(pl.len()), transfer_is_bound=False)
