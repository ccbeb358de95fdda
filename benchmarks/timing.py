"""The time and the memory of whole processes."""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

MB = 1e6
SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float  # of the process and its workers
    memory: float  # bytes: the peak resident sizes of the process and its workers, added up

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s ({self.cpu_seconds:.1f} CPU s), {self.memory / MB:,.0f} MB"


def typical(costs: Sequence[Cost]) -> Cost:
    """The median times and the highest memory."""
    return Cost(
        statistics.median(cost.seconds for cost in costs),
        statistics.median(cost.cpu_seconds for cost in costs),
        max(cost.memory for cost in costs),
    )


def alternating(rounds: int, *runs: Callable[[], Cost]) -> list[Cost]:
    """The typical cost of each of `runs`. Taking turns spreads a machine's drift over all."""
    by_round = [[run() for run in runs] for _ in range(rounds)]
    return [typical(costs) for costs in zip(*by_round, strict=True)]


def measure(command: Sequence[object], environment: dict[str, str] | None = None) -> Cost:
    print("running", *command[1:], file=sys.stderr)
    samples, ended = [0], threading.Event()

    def sample(process: psutil.Process) -> None:
        while not ended.wait(SAMPLE_SECONDS):
            with suppress(psutil.Error):
                samples.append(sum(map(_resident, (process, *process.children(recursive=True)))))

    with tempfile.TemporaryFile() as errors:
        start, cpu_start = time.perf_counter(), _children_cpu_seconds()
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=errors, env=environment)
        threading.Thread(target=sample, args=(psutil.Process(child.pid),)).start()
        try:
            status = child.wait()
        finally:
            ended.set()
        seconds = time.perf_counter() - start
        if status:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read().decode()[-2000:]}")
    return Cost(seconds, _children_cpu_seconds() - cpu_start, max(samples))


def _children_cpu_seconds() -> float:
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


def _resident(process: psutil.Process) -> int:
    """Linux keeps each process's own peak, which a sample could miss."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return process.memory_info().rss
