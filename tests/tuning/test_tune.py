"""`tracelens tune`. The stand-in's step times are made up, so these tests say nothing of any real gain."""

import csv
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.launch.commands import TWO_RANKS, finish, start
from tests.tui.driving import opened, press, screen_text
from tracelens.model.plan import read_plan
from tracelens.tuning.judgement import Judgement
from tracelens.tuning.record import Trial, Tuning

HERE = Path(__file__).parent
TRACES = HERE.parents[1] / "fixtures" / "traces" / "unbucketed"
ROOT = {"PYTHONPATH": str(HERE.parents[1])}


def stand_in(folder, *behaviours):
    (folder / "script.json").write_text(json.dumps(behaviours))
    return ("-o", folder / "tuning", "--", sys.executable, HERE / "stand_in.py", TRACES, folder / "script.json")


def is_gone(pid_file):
    pid = int(pid_file.read_text())
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    command = stand_in(folder, 0.5, "crash", "hang", "memory", 0.3, 0.51)
    done = finish("tune", "--json", "--timeout", 20, *command, **ROOT)
    assert done.returncode == 0, done.stderr
    assert "should not write checkpoints" in done.stderr.splitlines()[0]
    return folder / "tuning", json.loads(done.stdout)


def test_failures_are_recorded_and_the_tuning_goes_on(tuned):
    folder, document = tuned
    trials = document["trials"]
    assert [trial["result"] for trial in trials] == ["", "crashed", "hung", "out of memory", "best", ""]
    assert "the graph is on fire" in trials[1]["detail"]
    assert is_gone(folder / "trial-3" / "orphan")
    assert (trials[4]["step_us"], trials[4]["compile_seconds"]) == pytest.approx((300_000, 30), rel=0.01)
    assert read_plan(folder / "best.json") == read_plan(folder / "trial-5" / "plan.json")
    assert len({trial["candidate"] for trial in trials[1:5]}) == 4


def test_the_trials_are_exported(tuned, tmp_path):
    for suffix in ("html", "md", "json", "csv"):
        assert finish("report", tuned[0], "-o", tmp_path / f"trials.{suffix}").returncode == 0
        assert "out of memory" in (tmp_path / f"trials.{suffix}").read_text()
    assert [row["status"] for row in csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())][2] == "hung"
    assert finish("report", tuned[0], "-o", tuned[0] / "best.json").returncode == 2


@pytest.mark.anyio
async def test_the_app_compares_a_trial_with_the_unchanged_job(tuned):
    async with opened(tuned[0], size=(140, 40)) as pilot:
        assert "Trial 5 cuts the step" in screen_text(pilot.app)
        await press(pilot, "up", "enter")
        assert "no recording" in screen_text(pilot.app)
        await press(pilot, "down", "enter")
        assert (pilot.app.screen.diagnosis.analysis.run.label, pilot.app.screen.against.analysis.run.label) == (
            "trial-1",
            "trial-5",
        )
        await press(pilot, "T")
        assert "Trial 5 cuts the step" in screen_text(pilot.app)


def test_ctrl_c_ends_only_the_trial_and_a_second_call_resumes(tmp_path):
    command, orphan = ("--trials", 1, *stand_in(tmp_path, 0.5, "hang")), tmp_path / "tuning" / "trial-2" / "orphan"
    with subprocess.Popen(["sleep", "600"]) as bystander, start("tune", *command, **ROOT) as process:
        while process.poll() is None and not (orphan.exists() and orphan.read_text()):
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert is_gone(orphan)
        assert bystander.poll() is None
        bystander.kill()
    assert len(json.loads(finish("tune", "--dry-run", "--json", *command).stdout)["planned_trials"]) == 2
    assert "another --steps" in finish("tune", "--steps", 9, *command).stderr
    stand_in(tmp_path, "crash", 0.3, 0.5)  # the first trial is not run again
    assert json.loads(finish("tune", "--json", *command, **ROOT).stdout)["best"] == 2


def test_a_dry_run_starts_nothing(tmp_path):
    done = finish("tune", "--dry-run", "--trials", 2, "-o", tmp_path / "tuning", "--", "touch", tmp_path / "ran")
    assert (done.returncode, len(done.stdout.splitlines()), list(tmp_path.iterdir())) == (0, 4, [])


def test_a_job_that_fails_unchanged_ends_the_tuning(tmp_path):
    done = finish("tune", *stand_in(tmp_path, "crash"), **ROOT)
    assert done.returncode == 2
    assert "the graph is on fire" in done.stderr
    assert "log.txt" in done.stderr


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "is not an empty folder" in finish("tune", "-o", tmp_path, "--", "true").stderr


def judged(*runs):
    """Each run is its candidate, its step time and how far its parameters differ."""
    trials = [
        Trial(
            number=number, title="", candidate=candidate, status="timed", wall_seconds=1, parameter_difference=apart,
            steps_us=(step - 1, step, step + 1),
        )
        for number, (candidate, step, apart) in enumerate(runs, 1)
    ]  # fmt: skip
    return Judgement(Tuning(command=["train"], skip=5, steps=3, trials=trials))


@pytest.mark.parametrize(
    ("runs", "best", "words"),
    [
        ([(None, 1000, None), ("a", 950, 0), (None, 1010, 0)], 2, "same parameters"),
        ([(None, 1000, None), ("a", 950, 0), (None, 1100, 0)], None, "nothing changes"),
        ([(None, 1000, None), ("a", 995, 0), (None, 1000, 0)], None, "nothing changes"),
        ([(None, 1000, None), ("a", 500, 0)], None, "noise is unknown"),
        ([(None, 1000, None), ("a", 500, 0.6), ("b", 800, 0.001), (None, 1000, 0)], 3, "same parameters"),
        ([(None, 1000, None), ("a", 500, 0.6), (None, 1000, 0.5)], 2, "were not compared"),
    ],
    ids=["a clear gain", "within the drift", "under 1%", "unfinished", "other parameters", "not deterministic"],
)
def test_a_candidate_must_beat_the_noise_and_keep_the_result(runs, best, words):
    judgement = judged(*runs)
    assert (judgement.best and judgement.best.number) == best
    assert words in judgement.verdict


def test_a_real_job_is_timed_and_cut_short(tmp_path):
    options = ("--skip", 3, "--steps", 3, "--trials", 1, "--json", "-o", tmp_path)
    done = finish("tune", *options, "--", *TWO_RANKS, "--wrapper", "ddp", "--steps", 1000, "--pause", 0.05)
    assert done.returncode == 0, done.stderr
    first = json.loads(done.stdout)["trials"][0]
    assert len(first["steps_us"]) == 3
    assert min(first["steps_us"]) > 50_000  # the pause
    assert "step 10:" in (log := (tmp_path / "trial-1" / "log.txt").read_text())
    assert "step 11:" not in log
