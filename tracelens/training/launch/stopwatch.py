"""Timing a trial's steps with the profiler off."""

import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from tracelens.training.launch.protocol import Timing
from tracelens.training.launch.steps import stepped_parameters

SAMPLED_VALUES = 64  # of each parameter
SAMPLED_RANKS = 8


class Stopwatch:
    def __init__(self, skip: int, steps: int) -> None:
        self._skip, self._steps = skip, steps
        self._seconds: list[float] = []
        self._began = 0.0
        self._before: list[float] | None = None

    def step_begins(self) -> None:
        self._began = time.perf_counter()

    def step_ended(self, step: int, optimizers: list[Any], first_step_seconds: float) -> Timing | None:
        """The result, once the last timed step has ended."""
        parameters = stepped_parameters(optimizers)
        on_device = torch.accelerator.is_available() and parameters[0].device.type != "cpu"
        if on_device:
            torch.accelerator.synchronize()
        if step > self._skip:
            self._seconds.append(time.perf_counter() - self._began)
        if self._before is None:
            self._before = _sample(parameters)
        if step == self._skip:
            _reset_peak(on_device)
        if len(self._seconds) < self._steps:
            return None
        return Timing(
            step_seconds=self._seconds,
            first_step_seconds=first_step_seconds,
            peak_bytes=_peak(on_device),
            parameters_before=self._before,
            parameters_after=_sample(parameters),
        )


def _sample(parameters: list["torch.Tensor"]) -> list[float]:
    if torch.distributed.is_initialized() and torch.distributed.get_rank() >= SAMPLED_RANKS:
        return []
    shards = (getattr(tensor, "_local_tensor", tensor).detach().flatten() for tensor in parameters)
    # An odd stride does not stay in one column of a matrix.
    values = torch.cat([shard[:: len(shard) // SAMPLED_VALUES | 1].float().cpu() for shard in shards])
    sample: list[float] = values.nan_to_num(1e30, 1e30, -1e30).tolist()
    return sample


def _reset_peak(on_device: bool) -> None:
    if on_device:
        torch.accelerator.reset_peak_memory_stats()
    else:
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux forgets the highest resident size


def _peak(on_device: bool) -> int | None:
    if on_device:
        return int(torch.accelerator.max_memory_allocated())
    with suppress(OSError, IndexError):
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return None
