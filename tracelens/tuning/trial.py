"""One run of the command: skip some steps, time some, record a few, and stop."""

import re
import shutil
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import msgspec
import numpy as np

from tracelens.model.plan import write_plan
from tracelens.model.units import count, duration
from tracelens.training.launch.foreground import NO_STEP
from tracelens.training.launch.job import GRACE, Job, all_finished
from tracelens.training.launch.protocol import Report, Request, Timing, read_reports
from tracelens.tuning.candidates import Candidate
from tracelens.tuning.record import Status, Trial, Tuning, trial_folder

RECORDED_STEPS = 3
LOG_TAIL = 2**16  # bytes
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|out of memory|can't allocate memory|oom[-_]kill|\bMemoryError")
_ERROR_LINE = re.compile(r"^(?:\[\w+\]: *)?((?:\w+\.)*(?!ChildFailed)\w*(?:Error|Exception)\b.*)$", re.MULTILINE)

Progress = Callable[[int, int], None]  # steps done, of how many


class OutOfTime(Exception):
    pass


@dataclass(frozen=True)
class Patience:
    """Seconds without a finished step after which a job counts as hung."""

    starting: float
    stepping: float
    deadline: float  # of the whole tuning, on the monotonic clock


def run_trial(
    folder: Path, tuning: Tuning, candidate: Candidate | None, patience: Patience, progress: Progress
) -> Trial:
    """`candidate` is None for the unchanged job. Whatever happens, no process of the trial outlives this call."""
    number = len(tuning.trials) + 1
    home = trial_folder(folder, number)
    shutil.rmtree(home, ignore_errors=True)  # an interrupted attempt
    (home / "reports").mkdir(parents=True)
    if candidate:
        write_plan(candidate.plan, home / "plan.json")
    request = Request(
        reports=str(home / "reports"),
        capture=str(home),
        plan=str(home / "plan.json") if candidate else tuning.plan,
        skip=tuning.skip,
        timed_steps=tuning.steps,
        steps=RECORDED_STEPS,
        stop=True,
    )
    began = time.monotonic()
    with (home / "log.txt").open("wb") as log:
        job = Job(tuning.command, request, log)
        try:
            exit_status, silence = _watch(job, patience, progress)
        finally:
            job.end()
    reports = job.reports()
    trial = Trial(
        number=number,
        title=candidate.title if candidate else "The unchanged job",
        candidate=candidate.identity if candidate else None,
        changes_numerics=bool(candidate and candidate.changes_numerics),
        predicted_ratio=candidate.predicted_ratio if candidate else None,
        status="timed",
        wall_seconds=time.monotonic() - began,
    )
    if all_finished(reports):
        first = tuning.baselines[:1]
        reference = read_reports(str(trial_folder(folder, first[0].number) / "reports")) if first else []
        return _with_times(trial, _timings(reports), _timings(reference))
    status, detail = _failure(reports, request, exit_status, silence, _tail(home / "log.txt"))
    return msgspec.structs.replace(trial, status=status, detail=detail)


def _watch(job: Job, patience: Patience, progress: Progress) -> tuple[int | None, float]:
    """The exit status, or None for a job that is still running; and the seconds since its last step."""
    steps, moved = 0, time.monotonic()
    while (status := job.wait(0.5)) is None:
        reports, now = job.reports(), time.monotonic()
        if (reached := min((report.steps for report in reports), default=0)) > steps:
            steps, moved = reached, now
        progress(steps, job.request.last_step)
        if all_finished(reports):
            return job.wait(GRACE), 0
        if now > patience.deadline:
            raise OutOfTime
        # Early steps may still compile, and the last ones write the trace.
        is_steady = job.request.skip <= steps < job.request.skip + job.request.timed_steps
        if now - moved > (patience.stepping if is_steady else patience.starting):
            break
    return status, time.monotonic() - moved


def _timings(reports: list[Report]) -> list[Timing]:
    return [report.timing for report in reports if report.timing]


def _with_times(trial: Trial, timings: list[Timing], reference: list[Timing]) -> Trial:
    steps = [fmean(seconds) for seconds in zip(*(timing.step_seconds for timing in timings), strict=True)]
    return msgspec.structs.replace(
        trial,
        steps_us=tuple(round(1e6 * seconds, 1) for seconds in steps),
        peak_bytes=max((timing.peak_bytes for timing in timings if timing.peak_bytes), default=None),
        compile_seconds=max(max(timing.first_step_seconds for timing in timings) - median(steps), 0),
        parameter_difference=_parameter_difference(timings, reference),
    )


def _parameter_difference(timings: list[Timing], reference: list[Timing]) -> float | None:
    reached = np.array([value for timing in timings for value in timing.parameters_after])
    expected = np.array([value for timing in reference for value in timing.parameters_after])
    start = np.array([value for timing in reference for value in timing.parameters_before])
    if len(reached) != len(expected) or not (moved := np.linalg.norm(expected - start)):
        return None
    return float(np.linalg.norm(reached - expected) / moved)


def _tail(log: Path) -> str:
    with log.open("rb") as stream:
        stream.seek(max(log.stat().st_size - LOG_TAIL, 0))
        return stream.read().decode(errors="replace")


def _failure(
    reports: list[Report], request: Request, exit_status: int | None, silence: float, log: str
) -> tuple[Status, str]:
    steps = max((report.steps for report in reports), default=0)
    error = next(iter(_ERROR_LINE.findall(log)), "").strip()[:300]
    if refusal := next((report.problem for report in reports if report.refused), None):
        return "refused", refusal
    if mismatch := re.search(r"the plan does not fit this graph: .*", log):
        return "refused", f"T{mismatch[0][1:300]}"
    if _OUT_OF_MEMORY.search(log):
        return "out of memory", error
    if exit_status is None:
        return "hung", f"No step ended for {duration(1e9 * silence)}, after {count(steps, 'step')}. {error}".strip()
    if exit_status == 0:
        early = f"The job ended after {count(steps, 'step')}, and a trial needs {request.last_step}."
        return "crashed", f"{early} Let it run longer, or lower --skip or --steps." if steps else NO_STEP
    how = f"was ended by {signal.Signals(-exit_status).name}" if exit_status < 0 else f"exited with {exit_status}"
    return "crashed", f"The command {how} after {count(steps, 'step')}. {error}".strip()
