"""`tracelens estimate`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Option

from tracelens.cli.common import Json, print_json, print_page, warn
from tracelens.model.errors import TracelensError

if TYPE_CHECKING:
    from tracelens.estimate import ModelShape, Setup

SEARCH_ROWS = 20
_REQUIRED_SHAPE = ("layers", "hidden", "ffn", "heads", "vocab")


def _number(text: str) -> Any:
    return Option(help=text, metavar="N")


def estimate(
    gpus: Annotated[int, _number("GPUs in the job.")],
    model: Annotated[
        str | None,
        Option(metavar="NAME|PATH", help="A preset such as llama3.1-70b, or a Hugging Face config.json."),
    ] = None,
    device: Annotated[
        str, Option(metavar="NAME|SIZE", help="A preset such as h200, or a size such as 48GiB.")
    ] = "h100",
    sharding: Annotated[
        Literal["fsdp", "zero1"], Option(help="zero1 is Megatron-LM's distributed optimizer.")
    ] = "fsdp",
    tp: Annotated[int | None, _number("Tensor-parallel degree, with sequence parallelism. Default: 1.")] = None,
    cp: Annotated[int | None, _number("Context-parallel degree. Default: 1.")] = None,
    pp: Annotated[int | None, _number("Pipeline stages, with the 1F1B schedule. Default: 1.")] = None,
    virtual_stages: Annotated[int, _number("Stages on each pipeline rank; above 1 is interleaved 1F1B.")] = 1,
    ep: Annotated[int | None, _number("Expert-parallel degree, out of the other ranks of a stage. Default: 1.")] = None,
    routing_imbalance: Annotated[
        float | None, _number("With --ep: the tokens that the fullest GPU receives, over the mean. Default: 1.25.")
    ] = None,
    optimizer: Annotated[
        Literal["adamw", "adamw-bf16", "adamw-8bit", "sgd", "muon"], Option(help="It sets the size of the states.")
    ] = "adamw",
    micro_batch: Annotated[int | None, _number("Sequences in a micro-batch. Default: 1.")] = None,
    seq_len: Annotated[int, _number("Tokens in a sequence.")] = 8192,
    global_batch: Annotated[
        int | None, _number("Sequences in a step. Default: enough to fill the pipeline; with --search, one a GPU.")
    ] = None,
    search: Annotated[
        bool, Option("--search", help="Try every --tp, --cp, --pp, --ep and --micro-batch that is not given.")
    ] = False,
    top: Annotated[
        int | None, Option(min=0, metavar="N", help=f"Rows of --search; 0 is all. Default: {SEARCH_ROWS}, all in JSON.")
    ] = None,
    replicate: Annotated[int | None, _number("FSDP: replicas of the sharded model (HSDP). Default: 1.")] = None,
    checkpointing: Annotated[
        Literal["none", "selective", "full"] | None, Option(help="FSDP: of activations. Default: selective.")
    ] = None,
    compile_: Annotated[
        Literal["none", "blocks", "whole"] | None,
        Option("--compile", help="FSDP: eager FSDP2 (the default), FSDP2 with compiled blocks, or SimpleFSDP."),
    ] = None,
    loss: Annotated[
        Literal["eager", "chunked", "compiled", "fused"] | None,
        Option(help="FSDP: how cross-entropy runs; fused is with the head. Default: eager."),
    ] = None,
    bucket_mb: Annotated[float | None, _number("FSDP: MiB of gathered parameters a bucket. Default: a block.")] = None,
    prefetch: Annotated[int | None, _number("FSDP: buckets gathered ahead. Default: 1.")] = None,
    reshard_after_forward: Annotated[
        bool | None,
        Option(
            "--reshard-after-forward/--no-reshard-after-forward",
            help="FSDP: free gathered parameters until backward. Default: yes, except for FSDP2 in a pipeline.",
        ),
    ] = None,
    lora_rank: Annotated[int | None, _number("FSDP: train only LoRA adapters of this rank.")] = None,
    frozen_layers: Annotated[int | None, _number("FSDP: freeze the embedding and this many first blocks.")] = None,
    offload: Annotated[
        bool | None, Option("--offload", help="FSDP: keep sharded parameters, gradients and states on the host.")
    ] = None,
    layers: Annotated[int | None, _number("Shape: transformer blocks.")] = None,
    hidden: Annotated[int | None, _number("Shape: hidden size.")] = None,
    ffn: Annotated[int | None, _number("Shape: feed-forward width.")] = None,
    heads: Annotated[int | None, _number("Shape: attention heads.")] = None,
    kv_heads: Annotated[int | None, _number("Shape: key-value heads. Default: --heads.")] = None,
    head_dim: Annotated[int | None, _number("Shape: width of a head. Default: --hidden / --heads.")] = None,
    vocab: Annotated[int | None, _number("Shape: vocabulary size.")] = None,
    tied_embeddings: Annotated[
        bool | None, Option("--tied-embeddings/--no-tied-embeddings", help="Shape: the head shares the embedding.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate a GPU's memory, and find settings that fit. Needs no trace.

    The shape options describe a model, or change the one that --model names.

    \b
    Examples:
      tracelens estimate --model llama3.1-70b --gpus 128 --tp 4
      tracelens estimate --model llama3.1-70b --gpus 128 --search
      tracelens estimate --model qwen3-30b-a3b --gpus 64 --ep 8
      tracelens estimate --model config.json --gpus 16 --sharding zero1 --pp 2
    """
    from tracelens.estimate import Setup, find_device

    shape = _stated(
        layers=layers,
        hidden=hidden,
        ffn=ffn,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=vocab,
        tied_embeddings=tied_embeddings,
    )
    split = _stated(tp=tp, cp=cp, pp=pp, ep=ep, micro_batch=micro_batch)
    fsdp = _stated(
        replicate=replicate,
        checkpointing=checkpointing,
        compile=compile_,
        loss=loss,
        bucket_mb=bucket_mb,
        prefetch=prefetch,
        reshard_after_forward=reshard_after_forward,
        lora_rank=lora_rank,
        frozen_layers=frozen_layers,
        offload=offload,
    )
    if fsdp and sharding == "zero1":
        raise TracelensError(f"--{next(iter(fsdp)).replace('_', '-')} applies only to --sharding fsdp")
    if routing_imbalance is not None and (ep or 1) == 1 and not search:
        raise TracelensError("--routing-imbalance applies only with --ep or --search")
    if virtual_stages > 1 and (pp or 1) == 1 and not search:
        raise TracelensError("--virtual-stages applies only with --pp or --search")
    if top is not None and not search:
        raise TracelensError("--top applies only to --search")
    setup = Setup(
        model=_model(model, shape),
        gpus=gpus,
        device=find_device(device),
        sharding=sharding,
        seq_len=seq_len,
        global_batch=None if search else global_batch,
        virtual_stages=virtual_stages,
        optimizer=optimizer,
        **_stated(routing_imbalance=routing_imbalance),
        **split,
        **fsdp,
    )
    if search:
        _print_search(setup, gpus if global_batch is None else global_batch, split, top, as_json)
    else:
        _print_estimate(setup, as_json)


def _stated(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _model(name: str | None, shape: dict[str, Any]) -> "ModelShape":
    from dataclasses import replace

    from tracelens.estimate import MODELS, ModelShape, find_model

    if name is not None:
        model = find_model(name)
        if model.experts and "layers" in shape:  # the same share of them has experts
            expert_layers = -(-shape["layers"] * model.expert_layers // model.layers)
            shape = shape | {"experts": replace(model.experts, layers=expert_layers)}
        if model.experts and "ffn" in shape:
            raise TracelensError(f"--ffn would not change the experts of {model.name}; edit a config.json instead")
        return replace(model, name=f"{model.name}, changed", **shape) if shape else model
    if not shape:
        raise TracelensError(f"give --model, a config.json or one of {', '.join(MODELS)}; or give the shape options")
    if missing := [f"--{option}" for option in _REQUIRED_SHAPE if option not in shape]:
        raise TracelensError(f"without --model, the shape also needs {', '.join(missing)}")
    return ModelShape(**{"kv_heads": shape["heads"], **shape})


def _print_estimate(setup: "Setup", as_json: bool) -> None:
    from tracelens import estimate as memory
    from tracelens.report.estimate_document import estimate_json
    from tracelens.report.pages.estimate import estimate_page

    result, remedies = memory.estimate(setup), memory.remedies(setup)
    warn(result.warnings)
    if as_json:
        print_json(estimate_json(result, remedies), result.warnings)
    else:
        print_page(estimate_page(result, remedies))


def _print_search(setup: "Setup", global_batch: int, split: dict[Any, int], top: int | None, as_json: bool) -> None:
    from tracelens.estimate import search
    from tracelens.report.estimate_document import search_json
    from tracelens.report.pages.estimate import search_page

    results = search(setup, global_batch, keep=split)
    if not results:
        fixed = "".join(f", --{name.replace('_', '-')} {value}" for name, value in split.items())
        raise TracelensError(
            f"no setting runs global-batch {global_batch} on {setup.gpus} GPUs{fixed}: it must be a multiple of "
            "the data-parallel degree × micro-batch, with a micro-batch for each pipeline stage"
        )
    warnings = results[0].warnings
    warn(warnings)
    if as_json:
        print_json(search_json(setup, results[: top or None]), warnings)
    else:
        print_page(search_page(setup, results, SEARCH_ROWS if top is None else top))
