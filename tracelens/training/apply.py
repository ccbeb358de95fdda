"""Applying a plan to SimpleFSDP, through `torch.compile`."""

import warnings
from typing import Any

from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import get_custom_graph_passes

from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan, PlanSource, as_plan
from tracelens.model.terms import Flavour
from tracelens.training import applied
from tracelens.training.exact_passes import LabelPass, SchedulePass, order_keeping_options
from tracelens.training.graph_passes import BucketPass, ReduceDtypePass, ReshardPass
from tracelens.training.inductor_options import inductor_options, needs_bucket_pass


def compile_options(plan: PlanSource) -> dict[str, Any]:
    """The `options` that make `torch.compile` follow a SimpleFSDP plan, given as a file or as its fields.

    model = torch.compile(model, options=tracelens.compile_options("plan.json"))
    """
    checked_plan = as_plan(plan)
    if checked_plan.flavour is not Flavour.SIMPLE_FSDP:
        is_fsdp2 = checked_plan.flavour in (Flavour.FSDP2, Flavour.FSDP2_COMPILED)
        remedy = "use tracelens.apply_fsdp2" if is_fsdp2 else "paste the lines that `tracelens recommend` prints"
        raise TracelensError(f"the plan is for {checked_plan.flavour}, whose collectives are not compiled; {remedy}")
    if checked_plan.schedule is not None:
        return _exact_options(checked_plan)
    if problem := _without_effect(checked_plan):
        warnings.warn(f"tracelens: {problem}", stacklevel=2)

    options = inductor_options(checked_plan)
    if checked_plan.reshard_after_forward is not None:
        _add_pass(options, "joint_custom_post_pass", ReshardPass(checked_plan))
    if checked_plan.reduce_dtype is not None:
        _add_pass(options, "post_grad_custom_post_pass", ReduceDtypePass(checked_plan))
    if needs_bucket_pass(checked_plan):
        _add_pass(options, "post_grad_custom_post_pass", BucketPass(checked_plan))
    applied.note_options(checked_plan, options)
    return options


def _exact_options(plan: Plan) -> dict[str, Any]:
    options = order_keeping_options(plan)
    _add_pass(options, "joint_custom_post_pass", LabelPass(plan))
    if plan.reshard_after_forward is not None:
        _add_pass(options, "joint_custom_post_pass", ReshardPass(plan))
    _add_pass(options, "post_grad_custom_post_pass", SchedulePass(plan))
    applied.expect_graph(plan)
    return options


def _add_pass(options: dict[str, Any], hook: str, graph_pass: object) -> None:
    """An option replaces the global setting, so passes that the user has set there are carried over."""
    options.setdefault(hook, list(get_custom_graph_passes(getattr(inductor_config, hook)))).append(graph_pass)


def _without_effect(plan: Plan) -> str | None:
    if plan.reorder and plan.on_cpu and inductor_config.deterministic:
        return "`reorder` has no effect: Inductor skips its reordering passes in deterministic mode"
    if plan.prefetch is not None and (plan.on_cpu or not plan.reorder or plan.bucket_mb is None):
        return "`prefetch` has no effect: SimpleFSDP takes it only on a GPU, with `reorder` and `bucket_mb`"
    return None
