"""What `tracelens run` adds to a step that it does not record. It needs a quiet machine.

The job's step is nothing but an optimizer on one number, so the difference is not lost in the scatter of real work.

python -m benchmarks.run_overhead
"""

import statistics
import subprocess
import sys
import tempfile

PAIRS = 3
JOB = """
import statistics, time, torch
model = torch.nn.Linear(1, 1)
optimizer, times = torch.optim.SGD(model.parameters(), lr=0), []
for step in range(2000):
    began = time.perf_counter()
    model(torch.ones(1)).backward()
    optimizer.step()
    times.append(time.perf_counter() - began)
print(1e6 * statistics.median(times))
"""


def step_us(*launcher: str) -> float:
    job = subprocess.run([*launcher, sys.executable, "-c", JOB], capture_output=True, text=True, check=True)
    return float(job.stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = [sys.executable, "-m", "tracelens", "run", "--capture", folder, "--overwrite"]
        launchers = {
            "without tracelens": [],
            "before the recording": [*run, "--skip", "1990", "--"],
            "after the recording": [*run, "--"],
        }
        rounds = [[step_us(*launcher) for launcher in launchers.values()] for _ in range(PAIRS)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    for name, median in zip(launchers, medians, strict=True):
        print(f"{name}: {median:.0f} µs a step ({median - medians[0]:+.0f} µs)")


if __name__ == "__main__":
    main()
