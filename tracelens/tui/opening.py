"""A diagnosis that the views can read without waiting."""

import threading
from collections.abc import Sequence

from tracelens.advice.diagnosis import Diagnosis
from tracelens.model.errors import Cancelled

Source = Diagnosis | Sequence[str]  # a run, or its paths
WORKERS_STOP = 0.8  # seconds that the processes which read take to end

_MEASUREMENTS = (
    "times", "rank_times", "stretches", "collectives", "causes", "idle_causes", "health", "mesh", "fits", "buckets",
    "traffic", "rank_steps", "memory_peaks", "stage_times", "mean_step_times", "host_syncs", "whole_times",
)  # fmt: skip


def measured(diagnosis: Diagnosis, cancel: threading.Event) -> Diagnosis:
    """Work out all that the views read on the app's own thread."""
    for name in _MEASUREMENTS:
        if cancel.is_set():
            raise Cancelled
        getattr(diagnosis.analysis, name)
    _ = diagnosis.verdict
    return diagnosis
