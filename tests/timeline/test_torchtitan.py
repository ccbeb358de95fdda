"""torchtitan's own trainers, against what each counted from inside."""

import gzip
import json
import re
from collections import Counter

import polars as pl
import pytest

from tracelens import Analysis, load

RUNS = (
    "graph-llama", "graph-llama-unbucketed", "graph-llama-tp", "fsdp2-llama-no-recompute", "fsdp2-llama-wrong-shapes",
    "fsdp2-llama-hsdp-accum", "fsdp2-llama-pp",
)  # fmt: skip
AXES = {"fsdp": "FSDP", "replicate": "HSDP replicas", "tp": "tensor parallel", "pp": "pipeline"}
WIDTHS = {"bfloat16": 2, "float32": 4}


def assert_agrees(analysis, truth):
    calls = [call for call in truth["calls"] if call["phase"] in ("forward", "backward")]
    step = analysis.collectives.filter(rank=0, step=analysis.typical.step)
    seen = step.filter(pl.col("purpose") != "bookkeeping").select("traffic", "kind", "phase", "payload", "group").rows()
    assert [(*row[:4], analysis.run.groups[row[4]].ranks) for row in seen] == [
        (
            AXES[call["axis"]],
            call["kind"],
            call["phase"],
            call["input_elements"] * WIDTHS[call["dtype"]] * (len(call["ranks"]) if "gather" in call["kind"] else 1),
            tuple(call["ranks"]),
        )
        for call in calls
    ]
    assert len(step) == truth["total"]
    assert step["micro_batch"].n_unique() == truth["micro_batches"]
    assert analysis.run.flavour == {"graph": "SimpleFSDP", "fsdp2": "FSDP2"}[truth["trainer"]]


@pytest.mark.parametrize("name", RUNS)
def test_each_collective_has_the_trainers_own_axis_phase_size_and_ranks(corpus, diagnosed, name):
    folder = corpus / "torchtitan" / name
    analysis = diagnosed(folder).analysis
    assert_agrees(analysis, json.loads((folder / "truth.json").read_text()))
    assert (analysis.collectives["matched_ranks"] > 1).all()
    assert ("wrong-shapes" in name) == ("wrong_shapes" in [note.code for note in analysis.health])
    assert analysis.run.first.info.trainer == "torchtitan"


@pytest.mark.parametrize("name", ["graph-llama-tp", "fsdp2-llama-hsdp-accum", "fsdp2-llama-pp"])
def test_neither_markers_nor_descriptions_are_needed(corpus, tmp_path, name):
    folder = corpus / "torchtitan" / name
    for path in folder.glob("*.gz"):
        text = re.sub(rb'"pg_desc": "\w+"', b'"pg_desc": ""', gzip.decompress(path.read_bytes()))
        (tmp_path / path.stem).write_bytes(text.replace(b'"ProfilerStep#', b'"unmarked').replace(b'"PP:', b'"pp'))
    analysis = Analysis(load(tmp_path, cache=False))
    assert analysis.run.first.info.step_source == "optimizer"
    whole = analysis.collectives.filter(rank=0, step=1)
    truth = json.loads((folder / "truth.json").read_text())
    wanted = Counter((AXES[c["axis"]], c["kind"], c["phase"]) for c in truth["calls"] if "ward" in c["phase"])
    assert Counter(whole.filter(pl.col("purpose") != "bookkeeping").select("traffic", "kind", "phase").rows()) == wanted
    assert (analysis.collectives.filter(step=1)["matched_ranks"] > 1).all()


def test_one_rank_alone_finds_its_axes(corpus):
    analysis = Analysis(load(corpus / "torchtitan" / "graph-llama-tp" / "rank2_trace.json.gz"))
    assert analysis.mesh == "FSDP ×2 · tensor parallel ×2"


def test_each_stage_has_its_own_step_and_buckets(corpus, diagnosed):
    analysis = diagnosed(corpus / "torchtitan" / "fsdp2-llama-pp").analysis
    assert analysis.stage_times.select("stage", "ranks").rows() == [(0, [0, 1]), (1, [2, 3])]
    modules = analysis.buckets.drop_nulls("module").group_by("stage").agg(pl.col("module").unique().sort())
    assert dict(modules.rows()) == {
        0: ["layers.0", "layers.1", "tok_embeddings"],
        1: ["layers.2", "layers.3", "norm, lm_head"],
    }


def test_wrong_shapes_give_the_sizes_of_a_sound_recording(corpus, diagnosed):
    wrong, sound = (
        diagnosed(corpus / "torchtitan" / name).analysis.buckets.select("kind", "module", "payload", "members")
        for name in ("fsdp2-llama-wrong-shapes", "fsdp2-llama-no-recompute")
    )
    assert wrong.drop("members").equals(sound.drop("members"))
    assert all(members in (None, true) for members, true in zip(wrong["members"], sound["members"], strict=True))
