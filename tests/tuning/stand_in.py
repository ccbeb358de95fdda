"""A stand-in for a training job. It trains nothing: it reports the step time that its script gives for each trial.

Its arguments are a folder of traces, and a JSON file that lists, trial by trial, seconds a step or a way to fail.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from tracelens.training.launch.protocol import REQUEST_VARIABLE, Report, Request, Timing

request = msgspec.json.decode(os.environ[REQUEST_VARIABLE], type=Request)
home = Path(request.capture)
behaviour = json.loads(Path(sys.argv[2]).read_text())[int(home.name.removeprefix("trial-")) - 1]
if behaviour == "crash":
    raise RuntimeError("the graph is on fire")
if behaviour == "memory":
    sys.exit("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB")
if behaviour == "hang":  # with an orphan in a session of its own, as a dead torchrun leaves its workers
    subprocess.run(["sh", "-c", f"sleep 600 & echo $! > {home}/orphan"], start_new_session=True, check=True)
    time.sleep(600)
seconds, weight = behaviour if isinstance(behaviour, list) else (behaviour, 1.0)
for trace in Path(sys.argv[1]).iterdir():
    shutil.copy(trace, home)
timing = Timing(
    step_seconds=[seconds * (1 + step % 3 / 1000) for step in range(request.timed_steps)],
    first_step_seconds=seconds + 30,
    peak_bytes=2**30,
    parameters_before=[0.0],
    parameters_after=[weight],
)
Report(steps=request.last_step, finished=True, recorded=True, timing=timing).write(request.reports)
