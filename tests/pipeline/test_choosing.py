"""Which files make the run, and which rank each is."""

import gzip
import io
import tarfile
import zipfile

import pytest
import zstandard

from tests.trace_text import codes, save, steps, text
from tracelens.ingest import selection
from tracelens.ingest.discovery import discover
from tracelens.ingest.selection import Candidate
from tracelens.model.errors import TracelensError
from tracelens.model.events import Source
from tracelens.pipeline.loader import load, load_host_spans

HOUR = 3600 * 10**6


def lay_out(folder, files):
    for name, data in files.items():
        save(folder / name, data)
    return folder


def chosen(*paths):
    """The file of each rank, and the codes of the notes. The headers here all come first, so no load is needed."""
    found = discover(paths, lambda _: None)
    ranks = selection.number(selection.narrow(found.traces, found.notes), found.notes)
    return {rank: source.label.removeprefix(f"{paths[0]}/") for rank, source in ranks.items()}, codes(found.notes)


def test_metadata_beats_the_name(tmp_path):
    lay_out(tmp_path, {"rank0.json": text(rank=1), "rank1.json": text(rank=0)})
    assert chosen(tmp_path) == ({0: "rank1.json", 1: "rank0.json"}, [])


@pytest.mark.parametrize(
    ("name", "rank"),
    [
        ("rank000012_trace.json.gz", 12),
        ("run 3 - 220ff-rank6-chrome-trace.json", 6),
        ("gpu-rank-07.json", 7),
        ("worker3_step_12.1694128201557.pt.trace.json", 3),
        ("rank_5/trace.json", 5),
        ("8rank/crank9.json", 0),
    ],
)
def test_rank_in_a_name(name, rank):
    assert list(selection.number([Candidate(Source(f"/run/{name}"), None, None, None)], [])) == [rank]


def test_order_is_the_last_resort(tmp_path):
    lay_out(tmp_path, {"node10.json": text(rank=None), "node9.json": text(rank=None)})
    assert chosen(tmp_path) == ({0: "node9.json", 1: "node10.json"}, ["rank_from_order"])


def test_recordings_of_one_process_are_not_taken_for_ranks(tmp_path):
    names = [f"host_42.{stamp}.pt.trace.json" for stamp in (1694128201000, 1694128209000)]
    lay_out(tmp_path, {names[0]: text(rank=None), names[1]: text(steps(start=HOUR), rank=None)})
    assert chosen(tmp_path) == ({0: names[1]}, ["duplicate_ranks", "rank_from_order"])


def test_other_files_are_passed_over(tmp_path):
    files = {"a.json": text(), "config.json": b"{}", "log.txt": b"hi", "._a.json": b"\0\5", "b.json.tmp": text(rank=1)}
    assert chosen(lay_out(tmp_path, files)) == ({0: "a.json"}, ["other_files", "unopened"])


def test_a_trace_with_no_rank_is_not_merged_with_those_that_have_one(tmp_path):
    lay_out(tmp_path, {"a.json": text(), "single-gpu.json": text(rank=None)})
    assert chosen(tmp_path) == ({0: "a.json"}, ["no_rank"])


def test_the_latest_complete_iteration_is_picked(tmp_path):
    lay_out(tmp_path, {f"iteration_{n}/r{rank}.json": text(rank=rank) for n in (9, 10) for rank in (0, 1)})
    save(tmp_path / "iteration_11/r0.json", text())
    assert chosen(tmp_path) == ({0: "iteration_10/r0.json", 1: "iteration_10/r1.json"}, ["other_iterations"])
    run = load(tmp_path)
    assert run.label == f"{tmp_path.name}/iteration_10"
    assert "left out iteration_9, iteration_11" in run.notes[0].message


def test_another_world_size_is_left_out(tmp_path):
    lay_out(tmp_path, {"a.json": text(rank=0), "b.json": text(rank=1), "c.json": text(rank=2, world_size=8)})
    assert chosen(tmp_path) == ({0: "a.json", 1: "b.json"}, ["other_world_size"])


def test_duplicates_resolve_to_the_latest_recording_that_all_ranks_share(tmp_path):
    recordings = [(0, 1), (1, 1), (0, 2), (1, 2), (0, 3)]
    lay_out(tmp_path, {f"{r}-{9 - hour}.json": text(steps(start=hour * HOUR), r) for r, hour in recordings})
    assert chosen(tmp_path) == ({0: "0-7.json", 1: "1-7.json"}, ["duplicate_ranks"])


def test_a_header_after_the_events_counts_too(tmp_path):
    late = text(rank=None)[:-1] + b', "distributedInfo": {"rank": %d, "world_size": %d}}'
    run = load(lay_out(tmp_path, {"a.json": late % (1, 2), "b.json": late % (0, 2), "c.json": late % (3, 4)}))
    assert {rank: timeline.info.source.path[-6:] for rank, timeline in run.ranks.items()} == {0: "b.json", 1: "a.json"}
    assert "other_world_size" in codes(run.notes)


def test_folders_may_share_a_run_but_several_runs_are_asked_about(tmp_path):
    lay_out(tmp_path, {"node0/t.json": text(rank=0), "node1/t.json": text(rank=1)})
    (tmp_path / "node0/loop").symlink_to(tmp_path)
    assert chosen(tmp_path)[0] == {0: "node0/t.json", 1: "node1/t.json"}
    save(tmp_path / "old/t.json", text(rank=0))
    with pytest.raises(TracelensError, match="different runs, in node0, node1, old; give the path of one"):
        chosen(tmp_path)


def test_ranks_recorded_far_apart_are_pointed_out(tmp_path):
    run = load(lay_out(tmp_path, {"a.json": text(), "b.json": text(steps(start=3 * HOUR), rank=1)}))
    assert "Rank 1 was recorded 179 minutes after rank 0" in run.notes[0].message


def test_globs_and_names_that_look_like_them(tmp_path):
    lay_out(tmp_path, {"a[1].json": text(rank=0), "b.json": text(rank=1)})
    assert list(chosen(tmp_path / "a[1].json")[0]) == [0]
    assert list(chosen(tmp_path / "*.json", tmp_path / "b.json")[0]) == [0, 1]


@pytest.mark.parametrize(
    ("path", "cause"),
    [("gone", "gone: no such file"), ("*.gz", "matches no file"), ("empty", "empty: no PyTorch profiler trace found")],
)
def test_nothing_to_read(tmp_path, path, cause):
    (tmp_path / "empty").mkdir()
    with pytest.raises(TracelensError, match=cause):
        load(tmp_path / path)


@pytest.mark.parametrize("data", [b"", b"\x1f\x8b broken", b'{"traceEvents": []}'])
def test_one_unreadable_rank_is_named_and_the_rest_are_analysed(tmp_path, data):
    run = load(lay_out(tmp_path, {"rank0.json": text(), "rank1.json": data}))
    assert list(run.ranks) == [0]
    assert [(note.code, note.level) for note in run.notes if "rank1.json" in note.message] == [
        ("unreadable", "warning")
    ]


MEMBERS = {"run/README": b"hi", "run/b.json.gz": gzip.compress(text(steps(2), 1)), "run/a.json": text(steps(2), 0)}


def tarred(members=MEMBERS):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in {**MEMBERS, "__MACOSX/run/._a.json": b"\0\5"}.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "pack", [zipped, tarred, lambda: gzip.compress(tarred()), lambda: zstandard.compress(tarred())]
)
def test_archives_are_read_in_place(tmp_path, pack):
    run = load(save(tmp_path / "any name", pack()))
    assert [(t.info.source.member, t.work.height) for t in run.ranks.values()] == [
        ("run/a.json", 6),
        ("run/b.json.gz", 6),
    ]
    assert run.label == "run"
    assert load_host_spans(run.ranks[1])["name"].to_list().count("aten::mm") == 4
    assert [path.name for path in tmp_path.iterdir()] == ["any name"]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_cut_archive_gives_what_it_holds(tmp_path, compress):
    data = compress(tarred({f"rank{rank}.json": text(steps(200), rank) for rank in (0, 1)}))
    run = load(save(tmp_path / "run.tar", data[: len(data) * 9 // 10]))
    assert ["truncated" in codes(rank.info.notes) for rank in run.ranks.values()] == [False, True]


def test_an_archive_in_a_folder_is_opened_only_if_nothing_else_is_there(tmp_path):
    save(tmp_path / "run.zip", zipped())
    assert list(chosen(tmp_path)[0]) == [0, 1]
    save(tmp_path / "a.json", text())
    assert chosen(tmp_path) == ({0: "a.json"}, ["unopened"])


def test_a_checkpoint_beside_the_traces_is_one_other_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as checkpoint:
        checkpoint.writestr("model/data/0", b"\x1f\x8b happens to look like gzip")
        checkpoint.writestr("model/data.pkl", b"\x80")
    save(tmp_path / "a.json", text())
    assert [note.message for note in load(tmp_path).notes] == ["Passed over what is not a trace: model.pt."]


def test_a_member_that_was_added_twice(tmp_path):
    path = save(tmp_path / "run.tar", tarred())
    with tarfile.open(path, "a") as archive:
        archive.add(save(tmp_path / "a.json", text(steps(2), 0)), "run/a.json")
    run = load(path, workers=2)
    assert list(run.ranks) == [0, 1]
    assert "only its first copy is read" in run.notes[0].message


def test_one_unreadable_part_of_a_merged_file(tmp_path):
    no_kernels = [event for event in steps() if event["cat"] != "kernel"]
    run = load(save(tmp_path / "all.json", text(rank=0) + text(no_kernels, rank=1)))
    assert list(run.ranks) == [0]
    assert "Left out part 1 of" in run.first.info.notes[0].message


def test_a_bad_pattern_is_refused_before_any_file_is_read(tmp_path):
    with pytest.raises(TracelensError, match="'nccl\\(' is not a regular expression"):
        load(tmp_path / "gone", comm_patterns=["nccl("])


def test_a_label_reaches_up_to_the_folder_that_names_the_run(tmp_path):
    folder = tmp_path / "llama" / "profiling" / "traces" / "iteration_10"
    save(folder / "rank0_trace.json", text())
    assert load(folder).label == "llama/profiling/traces/iteration_10"
