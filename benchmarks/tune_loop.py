"""Does `tracelens tune` find a real gain? Tune three commands, and time each best plan again. It needs a quiet machine.

Example: python -m benchmarks.tune_loop OUT --jobs example torchtitan
"""

import argparse
import json
import statistics
import subprocess
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks.closed_loop import start
from fixtures.trainer.ranks import ROOT, run_ranks
from fixtures.trainer.timing import time_interleaved
from tracelens.model.plan import read_plan

ROUNDS = 11
SAME_MODEL = {"example": "small", "torchtitan": "titan"}  # as the closed loop names them


def command(job: str, rate: str, python: str, scratch: Path) -> list[str]:
    two_nodes = [sys.executable, "-m", "fixtures.two_nodes"]
    titan_sizes = ["--layers=4", "--batch=4", "--sequence=96", "--loss-chunks=2", "--steps=1000"]
    return {
        "example": [sys.executable, "-m", "fixtures.trainer", "--link-mbit", rate, "--steps", "1000"],
        "torchtitan": [*two_nodes, rate, "-m", "fixtures.titan", str(scratch), *titan_sizes],
        "hugging-face": [*two_nodes, "--python", python, rate, "-m", "fixtures.frameworks.hugging_face"],
    }[job]


def time_again(model: str, plan: Path) -> list[float]:
    """What each rank runs: median ms without the plan and with it, taking turns in one pair of processes."""
    trainers = {"unplanned": start(model, None), "planned": start(model, read_plan(plan))}
    return [statistics.median(timing.step_ms) for timing in time_interleaved(trainers, ROUNDS).values()]


def verdict(folder: Path, training: list[str], *options: str) -> str:
    tune = [sys.executable, "-m", "tracelens", "tune", "--json", *options, "-o", str(folder)]
    done = subprocess.run([*tune, "--", *training], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)["verdict"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="gets a tuning for each job")
    parser.add_argument("--jobs", nargs="+", choices=[*SAME_MODEL, "hugging-face"], default=list(SAME_MODEL))
    parser.add_argument("--rate", default="1000", help="in Mbit/s")
    parser.add_argument("--trials", default="2")
    parser.add_argument("--python", default=sys.executable, help="of an environment that has transformers")
    parser.add_argument("--again", nargs="*", default=[], metavar="JOB", help="to tune again under their best plan")
    options = parser.parse_args()
    for job in options.jobs:
        folder = options.output.absolute() / job
        training = command(job, options.rate, options.python, folder.with_name("scratch"))
        print(f"{job}: {verdict(folder, training, '--trials', options.trials)}", flush=True)
        if job in SAME_MODEL and (folder / "best.json").exists():
            before, after = run_ranks(partial(time_again, SAME_MODEL[job], folder / "best.json"), float(options.rate))
            print(
                f"{job}, timed again in turns: {before:.0f} ms to {after:.0f} ms ({after / before - 1:+.0%}).",
                flush=True,
            )
        if job in options.again and (folder / "best.json").exists():
            planned = "--trials", options.trials, "--plan", str(folder / "best.json")
            print(f"{job}, tuned again: {verdict(folder.with_name(f'{job}-again'), training, *planned)}", flush=True)


if __name__ == "__main__":
    # The ranks unpickle their job by its module's name, and their own `__main__` is another module.
    import_module("benchmarks.tune_loop").main()
