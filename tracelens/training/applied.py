"""Which plans this process was given, and whether they took effect."""

import atexit
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.utils import counters
from torch.optim.optimizer import register_optimizer_step_post_hook

from tracelens.model.plan import Plan, digest

_exact: dict[str, Plan] = {}  # by digest
_unconfirmed: set[str] = set()
_as_options: list[tuple[Plan, Mapping[str, Any]]] = []
_on_models: "WeakKeyDictionary[torch.nn.Module, Plan]" = WeakKeyDictionary()


def expect_graph(plan: Plan) -> None:
    """Warn if the exact plan has met no graph by the next optimizer step, or by the end of the process."""
    _exact[digest(plan)] = plan
    _unconfirmed.add(digest(plan))
    _watch_for_the_first_step()


def note_imposed(plan: Plan, number: int) -> None:
    """Inductor stores its counters with each graph, and counts them again when it loads that from its cache."""
    counters["inductor"][f"tracelens {digest(plan)} {number}"] += 1


def imposed(counter_names: Iterable[str]) -> tuple[Plan, int] | None:
    """The plan, and the number of its graph, that a compiled graph's counters name."""
    return next(((_exact[key], number) for key, number in _marks(counter_names) if key in _exact), None)


def was_imposed(plan: Plan) -> bool:
    return digest(plan) in {key for key, _ in _marks(counters["inductor"])}


def note_options(plan: Plan, options: Mapping[str, Any]) -> None:
    _as_options.append((plan, dict(options)))


def note_model(plan: Plan, model: "torch.nn.Module") -> None:
    _on_models[model] = plan


def plan_behind(model: "torch.nn.Module | None", options: Mapping[str, Any]) -> Plan | None:
    """The version 1 plan that sharded the model, or that gave it these compile options."""
    for module in () if model is None else model.modules():
        if module in _on_models:
            return _on_models[module]
    in_force = [
        (plan, requested)
        for plan, requested in _as_options
        if requested and all(options.get(name) == requested[name] for name in requested)
    ]
    return max(reversed(in_force), key=lambda entry: len(entry[1]))[0] if in_force else None


def _marks(counter_names: Iterable[str]) -> list[tuple[str, int]]:
    words = (name.split() for name in counter_names if name.startswith("tracelens "))
    return [(key, int(number)) for _, key, number in words]


@cache
def _watch_for_the_first_step() -> None:
    register_optimizer_step_post_hook(_warn_of_idle_plans)
    atexit.register(_warn_of_idle_plans)


def _warn_of_idle_plans(*_hook_arguments: object) -> None:
    if torch.compiler.is_compiling() or not _unconfirmed:
        return
    idle = _unconfirmed - {key for key, _ in _marks(counters["inductor"])}
    _unconfirmed.clear()
    if idle:
        warnings.warn(
            "tracelens: the plan has had no effect so far: no graph that gathers parameters was compiled with it. "
            "Pass its options to the `torch.compile` call for the SimpleFSDP model.",
            stacklevel=2,
        )
