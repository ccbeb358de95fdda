import pytest

from tests.drawn import Drawn


@pytest.mark.parametrize("name", ["unbucketed", "over-bucketed"])
def test_the_top_advice_is_medium_buckets_and_reordering(fixtures, diagnosed, name):
    top = diagnosed(fixtures / "traces" / name).recommendations[0]
    assert (top.kind, top.prediction.edit.reorder) == ("schedule", True)
    assert 0.75 <= top.prediction.edit.bucket_mb <= 6
    assert "reorder_for_compute_comm_overlap" in (top.alternative or top).snippet
    assert top.prediction.exact == (name == "unbucketed")  # the other's buckets do not list their members


def test_a_tuned_run_is_told_so(corpus, diagnosed):
    diagnosis = diagnosed(corpus / "flavours" / "ddp-1mib")
    assert diagnosis.tuned and "is tuned" in diagnosis.schedule_note


def test_a_host_bound_run_with_a_late_rank(corpus, diagnosed):
    diagnosis = diagnosed(corpus / "public" / "fsdp2-h100-4rank")
    verdict = str(diagnosis.verdict)
    for words in ("host-bound", "rank 2", "data loading", "faster network gains next to nothing"):
        assert words in verdict
    by_kind = {own.kind: own for own in diagnosis.recommendations}
    assert next(iter(by_kind)) == "host_bound" and "schedule" not in by_kind
    assert (by_kind["straggler"].rank, by_kind["straggler"].gain) == (2, pytest.approx(3e6, rel=0.2))
    assert "'layers.3'" in by_kind["fewer_collectives"].snippet


def test_collectives_that_ran_in_turn_with_queued_compute(diagnose):
    rank = Drawn().step(1, 0, 400).label("DistributedDataParallel.forward", 0, 5).backward(6, 390)
    for index in range(4):
        start = 2000 + 2000 * index
        rank.collective("all_reduce", 20 + 40 * index, start, start + 1000).kernel(
            35 + 40 * index, start + 1000, start + 2000
        )
    titles = [own.title for own in diagnose(rank.kernel(8, 10, 2000)).recommendations]
    assert "Check CUDA_DEVICE_MAX_CONNECTIONS" in titles


@pytest.mark.parametrize("name", ["two-of-128-ranks", "merged-ranks", "cuda-graphs-a100"])
def test_a_trace_with_kernels_left_out_is_not_blamed_on_the_host(corpus, diagnosed, name):
    diagnosis = diagnosed(corpus / "public" / name)
    assert "host" not in str(diagnosis.verdict)
    assert not {"host_bound", "host_stall"} & {own.kind for own in diagnosis.recommendations}
    assert "unexplained_idle" in [note.code for note in diagnosis.analysis.health]
