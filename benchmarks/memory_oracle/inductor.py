"""A SimpleFSDP step as Inductor schedules it, with Inductor's own estimate of each graph's peak."""

from collections.abc import Iterator, Sequence
from functools import partial

import msgspec
import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils.checkpoint import CheckpointPolicy

import tracelens
from benchmarks.memory_oracle.step import fake_job
from fixtures.trainer import simple_fsdp
from tests.training.graphs import Traced, exact_plan, trace
from tracelens.estimate import Setup
from tracelens.model.schedule import Action, Bucket, GraphSchedule, Member, Place
from tracelens.training.members import labelled_members

_GATHER = torch.ops._c10d_functional.all_gather_into_tensor.default


def measure(setup: Setup) -> dict[str, int]:
    """Bytes of the shards, of what forward saves, and of each graph at its peak. The loss is outside the graphs."""
    with fake_job(setup) as job:
        block = sum(parameter.numel() for parameter in job.model.layers[-1].parameters())
        bucket = setup.bucket_mb * 2**20 / 2 if setup.bucket_mb else block
        simple_fsdp.shard(job.model, job.mesh, torch.bfloat16)
        weights_group = job.mesh.get_group(-1 % job.mesh.ndim).group_name
        torch._functorch.config.joint_custom_pass = partial(_gather_again, weights_group) if setup.reshards else None
        graphs = trace(job.model, job.tokens, gradient=torch.empty_like)
        plan = exact_plan(*(_schedule(graph, bucket, setup.prefetch) for graph in graphs))
        with unset_fake_temporarily():
            forward, backward = (graph.scheduled(tracelens.compile_options(plan)).peak_bytes for graph in graphs)
        inputs = graphs[1].module.graph.find_nodes(op="placeholder")
        return {
            "Sharded Param": sum(parameter.to_local().nbytes for parameter in job.model.parameters()),
            "Saved": sum(
                node.meta["val"].nbytes for node in inputs if not node.name.startswith(("primals", "tangents"))
            ),
            "Forward": forward,
            "Backward": backward,
        }


def _gather_again(group: str, joint: torch.fx.GraphModule, _inputs: object) -> torch.fx.GraphModule:
    """The weights only: tensor parallelism's gathers are left to the checkpointing policy, as in torchtitan."""
    for node in joint.graph.find_nodes(op="call_function", target=_GATHER):
        for recomputed in (node, *node.users) if node.args[-1] == group else ():
            recomputed.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    return joint


def _schedule(graph: Traced, bucket_elements: float, prefetch: int) -> GraphSchedule:
    """Gathers run `prefetch` buckets ahead, and a reduction is awaited just before the next is issued."""
    lists, nodes = graph.lists, labelled_members(graph.module.graph)
    gathers = [Bucket("gather", members) for members in _packed(lists.gathers, bucket_elements)]
    reductions = [Bucket("reduction", members) for members in _packed(lists.reductions, bucket_elements)]
    turns = []
    for at, bucket in enumerate(gathers):
        place = Place("use", bucket.members[0])
        issued = range(at + prefetch if at else 0, min(at + prefetch + 1, len(gathers)))
        actions = [*(Action("issue", ahead, place) for ahead in issued), Action("wait", at, place)]
        turns.append((nodes["gather"][place.member], actions))
    for at, bucket in enumerate(reductions, len(gathers)):
        place = Place("ready", bucket.members[-1])
        actions = [Action("wait", at - 1, place)] * (at > len(gathers)) + [Action("issue", at, place)]
        turns.append((nodes["reduction"][place.member], actions))
    ordered = [action for _, actions in sorted(turns, key=lambda turn: turn[0]) for action in actions]
    last = [Action("wait", len(gathers) + len(reductions) - 1, Place("end"))] * bool(reductions)
    return msgspec.structs.replace(lists, buckets=(*gathers, *reductions), actions=(*ordered, *last))


def _packed(members: Sequence[Member], most_elements: float) -> Iterator[tuple[int, ...]]:
    bucket: list[int] = []
    for at, member in enumerate(members):
        if bucket and sum(members[packed].elements for packed in bucket) + member.elements > most_elements:
            yield tuple(bucket)
            bucket = []
        bucket.append(at)
    if bucket:
        yield tuple(bucket)
