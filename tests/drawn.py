"""Small synthetic GPU traces, drawn event by event, so that a test's expected figures can be worked out on paper.

Times are microseconds.
"""

import json

from tracelens import load
from tracelens.advice.diagnosis import Diagnosis
from tracelens.analysis import Analysis

US = 1000  # ns
MAIN, COMM, HOST = 7, 20, 100
EPOCH = 1_000_000
CALL = 2  # that a launch call takes


class Drawn:
    def __init__(self, rank=0, world_size=1, clock=0, **header):
        self.rank, self.world_size, self.clock, self.header, self.events = rank, world_size, clock, header, []

    def span(self, name, start, end, cat="cpu_op", pid=1, tid=HOST, **args):
        ts = EPOCH + self.clock + start
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": end - start, "args": args}
        )
        return self

    def label(self, name, start, end):
        return self.span(name, start, end, "user_annotation")

    def step(self, number, start, end):
        return self.label(f"ProfilerStep#{number}", start, end)

    def call(self, name, start, end, **args):
        return self.span(name, start, end, "cuda_runtime", **args)

    def kernel(self, launch, start, end, name="gemm", stream=MAIN, cat="kernel", api="cudaLaunchKernel", **args):
        correlation = len(self.events) + 1
        if launch is not None:
            self.call(api, launch, launch + CALL, correlation=correlation)
        return self.span(name, start, end, cat, 0, stream, correlation=correlation, **args)

    def forward(self, start, end):
        return self.span("CompiledFunction", start, end)

    def backward(self, start, end):
        return self.span("CompiledFunctionBackward", start, end)

    def collective(self, kind, issue, start, end, size=2**20, wait=None, ranks=None, group="0", stream=COMM, **more):
        """A functional collective of `size` unsharded bytes in fp32. Its calls take from `issue` - 4 to `issue` + 6."""
        ranks = ranks or list(range(self.world_size))
        whole, shard = size // 4, size // 4 // len(ranks)
        given, result = {"all_gather": (shard, whole), "reduce_scatter": (whole, shard)}.get(kind, (whole, whole))
        metadata = {
            "Collective name": kind, "dtype": "Float", "In msg nelems": given, "Out msg nelems": result,
            "Group size": len(ranks), "Process Group Name": group, "Process Group Ranks": str(ranks), **more,
        }  # fmt: skip
        self.span(f"_c10d_functional::{kind}", issue - 4, issue + 6, **_tensor(given))
        self.span("record_param_comms", issue - 2, issue + 4, **metadata)
        self.label(f"nccl:{kind}", issue - 1, issue + 3)
        if wait is not None:
            self.span("_c10d_functional::wait_tensor", wait, wait + 1, **_tensor(result))
        return self.kernel(issue, start, end, "ncclDevKernel_Generic", stream, **metadata)

    def save(self, folder):
        info = {"backend": "nccl", "rank": self.rank, "world_size": self.world_size}
        document = {"synthetic": True, "distributedInfo": info, **self.header, "traceEvents": self.events}
        (folder / f"rank{self.rank}.json").write_text(json.dumps(document))


def _tensor(elements):
    return {"Input Dims": [[elements]], "Input type": ["float"]}


def diagnose(folder, *ranks, **stated):
    for rank in ranks:
        rank.save(folder)
    return Diagnosis(Analysis(load(folder, cache=False, **stated)))


def in_us(times):
    return {str(key): time / US for key, time in times.items()}
