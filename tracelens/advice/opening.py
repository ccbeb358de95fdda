"""From paths to a diagnosis, with the command line's options."""

import threading
from collections.abc import Callable, Sequence

from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis
from tracelens.pipeline.loader import load

Progress = Callable[[int, int], None]
Opener = Callable[[Sequence[str], Progress, threading.Event | None], Diagnosis]


def open_run(
    paths: Sequence[str],
    progress: Progress,
    cancel: threading.Event | None,
    *,
    no_cache: bool = False,
    scheduler: str | None = None,
    comm_patterns: Sequence[str] | None = None,
    flavour: str | None = None,
    mesh: str | None = None,
    bandwidth: float | None = None,
    latency: float | None = None,
    memory_budget: int | None = None,
    peak_tflops: float | None = None,
    tokens_per_step: int | None = None,
) -> Diagnosis:
    """`latency` is in µs."""
    run = load(
        paths,
        comm_patterns=comm_patterns or (),
        flavour=flavour,
        mesh=mesh,
        cache=not no_cache,
        scheduler=scheduler,
        progress=progress,
        cancel=cancel,
    )
    return Diagnosis(Analysis(run, bandwidth, latency and latency * 1000, peak_tflops, tokens_per_step), memory_budget)
