"""The start of a capture, clocks and wrong sizes must not change the answer. The traces are synthetic or edited."""

import gzip
import json
import random

import pytest

from tests.drawn import US, Drawn
from tracelens import load
from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis

MS = 1000  # µs


def job(steps, late=None, straggler=0, ranks=3):
    """Steps of 10 ms: 6 of compute, a reduction of 1, and 3 of compute. `late` ranks begin that much later."""
    late, drawn = late or {}, []
    for rank in range(ranks):
        trace, now = Drawn(rank, ranks), late.get(rank, 0) + straggler * (rank == 1)
        for step in range(steps):
            done = max(late.values(), default=0) + straggler + 7 * MS + step * (10 * MS + straggler)
            trace.kernel(now, now, now + 6 * MS).collective("all_reduce", now + 20, now + 6 * MS, done, wait=now + 30)
            trace.kernel(now + 40, done, done + 3 * MS).call("cudaDeviceSynchronize", now + 50, done + 3 * MS)
            trace.step(step, now, now := done + 3 * MS + straggler * (rank == 1))
        drawn.append(trace)
    return drawn


@pytest.mark.parametrize("steps", [1, 2, 4])
@pytest.mark.parametrize(
    ("late", "named"), [({2: 500 * MS}, "rank 2"), ({0: 3 * MS}, "rank 0"), ({1: 80 * MS, 2: 80 * MS}, "ranks 1-2")]
)
def test_a_late_profiler_is_no_part_of_a_step(diagnose, steps, late, named):
    diagnosis = diagnose(*job(steps, late))
    analysis = diagnosis.analysis
    assert (analysis.times.span, analysis.times.exposed_comm) == (10 * MS * US, MS * US)
    assert analysis.typical.counted == (tuple(range(1, steps)) or (0,))
    assert [f"of {named} began" in note.message for note in analysis.health if note.code == "late_start"] == [True]
    assert diagnosis.stragglers == []
    assert all(entry.gain <= MS * US for entry in diagnosis.recommendations)


@pytest.mark.parametrize("steps", [1, 3])
def test_a_straggler_is_not_a_late_profiler(diagnose, steps):
    analysis = diagnose(*job(steps, straggler=4 * MS)).analysis
    assert (analysis.typical.late_start, [late.rank for late in analysis.stragglers]) == (None, [1])


@pytest.mark.parametrize("ppm", [-300, 40])
def test_drift_is_corrected(diagnose, ppm):
    ranks = job(30)
    retimed(ranks[2].events, 7 * MS, ppm)
    analysis = diagnose(*ranks).analysis
    clock = analysis.run.clocks[2]
    assert (clock.drift * 1e6, clock.residual) == (pytest.approx(ppm, rel=0.01), pytest.approx(0, abs=5))
    assert analysis.whole_times["compute"][2] == pytest.approx(270 * MS * US * (1 + ppm / 1e6), abs=200)


def retimed(events, offset, ppm):
    origin = min(event["ts"] for event in events)
    for event in events:
        event["ts"] += offset + (event["ts"] - origin) * ppm / 1e6
        event["dur"] *= 1 + ppm / 1e6


def advice(diagnosis, numbers):
    entries = {entry.kind: entry.gain for entry in diagnosis.recommendations}
    return entries, [(numbers.index(late.rank), late.doing) for late in diagnosis.stragglers]


@pytest.mark.parametrize("seed", range(3))
def test_clocks_file_order_and_rank_numbers_leave_real_advice_alone(corpus, diagnosed, tmp_path, seed):
    folder, draw = corpus / "public" / "fsdp2-h100-4rank", random.Random(seed)
    numbers, paths = draw.sample(range(4), 4), []
    for path, number in zip(sorted(folder.glob("*.json.gz")), numbers, strict=True):
        trace = json.loads(gzip.decompress(path.read_bytes()))
        trace["distributedInfo"]["rank"] = number
        trace["traceEvents"] = [event for event in trace["traceEvents"] if event["ph"] == "X"]
        retimed(trace["traceEvents"], draw.uniform(-1, 1) * 20 * 50**seed, draw.uniform(-300, 300))
        paths.append(tmp_path / f"{draw.random()}.json")
        paths[-1].write_text(json.dumps(trace))
    gains, stragglers = advice(diagnosed(folder), [0, 1, 2, 3])
    moved = Diagnosis(Analysis(load(draw.sample(paths, 4), cache=False, workers=1)))
    assert advice(moved, numbers) == (pytest.approx(gains, rel=0.05), stragglers)


@pytest.mark.parametrize("seed", range(8))
def test_clocks_and_rank_numbers_leave_a_straggler_alone(diagnose, seed):
    draw, ranks = random.Random(seed), job(12, straggler=2 * MS, ranks=4)
    numbers = draw.sample(range(4), 4)
    for trace, number in zip(ranks, numbers, strict=True):
        trace.rank = number
        retimed(trace.events, draw.uniform(-1, 1) * 10 ** (seed % 5 + 1), draw.uniform(-300, 300))
    gains, stragglers = advice(diagnose(*ranks), numbers)
    assert ([rank for rank, _ in stragglers], gains["straggler"]) == ([1], pytest.approx(2 * MS * US, rel=0.02))


@pytest.mark.parametrize(
    "wrong", [{"size": 2**42}, {"In msg nelems": -5, "size": -400}, {"Group size": 0, "group": "1", "size": 2**42}]
)
def test_a_wrong_size_gives_no_bandwidth(diagnose, wrong):
    rank = Drawn(0, 2).step(1, 0, 900).collective("all_reduce", 10, 20, 120, size=10**6)
    analysis = diagnose(rank.collective("reduce_scatter", 200, 210, 310, **wrong)).analysis
    assert analysis.buckets["bus_bandwidth"].to_list() == analysis.traffic["bus_bandwidth"].to_list() == [10, None]
    assert analysis.buckets["efficiency"][1] is None
    assert {"impossible_sizes", "no_sizes"} & {note.code for note in analysis.health}
