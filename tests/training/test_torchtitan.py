"""The installed torchtitan's graph trainer, on two real ranks."""

import gzip
import json
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest

import tracelens
from tracelens.model.graph_record import CollectiveNode, GraphRecord

pytest.importorskip("torch")
pytest.importorskip("torchtitan")

from fixtures.trainer.ranks import run_ranks
from tests.training.titan_job import train_twice

VERSION_1 = {"version": 1, "flavour": "SimpleFSDP", "on_cpu": False}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("titan")
    return folder, run_ranks(partial(train_twice, folder))


def test_loss_and_gradient_norm_equal_the_unplanned_runs(trained):
    _, steps = trained
    unplanned, planned = ([(step.loss, step.gradient_norm) for step in steps[run]] for run in ("unplanned", "planned"))
    assert planned == unplanned
    assert len(set(planned)) == len(planned) > 1


@pytest.mark.parametrize("run", ["unplanned", "planned"])
def test_torchtitans_own_trace_holds_the_graph_that_it_ran(trained, run):
    (file,) = (trained[0] / run).glob("rank1_*")
    trace = json.loads(gzip.decompress(file.read_bytes()))
    (graph,) = msgspec.convert(trace["tracelens"]["graphs"], list[GraphRecord])
    events = sorted((event for event in trace["traceEvents"] if event.get("cat") == "cpu_op"), key=lambda e: e["ts"])
    ran = [
        kind for event in events for kind in ("all_gather", "reduce_scatter") if f"functional::{kind}" in event["name"]
    ]
    collectives = [node for node in graph.nodes if isinstance(node, CollectiveNode)]
    assert graph.role == "joint"
    assert ran == [node.kind for node in collectives]
    assert [member.name for member in graph.schedule.reductions[:3]] == ["lm_head.weight"] * 2 + ["norm.weight"]
    assert ("plan" in trace["tracelens"]) == (run == "planned")
    if run == "planned":
        (planned,) = trace["tracelens"]["plan"]["schedule"]["graphs"]
        issued = [planned["buckets"][action["bucket"]] for action in planned["actions"] if action["verb"] == "issue"]
        assert [{"operation": node.operation, "members": list(node.members)} for node in collectives] == issued


def config(**settings):
    defaults = {"pass_pipeline": "default", "enable_passes": True, "inductor_compilation": "regional"}
    defaults |= {"precompile_artifact_dir": "", "disable_passes": []}
    parallelism = SimpleNamespace(pipeline_parallel_degree=settings.pop("stages", 1))
    return SimpleNamespace(compile=SimpleNamespace(**defaults | settings), parallelism=parallelism)


@pytest.mark.parametrize(
    ("config", "plan", "cause"),
    [
        (SimpleNamespace(), None, "takes the config of torchtitan's graph trainer, and got SimpleNamespace"),
        (config(mode="jit"), None, "must be aot_fx_trace"),
        (config(enable_passes=False), None, "enable_passes"),
        (config(inductor_compilation="full"), None, "must be regional"),
        (config(stages=2), None, "pipeline parallelism"),
        (config(), VERSION_1 | {"flavour": "FSDP2"}, "the plan is for FSDP2"),
        (config(), VERSION_1 | {"bucket_mb": 4, "reorder": True}, "never reads"),
    ],
)
def test_a_setting_under_which_nothing_would_change_is_refused(config, plan, cause):
    with pytest.raises(tracelens.TracelensError, match=cause):
        tracelens.apply_torchtitan(config, plan)
