"""Running a job as if the user had typed its command."""

import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from tracelens.model.units import count
from tracelens.training.launch.job import GRACE, Job, all_finished
from tracelens.training.launch.protocol import Report, Request

PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
NO_STEP = (
    "No training step was seen. tracelens counts the steps of a torch.optim.Optimizer, in the Python processes that "
    "inherit PYTHONPATH and TRACELENS_RUN and are not started with -I, -E or -S."
)


def run_in_foreground(command: Sequence[str], request: Request) -> tuple[int, list[Report]]:
    """The exit status, which is negative after a signal, and what the job's processes reported."""
    with tempfile.TemporaryDirectory(prefix=".reports-", dir=request.capture, ignore_cleanup_errors=True) as folder:
        job = Job(command, msgspec.structs.replace(request, reports=folder))

        def pass_on(number: int, _frame: object) -> None:
            if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
                job.process.send_signal(number)

        for name in PASSED_ON:
            signal.signal(getattr(signal, name), pass_on)
        while (status := job.wait(0.5)) is None and not (request.stop and all_finished(job.reports())):
            pass
        reports = job.reports()
        if request.stop and all_finished(reports):  # the job was cut short, and its launcher may call that a failure
            job.wait(GRACE)
            job.end()
            status = 0
        return status or 0, reports


def _is_in_foreground() -> bool:
    """Then the terminal has sent its signal to the job too."""
    with suppress(OSError), open("/dev/tty") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def outcome(request: Request, reports: list[Report]) -> list[str]:
    """What came of the request, in sentences."""
    if problems := [report.problem for report in reports if report.problem]:
        return list(dict.fromkeys(problems))
    if not (steps := max((report.steps for report in reports), default=0)):
        elsewhere = "" if request.capture else " Steps on other machines cannot be seen from here."
        return [NO_STEP + elsewhere]
    sentences = []
    if request.plan and all(report.plan_applied for report in reports):
        sentences.append("The plan was applied.")
    if recorded := sum(report.recorded for report in reports):
        sentences.append(f"Recorded {count(recorded, 'rank')} in {request.capture}.")
    if request.capture and steps < request.last_step:
        sentences.append(
            f"The job ended after {count(steps, 'step')}, and the recording needs {request.last_step}. "
            "Let it run longer, or lower --skip or --steps."
        )
    return sentences
