"""A real FSDP2 step under `FSDPMemTracker`."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor.parallel import loss_parallel

from benchmarks.memory_oracle.model import Mixture, cross_entropy
from benchmarks.memory_oracle.step import Job, fake_job
from tracelens.estimate import Setup


class _ExpertsUnit(nn.Module):
    """The tracker takes one mesh for a unit, so a second unit around the block holds its routed experts."""

    def __init__(self, block: nn.Module, mixtures: list[Mixture]) -> None:
        super().__init__()
        self.block, self.experts = block, nn.ModuleList(mixture._modules.pop("experts") for mixture in mixtures)
        for mixture, experts in zip(mixtures, self.experts, strict=True):
            vars(mixture)["experts"] = experts

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.block(x)


def measure(setup: Setup) -> dict[str, int]:
    """Bytes of each of the tracker's categories at the peak, and what the blocks have saved after forward."""
    with fake_job(setup) as job:
        _shard(setup, job)
        optimizer = _optimizer(setup, job.model)
        tracker, activations = FSDPMemTracker(job.model, optimizer), []

        def note_activations(*_: object) -> None:
            activations.append(_categories(tracker, "current")["Activation"])

        job.model.layers.register_forward_hook(note_activations)
        with tracker, loss_parallel() if setup.tp > 1 else nullcontext():
            (_accumulate if setup.pp == 1 else _first_stage)(setup, job, tracker)
            optimizer.step()
        return _categories(tracker, "peak") | {"Saved": max(activations)}


def _categories(tracker: FSDPMemTracker, when: str) -> dict[str, int]:
    sizes = tracker.get_tracker_snapshot(when)[torch.device("cpu")]
    return {getattr(category, "value", category): size for category, size in sizes.items()}


def _shard(setup: Setup, job: Job) -> None:
    model = job.model
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)

    def shard(unit: nn.Module, mesh=job.mesh, reshard: bool = setup.reshards) -> None:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)

    if setup.bucket_mb:
        block_mb = sum(2 * parameter.numel() for parameter in model.layers[-1].parameters()) / 2**20
        together = max(int(setup.bucket_mb / block_mb), 1)
        model.layers = nn.Sequential(
            *(model.layers[at : at + together] for at in range(0, len(model.layers), together))
        )
    units = []
    for at, block in enumerate(model.layers):
        mixtures = [module for module in block.modules() if isinstance(module, Mixture) and setup.ep > 1]
        if spread := bool(mixtures):
            model.layers[at] = _ExpertsUnit(block, mixtures)
        shard(block)
        if spread:
            shard(model.layers[at], job.expert_mesh)
        units.append([model.layers[at], block] if spread else [block])
    if not setup.model.tied_embeddings:
        shard(model.embedding)
        units.insert(0, [model.embedding])
        if model.head:
            shard(model.head, reshard=False)
            units.append([model.head])
    shard(model, reshard=False)
    if setup.prefetch > 1 or setup.ep > 1:  # torchtitan, too, prefetches by hand around the experts' host syncs
        for at, (*_, unit) in enumerate(units):
            later, earlier = units[at + 1 :][: setup.prefetch], units[:at][::-1][: setup.prefetch]
            unit.set_modules_to_forward_prefetch([module for modules in later for module in modules])
            unit.set_modules_to_backward_prefetch([module for modules in earlier for module in modules])


def _optimizer(setup: Setup, model: nn.Module) -> torch.optim.Optimizer:
    """With the states that it has from the second step on."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    meshes = {parameter.device_mesh for parameter in trained}
    groups = [{"params": [parameter for parameter in trained if parameter.device_mesh == mesh]} for mesh in meshes]
    optimizer = {
        "adamw": lambda: torch.optim.AdamW(groups, fused=True),
        "sgd": lambda: torch.optim.SGD(groups, momentum=0.9, foreach=True),
    }[setup.optimizer]()
    for parameter in trained:
        parameter.grad = torch.empty_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _accumulate(setup: Setup, job: Job, tracker: FSDPMemTracker) -> None:
    for _ in range(setup.micro_batches):
        logits = job.model(job.tokens)
        loss = cross_entropy(setup, job.model.ranks, logits, job.tokens)
        del logits  # as torchtitan does
        loss.backward()
        tracker.reset_mod_stats()


def _first_stage(setup: Setup, job: Job, tracker: FSDPMemTracker) -> None:
    """1F1B, with the settings that `torch.distributed.pipelining` gives FSDP2."""
    model, outputs = job.model, []
    for setting in (model.set_is_last_backward, model.set_reshard_after_backward, model.set_requires_gradient_sync):
        setting(False)
    for turn in range(setup.micro_batches + setup.pp - 1):
        if turn < setup.micro_batches:
            statistics = dict(tracker.memory_tracking)
            tracker.reset_mod_stats()
            outputs.append(model(job.tokens))
            tracker.memory_tracking.update(statistics)
        if turn >= setup.pp - 1:
            output = outputs.pop(0)
            output.backward(torch.empty_like(output))
    del output
    PipelineStage.perform_reduce_grad(SimpleNamespace(submod=model), grad_scale_factor=1)
