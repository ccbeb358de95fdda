"""What each rank runs for test_torchtitan.py."""

import gzip
import json
from functools import cache, partial

import msgspec
from torch import distributed

import tracelens
from fixtures.titan import train as launcher
from fixtures.titan.job import Job
from fixtures.trainer.schedules import one_bucket_ahead
from tests.training.graphs import exact_plan
from tracelens.model.schedule import GraphSchedule

JOB = Job(layers=1, loss_chunks=2, dtype="bfloat16", steps=4, profiled_steps=1)
LIKE_NO_RECORDING = Job(model="qwen3", loss_chunks=4, bucketed=False, profiled_steps=2)


def train_in_turn(folder):
    launcher.load_release = cache(launcher.load_release)  # it patches torch, and must do so once
    launcher.train(LIKE_NO_RECORDING, folder / "untouched")  # first, before tracelens has had a hand in anything
    steps = {"unplanned": launcher.train(JOB, folder / "unplanned", tracelens.apply_torchtitan)}
    (trace,) = (folder / "unplanned").glob(f"rank{distributed.get_rank()}_*")
    (graph,) = json.loads(gzip.decompress(trace.read_bytes()))["tracelens"]["graphs"]
    plan = exact_plan(one_bucket_ahead(msgspec.convert(graph["schedule"], GraphSchedule), 3))
    return steps | {"planned": launcher.train(JOB, folder / "planned", partial(tracelens.apply_torchtitan, plan=plan))}
