"""`tracelens predict`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from tracelens.cli.common import Json, print_json, print_page, warn
from tracelens.cli.loading import ALL_EXTRAS, Loading, Paths, positive, reads_traces
from tracelens.cli.recommend import save_plan
from tracelens.model.errors import TracelensError

WorldSize = Annotated[int | None, Option(metavar="N", help="Predict the job on N GPUs, with the same batch on each.")]
GpusPerNode = Annotated[int | None, Option(metavar="N", help="With --world-size. Default: from the trace.")]
NetworkBandwidth = Annotated[
    float | None,
    Option(metavar="GB/S", help="With --world-size: of each GPU to other nodes. One 400 Gbit/s adapter each is 50."),
]


@reads_traces(*ALL_EXTRAS)
def predict(
    paths: Paths,
    bucket_mb: Annotated[
        float | None, Option(metavar="N", callback=positive, help="Bucket cap, in MiB of unsharded bytes.")
    ] = None,
    wrap: Annotated[
        Literal["module", "auto"] | None, Option(help="One bucket a block, or SimpleFSDP's greedy auto-wrapping.")
    ] = None,
    reorder: Annotated[
        bool | None, Option("--reorder/--no-reorder", help="Prefetch gathers and sink waits. Default: as recorded.")
    ] = None,
    prefetch: Annotated[
        int | None, Option(min=1, metavar="N", help="Gather N buckets ahead; implies --reorder.")
    ] = None,
    exact: Annotated[
        bool, Option("--exact", help="Search a schedule for tracelens' own graph pass, with any buckets given.")
    ] = False,
    keep_parameters: Annotated[bool, Option("--keep-parameters", help="Do not reshard after forward.")] = False,
    reduce_last_only: Annotated[
        bool, Option("--reduce-last-only", help="Reduce only on the last micro-batch.")
    ] = False,
    bf16_reduce: Annotated[bool, Option("--bf16-reduce", help="Reduce gradients in bf16.")] = False,
    shard_size: Annotated[int | None, Option(min=2, metavar="N", help="HSDP: shard within groups of N ranks.")] = None,
    bandwidth_scale: Annotated[
        float, Option(metavar="X", callback=positive, help="Multiply every link's bandwidth.")
    ] = 1.0,
    on_time: Annotated[
        list[int] | None, Option(min=0, metavar="RANK", help="Nobody waits for this rank. Repeatable.")
    ] = None,
    world_size: WorldSize = None,
    gpus_per_node: GpusPerNode = None,
    network_bandwidth: NetworkBandwidth = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="Write the change as a plan.")] = None,
    json: Json = False,
    *,
    loading: Loading,
) -> None:
    """Predict the step time after a change. With none, check the replay.

    \b
    Examples:
      tracelens predict traces/iteration_20 --bucket-mb 200 --reorder
      tracelens predict traces/iteration_20 --world-size 64 --gpus-per-node 8
    """
    if plan and (reduce_last_only or shard_size or on_time or bandwidth_scale != 1):
        raise TracelensError(
            "a plan can hold only --bucket-mb, --wrap, --exact, --reorder, --prefetch, "
            "--keep-parameters and --bf16-reduce"
        )
    from tracelens.advice.scaling import Scaling
    from tracelens.report.documents import prediction_document
    from tracelens.report.pages.advice import prediction_page
    from tracelens.report.pages.scaling import scaling_page
    from tracelens.report.scaling_document import scaling_document
    from tracelens.whatif.request import requested_cluster, requested_edit

    edit = requested_edit(
        bucket_mb=bucket_mb,
        wrap=wrap,
        exact=exact,
        reorder=reorder,
        prefetch=prefetch,
        keep_parameters=keep_parameters,
        reduce_last_only=reduce_last_only,
        shard_size=shard_size,
        bf16_reduce=bf16_reduce,
        bandwidth_scale=bandwidth_scale,
        on_time=on_time or (),
    )
    cluster = requested_cluster(world_size, gpus_per_node, network_bandwidth)
    diagnosis = loading.diagnose(paths)
    scaling = cluster and Scaling(diagnosis, cluster, edit)
    if plan and scaling and scaling.why_no_plan:
        raise TracelensError(f"--plan cannot go with --world-size {world_size}: {scaling.why_no_plan}")
    prediction = scaling.outcome.prediction if scaling else diagnosis.predictor.predict(edit)
    warnings = diagnosis.analysis.warnings + ([f"No prediction: {prediction.declined}."] if prediction.declined else [])
    if plan:
        warnings += save_plan(diagnosis, prediction, plan)
    warn(warnings)
    if json:
        print_json(scaling_document(scaling) if scaling else prediction_document(diagnosis, prediction), warnings)
    else:
        print_page(scaling_page(scaling) if scaling else prediction_page(diagnosis, prediction))
