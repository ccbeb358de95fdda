"""Starting a command with tracelens active in it, and ending what it started."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
import psutil

from tracelens.model.errors import TracelensError
from tracelens.training.launch.protocol import REQUEST_VARIABLE, REQUIRED_VARIABLE, Report, Request, read_reports

BOOT = Path(__file__).parent / "boot"
GRACE = 5.0  # seconds for a process to end by itself


class Job:
    """With a `log`, it runs apart from the terminal. Otherwise it shares the caller's input, output and signals."""

    def __init__(self, command: Sequence[str], request: Request, log: IO[bytes] | None = None) -> None:
        if REQUEST_VARIABLE in os.environ:
            raise TracelensError("this is already inside `tracelens run` or `tune`; give the outer one the options")
        self.request, self._marker = request, msgspec.json.encode(request).decode()
        environment = os.environ | {
            REQUEST_VARIABLE: self._marker,
            REQUIRED_VARIABLE: "1" if request.plan else "",
            "PYTHONPATH": os.pathsep.join(filter(None, (str(BOOT), os.environ.get("PYTHONPATH")))),
        }
        try:
            self.process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL if log else None,
                stdout=log,
                stderr=log,
                start_new_session=log is not None,
            )
        except OSError as error:
            raise TracelensError(f"{command[0]}: cannot be started: {error.strerror or error}") from error

    def wait(self, seconds: float) -> int | None:
        """The exit status, or None if it is still running."""
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(seconds)
        return None

    def reports(self) -> list[Report]:
        return read_reports(self.request.reports)

    def end(self) -> None:
        """End every process of the job on this machine. torchrun's workers leave its session, but keep its marker."""
        for stop in (psutil.Process.terminate, psutil.Process.kill):
            members = [
                process
                for process in psutil.process_iter(["environ"])
                if (process.info["environ"] or {}).get(REQUEST_VARIABLE) == self._marker
            ]
            if self.process.poll() is None:
                command = psutil.Process(self.process.pid)
                members = list({*members, command, *command.children(recursive=True)})
            for process in members:
                with suppress(psutil.NoSuchProcess):
                    stop(process)
            psutil.wait_procs(members, GRACE)
        self.process.wait()


def all_finished(reports: list[Report]) -> bool:
    return bool(reports) and all(report.finished for report in reports)
