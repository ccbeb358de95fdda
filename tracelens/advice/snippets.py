"""The lines to paste for an edit, for each flavour. Names from a trace only ever appear as string literals."""

from pprint import pformat
from typing import NamedTuple

from tracelens.model.plan import Plan
from tracelens.model.terms import Flavour
from tracelens.training.inductor_options import inductor_snippet
from tracelens.whatif import Edit

FSDP2 = (Flavour.FSDP2, Flavour.FSDP2_COMPILED)


class Layout(NamedTuple):
    world_size: int
    data_parallel: int  # shards x replicas
    parameter_dtype: str | None  # as gathered


def snippet(edit: Edit, plan: Plan, layout: Layout) -> str:
    """`plan` is the edit's own. Empty where no setting expresses the edit."""
    # A new policy replaces the old one, so it has to repeat the run's own parameter dtype.
    computes_in = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}.get(layout.parameter_dtype or "")
    precision = (f"param_dtype={computes_in}, " if computes_in else "") + "reduce_dtype=torch.bfloat16"
    if plan.flavour is Flavour.SIMPLE_FSDP:
        parts = _simple_fsdp(edit, plan)
    elif plan.flavour in FSDP2:
        parts = _fsdp2(edit, plan, precision)
    elif plan.flavour is Flavour.FSDP1:
        parts = _fsdp1(edit, precision)
    else:
        parts = _ddp(edit) if plan.flavour is Flavour.DDP else []
    if edit.shard_size:
        parts.insert(0, _hybrid_mesh(layout, edit.shard_size))
    return "\n\n".join(filter(None, parts))


def _literal(value: object) -> str:
    return pformat(value, width=84, compact=True).replace("\n", "\n    ")


def _hybrid_mesh(layout: Layout, shards: int) -> str:
    replicas = layout.data_parallel // shards
    mesh = (
        "from torch.distributed.device_mesh import init_device_mesh\n\n"
        f'mesh = init_device_mesh("cuda", ({replicas}, {shards}), mesh_dim_names=("replicate", "shard"))'
        if layout.data_parallel == layout.world_size
        else f"# Make your mesh's data-parallel axes {replicas} replicas of {shards} shards, and keep its other axes."
    )
    flags = f"--parallelism.data_parallel_replicate_degree {replicas} --parallelism.data_parallel_shard_degree {shards}"
    return f"{mesh}\n# torchtitan: {flags}"


def _simple_fsdp(edit: Edit, plan: Plan) -> list[str]:
    titan = ""
    if edit.keep_parameters:
        titan = "# torchtitan: --parallelism.fsdp_reshard_after_forward never"
    elif (edit.rebuckets or plan.reorder) and not plan.on_cpu and not edit.bf16_reduce:
        passes = "transformer_block_bucketing" if edit.wrap == "module" else "auto_bucketing"
        titan = f"# torchtitan's graph trainer has no size flag. Nearest: --compile.mode jit --compile.passes {passes}"
    return ["" if edit.wrap else inductor_snippet(plan), titan]


def _fsdp2(edit: Edit, plan: Plan, precision: str) -> list[str]:
    parts = []
    if plan.module_groups or edit.bf16_reduce:
        policy = ", mp_policy=policy" if edit.bf16_reduce else ""
        imports = "MixedPrecisionPolicy, fully_shard" if policy else "fully_shard"
        lines = [f"from torch.distributed.fsdp import {imports}", ""]
        if policy:
            lines.append(f"policy = MixedPrecisionPolicy({precision})")
        if plan.module_groups:
            lines += [
                "# In place of your fully_shard calls; keep their mesh and other arguments.",
                f"groups = {_literal([list(group) for group in plan.module_groups])}",
                "for names in groups:",
                f"    fully_shard([model.get_submodule(name) for name in names]{policy})",
            ]
        parts.append(
            "\n".join(
                [*lines, f"fully_shard(model{policy})" + ("  # and each block" if not plan.module_groups else "")]
            )
        )
    if len(plan.prefetch_order) > 1 and plan.prefetch:
        parts.append(
            f"order = {_literal(list(plan.prefetch_order))}\n"
            "units = [model.get_submodule(name) for name in order]\n"
            "for index, unit in enumerate(units):\n"
            f"    unit.set_modules_to_forward_prefetch(units[index + 1 : index + {plan.prefetch + 1}])\n"
            "    if index:\n"
            f"        unit.set_modules_to_backward_prefetch(units[max(index - {plan.prefetch}, 0) : index][::-1])"
        )
    if edit.keep_parameters:
        parts.append(
            "model.set_reshard_after_forward(False)\n# torchtitan: --parallelism.fsdp_reshard_after_forward never"
        )
    if edit.reduce_last_only:
        parts.append(
            "for index, batch in enumerate(micro_batches):\n"
            "    model.set_requires_gradient_sync(index == len(micro_batches) - 1)\n"
            "    model(batch).backward()"
        )
    return parts


_NO_SYNC = (
    "for batch in micro_batches[:-1]:\n"
    "    with model.no_sync():\n"
    "        model(batch).backward()\n"
    "model(micro_batches[-1]).backward()"
)


def _fsdp1(edit: Edit, precision: str) -> list[str]:
    strategy = ("SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")[
        bool(edit.shard_size) * (1 + edit.keep_parameters)
    ]
    settings = (
        (edit.reorder or edit.prefetch, "forward_prefetch=True"),
        (edit.reorder or edit.prefetch, "backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE"),
        (edit.keep_parameters or edit.shard_size, f"sharding_strategy=fsdp.ShardingStrategy.{strategy}"),
        (edit.shard_size, "device_mesh=mesh"),
        (edit.bf16_reduce, f"mixed_precision=fsdp.MixedPrecision({precision})"),
    )
    lines = "".join(f"    {setting},\n" for applies, setting in settings if applies)
    call = (
        "from torch.distributed import fsdp\n\n"
        f"model = fsdp.FullyShardedDataParallel(\n    model,  # and your other arguments\n{lines})"
    )
    return [call if lines else "", _NO_SYNC if edit.reduce_last_only else ""]


def _ddp(edit: Edit) -> list[str]:
    return [
        f"model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb={edit.bucket_mb:g})"
        if edit.bucket_mb
        else "",
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook\n\n"
        "model.register_comm_hook(None, bf16_compress_hook)"
        if edit.bf16_reduce
        else "",
        _NO_SYNC if edit.reduce_last_only else "",
    ]
