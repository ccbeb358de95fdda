"""`tracelens export`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tracelens.cli.common import warn
from tracelens.cli.loading import Loading, Paths, reads_traces


@reads_traces()
def export(
    paths: Paths,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Ends in .json or .json.gz.")],
    no_host: Annotated[bool, Option("--no-host", help="Leave out the host's ops, which are most of a trace.")] = False,
    *,
    loading: Loading,
) -> None:
    """Write all ranks as one aligned, annotated trace for Perfetto.

    Example: tracelens export traces/iteration_20 -o merged.json.gz
    """
    from tracelens.model.units import printable, size
    from tracelens.report.perfetto import write_perfetto
    from tracelens.report.target import EXPORT_SUFFIXES, checked_target

    target, _ = checked_target(output, EXPORT_SUFFIXES)
    diagnosis = loading.diagnose(paths)
    write_perfetto(target, diagnosis, host=not no_host)
    warn(diagnosis.analysis.warnings)
    print(f"Wrote {printable(str(output))} ({size(target.stat().st_size)}). Open it in Perfetto.", file=sys.stderr)
