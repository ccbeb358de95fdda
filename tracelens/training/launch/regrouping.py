"""An FSDP2 plan, applied around the script's own `fully_shard` calls."""

import dataclasses
from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import msgspec
import torch
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn import Module

from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan
from tracelens.training.launch.steps import live_modules
from tracelens.training.module_names import plain_name


class Regrouping:
    """The modules of a group are sharded together, when the script asks for the last of them."""

    def __init__(self, plan: Plan, on_applied: Callable[[], None], refuse: Callable[[str], NoReturn]) -> None:
        self._plan, self._on_applied, self._refuse = plan, on_applied, refuse
        self._group_of = {name: group for group in plan.module_groups if len(group) > 1 for name in group}
        self._root: Module | None = None
        self._waiting: dict[str, Module] = {}

    def install(self) -> None:
        fully_shard, lazy_init = fsdp.fully_shard, FSDPState._lazy_init

        @wraps(fully_shard)
        def shard_as_planned(module: Any, **options: Any) -> Any:
            if self._plan.reduce_dtype is not None:
                policy = options.get("mp_policy") or fsdp.MixedPrecisionPolicy()
                options["mp_policy"] = dataclasses.replace(policy, reduce_dtype=getattr(torch, self._plan.reduce_dtype))
            modules = module if isinstance(module, list) else [module]
            names = [self._name(member) for member in modules] if self._group_of else []
            if not names or not all(name in self._group_of for name in names):
                return fully_shard(module, **options)
            self._waiting |= zip(names, modules, strict=True)
            for group in dict.fromkeys(self._group_of[name] for name in names):
                if all(name in self._waiting for name in group):
                    fully_shard([self._waiting.pop(name) for name in group], **options)
            return module

        @wraps(lazy_init)
        def finish_then_init(state: Any) -> None:
            if state._is_root is None:
                self._finish(state._modules[0])
            lazy_init(state)

        fsdp.fully_shard, FSDPState._lazy_init = shard_as_planned, finish_then_init

    def _name(self, module: Module) -> str:
        """Within the module that holds this one and has all that the plan names. Wrappers may have come since."""
        if self._root is None:
            roots = (root for root in live_modules() if vars(root).get("_modules") and module in root.modules())
            self._root = next((root for root in roots if self._group_of.keys() <= set(_names(root).values())), None)
        if self._root is None:
            self._refuse(f"it names the module {next(iter(self._group_of))!r}, which the sharded model does not have")
        return _names(self._root).get(module, "")

    def _finish(self, root: Module) -> None:
        """Before the first forward pass: set the prefetching and the resharding."""
        from tracelens.training import applied
        from tracelens.training.fsdp2 import apply_fsdp2

        if self._waiting:
            name = next(iter(self._waiting))
            self._refuse(f"it groups {', '.join(self._group_of[name])}, and the script does not shard all of them")
        try:
            apply_fsdp2(root, msgspec.structs.replace(self._plan, reduce_dtype=None))
        except TracelensError as error:
            self._refuse(str(error))
        applied.note_model(self._plan, root)
        self._on_applied()


def _names(root: Module) -> dict[Module, str]:
    return {module: plain_name(name) for name, module in root.named_modules()}
