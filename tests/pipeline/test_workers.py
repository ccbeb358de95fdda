import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.trace_text import same_runs, save, steps, text
from tracelens import interpreters, timeline
from tracelens.cli.loading import Loading
from tracelens.model.errors import Cancelled, TracelensError
from tracelens.pipeline import pool, reduction
from tracelens.pipeline.loader import load, load_host_spans


@pytest.fixture
def started(monkeypatch):
    """The worker processes."""
    processes, popen = [], subprocess.Popen

    def record(*args, **options):
        processes.append(popen(*args, **options))
        return processes[-1]

    monkeypatch.setattr(subprocess, "Popen", record)
    return processes


def test_small_inputs_start_no_workers(folder, started):
    assert list(load(folder, cache=False).ranks) == [0, 1, 2]
    assert not started


def test_workers_started_from_a_thread_give_the_same_run(folder, started):
    reports = []
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(load, folder, cache=False, workers=2, progress=lambda *now: reports.append(now)).result()
    assert same_runs(run, load(folder, cache=False, workers=1))
    assert [process.poll() is not None for process in started] == [True, True]
    total = sum(path.stat().st_size for path in folder.iterdir())
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, total), (total, total))


def test_a_script_with_no_main_guard_runs_once(folder, tmp_path):
    source = f"import tracelens\nprint('top')\nprint(*tracelens.load({str(folder)!r}, cache=False, workers=2).ranks)\n"
    script = save(tmp_path / "script.py", source.encode())
    assert subprocess.check_output([sys.executable, script], text=True) == "top\n0 1 2\n"


def test_a_killed_worker_costs_one_rank_and_says_so(folder, started, monkeypatch):
    give = pool._Worker.give

    def give_and_kill(worker, job):
        give(worker, job)
        if job.sources[0].path.endswith("rank1.json"):
            started[-1].kill()

    monkeypatch.setattr(pool._Worker, "give", give_and_kill)
    run = load(folder, cache=False, workers=2)
    assert list(run.ranks) == [0, 2]
    assert "rank1.json: the process that was reading it was killed" in run.notes[0].message


def test_workers_that_cannot_start_give_their_last_words(folder, monkeypatch):
    monkeypatch.setattr(interpreters, "_START", "raise ImportError('no polars')")
    with pytest.raises(TracelensError, match=r"rank0.json: .*status 1 \(ImportError: no polars\).*2 other files"):
        load(folder, cache=False, workers=2)


@pytest.mark.parametrize("workers", [1, 2])
def test_cancel(folder, started, workers):
    cancel = threading.Event()
    with pytest.raises(Cancelled):
        load(folder, cache=False, workers=workers, cancel=cancel, progress=lambda done, _: done and cancel.set())
    assert all(process.poll() is not None for process in started)


def test_an_interrupt_leaves_no_worker_behind(folder, started):
    def interrupt(done, _total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        load(folder, cache=False, workers=2, progress=interrupt)
    assert started
    assert all(process.poll() is not None for process in started)


def test_a_bug_on_one_rank_is_reported_and_spares_the_others(folder, monkeypatch):
    build_rank = timeline.build_rank
    monkeypatch.setattr(timeline, "build_rank", lambda e, p: build_rank(e, p) if e.header.rank else 1 / 0)
    run = load(folder, cache=False)
    assert list(run.ranks) == [1, 2]
    assert "bug in tracelens (ZeroDivisionError at" in run.notes[0].message


def test_host_spans_are_on_the_axis_of_the_run(folder):
    run = load(folder)
    spans = load_host_spans(run.ranks[1])
    assert spans.filter(name="ProfilerStep#2").select("start", "end").rows() == [(1_000_000, 2_000_000)]
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(Cancelled):
        load_host_spans(run.ranks[1], cancel)
    save(folder / "rank1.json", text(steps(), rank=0))
    with pytest.raises(TracelensError, match="has changed since it was opened"):
        load_host_spans(run.ranks[1])


def test_ranks_share_one_copy_of_a_groups_members(tmp_path):
    config = b'"backend": "nccl", "pg_config": [{"pg_name": "0", "ranks": [0, 1]}]'
    for rank in (0, 1):
        save(tmp_path / f"{rank}.json", text(rank=rank).replace(b'"backend": "nccl"', config))
    first, second = (rank.info.header.groups[0].ranks for rank in load(tmp_path).ranks.values())
    assert first == (0, 1)
    assert first is second


def test_this_process_reads_beside_a_worker_that_was_started_early(folder, started, monkeypatch):
    monkeypatch.setattr(interpreters, "WORTH_A_SPARE", 1)
    monkeypatch.setattr(reduction, "_TEXT_FOR_A_WORKER", 1)
    for module in (interpreters, reduction):
        monkeypatch.setattr(module, "cores", lambda: 2)
    with interpreters.spares_for([str(folder)], lambda path: False):
        assert len(started) == 1
        run = load(folder, cache=False)
    assert [process.poll() is not None for process in started] == [True]
    assert same_runs(run, load(folder, cache=False, workers=1))


def test_an_early_worker_that_is_not_needed_is_stopped(folder, started, monkeypatch):
    monkeypatch.setattr(interpreters, "WORTH_A_SPARE", 1)
    monkeypatch.setattr(interpreters, "cores", lambda: 2)
    with interpreters.spares_for([str(folder)], lambda path: False):
        pass
    assert [process.poll() is not None for process in started] == [True]


@pytest.mark.parametrize(
    ("options", "starts"), [({}, False), ({"no_cache": True}, True), ({"comm_patterns": ["my_kernel"]}, True)]
)
def test_a_command_starts_a_worker_early_only_for_uncached_files(folder, started, monkeypatch, options, starts):
    load(folder)
    monkeypatch.setattr(interpreters, "WORTH_A_SPARE", 1)
    monkeypatch.setattr(interpreters, "cores", lambda: 2)
    monkeypatch.chdir(folder.parent)
    Loading(**options).diagnose([folder.name])
    assert bool(started) == starts
