"""Two real ranks: compile under a plan, train, record, and analyse."""

from functools import partial

import pytest

import tracelens

torch = pytest.importorskip("torch")

from fixtures.trainer.model import SHAPES, Transformer  # noqa: E402
from fixtures.trainer.ranks import run_ranks  # noqa: E402
from fixtures.trainer.train import Setup, batches, train  # noqa: E402

PLAN = {
    "version": 1,
    "flavour": "SimpleFSDP",
    "on_cpu": True,
    "module_groups": [["layers.0"], ["norm", "output"]],
    "reorder": True,
}
# fp32 bytes of the tiny model's parts.
EMBEDDING = 64 * 32 * 4
BLOCK = (4 * 32 * 32 + 3 * 32 * 64 + 2 * 32) * 4
HEAD = (32 + 64 * 32) * 4


def unsharded_losses(steps):
    """Rank 0's losses, from one eager process that trains on both ranks' batches."""
    torch.manual_seed(0)
    model = Transformer(SHAPES["tiny"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    ranks = [batches(SHAPES["tiny"], rank) for rank in range(2)]
    for _ in range(steps):
        losses = torch.stack([model(*next(rank)) for rank in ranks])
        losses.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield losses[0].item()


def test_a_planned_run_trains_the_same_and_its_trace_shows_the_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # scalar kernels compile much sooner
    losses = run_ranks(partial(train, Setup("tiny", plan=PLAN), 2, tmp_path))
    assert losses == pytest.approx(list(unsharded_losses(6)), rel=1e-5)

    run = tracelens.load(tmp_path)
    assert (list(run.ranks), run.world_size, run.flavour) == ([0, 1], 2, "SimpleFSDP")
    for timeline in run.ranks.values():
        assert timeline.info.header.captured["compile_options"]["post_grad_custom_post_pass"] == ["BucketPass"]
        assert timeline.steps["step"].to_list() == [4, 5]
        step = timeline.collectives.filter(step=5)

        def payloads(kind, phase, step=step):
            return sorted(step.filter(kind=kind, phase=phase)["payload"])

        assert payloads("all_gather", "forward") == [EMBEDDING, HEAD, BLOCK]
        assert payloads("all_gather", "backward") == [HEAD, BLOCK]
        assert payloads("reduce_scatter", "backward") == [EMBEDDING, HEAD, BLOCK]
        forward = step.filter(phase="forward")
        assert forward["issued"].max() < forward["awaited"].min()  # reordered: all are issued before any is awaited
