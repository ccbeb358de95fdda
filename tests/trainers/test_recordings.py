import lzma
import re
import shutil

import orjson
import pytest

from fixtures.record_trainers import RECORDINGS
from tests.trainers.truth import ask, check, read_truth


@pytest.fixture(params=RECORDINGS)
def recording(request, fixtures):
    return fixtures / "traces" / request.param


def test_a_run_is_read_as_its_trainer_counted_it(recording):
    check(recording)
    summary = ask("summary", recording)
    assert {len(rank["steps"]) for rank in summary["ranks"]} == {read_truth(recording)["profiled_steps"]}
    assert any("shape" in warning for warning in summary["warnings"]) == recording.name.endswith("wrong-shapes")


def test_a_run_is_read_the_same_without_step_markers(recording, tmp_path):
    shutil.copy(recording / "truth.json", tmp_path)
    for file in recording.glob("*.xz"):
        trace = orjson.loads(lzma.decompress(file.read_bytes()))
        trace["traceEvents"] = [event for event in trace["traceEvents"] if "ProfilerStep#" not in event["name"]]
        (tmp_path / file.stem).write_bytes(orjson.dumps(trace))
    check(tmp_path)


def test_a_recording_has_every_rank_and_names_no_machine(recording):
    files = list(recording.glob("*.xz"))
    assert len(files) == read_truth(recording)["world_size"]
    for file in files:
        text = lzma.decompress(file.read_bytes())
        assert re.findall(rb'"host_name":\s*"(.*?)"', text) == [b"host"]
        assert not re.search(rb'["\s(]~?/\w', text)
