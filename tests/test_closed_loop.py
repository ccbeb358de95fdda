"""The benchmark's arithmetic and its use of the command line. Running it takes minutes, and is not a test."""

import pytest

from tracelens.model.plan import Plan, StoredPrediction, write_plan
from tracelens.model.terms import Flavour

pytest.importorskip("torch")

from benchmarks import closed_loop
from fixtures.trainer.timing import Timing

PREDICTION = StoredPrediction(
    ratio=0.66,
    ratio_range=(0.6, 0.7),
    measured_step_us=1000.0,
    predicted_step_us=660.0,
    collectives_per_step=14,
    baseline_collectives_per_step=116,
)
PLAN = Plan(flavour=Flavour.SIMPLE_FSDP, on_cpu=True, bucket_mb=4, reorder=True, prediction=PREDICTION)


def test_the_recommended_ratio_is_applied_to_the_timed_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(closed_loop, "ask", lambda *arguments: write_plan(PLAN, arguments[-1]))
    candidate = closed_loop.chosen(tmp_path / "trace", tmp_path, None)
    before, after = Timing([490, 500, 900], [7.0, 6.0]), Timing([280, 300, 340], [7.0, 6.0])
    row = closed_loop.compared(candidate, before, after, 15)
    assert row == ["14 / 15", "500", "330", "300 (290-320)", "-40%", "+10.0%", "unchanged"]


def test_no_plan_is_measured_where_none_is_recommended(tmp_path, monkeypatch):
    monkeypatch.setattr(closed_loop, "ask", lambda *arguments: {"recommendations": []})
    assert closed_loop.chosen(tmp_path / "trace", tmp_path, None) is None


@pytest.mark.parametrize("loss", [6.001, float("nan")])
def test_a_changed_loss_is_shown(loss):
    assert closed_loop.loss_verdict([7.0, 6.0], [7.0, loss]).startswith("differs from step 1")
