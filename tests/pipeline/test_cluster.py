import os
import signal
import socket
import sys

import pytest

from tests.trace_text import same_runs, save, steps, text
from tracelens.model.errors import TracelensError
from tracelens.pipeline import cache, cluster
from tracelens.pipeline.loader import load

distributed = pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


@pytest.fixture(scope="module")
def local():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=0, **LOOPBACK) as local:
        yield local


def test_the_same_run_even_with_a_worker_killed_midway(local, tmp_path):
    for rank in range(8):
        save(tmp_path / f"rank{rank}.json", text(steps(), rank, world_size=8))
    want = load(tmp_path, cache=False, workers=1)
    assert same_runs(load(tmp_path, cache=False, scheduler=local.scheduler_address), want)

    killed = []

    def kill_a_worker(done, total):
        if 0 < done < total and not killed:
            killed.append(local.workers[0].pid)
            os.kill(killed[0], signal.SIGKILL)

    run = load(tmp_path, cache=False, scheduler=local.scheduler_address, progress=kill_a_worker)
    assert killed
    assert same_runs(run, want)
    assert run.notes == want.notes


def test_workers_with_other_code_are_refused(local, folder, monkeypatch):
    monkeypatch.setattr(cache, "code_version", lambda: "newer")
    with pytest.raises(TracelensError, match="another version of tracelens"):
        load(folder, cache=False, scheduler=local.scheduler_address)


def test_a_cluster_with_no_workers_is_given_up_on(folder, monkeypatch):
    monkeypatch.setattr(cluster, "NO_WORKERS_SECONDS", 0)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as empty, pytest.raises(TracelensError, match="no workers"):
        load(folder, cache=False, scheduler=empty.scheduler_address)


def test_a_scheduler_that_does_not_answer(folder, monkeypatch):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 0.3)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(TracelensError, match="cannot use this Dask scheduler"):
            load(folder, cache=False, scheduler=f"tcp://127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.1:port", "smoke://127.0.0.1:1"])
def test_a_malformed_address(folder, address):
    with pytest.raises(TracelensError, match="cannot use this Dask scheduler"):
        load(folder, cache=False, scheduler=address)


def test_without_dask_the_install_command_is_named(local, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TracelensError, match="pip install distributed"):
        load(folder, cache=False, scheduler=local.scheduler_address)
