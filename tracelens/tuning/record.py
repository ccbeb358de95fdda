"""The folder of a tuning: `tuning.json`, `best.json`, and for each trial its plan, its log and its traces."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Annotated, Literal

import msgspec

from tracelens.model.errors import TracelensError
from tracelens.model.files import atomic_write

TUNING_VERSION = 1
RECORD, BEST = "tuning.json", "best.json"
Status = Literal["timed", "crashed", "out of memory", "hung", "refused"]
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e15)]


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    number: int
    title: str
    candidate: str | None = None  # tells its plan from the others; None for the unchanged job
    changes_numerics: bool = False
    predicted_ratio: Positive | None = None
    status: Status
    detail: str = ""  # why it has no times
    wall_seconds: float
    steps_us: tuple[Positive, ...] = ()  # each the mean over the ranks
    peak_bytes: int | None = None  # on the rank that has most
    compile_seconds: float | None = None  # what the first step took beyond a usual one
    # How far its parameters ended from the first trial's, as a share of how far those moved.
    parameter_difference: float | None = None

    @property
    def step_us(self) -> float | None:
        return median(self.steps_us) if self.steps_us else None


class Tuning(msgspec.Struct, kw_only=True):
    version: int = TUNING_VERSION
    command: list[str]
    plan: str | None = None  # that the job runs under already
    skip: int
    steps: int
    note: str = ""  # why there was nothing to try, or not all was tried
    trials: list[Trial] = []

    @property
    def baselines(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.candidate is None and trial.status == "timed"]

    @property
    def candidates(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.candidate is not None]


def trial_folder(folder: Path, number: int) -> Path:
    return folder / f"trial-{number}"


def is_tuning(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(Path(os.path.expanduser(path), RECORD))


def tuning_among(paths: Sequence[str], others: Sequence[object] = ()) -> Path | None:
    """The folder, if the paths are a tuning's and not a run's. `others` are things that go with a run alone."""
    if not any(map(is_tuning, paths)):
        return None
    if len(paths) > 1 or others:
        raise TracelensError(f"{paths[0]}: a tuning is opened by itself; to compare a trial, give its own folder")
    return Path(paths[0]).expanduser().absolute()


def read_tuning(folder: Path) -> Tuning:
    path = folder / RECORD
    try:
        fields = msgspec.json.decode(path.read_text("utf-8-sig"), type=dict)
        if (version := fields.get("version")) != TUNING_VERSION:
            raise TracelensError(f"{path}: has version {version!r:.20}, and this tracelens reads {TUNING_VERSION}")
        return msgspec.convert(fields, Tuning)
    except OSError as error:
        raise TracelensError(f"{path}: cannot be read: {error.strerror or error}") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise TracelensError(f"{path}: is not the record of a tuning: {error}") from error


def write_tuning(folder: Path, tuning: Tuning) -> None:
    with atomic_write(folder / RECORD) as stream:
        stream.write(msgspec.json.format(msgspec.json.encode(tuning)) + b"\n")
