import pytest

from tests.runs import diagnose
from tracelens.compare import compare
from tracelens.model.errors import TracelensError


def plan(**fields):
    return {"version": 1, "flavour": "SimpleFSDP", "on_cpu": False, **fields}


def predicting(ratio, before, after, **fields):
    prediction = {
        "ratio": ratio,
        "ratio_range": [ratio - 0.03, ratio + 0.03],
        "measured_step_us": before.step_ns / 1000,
        "predicted_step_us": ratio * before.step_ns / 1000,
        "collectives_per_step": len(after.collectives[1]),
        "baseline_collectives_per_step": len(before.collectives[1]),
    }
    return plan(prediction=prediction, **fields)


@pytest.mark.parametrize(
    ("fields", "run", "applied"),
    [
        ({"bucket_mb": 400}, {"seed": 1, "bucket_mb": 400}, "yes"),
        ({"bucket_mb": 400}, {}, "no"),  # a bucket a block
        ({"bucket_mb": 100}, {"seed": 1, "bucket_mb": 400}, "no"),
        ({"reorder": True}, {}, "yes"),
        ({"reorder": True}, {"seed": 1, "prefetch": 0}, "no"),
        ({"reorder": True, "bucket_mb": 400}, {}, "partly"),
        ({"reshard_after_forward": False}, {}, "no"),
        ({"reshard_after_forward": False}, {"memory_events": True, "reshard_after_forward": False}, "yes"),
        ({"reduce_dtype": "bfloat16"}, {}, "no"),
        ({"reduce_dtype": "float32"}, {}, "yes"),
        ({"reorder": True, "flavour": "DDP"}, {}, "no"),
        ({"reorder": True, "on_cpu": True}, {}, "no"),
        ({"module_groups": [["layers.0", "layers.1"]]}, {}, "unknown"),
        ({}, {}, "unknown"),
    ],
)
def test_whether_b_follows_the_plan(job, fields, run, applied):
    assert compare(job()[0], job(**run)[0], plan(**fields)).plan.applied == applied


@pytest.mark.parametrize(("error", "outcome"), [(0, "within range"), (0.15, "better"), (-0.15, "worse")])
def test_how_the_prediction_fared(job, error, outcome):
    (a, before), (b, after) = job(seed=1, prefetch=0), job()
    check = compare(a, b, predicting(after.step_ns / before.step_ns + error, before, after, reorder=True)).plan
    assert check.outcome == outcome
    assert check.measured_ratio == pytest.approx(after.step_ns / before.step_ns, abs=0.01)


def test_a_prediction_is_not_judged_by_a_run_that_ignored_the_plan(job):
    (a, before), (_, after) = job(), job(seed=1, bucket_mb=400)
    check = compare(a, a, predicting(0.8, before, after, bucket_mb=400)).plan
    assert (check.applied, check.outcome) == ("no", "untested")


def test_a_prediction_is_not_judged_against_another_baseline(job):
    (_, before), (b, after) = job(), job(seed=1, bucket_mb=400)
    check = compare(b, b, predicting(0.8, before, after, bucket_mb=400)).plan
    assert (check.applied, check.outcome) == ("yes", "untested")


def test_real_recordings_follow_their_own_plans_only(fixtures):
    names = ("bucketed", "over-bucketed")
    runs = {name: diagnose(fixtures / "traces" / name) for name in (*names, "unbucketed")}
    for planned in names:
        for name, run in runs.items():
            check = compare(runs["unbucketed"], run, fixtures / f"plans/{planned}.json").plan
            assert (check.applied == "yes") == (name == planned), (planned, name, check)


@pytest.mark.parametrize(
    ("groups", "applied"), [([["layers.0"], ["layers.1"]], "yes"), ([["layers.0", "layers.1"]], "no")]
)
def test_fsdp2_groups_are_read_from_its_labels(fixtures, groups, applied):
    run = diagnose(fixtures / "traces/fsdp2-compiled")
    assert compare(run, run, plan(flavour="FSDP2", on_cpu=True, module_groups=groups)).plan.applied == applied


def test_a_file_that_is_no_plan_is_named(job, tmp_path):
    (tmp_path / "p.json").write_text("{}")
    with pytest.raises(TracelensError, match=r"p\.json: is not a plan"):
        compare(job()[0], job()[0], tmp_path / "p.json")


def test_a_plan_that_should_keep_the_buckets_is_not_followed_by_a_run_that_lost_them(job):
    (a, before), (b, _) = job(seed=1, bucket_mb=400), job()
    check = compare(a, b, predicting(0.9, before, before, reduce_dtype="float32")).plan
    assert (check.applied, check.outcome) == ("partly", "untested")
