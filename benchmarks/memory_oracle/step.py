"""What the two oracles share: a fake job, and what is measured of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import _disable_current_modes
from torchtitan.distributed.activation_checkpoint import FullAC, SelectiveAC

from benchmarks.memory_oracle.model import Decoder, Ranks
from tests.training.graphs import fake_ranks
from tracelens.estimate import Setup


class Job(NamedTuple):
    model: Decoder
    tokens: torch.Tensor
    mesh: DeviceMesh  # that shards all but the routed experts
    expert_mesh: DeviceMesh


class TitanSelective(SelectiveAC):
    def get_save_ops(self) -> set:
        return super().get_save_ops() | {torch.ops.memory_oracle.attention.default}


@contextmanager
def fake_job(setup: Setup) -> Iterator[Job]:
    """Of one pipeline stage, with torchtitan's own checkpointing."""
    world_size, replicas = setup.gpus // setup.pp, setup.replicate

    def meshes(inner: int) -> tuple[DeviceMesh, DeviceMesh]:
        sizes = (replicas, world_size // replicas // inner, inner)
        mesh = init_device_mesh("cpu", sizes, mesh_dim_names=("replicate", "shard", f"inner{inner}"))
        return mesh["replicate", "shard"] if replicas > 1 else mesh["shard"], mesh[f"inner{inner}"]

    # DTensor finds an op's output shape by running it at full size, which the tracker would count.
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached

    def untracked(*arguments: object) -> object:
        with _disable_current_modes():
            return propagate(*arguments)

    with fake_ranks(world_size), patch.object(ShardingPropagator, propagate.__name__, untracked):
        mesh, tensor_mesh = meshes(setup.tp)
        expert_shards, expert_mesh = meshes(setup.ep) if setup.ep > 1 else (mesh, None)
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = Decoder(setup, Ranks(setup, tensor_mesh, expert_mesh))
            if setup.checkpointing != "none":
                policy = (
                    FullAC(FullAC.Config(preserve_rng_state=False))
                    if setup.checkpointing == "full"
                    else TitanSelective(
                        SelectiveAC.Config(preserve_rng_state=False, force_recompute_mm_shapes_by_fqns=["router"])
                    )
                )
                model.layers = nn.Sequential(*map(policy._wrap_block, model.layers))
            yield Job(model, torch.zeros(setup.micro_batch * setup.seq_len, dtype=torch.long), mesh, expert_shards)
