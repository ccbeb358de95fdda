import gc
import weakref

import pytest

from tests.trend.jobs import cut_short, record
from tracelens import TracelensError
from tracelens.advice.opening import open_run
from tracelens.trend.watch import Watch, read_history


def states(history):
    left_out = {entry.label: ("waiting" if entry.waiting else "broken", entry.cause) for entry in history.left_out}
    return [recording.label for recording in history.recordings], left_out


def test_recordings_come_in_numeric_order(tmp_path):
    for name in ("iteration_100", "iter_20", "step_3", "checkpoints"):
        record(tmp_path, name)
    (tmp_path / "step_4").write_text("a file")
    assert states(read_history(tmp_path)) == (["step_3", "iter_20", "iteration_100"], {})


def test_the_newest_waits_at_every_stage_of_being_written(tmp_path):
    record(tmp_path, "step_1")
    watch, newest = Watch(tmp_path), tmp_path / "step_2"

    def waits_because():
        counted, left_out = states(watch.look())
        assert (counted, left_out["step_2"][0]) == (["step_1"], "waiting")
        return left_out["step_2"][1]

    newest.mkdir()
    assert "no PyTorch profiler trace" in waits_because()
    record(tmp_path, "step_2", ranks=[0])
    assert waits_because() == "it has 1 of the 2 ranks recorded before"
    (newest / "rank1.json").touch()
    assert "rank1.json" in waits_because()
    cut_short(record(tmp_path, "step_2") / "rank1.json")
    assert "rank 1: The file breaks off" in waits_because()
    (record(tmp_path, "step_2") / "rank1.json.gz.tmp").touch()
    assert waits_because() == "rank1.json.gz.tmp is a temporary file"
    (newest / "rank1.json.gz.tmp").unlink()
    assert states(watch.look()) == (["step_1", "step_2"], {})


def test_a_broken_old_one_is_named_and_one_with_fewer_ranks_is_not_comparable(tmp_path):
    folders = [record(tmp_path, f"step_{number}", ranks=[0] if number == 2 else [0, 1]) for number in range(4)]
    (folders[1] / "rank0.json").write_bytes(b"\x00" * 100)
    history = read_history(tmp_path)
    [broken] = history.left_out
    assert (broken.label, broken.waiting, broken.cause.partition(":")[0]) == ("step_1", False, "rank0.json")
    assert [history.is_comparable(recording) for recording in history.recordings] == [True, False, True]
    assert [recording.stragglers_known for recording in history.recordings] == [True, False, True]


def test_each_is_read_once_and_none_stays_in_memory(tmp_path):
    runs = []

    def opener(*arguments):
        diagnosis = open_run(*arguments)
        runs.append(weakref.ref(diagnosis.analysis.run))
        return diagnosis

    record(tmp_path, "step_1")
    watch = Watch(tmp_path, opener)
    assert watch.look() is watch.look()
    record(tmp_path, "step_2")
    assert len(watch.look().recordings) == len(runs) == 2
    gc.collect()
    assert [run() for run in runs] == [None, None]


def test_a_folder_that_is_no_job_says_which_is(tmp_path):
    recording = record(tmp_path / "profile_traces", "iteration_10")
    for folder in (tmp_path, recording):
        with pytest.raises(TracelensError, match=f"holds no folders named like .*; try {recording.parent}$"):
            read_history(folder)
    with pytest.raises(TracelensError, match="absent: cannot list its recordings: No such file"):
        read_history(tmp_path / "absent")
    for name in ("step_1", "step_2"):
        (tmp_path / name).mkdir()
    with pytest.raises(TracelensError, match="none of its recordings can be read; step_1: no PyTorch"):
        read_history(tmp_path)
