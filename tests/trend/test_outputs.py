import csv
import json

import pytest

import tracelens
from tests.trend.jobs import cut_short, record
from tracelens.report.writer import write_trend_report
from tracelens.trend.watch import read_history

HEADLINE = "A step has been 50% longer since iteration_40."


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """From iteration_40 the device idles for 500 µs more in each step. iteration_70 is still being written."""
    folder = tmp_path_factory.mktemp("jobs") / "<b>job"
    for number in range(1, 8):
        newest = record(folder, f"iteration_{10 * number}", idle_us=500 * (number >= 4))
    cut_short(newest / "rank0.json")
    return folder


def test_the_command_and_its_report_in_html(run, job, tmp_path):
    status, out, _ = run("trend", job, "--json", "-o", tmp_path / "trend.html")
    trend, html = json.loads(out), (tmp_path / "trend.html").read_text()
    assert (status, trend["headline"], trend["changes"][0]["part"]) == (0, HEADLINE, "idle")
    assert [row["step_us"] for row in trend["recordings"]] == [1000] * 3 + [1500] * 3
    assert {(row["exposed_comm_us"], row["peak_allocated_bytes"]) for row in trend["recordings"]} == {(150, None)}
    assert [row["label"] for row in trend["waiting"]] == ["iteration_70"]
    assert HEADLINE in html and "<svg" in html and "<b>job" not in html


def test_the_other_formats(job, tmp_path):

    history = read_history(job)
    for suffix in ("md", "json", "csv"):
        write_trend_report(tmp_path / f"trend.{suffix}", history)
    assert HEADLINE in (tmp_path / "trend.md").read_text()
    assert json.loads((tmp_path / "trend.json").read_text())["report"] == "trend"
    rows = list(csv.DictReader((tmp_path / "trend.csv").read_text().splitlines()))
    assert [row["record"] for row in rows] == ["verdict", *["recording"] * 6, "change", "waiting"]


def test_a_notebook_gets_a_frame(job):
    trend = tracelens.read_trend(job)
    assert (repr(trend), trend.verdict) == (f"<Trend: {HEADLINE}>", "slower")
    assert trend.frame["iteration"].to_list() == [10, 20, 30, 40, 50, 60]
    assert trend.changes["ratio"].to_list() == [pytest.approx(1.5)]
    assert "iteration_70" in trend._repr_html_()


def test_a_real_recording_has_the_figures_of_its_summary(run, fixtures, tmp_path):
    for number, name in enumerate(("recorded-unplanned", "recorded-bucketed")):
        (tmp_path / f"step_{number}").symlink_to(fixtures / "traces" / name)
    summary = json.loads(run("summary", tmp_path / "step_0", "--json")[1])
    first = json.loads(run("trend", tmp_path, "--json")[1])["recordings"][0]
    assert (first["step_us"], first["stragglers"]) == (summary["typical_step"]["span_us"], summary["stragglers"])
    assert first["bus_bandwidth_gbps"] in [row["bus_bandwidth_gbps"] for row in summary["traffic"]]
    text = " ".join(run("trend", tmp_path)[1].split())
    assert "Too few to tell" in text and "step_0 is not comparable, with 35 collectives a step, not 9" in text
