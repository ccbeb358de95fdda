"""The graph record, on one rank of 64. Graphs that need no C++ kernel are compiled whole."""

import gzip
import json

import msgspec
import pytest

import tracelens
from tracelens.model.graph_record import CollectiveNode, GraphRecord, WaitNode

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch._inductor.fx_passes import overlap_scheduling  # noqa: E402
from torch._inductor.output_code import CompiledFxGraph  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402

from fixtures.trainer import simple_fsdp  # noqa: E402
from tests.training.graphs import fake_ranks, trace  # noqa: E402
from tests.training.models import ELEMENTS, Stack  # noqa: E402
from tracelens.training import graph_watch  # noqa: E402
from tracelens.training.printed_graph import parse_graph  # noqa: E402
from tracelens.training.record import Surroundings, graph_record  # noqa: E402
from tracelens.training.running_order import as_generated, as_written  # noqa: E402

OVERLAP = "aten_distributed_optimizations"
IN_BUCKETS = {"bucket_all_gathers_fx": "all", "bucket_reduce_scatters_fx": "all", "bucket_all_reduces_fx": "all"} | {
    f"bucket_{kind}_fx_bucket_size_determinator": lambda _: 1
    for kind in ("all_gathers", "reduce_scatters", "all_reduces")
}
INDUCTOR_OPTIONS = {
    "unbucketed": {},
    "default": IN_BUCKETS,
    "custom ops": IN_BUCKETS
    | {f"bucket_{kind}_bucket_mode": "custom_ops" for kind in ("all_gathers", "reduce_scatters")},
    "coalesced": IN_BUCKETS | {"bucket_reduce_scatters_bucket_mode": "coalesced"},
    "overlap scheduler": {
        f"{OVERLAP}.enable_overlap_scheduling": True,
        f"{OVERLAP}.pre_bucketing_fsdp_collectives_bucket_cap_mb": 1.0,
        f"{OVERLAP}.custom_runtime_estimation": lambda node, _: float("mm" in node.name or "tensor" in node.name),
        f"{OVERLAP}.compute_estimator": "analytical",
        f"{OVERLAP}.enable_fusion_regions": False,
    },
}


@pytest.fixture(scope="module", autouse=True)
def ranks():
    with fake_ranks(64):
        yield


@pytest.fixture(scope="module")
def hybrid_backward():
    model = Stack()
    simple_fsdp.shard(model, init_device_mesh("cpu", (8, 8)))
    return trace(model, torch.rand(8, 64))[1]


@pytest.mark.parametrize("options", INDUCTOR_OPTIONS)
def test_members_are_found_again_in_whatever_inductor_made_of_them(hybrid_backward, options, monkeypatch):
    monkeypatch.setattr(overlap_scheduling, "estimate_roofline_runtime_ms", lambda node: 1.0)  # it asks a GPU
    with hybrid_backward.transformed(INDUCTOR_OPTIONS[options]) as module:
        graph = parse_graph(module.print_readable(print_output=False, include_stride=True, include_device=True))

    names = {size // 8: f"layers.{layer}.weight" for layer, size in enumerate(ELEMENTS)}  # by the size of the shard
    inputs = hybrid_backward.module.graph.find_nodes(op="placeholder")
    parameters = {
        position: names[node.meta["val"].numel()]
        for position, node in enumerate(inputs)
        if getattr(node.meta.get("desc"), "attr", None) == "_local_tensor"
    }
    outputs = [position for position, value in enumerate(hybrid_backward.outputs) if isinstance(value, torch.Tensor)]
    gradients = {position: f"layers.{layer}.weight" for layer, position in enumerate(outputs)}
    record = graph_record(graph, as_written(graph), Surroundings("backward", parameters, gradients), None)

    weights = [(size, f"layers.{layer}.weight") for layer, size in enumerate(ELEMENTS)][::-1]
    collectives = [node for node in record.nodes if isinstance(node, CollectiveNode)]
    for operation, expected in {"gather": weights[:-1], "reduction": weights, "replica_reduction": weights}.items():
        listed = record.schedule.members(operation)
        assert [msgspec.structs.astuple(member) for member in listed] == expected
        buckets = [node for node in collectives if node.operation == operation]
        assert sorted(member for node in buckets for member in node.members) == list(range(len(expected)))
        assert [node.payload for node in buckets] == [
            4 * sum(listed[m].elements for m in node.members) for node in buckets
        ]
    assert (len(collectives) == 23) == (options == "unbucketed")
    assert {node.collective for node in record.nodes if isinstance(node, WaitNode)} == set(range(len(collectives)))


def test_partitions_for_cuda_graphs_are_read_where_they_are_called():
    gather, wait = (f"torch.ops._c10d_functional.{op}.default" for op in ("all_gather_into_tensor", "wait_tensor"))
    graph = parse_graph(
        "class GraphModule:\n def forward(self, a, b):\n"
        f"  first = {gather}(a, 2, '0')\n  second = {gather}(b, 2, '0')\n  return (first, second)"
    )
    source = f"""
def partition_0(args):
    with torch.cuda._DeviceGuard(0):
        buf0 = {gather}(primals_1, 2, '0')
        {wait}(buf3)
class Runner:
    def call(self, args):
        buf3 = {gather}(primals_2, 2, '0')
        (buf0,) = self.partitions[0](partition0_args)
        {wait}(reinterpret_tensor(buf0, (8, ), (1, ), 0))
"""
    assert [(step.what, step.node.name) for step in as_generated(graph, source)] == [
        ("collective", "second"),
        ("collective", "first"),
        ("wait", "second"),
        ("wait", "first"),
    ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(64, 64, bias=False)

    def forward(self, x):
        return self.inner(x)


@pytest.fixture(scope="module")
def blocks():
    """Two blocks that share one compiled graph."""
    model = nn.Sequential(Block(), Block())
    simple_fsdp.shard(model, init_device_mesh("cpu", (64,)))
    for block in model:
        block.compile(fullgraph=True)
    return model


def captured(model, folder, known):
    call = CompiledFxGraph.__call__
    with tracelens.capture(folder, known, skip=1, steps=1) as recording:
        for _ in range(2):
            model(torch.ones(2, 64, requires_grad=True)).sum().backward()
            recording.step()
            assert CompiledFxGraph.__call__ is call  # recorded steps run untouched
    facts = json.loads(gzip.decompress(recording.path.read_bytes()))["tracelens"]
    return msgspec.convert(facts["graphs"], list[GraphRecord])


@pytest.mark.parametrize("name", ["inner.weight", None], ids=["with the model", "without it"])
def test_a_graph_that_serves_many_blocks_is_stored_once_under_the_names_that_they_share(blocks, tmp_path, name):
    forward, backward = captured(blocks, tmp_path, blocks if name else None)
    for members in (forward.schedule.gathers, backward.schedule.gathers, backward.schedule.reductions):
        assert [(member.elements, member.name) for member in members] == [(64 * 64, name)]


def test_training_goes_on_when_a_graph_cannot_be_read(blocks, tmp_path, monkeypatch):
    monkeypatch.setattr(graph_watch, "parse_graph", lambda text: parse_graph("not a graph"))
    with pytest.warns(UserWarning, match="could not record a compiled graph"):
        assert captured(blocks, tmp_path, blocks) == []
