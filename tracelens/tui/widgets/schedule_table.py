"""A predicted schedule, bucket by bucket."""

from textual.content import Content

from tracelens.model.units import count, size
from tracelens.tui.widgets.bars import muted, plain, wrapped
from tracelens.tui.widgets.table import Column, Table
from tracelens.whatif.description import BucketDescription

_OPERATIONS = {"gather": "gather", "reduction": "reduce", "replica_reduction": "all-reduce"}


def _members(bucket: BucketDescription) -> Content:
    more = len(bucket.members) - 1
    return plain(bucket.members[0]) + muted(f" +{more:,}" if more else "")


def schedule_table() -> Table[BucketDescription]:
    columns: list[Column[BucketDescription]] = [
        Column("", lambda bucket: _OPERATIONS[bucket.operation], left=True),
        Column("phase", lambda bucket: muted(bucket.phase or ""), left=True, spare=3),
        Column("payload", lambda bucket: size(bucket.payload)),
        Column("members", _members, left=True, cut_to=14),
        Column("issued", lambda bucket: plain(bucket.issued), left=True, cut_to=20, spare=1),
        Column("awaited", lambda bucket: plain(bucket.awaited), left=True, cut_to=20, spare=2),
    ]
    return Table(columns, id="schedule-buckets", classes="")


def bucket_lines(bucket: BucketDescription, width: int) -> list[Content]:
    """All that the table's row may have had to cut."""
    places = plain(f"It is issued {bucket.issued}, and awaited {bucket.awaited}. ")
    return wrapped(places + muted(f"{count(len(bucket.members), 'member')}: {', '.join(bucket.members)}."), width)
