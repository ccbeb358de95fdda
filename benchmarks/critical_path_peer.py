"""The critical path of one rank's step, by kind, from tracelens and from HolisticTraceAnalysis.

HTA 0.5.0 needs pandas 2 for this.

Example: python -m benchmarks.critical_path_peer traces/rank0.json.gz
"""

import argparse
from pathlib import Path

from hta.trace_analysis import TraceAnalysis

import tracelens

# HTA counts copies as compute, and has a kind for the gaps between a stream's kernels.
KIND_OF_BOUND = {
    "cpu_bound": "host",
    "gpu_kernel_launch_overhead": "host",
    "gpu_compute_bound": "compute",
    "gpu_kernel_kernel_overhead": "gaps",
    "gpu_communication_bound": "communication",
}


def from_hta(file: Path, step: int) -> dict[str, float]:
    analysis = TraceAnalysis({0: str(file)}, str(file.parent), include_last_profiler_step=True)
    graph, _ = analysis.critical_path_analysis(0, f"ProfilerStep#{step}", 0)
    edges = graph.get_critical_path_breakdown()
    return edges.groupby(edges["bound_by"].map(KIND_OF_BOUND))["duration"].sum().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE", help="one rank's trace, with step markers")
    print(
        "| trace | tool | length, ms | host | compute and copies | communication | gaps |", "|---" * 7 + "|", sep="\n"
    )
    for file in parser.parse_args().files:
        path = tracelens.diagnose(file).critical_path()
        ours = dict(path.json["by_kind_us"])
        ours["compute"] += ours.pop("copy")
        for tool, times in {"tracelens": ours, "HTA": from_hta(file.absolute(), path.step)}.items():
            length = sum(times.values()) or 1
            shares = (f"{times.get(kind, 0) / length:.1%}" for kind in ("host", "compute", "communication", "gaps"))
            print(f"| {file.parent.name} | {tool} | {length / 1000:.1f} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
