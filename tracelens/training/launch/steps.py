"""Finding a training loop's steps and its model, from its optimizers alone."""

import gc
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

import torch
from torch.optim import Optimizer


class StepCounter:
    """Several optimizers are one step, which the last of them ends. Which one that is shows when any comes again."""

    def __init__(self) -> None:
        self._stepped: dict[int, None] = {}  # since the last step ended, in order
        self._last: int | None = None

    def ended_steps(self, optimizer: int) -> int:
        """How many steps are now known to have ended, given that this optimizer has just stepped."""
        ended = 0
        if optimizer in self._stepped:
            ended, self._last, self._stepped = 1, list(self._stepped)[-1], {}
        self._stepped[optimizer] = None
        if optimizer == self._last:
            ended, self._stepped = ended + 1, {}
        return ended


class StepWatch:
    """PyTorch's own hooks run inside the optimizer's span, where starting or stopping the profiler would cut it."""

    def __init__(
        self,
        on_optimizer: Callable[[], None],
        before_first: Callable[[], None],
        on_step: Callable[[list[Any]], None],
    ) -> None:
        self._on_optimizer, self._before_first, self._on_step = on_optimizer, before_first, on_step
        self._counter, self._optimizers = StepCounter(), dict[int, Any]()
        self._depth = self._pending = 0
        self._after_backward = False

    def install(self) -> None:
        with_span = Optimizer.profile_hook_step

        def with_watch(step: Callable[..., Any]) -> Callable[..., Any]:
            self._on_optimizer()
            inner = with_span(step)
            # A compiled step would otherwise trace these, and run them only once.
            enter, leave, stepped = map(torch.compiler.disable, (self._enter, self._leave, self._stepped))

            @wraps(inner)
            def watched(optimizer: Any, *args: Any, **keywords: Any) -> Any:
                enter()
                try:
                    result = inner(optimizer, *args, **keywords)
                finally:
                    leave()
                stepped(optimizer)
                return result

            return watched

        Optimizer.profile_hook_step = staticmethod(with_watch)

    def _enter(self) -> None:
        self._depth += 1

    def _leave(self) -> None:
        self._depth -= 1

    def _stepped(self, optimizer: Any) -> None:
        if self._depth:
            return  # a container steps the optimizers that it holds
        if not self._optimizers:
            self._before_first()
        self._optimizers.setdefault(id(optimizer), optimizer)
        self._pending += self._counter.ended_steps(id(optimizer))
        if torch._C._current_graph_task_id() == -1:
            self._flush()
        elif not self._after_backward:
            self._flush_after_backward()

    def _flush(self) -> None:
        while self._pending:
            self._pending -= 1
            self._on_step(list(self._optimizers.values()))

    def _flush_after_backward(self) -> None:
        """A gradient's hook may run on another thread than the one that owns the profiler."""
        self._after_backward, backward = True, torch.autograd.backward

        @wraps(backward)
        def backward_then_step(*args: Any, **keywords: Any) -> None:
            backward(*args, **keywords)
            if torch._C._current_graph_task_id() == -1:
                self._flush()

        torch.autograd.backward = backward_then_step


def stepped_parameters(optimizers: Iterable[Any]) -> list["torch.Tensor"]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return list({id(tensor): tensor for group in groups for tensor in group["params"]}.values())


def live_modules() -> list["torch.nn.Module"]:
    return [instance for instance in gc.get_objects() if issubclass(type(instance), torch.nn.Module)]


def find_model(parameters: list["torch.Tensor"]) -> "torch.nn.Module | None":
    """The outermost module that holds most of them."""
    optimized, modules = set(map(id, parameters)), [module for module in live_modules() if "_modules" in vars(module)]
    children = {id(child) for module in modules for child in module._modules.values()}
    parameters_held = {
        module: sum(id(tensor) in optimized for tensor in module.parameters())
        for module in modules
        if id(module) not in children
    }
    return max(
        (module for module in parameters_held if parameters_held[module]), key=parameters_held.__getitem__, default=None
    )
