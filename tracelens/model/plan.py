"""A plan: one communication schedule as data, and what it is predicted to gain."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import orjson

from tracelens.model.errors import TracelensError
from tracelens.model.files import atomic_write
from tracelens.model.terms import Flavour

PLAN_VERSION = 1
LARGEST_PLAN_BYTES = 16 * 2**20  # a trace given by mistake is not read whole

Mebibytes = Annotated[float, msgspec.Meta(gt=0, le=2**30)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e18)]
Count = Annotated[int, msgspec.Meta(ge=0)]


class Prediction(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    ratio: Positive  # step time with the plan / step time without it
    ratio_range: tuple[float, float]
    measured_step_us: Positive
    predicted_step_us: Positive
    collectives_per_step: Count
    baseline_collectives_per_step: Count


class Plan(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """None and empty values leave PyTorch's own setting alone."""

    version: int = PLAN_VERSION
    flavour: Flavour
    on_cpu: bool
    bucket_mb: Mebibytes | None = None  # of unsharded bytes
    first_buckets_mb: tuple[Mebibytes, ...] = ()  # caps of each phase's first buckets; `bucket_mb` caps the rest
    reorder: bool = False
    prefetch: Annotated[int, msgspec.Meta(ge=1)] | None = None  # buckets gathered ahead of the one in use
    module_groups: tuple[tuple[str, ...], ...] = ()  # the modules of one group share a bucket
    prefetch_order: tuple[str, ...] = ()  # module names in forward order
    reshard_after_forward: bool | None = None
    reduce_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    prediction: Prediction | None = None

    def __post_init__(self) -> None:
        if self.first_buckets_mb and self.bucket_mb is None:
            raise ValueError("`first_buckets_mb` needs `bucket_mb` for the buckets after them")
        if not all(self.module_groups):
            raise ValueError("`module_groups` has an empty group")
        grouped = [name for group in self.module_groups for name in group]
        for field, names in (("module_groups", grouped), ("prefetch_order", self.prefetch_order)):
            if repeated := [name for name, count in Counter(names).items() if count > 1]:
                raise ValueError(f"`{field}` names {repeated[0]!r} twice")

    def cap_mb(self, index: int) -> float | None:
        """The cap of a phase's bucket number `index`, from 0."""
        return self.first_buckets_mb[index] if index < len(self.first_buckets_mb) else self.bucket_mb


PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]


def as_plan(source: PlanSource) -> Plan:
    """A plan, from itself, from its fields or from its file."""
    if isinstance(source, Plan):
        return source
    return _checked(dict(source), "plan") if isinstance(source, Mapping) else read_plan(source)


def read_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        with Path(path).expanduser().open("rb") as stream:
            text = stream.read(LARGEST_PLAN_BYTES + 1)
    except OSError as error:
        raise TracelensError(f"{path}: cannot read the plan: {error.strerror or error}") from error
    if len(text) > LARGEST_PLAN_BYTES:
        raise TracelensError(f"{path}: is too large to be a plan")
    try:
        fields = json.loads(text)  # unlike orjson, it takes the byte order marks that editors add
    except (ValueError, RecursionError) as error:
        raise TracelensError(f"{path}: is not a plan: it is not JSON ({error})") from error
    return _checked(fields, str(path))


def write_plan(plan: Plan, path: str | os.PathLike[str], inputs: Iterable[str | Path] = ()) -> None:
    """Write the plan whole or not at all, and never over one of `inputs`."""
    # Predictions come out of numpy, whose scalars msgspec does not take.
    fields = msgspec.to_builtins(plan, enc_hook=lambda scalar: scalar.item())
    _checked(fields, str(path))
    with atomic_write(Path(path), inputs) as stream:
        stream.write(orjson.dumps(fields, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def _checked(fields: object, label: str) -> Plan:
    version = fields.get("version") if isinstance(fields, dict) else None
    if type(version) is not int or version < 1:
        raise TracelensError(f"{label}: is not a plan: it has no version; `tracelens recommend --plan` writes one")
    if version > PLAN_VERSION:
        raise TracelensError(
            f"{label}: is a version {version} plan, and this tracelens reads up to {PLAN_VERSION}; upgrade tracelens"
        )
    try:
        return msgspec.convert(fields, Plan)
    except msgspec.ValidationError as error:
        raise TracelensError(f"{label}: is not a valid plan: {' '.join(str(error).split())}") from error
