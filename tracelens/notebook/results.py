"""The answers of the commands as typed objects. Each field is the JSON key of the same name."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, Self

import polars as pl

from tracelens.model.units import count, duration, printable
from tracelens.report.blocks import Page
from tracelens.report.html import as_html_fragment


def frame_of(rows: Sequence[Mapping[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(rows, infer_schema_length=None, strict=False)


def _duration(microseconds: float) -> str:
    return duration(microseconds * 1000)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Result:
    json: Mapping[str, Any]
    _page: Callable[[], Page]

    @classmethod
    def from_document(cls, document: Mapping[str, Any], page: Callable[[], Page], **others: Any) -> Self:
        values = {member.name: document[member.name] for member in fields(cls) if member.name in document}
        return cls(**(values | others), json=document, _page=page)

    def _gist(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {printable(self._gist())}>"

    def _repr_html_(self) -> str:
        return as_html_fragment(self._page())


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Verdict(Result):
    verdict: str
    headline: str
    span_us: float
    compute_us: float
    exposed_comm_us: float
    exposed_copy_us: float
    idle_us: float
    causes_us: Mapping[str, float]
    idle_causes_us: Mapping[str, float]

    def _gist(self) -> str:
        return self.headline

    def __str__(self) -> str:
        return self.verdict


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Recommendation(Result):
    kind: str
    title: str
    gain_us: float
    gain_range_us: Sequence[float]
    basis: Literal["predicted", "upper bound", "estimated"]
    exact: bool
    occasional: bool
    fits: bool
    extra_memory_bytes: int | None
    mfu: float | None
    evidence: Sequence[str]
    caveats: Sequence[str]
    snippet: str

    def _gist(self) -> str:
        return f"{self.title}, {_duration(self.gain_us)} a step ({self.basis})"


_RECOMMENDATION_COLUMNS = {
    "kind": pl.String,
    "title": pl.String,
    "gain_us": pl.Float64,
    "gain_range_us": pl.List(pl.Float64),
    "basis": pl.String,
    "exact": pl.Boolean,
    "occasional": pl.Boolean,
    "fits": pl.Boolean,
    "extra_memory_bytes": pl.Int64,
    "mfu": pl.Float64,
}


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Recommendations(Result):
    """Best first. It can be indexed and iterated."""

    tuned: bool
    schedule_note: str | None
    _entries: tuple[Recommendation, ...]

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Recommendation]:
        return iter(self._entries)

    def __getitem__(self, index: int) -> Recommendation:
        return self._entries[index]

    @property
    def frame(self) -> pl.DataFrame:
        rows = [[getattr(entry, name) for name in _RECOMMENDATION_COLUMNS] for entry in self]
        return pl.DataFrame(rows, schema=_RECOMMENDATION_COLUMNS, orient="row")  # type: ignore[arg-type]

    def _gist(self) -> str:
        return f"{len(self)}, of which the first is {self[0]._gist()}" if self else "none"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Prediction(Result):
    """Where `declined` gives a reason, the predicted figures are None."""

    change: str
    measured_step_us: float
    predicted_step_us: float | None
    ratio: float | None
    ratio_range: Sequence[float] | None
    extra_memory_bytes: int | None
    exact: bool
    declined: str | None
    caveats: Sequence[str]
    snippet: str
    save_plan: Callable[[str | Path], None]

    @property
    def frame(self) -> pl.DataFrame:
        """The simulated buckets."""
        return frame_of(self.json["schedule"])

    def _gist(self) -> str:
        if self.predicted_step_us is None:
            return f"{self.change}, unknown: {self.declined}"
        return f"{self.change}, {_duration(self.measured_step_us)} → {_duration(self.predicted_step_us)}"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Scaling(Prediction):
    """A prediction for another world size. Its ratio and its memory are against the recorded step."""

    world_size: int
    throughput_ratio: float | None
    predicted_exposed_comm_us: float | None
    hsdp_shard_size: int | None
    hsdp_wins_from: int | None
    assumptions: Sequence[str]

    @property
    def curve(self) -> pl.DataFrame:
        """A row for each world size."""
        return frame_of(self.json["curve"])

    @property
    def options(self) -> pl.DataFrame:
        """The ways to run at this size: with and without HSDP and the best schedule."""
        return frame_of(self.json["options"])


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Comparison(Result):
    verdict: Literal["faster", "slower", "unclear"]
    sentence: str
    headline: str
    ratio: float
    warnings: Sequence[str]

    @property
    def frame(self) -> pl.DataFrame:
        """Each figure of both runs."""
        return frame_of(self.json["figures"])

    @property
    def waterfall(self) -> pl.DataFrame:
        return frame_of(self.json["waterfall"])

    def _gist(self) -> str:
        return self.headline


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Breakdown(Result):
    by: Literal["module", "op", "kernel", "category"]
    step_us: float
    mfu: float | None
    tflops: float | None
    tokens_per_second: float | None
    is_lower_bound: bool

    @property
    def frame(self) -> pl.DataFrame:
        """Largest first."""
        return frame_of(self.json["rows"])

    def _gist(self) -> str:
        return f"{count(len(self.json['rows']), 'row')} by {self.by}, of a step of {_duration(self.step_us)}"


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CriticalPath(Result):
    step: int
    length_us: float
    headline: str
    declined: str | None

    @property
    def frame(self) -> pl.DataFrame:
        """The segments, in time order."""
        return frame_of(self.json["segments"])

    def _gist(self) -> str:
        return self.headline
