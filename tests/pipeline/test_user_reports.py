"""Files that users of other trace tools could not open, or that opened to wrong numbers."""

import tracemalloc

import pytest

from tests.trace_text import ALL_GATHER, GEMM, codes, launched, save, span, steps, text
from tracelens import ingest
from tracelens.analysis import Analysis
from tracelens.model.events import Source
from tracelens.pipeline.loader import load

US = 1000
START = 5_000_000
CLEAN = (1800 * US, 450 * US, 550 * US)  # compute, exposed communication and idle of three steps


@pytest.fixture
def analyse(tmp_path):
    def analyse(*ranks, **options):
        paths = [save(tmp_path / f"{'abc'[number]}.json", data) for number, data in enumerate(ranks)]
        return Analysis(load(paths, cache=False, **options))

    return analyse


def times(analysis):
    return analysis.whole_times.select("compute", "exposed_comm", "idle").row(0)


def message(analysis, code):
    return next(note.message for note in analysis.health if note.code == code)


def test_quotes_newlines_and_backslashes_in_stack_names(analyse):
    stacks = [span("python_function", "FRAME", START + number, 1) for number in range(4)]
    analysis = analyse(text([*stacks, *steps()]).replace(b"FRAME", b'C:\\x.py(1): "a"\n'))
    assert times(analysis) == CLEAN
    assert "4 events" in message(analysis, "repaired_events")


def test_a_byte_that_is_not_utf8(analyse):
    analysis = analyse(text().replace(b"sgemm", b"s\xe9gemm"))
    assert times(analysis) == CLEAN
    assert analysis.run.work["name"][0] == "ampere_s\ufffdgemm_128x64_nn"


def test_decimal_commas_in_every_kernel(analyse):
    analysis = analyse(text().replace(b"7.757576", b"7,757576").replace(b"0.5", b"0,5"))
    assert times(analysis) == CLEAN
    assert "6 events" in message(analysis, "repaired_events")


def test_one_file_with_no_rank(analyse):
    analysis = analyse(text(rank=None))
    assert (list(analysis.run.ranks), times(analysis)) == ([0], CLEAN)


def test_a_large_file_of_python_stacks_is_streamed(tmp_path):
    frame = b'{"ph": "X", "cat": "python_function", "name": "%s", "pid": 1, "tid": 1, "ts": 5, "dur": 1},' % (
        b"f" * 900
    )
    path = save(tmp_path / "a.json", text().replace(b"[\n", b"[" + frame * 40_000, 1))
    tracemalloc.start()
    try:
        (rank,) = ingest.read(Source(str(path)))
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()
    assert rank.events.height == 30


@pytest.mark.parametrize(
    "name", ["ncclKernel_AllGather_RING_LL_Sum_int8_t", "ncclDevKernel_Generic", "rccl_main_kernel"]
)
def test_renamed_nccl_kernels_are_communication(analyse, name):
    events = [*launched(GEMM, START, 100, 1), span("kernel", name, START + 100, 40, 0, 20)]
    assert times(analyse(text(events))) == (100 * US, 40 * US, 0)


def test_several_ranks_with_no_communication_get_a_warning(analyse):
    assert "no_communication" in codes(analyse(text(launched(GEMM, START, 100, 1))).health)


def test_syncs_and_annotations_on_the_device_are_not_work(analyse):
    rows = [
        span("cuda_sync", "Stream Sync", START, 3000, 0, 7),
        span("gpu_user_annotation", "nccl:x", START, 3000, 0, 20),
    ]
    assert times(analyse(text([*steps(), *rows]))) == CLEAN


def test_a_users_own_communication_kernels(analyse):
    data = text([*launched(GEMM, START, 100, 1), *launched("my_dispatch", START + 100, 40, 2, op="mine::dispatch")])
    assert times(analyse(data)) == (140 * US, 0, 0)
    analysis = analyse(data, comm_patterns=["my_disp"])
    assert times(analysis) == (100 * US, 40 * US, 0)
    assert "pattern" in analysis.run.work["reason"][1]


@pytest.mark.parametrize("count", [1, 3])
def test_the_last_step_is_shown(analyse, count):
    assert analyse(text(steps(count))).run.steps["step"].to_list() == list(range(1, count + 1))


def test_events_with_zero_time_are_set_aside(analyse):
    analysis = analyse(text([*[span("kernel", GEMM, 0, 0, 0, 7)] * 30, *steps()]))
    assert times(analysis) == CLEAN
    assert "30 events" in message(analysis, "untimed_events")


@pytest.mark.parametrize("loss", ["vanished", "cut off"])
def test_lost_kernels_are_not_idle_time(analyse, loss):
    events = [event for number in range(100) for event in launched(GEMM, START + 30 + 50 * number, 50, number + 1)]
    host = [span("user_annotation", "ProfilerStep#1", START, 5030), *(e for e in events if e["cat"] != "kernel")]
    kernels = [event for event in events if event["cat"] == "kernel"]
    if loss == "vanished":
        data = text([*host, *kernels[:30], *kernels[70:]])
    else:
        data = text([*host, *kernels])
        data = data[: data.rindex(b'"correlation": 61')]
    analysis = analyse(data)
    assert analysis.step_times.select("compute", "unrecorded", "idle").row(0) == (3000 * US, 2000 * US, 30 * US)
    assert "missing_kernels" in codes(analysis.health)


def test_kernels_that_overlap_on_one_stream_are_kept(analyse):
    analysis = analyse(text([*launched(GEMM, START, 100, 1), *launched(GEMM, START + 90, 100, 2)]))
    assert (analysis.run.work.height, times(analysis)) == (2, (190 * US, 0, 0))
    assert "kernel_overrun" not in codes(analysis.health)


def test_a_kernel_that_runs_on_over_many_others_is_suspect(analyse):
    events = [e for n in range(20) for e in launched(GEMM, START + 50 * n, 40 if n else 2_000_000, n + 1)]
    assert "kernel_overrun" in codes(analyse(text(events)).health)


def test_a_collective_with_no_size_is_unknown_and_not_zero(analyse):
    analysis = analyse(text([*steps(), *launched(ALL_GATHER, START + 2920, 50, 99, 20, op="other")]))
    assert analysis.run.collectives["payload"].to_list() == [4096, 4096, 4096, None]
    assert message(analysis, "no_sizes").startswith("25%")


def test_the_protocol_in_a_kernels_name_changes_nothing(analyse):
    low_latency, simple = analyse(text()), analyse(text().replace(b"RING_LL", b"RING_SIMPLE"))
    assert low_latency.collectives.equals(simple.collectives)
    assert low_latency.health == simple.health
