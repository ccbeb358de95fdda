"""`tracelens report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tracelens.cli.common import warn
from tracelens.cli.compare import CheckedPlan
from tracelens.cli.loading import ALL_EXTRAS, Loading, Paths, reads_traces
from tracelens.cli.predict import GpusPerNode, NetworkBandwidth, WorldSize
from tracelens.model.errors import TracelensError


@reads_traces(*ALL_EXTRAS)
def report(
    paths: Paths,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Ends in .html, .md, .json or .csv.")],
    against: Annotated[
        list[str] | None, Option(metavar="PATH", help="Compare with this run, which is B. Repeat it for more files.")
    ] = None,
    plan: CheckedPlan = None,
    world_size: WorldSize = None,
    gpus_per_node: GpusPerNode = None,
    network_bandwidth: NetworkBandwidth = None,
    *,
    loading: Loading,
) -> None:
    """Write a report on a run, a comparison or a tuning.

    \b
    Examples:
      tracelens report traces/before -o report.html
      tracelens report traces/before --against traces/after -o change.md
    """
    from tracelens.model.units import printable
    from tracelens.report import write_report
    from tracelens.report.target import REPORT_SUFFIXES, checked_target
    from tracelens.report.writer import write_tuning_report
    from tracelens.tuning.record import tuning_among
    from tracelens.whatif.request import requested_cluster

    checked_target(output, REPORT_SUFFIXES)
    cluster = requested_cluster(world_size, gpus_per_node, network_bandwidth)
    if folder := tuning_among(paths, [*(against or ()), *filter(None, [plan])]):
        if cluster:
            raise TracelensError("--world-size needs the traces of one run, and this is a tuning")
        write_tuning_report(output, folder)
        print(f"Wrote {printable(str(output))}.", file=sys.stderr)
        return
    a, b = loading.diagnose(paths), loading.diagnose(against) if against else None
    write_report(output, a, b, plan, cluster)
    for prefix, diagnosis in [("A: ", a), ("B: ", b)] if b else [("", a)]:
        warn(prefix + warning for warning in diagnosis.analysis.warnings)
    print(f"Wrote {printable(str(output))}.", file=sys.stderr)
