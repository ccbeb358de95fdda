"""Synthetic steps that replay a CUDA graph."""

import pytest

from tests.drawn import COMM, MAIN, Drawn
from tracelens import TracelensError

GATHER, SCATTER = "ncclDevKernel_AllGather_RING_LL", "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL"
SIZES = [4096, 8192, 16384, 32768]
KERNELS = [*[GATHER, "nvjet_tst"] * 4, "nll_loss_backward_kernel", *["nvjet_tst", SCATTER] * 4]
CALLS = [*(("all_gather", size) for size in SIZES), *(("reduce_scatter", size) for size in SIZES[::-1])]


def replay(rank, step, kernels=KERNELS):
    start = 10_000 * step
    rank.step(step, start, start + 10_000).call("cudaGraphLaunch", start + 10, start + 200, correlation=10_000 + step)
    for place, name in enumerate(kernels):
        begin, stream = start + 300 + 100 * place, COMM if "nccl" in name else MAIN
        rank.span(name, begin, begin + 95, "kernel", 0, stream, correlation=10_000 + step)
    rank.label("Optimizer.step#AdamW.step", start + 300, start + 400).kernel(start + 310, start + 5000, start + 5100)
    return rank


def eager(rank, calls=CALLS, launched=True):
    rank.step(0, 0, 10_000).kernel(1, 2, 3)
    for place, (kind, size) in enumerate(calls):
        issue = 100 + 200 * place
        rank.collective(kind, issue, issue + 10, issue + 50, size, issue + 20)
        if launched:
            rank.span("aten::mm", issue + 30, issue + 40).kernel(issue + 32, issue + 60, issue + 150)
        else:
            rank.events.pop()  # a graph's capture runs no kernel
    return rank


def replayed(diagnosis, *columns):
    return diagnosis.analysis.collectives.filter(step=1).select(columns).rows()


def test_kinds_and_phases_come_from_kernel_names(diagnose):
    diagnosis = diagnose(replay(Drawn(world_size=2), 1))
    assert replayed(diagnosis, "kind", "purpose", "phase", "payload") == (
        [("all_gather", "parameters", "forward", None)] * 4 + [("reduce_scatter", "gradients", "backward", None)] * 4
    )
    assert diagnosis.analysis.run.flavour == "unknown"
    (warning,) = (text for text in diagnosis.analysis.warnings if "no size" in text)
    assert "config.training.disable_cuda_graphs = True" in warning
    assert "--training.disable_cuda_graphs" in warning


@pytest.mark.parametrize("launched", [True, False], ids=["an eager step", "the graph's capture"])
def test_sizes_come_from_whatever_has_them(diagnose, launched):
    assert replayed(diagnose(replay(eager(Drawn(world_size=2), launched=launched), 1)), "kind", "payload") == CALLS


def test_sizes_come_from_a_captured_graph(diagnose):
    nodes = [
        {"node": "collective", "kind": kind, "group": "0", "group_size": 2, "dtype": "float32", "payload": size}
        | {"operation": "gather" if kind == "all_gather" else "reduction", "members": [place % 4]}
        for place, (kind, size) in enumerate(CALLS)
    ]
    members = [{"elements": size // 4, "name": f"layers.{place}.weight"} for place, size in enumerate(SIZES)]
    graph = {"role": "joint", "nodes": nodes, "schedule": {"gathers": members, "reductions": members[::-1]}}
    diagnosis = diagnose(replay(Drawn(world_size=2, tracelens={"version": 2, "graphs": [graph]}), 1))
    assert replayed(diagnosis, "kind", "payload") == CALLS
    assert replayed(diagnosis, "module")[3:5] == [("layers.3",)] * 2
    assert diagnosis.analysis.run.flavour == "SimpleFSDP"


def test_a_step_with_other_collectives_lends_no_sizes(diagnose):
    assert set(replayed(diagnose(replay(eager(Drawn(world_size=2), CALLS[1:]), 1)), "payload")) == {(None,)}


def test_fsdp2_shows_in_its_copy_kernels(diagnose):
    rank = replay(Drawn(world_size=2), 1, [*KERNELS, "void at::native::detail::chunk_cat_cuda_kernel<float>()"])
    assert diagnose(rank).analysis.run.flavour == "FSDP2"


def test_a_stated_mesh_places_collectives_that_name_no_group(diagnose):
    rank = replay(Drawn(3, 8), 1, [*KERNELS, "ncclDevKernel_SendRecv"])
    analysis = diagnose(rank, mesh="pp=2,dp_shard=4", flavour="simplefsdp").analysis
    assert (analysis.mesh, analysis.run.flavour, analysis.stages) == ("pipeline ×2 · FSDP ×4", "SimpleFSDP", {3: 0})


@pytest.mark.parametrize(
    ("stated", "complaint"),
    [
        ({"mesh": "dp_shard=4"}, "has 2 ranks, but the given mesh has 4"),
        ({"mesh": "2x1"}, "not a list of axes"),
        ({"mesh": "rows=2"}, "the known ones are"),
        ({"mesh": "tp=1,tp=2"}, "names tp twice"),
        ({"flavour": "zero"}, "not one of simplefsdp"),
    ],
)
def test_a_wrong_statement_is_refused(diagnose, stated, complaint):
    with pytest.raises(TracelensError, match=complaint):
        diagnose(replay(Drawn(world_size=2), 1), **stated)
