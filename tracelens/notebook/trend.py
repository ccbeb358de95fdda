"""A job's recordings over time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from tracelens.advice.opening import open_run
from tracelens.notebook.diagnosis import MOST_SHOWN_ROWS
from tracelens.notebook.results import Result, frame_of
from tracelens.report.pages.trend import trend_page, warnings
from tracelens.report.trend_document import trend_document
from tracelens.trend.history import Verdict
from tracelens.trend.watch import read_history


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Trend(Result):
    verdict: Verdict
    headline: str
    sentence: str
    noise: float | None
    resolution: float | None
    late_ranks: Sequence[Mapping[str, Any]]
    waiting: Sequence[Mapping[str, str]]
    broken: Sequence[Mapping[str, str]]
    warnings: Sequence[str]

    @property
    def frame(self) -> pl.DataFrame:
        """The recordings, oldest first. `stragglers` has the late ranks, and is null where none can be seen."""
        return frame_of(
            [
                row | {"stragglers": [late["rank"] for late in row["stragglers"]] if row["stragglers_known"] else None}
                for row in self.json["recordings"]
            ]
        )

    @property
    def changes(self) -> pl.DataFrame:
        return frame_of(self.json["changes"])

    def _gist(self) -> str:
        return self.headline


def read_trend(
    folder: str | Path, *, comm_patterns: Sequence[str] = (), flavour: str | None = None, mesh: str | None = None
) -> Trend:
    """As `tracelens trend`. The keywords are those of `tracelens.load`."""
    history = read_history(folder, partial(open_run, comm_patterns=comm_patterns, flavour=flavour, mesh=mesh))
    page = partial(trend_page, history, MOST_SHOWN_ROWS)
    return Trend.from_document(trend_document(history), page, warnings=warnings(history))
