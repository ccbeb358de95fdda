"""Lines to paste that several schemes share."""

from pprint import pformat

from tracelens.analysis import Analysis
from tracelens.model.terms import Traffic

NO_SYNC = (
    "for batch in micro_batches[:-1]:\n"
    "    with model.no_sync():\n"
    "        model(batch).backward()\n"
    "model(micro_batches[-1]).backward()"
)


def literal(value: object) -> str:
    return pformat(value, width=84, compact=True).replace("\n", "\n    ")


def torchtitan_settings(settings: dict[str, object]) -> str:
    """0.3.0 takes flags, and 0.4.0 only a recipe."""
    flags = " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in settings.items())
    fields = "; ".join(f"config.{name} = {value!r}".replace("'", '"') for name, value in settings.items())
    return f"# torchtitan 0.4.0: {fields}\n# torchtitan 0.3.0: {flags}"


TORCHTITAN_KEEPS = torchtitan_settings({"parallelism.fsdp_reshard_after_forward": "never"})
TORCHTITAN_BF16 = (
    '# torchtitan 0.4.0: config.training.mixed_precision_reduce = "bfloat16"\n'
    "# torchtitan 0.3.0 has no such setting: it allows only float32."
)


def bf16_policy(analysis: Analysis) -> str:
    """A new policy replaces the old one, so it has to repeat the dtype in which parameters are gathered."""
    gathered = analysis.buckets.filter(kind="all_gather", traffic=Traffic.FSDP.value)["dtype"].drop_nulls()
    computes_in = {"bf16": "torch.bfloat16", "fp16": "torch.float16"}.get(gathered[0] if len(gathered) else "")
    return (f"param_dtype={computes_in}, " if computes_in else "") + "reduce_dtype=torch.bfloat16"


def hybrid_mesh(analysis: Analysis, shards: int, new_world_size: int | None = None) -> str:
    sizes, world_size = {axis.traffic: axis.size or 1 for axis in reversed(analysis.axes)}, analysis.run.world_size
    data_parallel = sizes.get(Traffic.FSDP, world_size) * sizes.get(Traffic.HSDP, 1)
    replicas = data_parallel * (new_world_size or world_size) // world_size // shards
    device = "cpu" if analysis.run.on_cpu else "cuda"
    mesh = (
        "from torch.distributed.device_mesh import init_device_mesh\n\n"
        f'mesh = init_device_mesh("{device}", ({replicas}, {shards}), mesh_dim_names=("replicate", "shard"))'
        if data_parallel == world_size
        else f"# Make your mesh's data-parallel axes {replicas} replicas of {shards} shards, and keep its other axes."
    )
    degrees = {"parallelism.data_parallel_replicate_degree": replicas, "parallelism.data_parallel_shard_degree": shards}
    return f"{mesh}\n{torchtitan_settings(dict(degrees))}"
