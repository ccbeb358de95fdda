"""Every host span of a rank, for drawing."""

import numpy as np
import polars as pl

from tracelens.model.events import Category, RankEvents
from tracelens.model.run import HOST_SCHEMA
from tracelens.timeline.clocks import corrected
from tracelens.timeline.ownership import with_true_nesting
from tracelens.timeline.spans import NONE, Nest


def host_spans(events: RankEvents, shift: int, drift: float = 0.0) -> pl.DataFrame:
    _, trace = with_true_nesting(events)
    nest = Nest(trace.of(Category.OP, Category.ANNOTATION, Category.API))
    depth, above = np.zeros(len(nest), np.int64), nest.parents.copy()
    while len(nested := np.flatnonzero(above != NONE)):
        depth[nested] += 1
        above[nested] = nest.parents[above[nested]]
    return nest.spans.select(
        name=trace.labels(nest.spans["name_id"]),
        thread="tid",
        depth=pl.Series(depth),
        start=corrected(nest.spans["start"], shift, drift),
        end=corrected(nest.spans["end"], shift, drift),
        ordinal="ordinal",
    ).cast(HOST_SCHEMA)
