"""What the launcher asks of a job's processes, and what each reports back."""

import os
import socket
from pathlib import Path

import msgspec

from tracelens.model.files import atomic_write
from tracelens.model.terms import Flavour

REQUEST_VARIABLE, REQUIRED_VARIABLE = "TRACELENS_RUN", "TRACELENS_RUN_REQUIRED"
PLANNED_FLAVOURS = (Flavour.SIMPLE_FSDP, Flavour.FSDP2, Flavour.FSDP2_COMPILED, Flavour.DDP)
AFTER_TIMING = 2  # steps between the timed ones and the recorded ones


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """Paths are absolute, and every node must see them."""

    reports: str = ""  # a folder
    capture: str | None = None
    skip: int = 5  # at least 3: two steps show where a step ends, and one more warms the profiler up
    steps: int = 5
    memory: bool = False
    tokens_per_step: int | None = None
    ranks: tuple[int, ...] | None = None
    stop: bool = False
    calibrate: bool = False
    plan: str | None = None
    timed_steps: int = 0  # come after the skipped steps, with the profiler off

    @property
    def steps_before_recording(self) -> int:
        return self.skip + (self.timed_steps + AFTER_TIMING if self.timed_steps else 0)

    @property
    def last_step(self) -> int:
        return self.steps_before_recording + self.steps if self.capture else self.skip + self.timed_steps


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    step_seconds: list[float]
    first_step_seconds: float  # from making the optimizer to its first step, compiling included
    peak_bytes: int | None
    parameters_before: list[float]  # a fixed sample of this rank's, after the second step
    parameters_after: list[float]


class Report(msgspec.Struct, kw_only=True):
    """Of one process that has made an optimizer."""

    rank: int = 0
    world_size: int = 1
    steps: int = 0  # stands still once the process has finished
    finished: bool = False  # all that was asked is done
    recorded: bool = False
    plan_applied: bool = False
    refused: bool = False  # the plan cannot be applied, for the reason in `problem`
    problem: str | None = None
    timing: Timing | None = None

    def write(self, folder: str) -> None:
        with atomic_write(Path(folder, f"{socket.gethostname()}-{os.getpid()}.json")) as stream:
            stream.write(msgspec.json.encode(self))


def read_reports(folder: str) -> list[Report]:
    reports = [msgspec.json.decode(path.read_bytes(), type=Report) for path in Path(folder).glob("*.json")]
    return sorted(reports, key=lambda report: report.rank)
