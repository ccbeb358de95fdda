import gzip
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fixtures.record_trainers import RECORDINGS
from tracelens import TracelensError, demo

# A step has 39 weights, gathered twice (the embedding once) and reduced once.
COLLECTIVES = {"unbucketed": 116, "bucketed": 26, "over-bucketed": 3, "fsdp2-compiled": 14, "memory": 26}
COLLECTIVES |= {"recorded-unplanned": 35, "recorded-bucketed": 9, "recorded-exact": 9}  # of 12 weights


def texts(folder):
    return [gzip.decompress((folder / f"rank{rank}.json.gz").read_bytes()).decode() for rank in range(2)]


def test_the_recordings_are_small(fixtures):
    assert {folder.name for folder in (fixtures / "traces").iterdir()} - set(RECORDINGS) == set(COLLECTIVES)
    assert sum(file.stat().st_size for file in (fixtures / "traces").glob("*/*")) < 10_000_000


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_recording_is_what_its_name_says_and_names_no_machine(fixtures, name):
    for rank, text in enumerate(texts(fixtures / "traces" / name)):
        assert not re.search(r'["\s(](/|~/|[A-Z]:\\\\)\w', text)
        trace = json.loads(text)
        assert (trace["host_name"], trace["traceName"]) == ("host", f"rank{rank}.json")
        assert trace["distributedInfo"]["rank"] == rank
        names = [event["name"] for event in trace["traceEvents"]]
        steps = sum(found.startswith("ProfilerStep#") for found in names)
        assert sum(found.startswith("gloo:") for found in names) == steps * COLLECTIVES[name] > 0
        assert ("[memory]" in names) == (name == "memory")


def test_the_demo_is_found_in_a_checkout_and_in_an_installed_package(fixtures, tmp_path, monkeypatch):
    assert demo.demo_path() == fixtures / "traces" / "unbucketed"
    monkeypatch.setattr(demo, "__file__", str(tmp_path / "tracelens" / "demo.py"))
    with pytest.raises(TracelensError, match="demo traces are missing"):
        demo.demo_path()
    project = tomllib.loads((fixtures.parent / "pyproject.toml").read_text())
    packed = project["tool"]["hatch"]["build"]["targets"]["wheel"]["force-include"]["fixtures/traces/unbucketed"]
    shutil.copytree(fixtures / "traces" / "unbucketed", tmp_path / packed)
    assert demo.demo_path() == tmp_path / packed


def test_the_limited_link_joins_two_namespaces_and_leaves_nothing():
    from fixtures.trainer.link import limited_link

    def ask(end, *command):
        return subprocess.run([*end.prefix, *command], capture_output=True, text=True, check=True).stdout

    if sys.platform != "linux" or not shutil.which("tc") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs Linux with iproute2 and user namespaces")
    with limited_link(250) as ends:
        assert all("rate 250Mbit" in ask(end, "tc", "qdisc", "show", "dev", end.interface) for end in ends)
        namespaces = {ask(end, "readlink", "/proc/self/ns/net").strip() for end in ends}
    assert len(namespaces - {str(Path("/proc/self/ns/net").readlink())}) == 2
    for end in ends:
        with pytest.raises(subprocess.CalledProcessError):
            ask(end, "true")
