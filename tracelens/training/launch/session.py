"""One process's part in `tracelens run`: what happens at the end of each step."""

import atexit
import os
import sys
import time
from contextlib import suppress
from typing import Any, NoReturn

import torch

from tracelens.model.errors import TracelensError
from tracelens.training.launch.imposition import Imposition
from tracelens.training.launch.protocol import AFTER_TIMING, Report, Request
from tracelens.training.launch.recorder import Recorder
from tracelens.training.launch.steps import find_model, stepped_parameters
from tracelens.training.launch.stopwatch import Stopwatch

FIRST_KNOWN_END = 2  # where the first step ended shows only during the second
PROGRESS_INTERVAL = 0.25  # seconds; a report takes about a millisecond to write


class Session:
    def __init__(self, request: Request) -> None:
        self._request, self._report = request, Report()
        self.imposition = Imposition(request.plan, bool(request.capture), self._refuse)
        self._recorder = Recorder(request, self._complain) if request.capture else None
        self._stopwatch = Stopwatch(request.skip, request.timed_steps) if request.timed_steps else None
        self._began = self._first_step_seconds = self._told = 0.0
        self._steps = 0

    def optimizer_made(self) -> None:
        self._began = self._began or time.perf_counter()

    def before_first_update(self) -> None:
        self._first_step_seconds = time.perf_counter() - self._began
        self._report.plan_applied = self.imposition.confirm()
        self._report.steps = 1
        self._tell()
        atexit.register(self._tell)

    def step_ended(self, optimizers: list[Any]) -> None:
        report, request = self._report, self._request
        self._steps += 1
        if not (self._recorder or self._stopwatch) or not FIRST_KNOWN_END <= self._steps <= request.last_step:
            return
        report.steps, is_last = self._steps, self._steps == request.last_step
        if self._stopwatch and not report.timing:
            report.timing = self._stopwatch.step_ended(self._steps, optimizers, self._first_step_seconds)
        if self._recorder:
            self._record(self._recorder, optimizers, is_last)
        if is_last and request.stop:
            self._stop()
        # A trial tells every step, outside the time that it measures, since `tune` goes by that to see a hang.
        is_due = self._stopwatch or time.monotonic() - self._told > PROGRESS_INTERVAL
        if is_last or (is_due and not (self._recorder and self._recorder.is_profiling)):
            report.finished = is_last
            self._tell()
        if self._stopwatch:
            self._stopwatch.step_begins()

    def _record(self, recorder: Recorder, optimizers: list[Any], is_last: bool) -> None:
        request = self._request
        opening = request.steps_before_recording - AFTER_TIMING if request.timed_steps else FIRST_KNOWN_END
        if self._steps == opening:
            recorder.start(lambda: find_model(stepped_parameters(optimizers)), self._steps)
            atexit.register(self._end_recording, recorder)
        elif self._steps > opening:
            recorder.step()
        if is_last:
            self._end_recording(recorder)

    def _end_recording(self, recorder: Recorder) -> None:
        atexit.unregister(self._end_recording)
        recorder.close()
        self._report.recorded = recorder.saved
        self._tell()

    def _tell(self) -> None:
        report, distributed, self._told = self._report, torch.distributed, time.monotonic()
        if distributed.is_available() and distributed.is_initialized():
            report.rank, report.world_size = distributed.get_rank(), distributed.get_world_size()
        with suppress(TracelensError):  # on another machine, the launcher's folder may not exist
            report.write(self._request.reports)

    def _complain(self, problem: str) -> None:
        self._report.problem = problem
        self._tell()

    def _refuse(self, reason: str) -> NoReturn:
        self._report.refused = True
        self._complain(f"The plan cannot be applied: {reason}.")
        raise SystemExit(f"tracelens: the plan cannot be applied: {reason}.")

    def _stop(self) -> NoReturn:
        """No `finally` block runs, so that a trainer which saves when interrupted saves nothing."""
        if self._report.world_size > 1:
            with suppress(RuntimeError):  # a peer that has passed the barrier may be gone already
                torch.distributed.barrier()
        self._report.finished = True
        self._tell()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)
