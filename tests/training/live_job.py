"""What each rank runs for test_live.py."""

import gzip
import json
import warnings
from dataclasses import dataclass, field

import msgspec
import torch
from torch._dynamo.utils import counters
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh

import tracelens
from fixtures.trainer import simple_fsdp
from fixtures.trainer.model import Shape
from fixtures.trainer.other_models import Gpt
from fixtures.trainer.schedules import one_bucket_ahead
from fixtures.trainer.train import Setup, batches, train
from tests.training.graphs import exact_plan
from tracelens.model.plan import Plan, write_plan
from tracelens.model.schedule import GraphSchedule
from tracelens.training.module_names import plain_name

SHAPE = Shape(layers=1, dim=16, hidden=32, heads=2, vocabulary=24, batch=2, length=8)
PORTABLE_PLAN = {
    "version": 1,
    "flavour": "SimpleFSDP",
    "on_cpu": True,
    "module_groups": [["layers.0"], ["norm", "output"]],
    "reorder": True,
}


@dataclass
class Result:
    gradients: dict = field(default_factory=dict)  # by run and parameter
    plan: Plan | None = None
    cache_hits: int = 0  # in the second run under the exact plan
    warnings: list = field(default_factory=list)
    portable_losses: list = field(default_factory=list)


def gradients(mesh, plan, folder):
    torch._dynamo.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Gpt(SHAPE)
    simple_fsdp.shard(model, mesh, torch.bfloat16)
    # torch 2.13 fails on recomputed CPU attention beside DTensors, with or without a plan.
    model.layers[0].mlp = checkpoint_wrapper(model.layers[0].mlp)
    compiled = torch.compile(model, fullgraph=True, options=plan and tracelens.compile_options(plan))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batch = next(batches(SHAPE, mesh.get_rank()))
    compiled(*batch).backward()  # before capture begins
    with tracelens.capture(folder, model, skip=1, steps=1) as recording:
        for _ in range(2):
            optimizer.step()
            optimizer.zero_grad()
            compiled(*batch).backward()
            recording.step()
    return {plain_name(name): weight.grad.to_local().clone() for name, weight in model.named_parameters()}


def record_and_plan(folder):
    mesh, result = init_device_mesh("cpu", (2,), mesh_dim_names=("shard",)), Result()
    with warnings.catch_warnings(record=True, action="always") as caught:
        result.gradients["unplanned"] = gradients(mesh, None, folder / "unplanned")
        trace = json.loads(gzip.decompress((folder / "unplanned" / f"rank{mesh.get_rank()}.json.gz").read_bytes()))
        lists = [msgspec.convert(graph["schedule"], GraphSchedule) for graph in trace["tracelens"]["graphs"]]
        result.plan = exact_plan(*(one_bucket_ahead(graph, 5) for graph in lists))
        write_plan(result.plan, folder / "plan.json")
        for run in ("planned", "cached"):
            result.gradients[run] = gradients(mesh, result.plan, folder / run)
    result.cache_hits = counters["inductor"]["fxgraph_cache_hit"]
    result.warnings = [str(warning.message) for warning in caught if str(warning.message).startswith("tracelens")]
    result.portable_losses = train(Setup("tiny", plan=PORTABLE_PLAN), 2, folder / "portable")
    return result
