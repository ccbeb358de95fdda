"""Runs HolisticTraceAnalysis on one file, in a process of its own: it logs, reads the environment and can crash.

python -m tracelens.integrations.hta_worker TRACE RESULT
"""

import json
import math
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROUNDING_OFF = "HTA_DISABLE_NS_ROUNDING"
DEVICE_CATEGORIES = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")


def measure(path: str) -> dict[str, Any]:
    """HTA's own figures in ns: as it gives them by default, then with one of its simplifications undone at a time."""
    from hta.common.trace import Trace
    from hta.trace_analysis import TraceAnalysis
    from hta.utils.utils import get_kernel_type

    files, folder = {0: path}, os.path.dirname(path)
    os.environ[ROUNDING_OFF] = "0"
    stages = {"default": _figures(TraceAnalysis(files, folder).t)}

    os.environ[ROUNDING_OFF] = "1"
    trace = Trace(files, folder)
    trace.parse_traces(use_multiprocessing=False)
    parsed = trace.traces[0]
    for stage, with_last_step in (("rounding", False), ("last_step", True)):
        trace.traces[0] = parsed.copy()
        trace.align_and_filter_trace(with_last_step)
        stages[stage] = _figures(trace)
    device = parsed[parsed["stream"].ne(-1)]
    trace.traces[0] = device
    stages["unlaunched"] = _figures(trace)
    symbols = trace.symbol_table.get_sym_table()
    category = device["cat"].map(symbols.__getitem__).str.lower()
    for stage, kept in (("sync_events", category.ne("cuda_sync")), ("host_ops", category.isin(DEVICE_CATEGORIES))):
        trace.traces[0] = device[kept]
        stages[stage] = _figures(trace)
    types = {symbols[name]: get_kernel_type(symbols[name]) for name in device["name"].unique()}
    return {"version": version("HolisticTraceAnalysis"), "stages": stages, "types": types}


def _figures(trace: Any) -> dict[str, float | None]:
    from hta.analyzers.breakdown_analysis import BreakdownAnalysis
    from hta.analyzers.communication_analysis import CommunicationAnalysis

    # In whole nanoseconds, as its assertions trip on the sums of floats.
    events = trace.traces[0]
    times = {"ts": events["ts"] - events["ts"].min(), "dur": events["dur"]}
    trace.traces[0] = events.assign(
        **{name: (column.astype(float) * 1000).round().astype(int) for name, column in times.items()}
    )
    breakdown = BreakdownAnalysis.get_temporal_breakdown(trace, visualize=False).iloc[0]
    overlap = float(CommunicationAnalysis.get_comm_comp_overlap(trace, visualize=False)["comp_comm_overlap_pctg"][0])
    names = {"span": "kernel", "compute": "compute", "non_compute": "non_compute", "idle": "idle"}
    figures = {name: float(breakdown[f"{hta_name}_time(us)"]) for name, hta_name in names.items()}
    return {**figures, "overlap": overlap / 100 if math.isfinite(overlap) else None}


if __name__ == "__main__":
    try:
        result = measure(sys.argv[1])
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}".removesuffix(": ")}
    Path(sys.argv[2]).write_text(json.dumps(result))
