"""Libraries, runtimes and files that are not CUDA, NCCL and a whole trace. The traces are synthetic."""

import shlex

import pytest

from tests.drawn import MAIN, US, Drawn
from tracelens import load
from tracelens.model.errors import TracelensError


def notes(diagnosis):
    return {note.code: note for note in diagnosis.analysis.health}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("void hybrid_ep::combine_kernel<unsigned short, 64>(hybrid_ep::combine_kernel_param_t)", "all_to_all"),
        ("void deep_ep::elastic::hybrid_dispatch_impl<true, 8>(void*)", "all_to_all"),
        ("void deep_ep::internode_ll::dispatch<false>(void*)", "all_to_all"),
        ("void mori::moe::EpDispatchIntraNodeKernel<hip_bfloat16>(Args)", "all_to_all"),
        ("void tensorrt_llm::kernels::moe_comm::moeA2ACombineKernel<half>(int)", "all_to_all"),
        ("void (anonymous namespace)::two_shot_all_reduce_kernel<float>()", "all_reduce"),
        ("kuserbuffers_pushsend", "send"),
        ("void hybrid_ep::permute_kernel<unsigned short>(hybrid_ep::dispatch_kernel_param_t)", None),
        ("void deep_ep::elastic::dispatch_copy_epilogue_impl<true>(void*)", None),
    ],
)
def test_known_libraries(diagnose, name, kind):
    kinds = diagnose(Drawn().kernel(0, 10, 20, name)).analysis.run.collectives["kind"].to_list()
    assert kinds == ([kind] if kind else [])


def with_kernel(name, stream, world_size=2, nccl=True):
    rank = Drawn(0, world_size).step(1, 0, 2000).kernel(0, 10, 500).kernel(20, 500, 800, name, stream)
    rank.kernel(40, 800, 1500)
    return rank.collective("all_reduce", 60, 1500, 1520, size=4) if nccl else rank


@pytest.mark.parametrize("nccl", [True, False])
@pytest.mark.parametrize(
    ("name", "stream"),
    [("void acme::shuttle<8, float>(acme::Args)", 31), ("void (anonymous namespace)::token_dispatch(int*)", MAIN)],
)
def test_an_unknown_library_gets_a_pattern_that_works(diagnose, name, stream, nccl):
    rank = with_kernel(name, stream, nccl=nccl)
    fix = notes(diagnose(rank))["suspect_kernels"].fix
    mended = diagnose(rank, comm_patterns=shlex.split(fix.partition("--comm-pattern")[2]))
    assert mended.analysis.times.exposed_comm == (300 + 20 * nccl) * US
    assert not {"suspect_kernels", "broad_pattern"} & set(notes(mended))


@pytest.mark.parametrize(
    "rank",
    [
        with_kernel("expert_gemm", 31),
        with_kernel("triton_poi_fused_add_all_reduce_4", 31),
        with_kernel("acme::rope", MAIN),
        with_kernel("acme::shuttle", 31, world_size=1),
    ],
)
def test_compute_is_not_suspected(diagnose, rank):
    assert "suspect_kernels" not in notes(diagnose(rank))


def test_a_pattern_that_takes_matrix_products_is_warned_of(diagnose):
    assert "gemm" in notes(diagnose(with_kernel("shuttle", 31), comm_patterns=["."]))["broad_pattern"].message


@pytest.mark.parametrize(
    ("category", "launch", "sync"),
    [
        ("xpu_runtime", "urEnqueueKernelLaunch", "urQueueFinish"),
        ("xpu_driver", "zeCommandListAppendLaunchKernel", "zeEventHostSynchronize"),
        ("privateuse1_runtime", "musaLaunchKernel", "musaStreamSynchronize"),
    ],
)
def test_other_runtimes(diagnose, category, launch, sync):
    rank = (
        Drawn().step(1, 0, 1000).kernel(0, 10, 400, api=launch).call(sync, 12, 402).kernel(700, 705, 1000, api=launch)
    )
    for event in rank.events:
        event["cat"] = event["cat"].replace("cuda_runtime", category)
    assert diagnose(rank).analysis.idle_causes["host_sync"] == 305 * US


def test_a_trace_without_host_ops_asks_for_them_and_for_nothing_else(diagnose):
    health = notes(diagnose(Drawn(0, 2).kernel(0, 10, 20).kernel(5, 20, 90, "ncclDevKernel_AllGather")))
    assert "ProfilerActivity.CPU" in health["device_only"].fix
    assert not any("record_shapes" in note.fix or "schedule" in note.fix for note in health.values())


@pytest.mark.parametrize(("category", "pid"), [("acme_op", 0), ("npu_task", 1)])
def test_unknown_device_events_are_refused_by_name(diagnose, category, pid):
    rank = Drawn(0, 2).step(1, 0, 100).span("aten::mm", 5, 10).span("MatMul", 20, 90, category, pid)
    with pytest.raises(TracelensError, match=f"rank0.json.*{category}"):
        diagnose(rank)


def test_unknown_host_events_only_warn(diagnose):
    rank = Drawn().step(1, 0, 100).span("aten::mm", 5, 10).span("phase", 20, 90, "my_labels")
    assert "my_labels" in notes(diagnose(rank))["unknown_categories"].message


@pytest.mark.parametrize("call", ["xccl:all_reduce", "hccl:all_reduce", "c10d::allreduce_"])
def test_the_host_half_of_a_gpu_run_is_not_a_cpu_run(diagnose, call):
    with pytest.raises(TracelensError, match="no device events"):
        diagnose(Drawn(0, 2).step(1, 0, 100).span("aten::mm", 5, 10).span(call, 20, 30))


@pytest.mark.parametrize("packet", [b"\n\x04\x40\x01\x50\x01", b"\n\x7b" + bytes(123), b"\n\xc8\x01" + bytes(200)])
def test_a_binary_perfetto_file_is_named(tmp_path, packet):
    (tmp_path / "run.pftrace").write_bytes(packet * 1000)
    for path in (tmp_path, tmp_path / "run.pftrace"):
        with pytest.raises(TracelensError, match=r"run\.pftrace: is a binary Perfetto trace"):
            load(path)
