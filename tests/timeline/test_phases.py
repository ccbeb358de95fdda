"""Steps and phases of synthetic training loops, drawn by hand."""

import pytest

from tests.drawn import US, Drawn


class Loop:
    """Draws one thing after another, 100 µs each."""

    def __init__(self):
        self.rank, self.now, self.steps = Drawn(world_size=2), 0, 0

    def op(self, name, count=1, **args):
        for _ in range(count):
            self.rank.span(name, self.now, self.now + 50, **args).kernel(self.now + 10, self.now + 20, self.now + 60)
            self.now += 100
        return self

    def collective(self, kind, size=2**20, **more):
        self.rank.collective(kind, self.now + 10, self.now + 20, self.now + 60, size, self.now + 30, **more)
        self.now += 100
        return self

    def inside(self, name, draw, cat="user_annotation"):
        start = self.now
        self.now += 10
        draw()
        self.rank.span(name, start, self.now - 5, cat)
        return self

    def forward(self, ops=6):
        return self.op("aten::mm", ops)

    def backward(self, then=lambda: None):
        node = "autograd::engine::evaluate_function: MmBackward0"
        return self.inside(node, lambda: (self.op("aten::mm", 2), then()), "cpu_op")

    def optimizer(self, name="AdamW", closure=lambda: None):
        return self.inside(f"Optimizer.step#{name}.step", lambda: (closure(), self.op("aten::mm")))

    def joint_graph(self):
        for size in (4096, 8192, 16384):
            self.collective("all_gather", size).op("aten::mm", **{"Input Dims": [[8, size]]})
        self.op("aten::ones_like").op("aten::_log_softmax_backward_data")
        for size in (16384, 8192, 4096):
            self.collective("all_gather", size).op("aten::mm", 2).collective("reduce_scatter", size)
        return self


LOOPS = {
    "a loss in chunks": (
        lambda loop: (loop.forward(), [loop.backward().forward(1) for _ in range(7)], loop.backward().optimizer()),
        "forward0 backward0 optimizer0",
    ),
    "accumulation": (
        lambda loop: loop.forward().backward().forward().backward().optimizer(),
        "forward0 backward0 forward1 backward1 optimizer1",
    ),
    "accumulation of a loss in chunks": (
        lambda loop: ([loop.forward().backward().forward(1).backward() for _ in range(2)], loop.optimizer()),
        "forward0 backward0 forward1 backward1 optimizer1",
    ),
    "a closure": (
        lambda loop: loop.optimizer(closure=lambda: loop.forward().backward()),
        "forward0 backward0 optimizer0",
    ),
    "several optimizers": (
        lambda loop: loop.forward().backward().optimizer("Muon").optimizer("Adam"),
        "forward0 backward0 optimizer0",
    ),
    "optimizers in hooks": (
        lambda loop: loop.forward().backward(loop.optimizer).backward(loop.optimizer),
        "forward0 backward0",
    ),
    "one graph": (lambda loop: loop.joint_graph().optimizer(), "forward0 backward0 optimizer0"),
    "one graph for each micro-batch": (
        lambda loop: loop.joint_graph().joint_graph().optimizer(),
        "forward0 backward0 forward1 backward1 optimizer1",
    ),
}


@pytest.mark.parametrize("marked", [True, False], ids=["with markers", "without markers"])
@pytest.mark.parametrize("name", LOOPS)
def test_every_step_has_the_loops_phases(diagnose, name, marked):
    (draw, wanted), loop = LOOPS[name], Loop()
    for step in range(3):
        start = loop.now
        draw(loop)
        if marked:
            loop.rank.step(step, start, loop.now)
    run = diagnose(loop.rank).analysis.run
    assert run.steps["step"].to_list() == [0, 1, 2]
    assert not run.steps["partial"].any()
    for step in run.phases.partition_by("step"):
        phases = [
            f"{phase}{number}" for phase, number in step.select("phase", "micro_batch").rows() if phase != "other"
        ]
        assert " ".join(phases) == wanted
    assert (run.steps["host_end"] - run.steps["host_start"])[1] == pytest.approx(loop.now / 3 * US, rel=0.01)


def test_a_graph_with_both_passes_is_simple_fsdp(diagnose):
    analysis = diagnose(Loop().joint_graph().joint_graph().optimizer().rank).analysis
    assert (analysis.run.flavour, analysis.mesh) == ("SimpleFSDP", "FSDP ×2")
    one_pass = [("parameters", "forward")] * 3 + [("parameters", "backward"), ("gradients", "backward")] * 3
    assert analysis.collectives.select("purpose", "phase").rows() == one_pass * 2
    assert analysis.collectives["region"].rle().struct.field("len").to_list() == [9, 9]


def test_a_pipeline_numbers_its_forward_and_backward_passes_apart(diagnose):
    loop = Loop()
    loop.forward().collective("send").forward().collective("send").collective("recv").backward()
    loop.collective("recv").backward().optimizer()
    rows = diagnose(loop.rank).analysis.collectives.select("kind", "phase", "micro_batch").rows()
    assert rows == [("send", "forward", 0), ("send", "forward", 1), ("recv", "backward", 0), ("recv", "backward", 1)]


def traffic(diagnosis):
    return diagnosis.analysis.collectives.select("kind", "purpose", "axis").unique(maintain_order=True).rows()


def test_groups_without_descriptions_are_told_apart_by_the_order_of_kinds(diagnose):
    loop = Loop()
    loop.rank.world_size = 8
    shard, tensor, replicas = ({"group": str(ranks), "ranks": ranks} for ranks in ([0, 2], [0, 1], [0, 4]))
    loop.collective("all_reduce", 8)
    for _ in range(2):
        loop.collective("all_gather", **shard).collective("all_gather", 8192, **tensor).forward()
        loop.collective("reduce_scatter", 8192, **tensor)
    loop.backward(lambda: loop.collective("all_gather", 8192, **tensor).collective("reduce_scatter", **shard))
    loop.backward(lambda: loop.collective("all_reduce", 2**19, **replicas))
    loop.collective("all_reduce", 1024, **shard).optimizer()
    diagnosis = diagnose(loop.rank)
    assert traffic(diagnosis) == [
        ("all_reduce", "bookkeeping", "bookkeeping ×8"),
        ("all_gather", "parameters", "FSDP ×2"),
        ("all_gather", "activations", "tensor parallel ×2"),
        ("reduce_scatter", "activations", "tensor parallel ×2"),
        ("reduce_scatter", "gradients", "FSDP ×2"),
        ("all_reduce", "gradients", "HSDP replicas ×2"),
        ("all_reduce", "bookkeeping", "bookkeeping ×2"),
    ]
    assert diagnosis.analysis.mesh == "HSDP replicas ×2 · FSDP ×2 · tensor parallel ×2"


def test_context_parallelism_is_not_taken_for_sharding(diagnose):
    loop, context = Loop(), {"Process Group Description": "mesh_cp"}
    loop.collective("all_gather", **context).forward().backward(lambda: loop.collective("reduce_scatter", **context))
    assert {row[1:] for row in traffic(diagnose(loop.rank))} == {("activations", "context parallel ×2")}


def test_experts_get_an_axis_on_the_group_that_also_shards(diagnose):
    loop = Loop().collective("all_gather").op("aten::topk").collective("all_to_all").forward()
    diagnosis = diagnose(loop.backward(lambda: loop.collective("reduce_scatter")).rank)
    assert diagnosis.analysis.mesh == "FSDP ×2, with expert parallel ×2"


def test_a_sharded_optimizer_gathers_its_update(diagnose):
    loop = Loop().forward().backward()
    loop.optimizer(closure=lambda: loop.collective("reduce_scatter").collective("all_gather"))
    assert [row[1] for row in traffic(diagnose(loop.rank))] == ["gradients", "update"]


def test_thin_evidence_is_unknown_until_the_user_says(diagnose):
    rank = Loop().collective("all_gather").forward().rank
    silent = diagnose(rank)
    assert traffic(silent) == [("all_gather", "unknown", "unknown ×2")]
    assert "--mesh" in next(note.fix for note in silent.analysis.health if note.code == "unknown_purpose")
    assert traffic(diagnose(rank, mesh="tp=2")) == [("all_gather", "activations", "tensor parallel ×2")]
    said = diagnose(rank, flavour="fsdp2")
    assert (said.analysis.run.flavour, traffic(said)) == ("FSDP2", [("all_gather", "parameters", "FSDP ×2")])
    assert "--flavour" in said.analysis.collectives["evidence"][0]
