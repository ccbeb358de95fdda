"""`tracelens run`, on a script that does not mention tracelens."""

import json
import signal
import sys

import pytest

from tests.launch.commands import ALONE, TWO_RANKS, finish, start
from tracelens import Analysis, load
from tracelens.training.launch.steps import StepCounter

SHORT = ("--skip", 3, "--steps", 2)


def plan(folder, flavour, **fields):
    path = folder / "plan.json"
    path.write_text(json.dumps({"version": 1, "flavour": flavour, "on_cpu": True, **fields}))
    return path


@pytest.mark.parametrize(
    ("optimizers", "ends"),
    [("aaaa", [0, 2, 1, 1]), ("ababab", [0, 0, 1, 1, 0, 1]), ("abaabaaba", [0, 0, 1, 2, 0, 1, 1, 0, 1])],
)
def test_several_optimizers_are_one_step(optimizers, ends):
    counter = StepCounter()
    assert [counter.ended_steps(ord(optimizer)) for optimizer in optimizers] == ends


def test_input_output_and_status_pass_through_and_the_users_sitecustomize_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = 'mine'")
    code = "import sitecustomize, sys; print(input(), sitecustomize.MINE, 'tracelens' in sys.modules); sys.exit(7)"
    done = finish(
        "run", "--capture", tmp_path / "out", sys.executable, "-c", code, typed="typed", PYTHONPATH=f"{tmp_path}:."
    )
    assert (done.returncode, done.stdout) == (7, "typed mine False\n")
    assert "No training step was seen" in done.stderr
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_reaches_the_command_and_its_death_is_ours(tmp_path, number):
    with start("run", "--capture", tmp_path, "--", "sh", "-c", "sleep 1; echo up; exec sleep 60") as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(number)
        assert process.wait(30) == -number


def test_a_job_loads_neither_polars_nor_textual(tmp_path):
    code = f"import runpy, sys; runpy.run_path({ALONE[1]!r}); print({{'polars', 'textual'}} & set(sys.modules))"
    done = finish("run", "--capture", tmp_path, *SHORT, "--", sys.executable, "-c", code)
    assert done.stdout.splitlines()[-2:] == [done.stdout.splitlines()[11], "set()"]
    assert "Recorded 1 rank" in done.stderr


@pytest.mark.parametrize("optimizers", ["two", "hooks"])
def test_it_finds_the_model_and_the_steps(tmp_path, optimizers):
    done = finish("run", "--capture", tmp_path, *SHORT, "--stop", "--", *ALONE, "--optimizers", optimizers)
    assert (done.returncode, done.stdout.count("step")) == (0, 4)  # the fifth ends the job before it prints
    run = load(tmp_path, cache=False)
    assert run.phases.filter(phase="backward")["step"].to_list() == run.steps["step"].to_list()
    assert len(run.steps) == 2
    assert [entry["name"] for entry in run.first.info.header.captured["parameters"]][-2:] == ["3.0.weight", "3.0.bias"]


def test_the_jobs_own_profiler_is_left_alone(tmp_path):
    done = finish("run", "--capture", tmp_path, *SHORT, "--", *ALONE, "--profile")
    assert (done.returncode, done.stdout.count("step")) == (0, 12)
    assert "runs a profiler of its own" in done.stderr


def test_a_recording_that_cannot_be_written_does_not_stop_the_training(tmp_path):
    folder = tmp_path / "out"
    done = finish("run", "--capture", folder, "--", "sh", "-c", f"rm -r {folder}; touch {folder}; {' '.join(ALONE)}")
    assert (done.returncode, done.stdout.count("step")) == (0, 12)
    assert "the training went on" in done.stderr


def test_a_plan_that_meets_nothing_stops_the_job_before_its_first_step(tmp_path):
    done = finish("run", "--plan", plan(tmp_path, "DDP", bucket_mb=1), "--", *ALONE)
    assert (done.returncode, done.stdout) == (1, "")
    assert "the job made no DistributedDataParallel" in done.stderr


def test_an_fsdp2_plan_regroups_the_scripts_own_calls(tmp_path):
    grouped = plan(tmp_path, "FSDP2", module_groups=[["0"], ["1", "2"], ["3"]], reshard_after_forward=False)
    options = ("--plan", grouped, "--capture", tmp_path / "out", *SHORT, "--calibrate")
    done = finish("run", *options, "--", *TWO_RANKS, "--wrapper", "fsdp2")
    assert done.returncode == 0, done.stderr
    assert "The plan was applied" in done.stderr
    analysis = Analysis(load(tmp_path / "out", cache=False))
    assert analysis.buckets.filter(kind="all_gather").select("module", "phase").rows() == [
        ("0", "forward"), ("1, 2", "forward"), ("3", "forward"),
    ]  # fmt: skip
    smallest, largest = analysis.fits["FSDP ×2", "all_gather"].sizes
    assert smallest == 4096
    assert largest >= 2**20  # the job's own are at most 514 KiB


def test_a_ddp_plan_sets_the_bucket_cap(tmp_path):
    options = ("--plan", plan(tmp_path, "DDP", bucket_mb=0.25), "--capture", tmp_path / "out", *SHORT, "--stop")
    done = finish("run", *options, "--ranks", 1, "--", *TWO_RANKS, "--wrapper", "ddp")
    assert done.returncode == 0, done.stderr
    run = load(tmp_path / "out", cache=False)
    assert list(run.ranks) == [1]
    assert Analysis(run).buckets["payload"].to_list() == [4 * (256 * 256 + 256)] * 4


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--", "true"], "nothing to do"),
        (["--stop", "--", "true"], "give --capture"),
        (["--capture", "{folder}", "--", "no-such-command"], "no-such-command: cannot be started"),
        (["--capture", "{folder}", "--ranks", "first", "--", "true"], "not a list of ranks"),
        (["--plan", "{folder}/plan.json", "--", "true"], "only the script can change"),
    ],
)
def test_bad_usage_starts_nothing(tmp_path, arguments, complaint):
    plan(tmp_path, "FSDP1")
    done = finish("run", *(word.format(folder=tmp_path) for word in arguments))
    assert done.returncode == 2
    assert complaint in done.stderr
