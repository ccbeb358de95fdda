"""`tracelens.capture`, driven from outside the training loop. No fault in it stops the training."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

import torch

from tracelens.training.launch.protocol import Request

if TYPE_CHECKING:
    from tracelens.training.capture import Capture

OTHER_PROFILER = (
    "The job runs a profiler of its own, and only one can run at a time, so tracelens records nothing more. "
    "Turn the job's profiler off, or open the traces that it writes."
)


class Recorder:
    def __init__(self, request: Request, complain: Callable[[str], None]) -> None:
        self._request, self._complain = request, complain
        self._stack = ExitStack()
        self._capture: Capture | None = None
        self._steps = 0
        self._is_ours = self._closed = False
        self._others: set[int] = set()
        self._watch_for_others(torch.profiler.profile, "start", "stop")
        self._watch_for_others(torch.autograd.profiler.profile, "_prepare_trace", "__exit__")

    @property
    def saved(self) -> bool:
        return bool(self._capture and self._capture.path)

    @property
    def is_profiling(self) -> bool:
        return not self._closed and self._steps >= self._request.steps_before_recording

    def start(self, model: Callable[[], "torch.nn.Module | None"], steps_done: int) -> None:
        request, self._steps = self._request, steps_done
        with self._guarded():
            from tracelens.training import facts
            from tracelens.training.calibration import time_groups
            from tracelens.training.capture import capture

            if request.calibrate:  # before anything that could fail on one rank alone
                facts.link_samples[:] = time_groups()
            if self._others:
                return self._give_up(OTHER_PROFILER)
            assert request.capture is not None
            skip = request.steps_before_recording - steps_done
            options = {name: getattr(request, name) for name in ("steps", "memory", "ranks", "tokens_per_step")}
            self._capture = self._stack.enter_context(
                capture(request.capture, model(), skip=skip, overwrite=True, **options)
            )
        return None

    def step(self) -> None:
        self._steps += 1
        if self._capture and not self._closed:
            with self._guarded():
                self._capture.step()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with self._guarded():
                self._stack.close()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        was_ours, self._is_ours = self._is_ours, True
        try:
            yield
        except Exception as error:
            self._give_up(f"The recording failed, and the training went on: {error!r}.")
        finally:
            self._is_ours = was_ours

    def _give_up(self, problem: str) -> None:
        print(f"tracelens: {problem}", file=sys.stderr)
        self._complain(problem)
        self.close()

    def _watch_for_others(self, profiler: Any, opening: str, closing: str) -> None:
        """An idle profiler counts too: it marks steps of its own in whatever is being recorded."""
        open_it, close_it = getattr(profiler, opening), getattr(profiler, closing)

        @wraps(open_it)
        def opened(instance: object, *args: Any) -> Any:
            if not self._is_ours:
                self._others.add(id(instance))
                if self._capture and not self._closed:
                    self._give_up(OTHER_PROFILER)
            return open_it(instance, *args)

        @wraps(close_it)
        def closed(instance: object, *args: Any) -> Any:
            self._others.discard(id(instance))
            return close_it(instance, *args)

        setattr(profiler, opening, opened)
        setattr(profiler, closing, closed)
