"""`tracelens buckets`."""

from typing import Annotated

from typer import Option

from tracelens.cli.common import Json, print_json, print_page, warn
from tracelens.cli.loading import LINK, Loading, Paths, reads_traces


@reads_traces(*LINK)
def buckets(
    paths: Paths,
    top: Annotated[int, Option(min=0, metavar="N", help="List only the N most exposed; 0 is all. JSON has all.")] = 200,
    json: Json = False,
    *,
    loading: Loading,
) -> None:
    """List a typical step's collectives, with their efficiency.

    Example: tracelens buckets traces/iteration_20 --top 20
    """
    from tracelens.report.documents import buckets_document
    from tracelens.report.pages.buckets import buckets_page

    diagnosis = loading.diagnose(paths)
    warn(diagnosis.analysis.warnings)
    if json:
        print_json(buckets_document(diagnosis), diagnosis.analysis.warnings)
    else:
        print_page(buckets_page(diagnosis.analysis, top))
