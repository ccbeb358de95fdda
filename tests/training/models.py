"""Small models whose graphs the tests know."""

from itertools import pairwise

import torch
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.utils.checkpoint import checkpoint

WIDTHS = [64, 128, 192, 320, 256, 448, 64, 320, 576]
ELEMENTS = [inputs * outputs for inputs, outputs in pairwise(WIDTHS)]  # all differ


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs, bias=False) for inputs, outputs in pairwise(WIDTHS))

    def forward(self, x):
        for layer in self.layers:
            x = torch.sin(layer(x) * 2) + 1
        return x.sum()


class SumGradientOver(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, group):
        context.group = group
        return weight.view_as(weight)

    @staticmethod
    def backward(context, gradient):
        return collectives.all_reduce(gradient, "sum", context.group), None


class ParallelBlock(nn.Module):
    """Sequence parallelism: activations are gathered and scattered, and the scale's gradient is all-reduced."""

    def __init__(self, group):
        super().__init__()
        self.group = group
        self.scale = nn.Parameter(torch.rand(32))
        self.up, self.down = nn.Linear(32, 50), nn.Linear(50, 32, bias=False)  # 50 rows do not divide by 8

    def forward(self, x):
        whole = collectives.all_gather_tensor_autograd(x, 0, self.group) * SumGradientOver.apply(self.scale, self.group)
        return collectives.reduce_scatter_tensor_autograd(self.down(self.up(whole).tanh()), "sum", 0, self.group)


class Awkward(nn.Module):
    """Tied weights, checkpointing, tensor parallelism and a loss in three chunks."""

    def __init__(self, group):
        super().__init__()
        self.embedding = nn.Embedding(40, 32)
        self.blocks = nn.ModuleList(ParallelBlock(group) for _ in range(2))
        self.output = nn.Linear(32, 40, bias=False)
        self.output.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.blocks[1](checkpoint(self.blocks[0], self.embedding(tokens), use_reentrant=False))
        return sum(self.output(chunk).float().logsumexp(-1).sum() for chunk in x.chunk(3))
