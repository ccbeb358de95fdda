import json

import numpy as np
import pytest

from tracelens.model.errors import TracelensError
from tracelens.model.plan import Plan, Prediction, as_plan, read_plan, write_plan
from tracelens.model.terms import Flavour

FIELDS = {"version": 1, "flavour": "SimpleFSDP", "on_cpu": True, "bucket_mb": 4, "reorder": True}
PLAN = Plan(flavour=Flavour.SIMPLE_FSDP, on_cpu=True, bucket_mb=4, reorder=True)


def test_every_field_survives_the_file(tmp_path):
    plan = Plan(
        flavour=Flavour.FSDP2,
        on_cpu=False,
        bucket_mb=200,
        first_buckets_mb=(25, 50.5),
        reorder=True,
        prefetch=2,
        module_groups=(("layers.0", "layers.1"), ("norm",)),
        prefetch_order=("layers.0", "norm"),
        reshard_after_forward=False,
        reduce_dtype="bfloat16",
        prediction=Prediction(
            ratio=np.float64(0.75),
            ratio_range=(0.7, 0.8),
            measured_step_us=400.0,
            predicted_step_us=300.0,
            collectives_per_step=np.int64(14),
            baseline_collectives_per_step=116,
        ),
    )
    write_plan(plan, tmp_path / "plan.json")
    assert read_plan(tmp_path / "plan.json") == plan
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 1
    assert [plan.cap_mb(index) for index in range(4)] == [25, 50.5, 200, 200]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_saved_by_an_editor_reads_the_same(tmp_path, encoding):
    (tmp_path / "plan.json").write_text(json.dumps(FIELDS, indent=2), encoding=encoding, newline="\r\n")
    assert as_plan(tmp_path / "plan.json") == as_plan(FIELDS) == as_plan(PLAN) == PLAN


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not JSON"),
        ("[1]", "no version"),
        ('{"traceEvents": []}', "no version"),
        (json.dumps({"version": 2, "novelty": 1}), "version 2 plan.*upgrade"),
        (json.dumps(FIELDS | {"bucket_size": 4}), "unknown field `bucket_size`"),
        (json.dumps(FIELDS | {"bucket_mb": 0}), "bucket_mb"),
        (json.dumps(FIELDS | {"bucket_mb": float("nan")}), "bucket_mb"),
        (json.dumps(FIELDS | {"bucket_mb": None, "first_buckets_mb": [1]}), "needs `bucket_mb`"),
        (json.dumps(FIELDS | {"module_groups": [["a"], ["a"]]}), "'a' twice"),
        (json.dumps(FIELDS | {"module_groups": [[]]}), "empty group"),
        (json.dumps(FIELDS | {"reduce_dtype": "load"}), "reduce_dtype"),
    ],
)
def test_a_bad_plan_names_the_file_and_the_cause(tmp_path, text, cause):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(TracelensError, match=f"bad.json: .*{cause}"):
        read_plan(tmp_path / "bad.json")


def test_a_missing_plan_is_named(tmp_path):
    with pytest.raises(TracelensError, match=r"absent\.json: cannot read"):
        read_plan(tmp_path / "absent.json")


def test_an_input_is_never_overwritten(tmp_path):
    trace = tmp_path / "rank0.json"
    trace.write_text("trace")
    with pytest.raises(TracelensError, match="is an input"):
        write_plan(PLAN, trace, inputs=[trace])
    assert trace.read_text() == "trace"
