"""Applying a plan to FSDP2, through `fully_shard`."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn import Module

from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan, PlanSource, as_plan
from tracelens.model.terms import Flavour
from tracelens.model.units import count
from tracelens.training import applied
from tracelens.training.module_names import plain_name


def apply_fsdp2(model: Module, plan: PlanSource, **fully_shard_options: Any) -> Module:
    """Shard `model` in place as an FSDP2 plan says, and set its prefetching. Call it before making the optimizer.

        tracelens.apply_fsdp2(model, "plan.json", mesh=mesh, mp_policy=policy)

    It takes the place of the script's `fully_shard` calls, and passes the keywords on to each. On a model that is
    sharded already it sets prefetching and resharding only. If the plan does not fit, the model is left untouched.
    """
    checked_plan = as_plan(plan)
    if checked_plan.flavour not in (Flavour.FSDP2, Flavour.FSDP2_COMPILED):
        remedy = "; use tracelens.compile_options" if checked_plan.flavour is Flavour.SIMPLE_FSDP else ""
        raise TracelensError(f"the plan is for {checked_plan.flavour}, not FSDP2{remedy}")
    groups = _groups_in_forward_order(model, checked_plan)
    unsharded = _still_to_shard(model, groups, checked_plan)
    if checked_plan.bucket_mb is not None and not checked_plan.module_groups:
        warnings.warn("tracelens: `bucket_mb` has no effect: FSDP2's buckets are its `module_groups`", stacklevel=2)
    if blocks := _blocks_left_to_the_root(model, unsharded):
        warnings.warn(
            f"tracelens: the plan leaves out {blocks[0]!r} ({count(len(blocks), 'such block')} in all), so the root "
            "gathers it and keeps it for the whole step; was the plan made for a smaller model?",
            stacklevel=2,
        )

    if checked_plan.reduce_dtype is not None:
        policy = fully_shard_options.get("mp_policy") or MixedPrecisionPolicy()
        fully_shard_options["mp_policy"] = dataclasses.replace(
            policy, reduce_dtype=getattr(torch, checked_plan.reduce_dtype)
        )
    # Children before their parents, or the parent would take their parameters.
    position = {module: index for index, module in enumerate(model.modules())}
    for group in sorted(unsharded, key=lambda group: -max(position[module] for module in group)):
        fully_shard(group if len(group) > 1 else group[0], **fully_shard_options)
    if not isinstance(model, FSDPModule):
        fully_shard(model, **fully_shard_options)

    if checked_plan.reshard_after_forward is not None:
        for module in model.modules():
            if module is not model and isinstance(module, FSDPModule):
                module.set_reshard_after_forward(checked_plan.reshard_after_forward, recurse=False)
    if depth := checked_plan.prefetch or int(checked_plan.reorder):
        _prefetch([group[0] for group in groups], depth)
    applied.note_model(checked_plan, model)
    return model


def _groups_in_forward_order(model: Module, plan: Plan) -> list[list[Module]]:
    """With no names in the plan, the groups are those that the model is sharded into."""
    modules: dict[str, Module] = {}
    for name, module in model.named_modules():
        modules.setdefault(plain_name(name), module)  # a wrapper comes before what it wraps
    group_of = {name: group for group in plan.module_groups for name in group}
    ordered_groups = dict.fromkeys(group_of.get(name, (name,)) for name in (*plan.prefetch_order, *group_of))
    if missing := [name for group in ordered_groups for name in group if plain_name(name) not in modules]:
        raise TracelensError(f"the plan names the module {missing[0]!r}, which {type(model).__name__} does not have")
    if ordered_groups:
        return [[modules[plain_name(name)] for name in group] for group in ordered_groups]
    sharded = [module for module in model.modules() if module is not model and isinstance(module, FSDPModule)]
    if not sharded:
        raise TracelensError("the plan names no modules; call fully_shard on the blocks first, then apply_fsdp2")
    by_state: dict[object, list[Module]] = {}
    for module in sharded:
        by_state.setdefault(fully_shard.state(module), []).append(module)
    return list(by_state.values())


def _still_to_shard(model: Module, groups: list[list[Module]], plan: Plan) -> list[list[Module]]:
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    already_sharded = {inner for module in sharded for inner in module.modules()}
    unsharded = [group for group in groups if not _is_one_bucket(group)]
    if any(module in already_sharded for group in unsharded for module in group) or (sharded and plan.reduce_dtype):
        raise TracelensError(
            "the plan changes the buckets or the reduction dtype of a model that is sharded already; "
            "call apply_fsdp2 in place of fully_shard"
        )
    for module in (module for group in unsharded for module in group):
        if isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict):
            raise TracelensError(f"the plan names a {type(module).__name__}, which has no forward; name its members")
    return unsharded


def _blocks_left_to_the_root(model: Module, unsharded: list[list[Module]]) -> list[str]:
    """Modules that no bucket covers, though others of their class in the same container get one."""
    planned = {module for group in unsharded for module in group}
    buckets = planned | {module for module in model.modules() if isinstance(module, FSDPModule)}
    covered = {inner for module in buckets for inner in module.modules()}
    uncovered = set()
    for container in model.modules():
        if isinstance(container, torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential):
            classes = {type(child) for child in container.children() if child in planned}
            uncovered |= {child for child in container.children() if type(child) in classes and child not in covered}
    return [plain_name(name) for name, module in model.named_modules() if module in uncovered]


def _is_one_bucket(group: list[Module]) -> bool:
    if not all(isinstance(module, FSDPModule) for module in group):
        return False
    return len({fully_shard.state(module) for module in group}) == 1


def _prefetch(buckets: Sequence[Module], depth: int) -> None:
    for index, bucket in enumerate(buckets):
        bucket.set_modules_to_forward_prefetch(list(buckets[index + 1 : index + 1 + depth]))
        bucket.set_modules_to_backward_prefetch(list(reversed(buckets[max(0, index - depth) : index])))
