"""The benchmark's arithmetic and its use of the command line. Running it takes minutes, and is not a test."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from tracelens.model.plan import StoredPrediction, read_plan, write_plan

pytest.importorskip("torch")

from benchmarks import closed_loop
from benchmarks.closed_loop import EXACT, PORTABLE, Case, Outcome
from fixtures.trainer.timing import Timing

PREDICTION = StoredPrediction(
    ratio=0.66,
    ratio_range=(0.6, 0.7),
    measured_step_us=1000.0,
    predicted_step_us=660.0,
    collectives_per_step=9,
    baseline_collectives_per_step=35,
)
UNPLANNED = Timing([490, 500, 900], [7.0, 6.0, 5.0])


@pytest.fixture
def plan(fixtures):
    return replace(read_plan(fixtures / "plans" / "tiny-exact.json"), bucket_mb=4, prediction=PREDICTION)


def test_the_ratio_is_applied_to_the_timed_baseline_and_errors_are_summed_up(plan):
    def outcome(plan, median):
        return Outcome(plan, UNPLANNED, Timing([median - 20, median, median + 40], [7.0, 6.0]), 10)

    portable = replace(plan, schedule=None, prediction=None)
    lines = closed_loop.report(
        {
            Case("small", 500, 3, Path()): {PORTABLE: outcome(portable, 400), EXACT: outcome(plan, 300)},
            Case("titan", 0, 3, Path()): {EXACT: outcome(plan, 412.5)},
            Case("wide", 0, 3, Path()): {},
        }
    ).splitlines()
    assert lines[2:4] == [
        "| small | 500 Mbit/s | version 1 | any / 10 | 500 | none | 400 (390-420) | -20% |  | unchanged |",
        "| small | 500 Mbit/s | exact | 9 / 10 | 500 | 330 | 300 (290-320) | -40% | +10.0% | unchanged |",
    ]
    assert lines[5].startswith("| wide | loopback | no exact plan was recommended |")
    assert lines[-2:] == [
        "Exact plans (2): mean error 15.0%, worst 20.0%.",
        "Their step time against version 1 plans (1): mean -25.0%, worst -25.0%.",
    ]


def test_the_portable_plan_does_not_inherit_the_exact_prediction(plan, tmp_path, monkeypatch):
    monkeypatch.setattr(closed_loop, "ask", lambda *arguments: write_plan(plan, arguments[-1]))
    closed_loop.write_plans(Case("small", 0, 3, tmp_path), tmp_path / "trace")
    portable = read_plan(tmp_path / "version-1.json")
    assert (portable.version, portable.bucket_mb, portable.prediction) == (1, 4, None)
    assert read_plan(tmp_path / "exact.json") == plan


@pytest.mark.parametrize("loss", [6.001, float("nan")])
def test_a_changed_loss_is_shown(loss):
    assert closed_loop.loss_verdict([7.0, 6.0], [7.0, loss]).startswith("differs from step 1")
