import ast
import re
from functools import reduce

import pytest

from tests.drawn import Drawn
from tracelens.advice import communication, host
from tracelens.advice.snippets import Layout, snippet
from tracelens.model.plan import Plan
from tracelens.model.terms import Flavour
from tracelens.whatif import Edit


@pytest.mark.parametrize("name", ["unbucketed", "over-bucketed"])
def test_the_top_advice_is_medium_buckets_and_reordering(fixtures, diagnosed, name):
    top = diagnosed(fixtures / "traces" / name).recommendations[0]
    assert (top.kind, top.prediction.edit.reorder) == ("schedule", True)
    assert 0.75 <= top.prediction.edit.bucket_mb <= 6
    assert "reorder_for_compute_comm_overlap" in top.snippet


def test_a_tuned_run_is_told_so(corpus, diagnosed):
    diagnosis = diagnosed(corpus / "flavours" / "simplefsdp-per-block")
    assert diagnosis.tuned and "is tuned" in diagnosis.schedule_note


def test_a_host_bound_run_with_a_late_rank(corpus, diagnosed):
    diagnosis = diagnosed(corpus / "public" / "fsdp2-h100-4rank")
    verdict = str(diagnosis.verdict)
    for words in ("host-bound", "rank 2", "data loading", "faster network gains next to nothing"):
        assert words in verdict
    by_kind = {own.kind: own for own in diagnosis.recommendations}
    assert next(iter(by_kind)) == "host_bound" and "schedule" not in by_kind
    assert (by_kind["straggler"].rank, by_kind["straggler"].gain) == (2, pytest.approx(3e6, rel=0.2))
    assert "'layers.3'" in by_kind["fewer_collectives"].snippet


def test_collectives_that_ran_in_turn_with_queued_compute(diagnose):
    rank = Drawn().step(1, 0, 400).label("DistributedDataParallel.forward", 0, 5).backward(6, 390)
    for index in range(4):
        start = 2000 + 2000 * index
        rank.collective("all_reduce", 20 + 40 * index, start, start + 1000).kernel(
            35 + 40 * index, start + 1000, start + 2000
        )
    titles = [own.title for own in diagnose(rank.kernel(8, 10, 2000)).recommendations]
    assert "Check CUDA_DEVICE_MAX_CONNECTIONS" in titles


EVERYTHING = Edit(bucket_mb=8, prefetch=2, keep_parameters=True, reduce_last_only=True, bf16_reduce=True, shard_size=2)


def full_snippet(flavour, names=("layers.0", "layers.1")):
    groups = tuple((name,) for name in names) if flavour is Flavour.FSDP2 else ()
    plan = Plan(
        flavour=flavour, on_cpu=False, bucket_mb=8, reorder=True, prefetch=2, module_groups=groups, prefetch_order=names
    )
    return snippet(EVERYTHING, plan, Layout(4, 4, "bf16"))


def test_a_modules_name_stays_a_string():
    hostile = "x')\nimport os; os.system('true')  # \x1b[2J \"\"\""
    tree = ast.parse(full_snippet(Flavour.FSDP2, (hostile, "b")))
    assert sum(isinstance(node, ast.Constant) and node.value == hostile for node in ast.walk(tree)) == 2
    assert "os" not in {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def test_every_name_in_a_snippet_exists_in_torch():
    torch = pytest.importorskip("torch")
    from torch.distributed import fsdp

    sources = [full_snippet(flavour) for flavour in Flavour]
    sources += [*host.SNIPPETS, *(text for pair in communication.SHARED_HARDWARE.values() for text in pair)]
    methods = {*dir(fsdp.FSDPModule), *dir(torch.nn.parallel.DistributedDataParallel)}
    checked = 0
    for source in sources:
        compile(source, "snippet", "exec")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
                exec(ast.unparse(node), {})
            elif isinstance(node, ast.Attribute):
                root, *path = ast.unparse(node).split(".")
                if root in ("torch", "fsdp") and all(re.fullmatch(r"\w+", part) for part in path):
                    reduce(getattr, path, {"torch": torch, "fsdp": fsdp}[root])
                elif root in ("model", "unit") and len(path) == 1:
                    assert path[0] in methods
                checked += 1
        for option in re.findall(r'"aten_distributed_optimizations\.(\w+)"', source):
            assert f"aten_distributed_optimizations.{option}" in torch._inductor.list_options()
    assert checked > 25


def test_the_hybrid_mesh_keeps_every_rank():
    plan = Plan(flavour=Flavour.FSDP2, on_cpu=False)
    assert '"cuda", (4, 8)' in snippet(Edit(shard_size=8), plan, Layout(32, 32, "bf16"))
    assert "init_device_mesh" not in snippet(Edit(shard_size=8), plan, Layout(64, 32, "bf16"))


@pytest.mark.parametrize("flavour", [Flavour.FSDP1, Flavour.FSDP2])
@pytest.mark.parametrize(("dtype", "repeated"), [("fp32", False), ("bf16", True)])
def test_bf16_reductions_leave_the_compute_dtype_alone(flavour, dtype, repeated):
    lines = snippet(Edit(bf16_reduce=True), Plan(flavour=flavour, on_cpu=False), Layout(2, 2, dtype))
    assert ("param_dtype=torch.bfloat16" in lines) == repeated


@pytest.mark.parametrize("name", ["two-of-128-ranks", "merged-ranks", "cuda-graphs-a100"])
def test_a_trace_with_kernels_left_out_is_not_blamed_on_the_host(corpus, diagnosed, name):
    diagnosis = diagnosed(corpus / "public" / name)
    assert "host" not in str(diagnosis.verdict)
    assert not {"host_bound", "host_stall"} & {own.kind for own in diagnosis.recommendations}
    assert "unexplained_idle" in [note.code for note in diagnosis.analysis.health]
