"""Who launched a kernel, where spans stay open or clocks disagree. The traces are synthetic."""

import pytest

from tests.drawn import COMM, US, Drawn


def figures(diagnosis):
    analysis = diagnosis.analysis
    return analysis.run.work["role"].to_list(), analysis.run.collectives.select("kind", "payload").rows()


@pytest.mark.parametrize("kernel", ["triton_poi_fused_add_0", "my_fused_kernel"])
@pytest.mark.parametrize("op", [None, "CompiledFunction"])
def test_a_span_left_open_owns_only_its_own_kernel(diagnose, kernel, op):
    rank = Drawn(0, 2).step(1, 0, 1000).label("nccl:coalesced", 5, 900)
    rank.kernel(6, 20, 40, "ncclDevKernel_SendRecv", COMM).kernel(60, 70, 300, kernel).kernel(80, 300, 500, kernel)
    rank.kernel(90, 500, 600, "ncclDevKernel_AllReduce", COMM)
    if op:
        rank.span(op, 50, 100)
    diagnosis = diagnose(rank)
    assert figures(diagnosis) == (["comm", "compute", "compute", "comm"], [("send_recv", None), ("all_reduce", None)])
    assert diagnosis.analysis.times.exposed_comm == 120 * US


def test_an_open_span_that_launched_nothing_owns_nothing(diagnose):
    rank = Drawn(0, 2).step(1, 0, 1000).label("nccl:recv", 5, 900).kernel(10, 20, 40, "triton_red_fused_sum_1")
    rank.span("mylib::rope", 50, 60).kernel(52, 60, 90, "rope_kernel")
    assert figures(diagnose(rank)) == (["compute", "compute"], [])


def interleaved(with_ids):
    """Twelve times a matmul, a custom kernel, and an all-reduce of a size of its own, 30 µs apart on the host."""
    rank = Drawn(0, 2).step(1, -500, 3000)
    for layer in range(12):
        at, first = 90 * layer, len(rank.events)
        rank.span("aten::mm", at - 2, at + 5).kernel(at, at + 5, at + 25)
        rank.span("mylib::rope", at + 28, at + 35).kernel(at + 30, at + 35, at + 55, "rope_kernel")
        rank.collective("all_reduce", at + 60, at + 65, at + 85, size=4096 * (layer + 1))
        for number, event in enumerate(rank.events[first:] if with_ids else [], 1000 + first):
            if event["cat"] == "cpu_op":
                owner = number
            event["args"]["External id"] = owner
    for event in rank.events:
        if event["cat"] == "kernel":  # only the host's record has the size
            event["args"] = {"correlation": event["args"]["correlation"]}
    return rank


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize("moved", [("cuda_runtime",), ("cuda_runtime", "kernel")])
@pytest.mark.parametrize("shift", [-30, 30, 90])
def test_runtime_calls_on_another_clock_invent_no_collectives(diagnose, with_ids, moved, shift):
    rank = interleaved(with_ids)
    for event in rank.events:
        event["ts"] += shift * (event["cat"] in moved)
    diagnosis = diagnose(rank)
    sizes = [("all_reduce", 4096 * (layer + 1)) for layer in range(12)]
    assert figures(diagnosis) == (["compute", "compute", "comm"] * 12, sizes)
    work = diagnosis.analysis.run.work
    assert (work["start"] - work["launch"]).to_list() == pytest.approx([5 * US] * 36, abs=US)


def test_runtime_calls_that_name_their_thread_another_way(diagnose):
    rank = interleaved(with_ids=True)
    for event in rank.events:
        event["tid"] = 140_000_000 if event["cat"] == "cuda_runtime" else event["tid"]
    assert figures(diagnose(rank))[1] == [("all_reduce", 4096 * (layer + 1)) for layer in range(12)]
