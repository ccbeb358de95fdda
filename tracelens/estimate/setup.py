"""What is trained, on what, and how it is split."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from tracelens.estimate.presets import DEVICES, Device
from tracelens.estimate.shape import ModelShape, require_count
from tracelens.model.errors import TracelensError

Sharding = Literal["fsdp", "zero1"]
Checkpointing = Literal["none", "selective", "full"]
Compile = Literal["none", "blocks", "whole"]  # FSDP2, FSDP2 with compiled blocks, SimpleFSDP
Loss = Literal["eager", "chunked", "compiled", "fused"]
Optimizer = Literal["adamw", "adamw-bf16", "adamw-8bit", "sgd", "muon"]

FSDP_SETTINGS = (
    "replicate",
    "checkpointing",
    "compile",
    "loss",
    "bucket_mb",
    "prefetch",
    "reshard_after_forward",
    "lora_rank",
    "frozen_layers",
    "offload",
)
EXPERT_SETTINGS = ("ep", "routing_imbalance")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """Raises TracelensError, naming the conflict, for settings that cannot run."""

    model: ModelShape
    gpus: int
    device: Device = DEVICES["h100"]
    sharding: Sharding = "fsdp"
    tp: int = 1  # with sequence parallelism
    cp: int = 1
    pp: int = 1  # with the 1F1B schedule
    virtual_stages: int = 1  # that each pipeline rank runs; above 1 is interleaved 1F1B
    ep: int = 1  # taken from the ranks of the data, context and tensor degrees
    routing_imbalance: float = 1.25  # the tokens that the fullest expert-parallel rank receives, over the mean
    micro_batch: int = 1
    seq_len: int = 8192
    global_batch: int | None = None  # sequences a step; None: just enough to fill the pipeline
    optimizer: Optimizer = "adamw"
    # The rest are FSDP_SETTINGS, which ZeRO-1 ignores.
    replicate: int = 1
    checkpointing: Checkpointing = "selective"
    compile: Compile = "none"
    loss: Loss = "eager"
    bucket_mb: float | None = None  # MiB of gathered bf16 parameters; None: one block
    prefetch: int = 1
    reshard_after_forward: bool | None = None  # None: yes, except for FSDP2 in a pipeline
    lora_rank: int | None = None  # adapters on each block's matrices, outside its routed experts; all else is frozen
    frozen_layers: int = 0  # the first blocks, and with them the embedding
    offload: bool = False  # sharded parameters, gradients and optimizer states stay on the host

    def __post_init__(self) -> None:
        self._check_values()
        self._check_model_split()
        self._check_gpu_split()
        self._check_experts()
        self._check_batch()

    @property
    def model_parallel(self) -> int:
        return self.tp * self.cp * self.pp

    @property
    def dp(self) -> int:
        return self.gpus // self.model_parallel

    @property
    def shards(self) -> int:
        """The ranks over which a state is sharded. Context-parallel ranks hold the same parameters, so they count."""
        return self.dp * self.cp // (self.replicate if self.sharding == "fsdp" else 1)

    @property
    def expert_split(self) -> int:
        """The ranks that divide a block's routed experts. With an ep of 1, each is cut like a dense layer."""
        return self.ep if self.ep > 1 else self.tp

    @property
    def expert_shards(self) -> int:
        return self.shards * self.tp // self.expert_split

    @property
    def micro_batches(self) -> int:
        return self.pp if self.global_batch is None else self.global_batch // (self.dp * self.micro_batch)

    @property
    def bubble(self) -> float:
        """The share of a step in which a pipeline stage is idle."""
        return (self.pp - 1) / (self.virtual_stages * self.micro_batches + self.pp - 1)

    @property
    def tokens(self) -> int:
        """Of one micro-batch on one context-parallel rank."""
        return self.micro_batch * self.seq_len // self.cp

    @property
    def reshards(self) -> bool:
        if self.reshard_after_forward is None:
            return self.pp == 1 or self.compile == "whole"
        return self.reshard_after_forward

    def _check_values(self) -> None:
        for name in ("gpus", "tp", "cp", "pp", "virtual_stages", "ep", "micro_batch", "seq_len", "replicate"):
            require_count(name.replace("_", "-"), getattr(self, name))
        require_count("prefetch", self.prefetch, least=0)
        require_count("frozen-layers", self.frozen_layers, least=0)
        for name in ("global_batch", "lora_rank"):
            if getattr(self, name) is not None:
                require_count(name.replace("_", "-"), getattr(self, name))
        if not 1 <= self.routing_imbalance <= 1000:
            raise TracelensError(f"routing-imbalance must be from 1 to 1,000, not {self.routing_imbalance}")
        if self.sharding == "fsdp" and self.offload and self.compile == "whole":
            raise TracelensError("offload is FSDP2's, and compile whole is SimpleFSDP")
        if self.bucket_mb is not None and not 0 < self.bucket_mb < 2**30:
            raise TracelensError(f"bucket-mb must be above 0 and below 2^30, not {self.bucket_mb}")
        for name, kind in (
            ("sharding", Sharding),
            ("checkpointing", Checkpointing),
            ("compile", Compile),
            ("loss", Loss),
            ("optimizer", Optimizer),
        ):
            if getattr(self, name) not in get_args(kind):
                raise TracelensError(f"{name} must be one of {', '.join(get_args(kind))}, not {getattr(self, name)!r}")

    def _check_model_split(self) -> None:
        model = self.model
        for size, what in (
            (model.heads, "attention heads"),
            (model.kv_heads, "key-value heads"),
            (model.ffn, "feed-forward columns"),
        ):
            if size % self.tp:
                raise TracelensError(f"tp {self.tp} does not divide the {size} {what} of {model.name}")
        if self.pp > model.layers:
            raise TracelensError(f"pp {self.pp} is more than the {model.layers} layers of {model.name}")
        if self.pp > 1 and self.pp * self.virtual_stages > model.layers:
            raise TracelensError(
                f"pp {self.pp} × virtual-stages {self.virtual_stages} is more than the {model.layers} layers"
            )
        if self.frozen_layers > model.layers:
            raise TracelensError(f"frozen-layers {self.frozen_layers} is more than the {model.layers} layers")
        if self.cp > 1 and self.seq_len % (2 * self.cp):
            raise TracelensError(
                f"cp {self.cp} cuts a sequence into {2 * self.cp} chunks, which does not divide seq-len {self.seq_len}"
            )
        if self.seq_len % (self.tp * self.cp):
            raise TracelensError(
                f"sequence parallelism needs tp {self.tp} × cp {self.cp} to divide seq-len {self.seq_len}"
            )

    def _check_gpu_split(self) -> None:
        if self.gpus % self.model_parallel:
            raise TracelensError(
                f"tp {self.tp} × cp {self.cp} × pp {self.pp} = {self.model_parallel} does not divide {self.gpus} GPUs"
            )
        if self.sharding == "fsdp" and self.dp % self.replicate:
            raise TracelensError(f"replicate {self.replicate} does not divide the data-parallel degree {self.dp}")

    def _check_experts(self) -> None:
        if self.ep == 1:
            return
        if (experts := self.model.experts) is None:
            raise TracelensError(f"ep {self.ep} needs a mixture of experts, and {self.model.name} is dense")
        if experts.count % self.ep:
            raise TracelensError(f"ep {self.ep} does not divide the {experts.count} experts of {self.model.name}")
        if (self.shards * self.tp) % self.ep:
            raise TracelensError(f"ep {self.ep} does not divide the {self.shards * self.tp} GPUs of a stage's replica")

    def _check_batch(self) -> None:
        if self.global_batch is not None and self.global_batch % (self.dp * self.micro_batch):
            raise TracelensError(
                f"data-parallel degree {self.dp} × micro-batch {self.micro_batch} "
                f"does not divide global-batch {self.global_batch}"
            )


def valid_setup(**settings: Any) -> Setup | None:
    try:
        return Setup(**settings)
    except TracelensError:
        return None
