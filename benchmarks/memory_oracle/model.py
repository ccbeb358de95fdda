"""One rank's share of a decoder of any shape, laid out as torchtitan lays its models out.

The CPU lacks two fused kernels that a GPU has. Attention is an op with FlashAttention's inputs and outputs, and layer
norm, which is fused on the CPU, stands in for RMS norm: both save their input and a statistic for each row.
"""

import torch
from torch import Tensor, nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.tensor import DTensor, Shard
from torch.nn import functional

from tracelens.estimate import Setup


@torch.library.custom_op("memory_oracle::attention", mutates_args=())
def attention(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(*query.shape[:-1], value.shape[-1]), query.new_empty(query.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("memory_oracle::attention_backward", mutates_args=())
def attention_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, statistics: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


for op in (attention, attention_backward):
    op.register_fake(op._init_fn)
attention.register_autograd(
    lambda context, gradient, _: attention_backward(gradient, *context.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, *output),
)


class Ranks:
    """The collectives of tensor and expert parallelism. A sequence's tokens are the rows."""

    def __init__(self, setup: Setup, tensor_mesh, expert_mesh) -> None:
        self.tp, self.tensor_mesh, self.expert_mesh = setup.tp, tensor_mesh, expert_mesh

    def gather(self, rows: Tensor) -> Tensor:
        if self.tp == 1:
            return rows
        return collectives.wait_tensor(torch.ops._c10d_functional.all_gather_into_tensor(rows, self.tp, self._tensor))

    def scatter(self, rows: Tensor) -> Tensor:
        if self.tp == 1:
            return rows
        scattered = torch.ops._c10d_functional.reduce_scatter_tensor(rows, "sum", self.tp, self._tensor)
        return collectives.wait_tensor(scattered)

    def exchange(self, rows: Tensor, received: int) -> Tensor:
        size, name = self.expert_mesh.size(), self.expert_mesh.get_group().group_name
        splits = [
            [total - (size - 1) * (total // size), *[total // size] * (size - 1)] for total in (received, len(rows))
        ]
        return collectives.wait_tensor(torch.ops._c10d_functional.all_to_all_single(rows, *splits, name))

    @property
    def _tensor(self) -> str:
        return self.tensor_mesh.get_group().group_name


class Projection(nn.Module):
    def __init__(self, setup: Setup, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.base, rank = nn.Linear(inputs, outputs, bias), setup.lora_rank
        self.adapter = rank and nn.Sequential(nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.adapter(x) if self.adapter else self.base(x)


def norm(setup: Setup, width: int) -> nn.Module:
    return nn.LayerNorm(width, bias=setup.model.norm_vectors == 2)


class Attention(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        model, self.heads = setup.model, setup.model.heads // setup.tp
        self.head_dim = model.head_dim or model.hidden // model.heads
        self.query, self.key, self.value = (
            Projection(setup, model.hidden, heads // setup.tp * self.head_dim, model.qkv_bias)
            for heads in (model.heads, model.kv_heads, model.kv_heads)
        )
        self.query_norm, self.key_norm = (norm(setup, self.head_dim) if model.qk_norm else nn.Identity() for _ in "qk")
        self.output = Projection(setup, self.heads * self.head_dim, model.hidden, model.output_bias)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part(x).view(len(x), -1, self.head_dim) for part in (self.query, self.key, self.value))
        query, key = rotated(self.query_norm(query)), rotated(self.key_norm(key))
        return self.output(attention(query, key, value)[0].flatten(1))


def rotated(heads: Tensor) -> Tensor:
    """Like a rotary embedding, it works in fp32 and saves nothing of its input."""
    return (heads.float() * 0.5).to(heads.dtype)


class LatentAttention(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        model, self.latent, self.heads = setup.model, setup.model.latent, setup.model.heads // setup.tp
        latent, self.unrotated = self.latent, model.head_dim - model.latent.rope_dim
        narrow = [Projection(setup, model.hidden, rank), norm(setup, rank)] if (rank := latent.query_rank) else []
        self.query = nn.Sequential(*narrow, Projection(setup, rank or model.hidden, self.heads * model.head_dim))
        self.narrow = Projection(setup, model.hidden, latent.kv_rank + latent.rope_dim)
        self.norm = norm(setup, latent.kv_rank)
        self.widen = Projection(setup, latent.kv_rank, self.heads * (self.unrotated + latent.value_dim))
        self.output = Projection(setup, self.heads * latent.value_dim, model.hidden)

    def forward(self, x: Tensor) -> Tensor:
        query, position = self.query(x).view(len(x), self.heads, -1).split([self.unrotated, self.latent.rope_dim], -1)
        query = torch.cat([query, rotated(position)], -1)
        narrow, position = self.narrow(x).split([self.latent.kv_rank, self.latent.rope_dim], -1)
        wide = self.widen(self.norm(narrow)).view(len(x), self.heads, -1)
        key, value = wide.split([self.unrotated, self.latent.value_dim], -1)
        key = torch.cat([key, rotated(position)[:, None].expand(-1, self.heads, -1)], -1)
        return self.output(attention(query, key, value)[0].flatten(1))


class FeedForward(nn.Module):
    def __init__(self, setup: Setup, width: int) -> None:
        super().__init__()
        model, width = setup.model, width // setup.tp
        self.gate = Projection(setup, model.hidden, width, model.ffn_bias)
        self.up = Projection(setup, model.hidden, width, model.ffn_bias) if model.gated else None
        self.down = Projection(setup, width, model.hidden, model.ffn_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x) if self.up else functional.gelu(self.gate(x)))


class RoutedExperts(nn.Module):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        experts, hidden = setup.model.experts, setup.model.hidden
        self.count, width = experts.count // setup.ep, experts.ffn // (setup.tp if setup.ep == 1 else 1)
        # Flat, so that any number of ranks can shard them.
        self.gate, self.up, self.down = (nn.Parameter(torch.empty(self.count * width, hidden)) for _ in range(3))

    def forward(self, rows: Tensor) -> Tensor:
        ends = torch.arange(1, self.count + 1, dtype=torch.int32) * (len(rows) // self.count)
        gate, up, down = (weight.view(self.count, -1, rows.shape[1]) for weight in (self.gate, self.up, self.down))
        hidden = functional.silu(torch._grouped_mm(rows, gate.mT, ends)) * torch._grouped_mm(rows, up.mT, ends)
        return torch._grouped_mm(hidden, down, ends)


class Mixture(nn.Module):
    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        super().__init__()
        experts, self.ranks, self.spread = setup.model.experts, ranks, setup.ep > 1
        self.active, self.imbalance = experts.active, setup.routing_imbalance
        self.router = nn.Linear(setup.model.hidden, experts.count, bias=False)
        self.experts = RoutedExperts(setup)
        self.shared = FeedForward(setup, experts.shared_ffn) if experts.shared_ffn else None

    def forward(self, x: Tensor) -> Tensor:
        whole = self.ranks.gather(x) if self.shared or not self.spread else None
        routed = self._routed(x) if self.spread else self.ranks.scatter(self._routed(whole))
        return routed + self.ranks.scatter(self.shared(whole)) if self.shared else routed

    def _routed(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).float().softmax(-1).topk(self.active)
        order = chosen.flatten().argsort()
        tokens = order // self.active
        rows = x[tokens]
        if self.spread:
            rows = self.ranks.exchange(rows, round(len(tokens) * self.imbalance))
            by_expert = torch.arange(len(rows)).flip(0)
            rows = self.experts(rows[by_expert])[by_expert]
            rows = self.ranks.exchange(rows, len(tokens))
        else:
            rows = self.experts(rows)
        rows = (rows.float() * scores.flatten()[order, None]).to(x.dtype)
        return torch.zeros_like(x).index_put((tokens,), rows, accumulate=True)


class Block(nn.Module):
    def __init__(self, setup: Setup, ranks: Ranks, with_experts: bool) -> None:
        super().__init__()
        model, self.ranks = setup.model, ranks
        self.attention = LatentAttention(setup) if model.latent else Attention(setup)
        self.mixture = Mixture(setup, ranks) if with_experts else None
        self.feed_forward = None if with_experts else FeedForward(setup, model.ffn)
        self.before = nn.ModuleList(norm(setup, model.hidden) for _ in range(2))
        self.after = nn.ModuleList(norm(setup, model.hidden) if model.norms == 4 else nn.Identity() for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        gather, scatter = self.ranks.gather, self.ranks.scatter
        x = x + self.after[0](scatter(self.attention(gather(self.before[0](x)))))
        if self.mixture:
            return x + self.after[1](self.mixture(self.before[1](x)))
        return x + self.after[1](scatter(self.feed_forward(gather(self.before[1](x)))))


class Decoder(nn.Module):
    """The whole model, or the first stage of a pipeline."""

    def __init__(self, setup: Setup, ranks: Ranks) -> None:
        super().__init__()
        model, self.ranks, self.capped = setup.model, ranks, setup.model.capped_logits
        self.embedding = nn.Embedding(model.vocab // setup.tp, model.hidden)
        dense_layers = model.layers - model.expert_layers
        self.layers = nn.Sequential(
            *(Block(setup, ranks, at >= dense_layers) for at in range(model.layers // setup.pp))
        )
        self.norm = self.head = None
        if setup.pp == 1:
            self.norm, self.head = norm(setup, model.hidden), nn.Linear(model.hidden, model.vocab // setup.tp, False)
            if model.tied_embeddings:
                self.head.weight = self.embedding.weight
        frozen = [self.embedding, *self.layers[: setup.frozen_layers]] if setup.frozen_layers else []
        frozen_parameters = {parameter for module in frozen for parameter in module.parameters()}
        for name, parameter in self.named_parameters():
            if parameter in frozen_parameters or (setup.lora_rank and "adapter" not in name):
                parameter.requires_grad_(False).data = parameter.data.bfloat16()

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.layers(self.ranks.scatter(self.embedding(tokens)))
        if self.head is None:
            return x
        logits = self.head(self.ranks.gather(self.norm(x)))
        return (logits / 30).tanh() * 30 if self.capped else logits


def cross_entropy(setup: Setup, ranks: Ranks, logits: Tensor, labels: Tensor) -> Tensor:
    """With tensor parallelism it runs under `loss_parallel`."""
    if setup.tp > 1:
        logits = DTensor.from_local(logits, ranks.tensor_mesh, [Shard(1)], run_check=False)
    chunks = 8 if setup.loss == "chunked" else 1
    pairs = zip(logits.chunk(chunks), labels.chunk(chunks), strict=True) if chunks > 1 else [(logits, labels)]
    return sum(functional.cross_entropy(part.float(), wanted) for part, wanted in pairs)
