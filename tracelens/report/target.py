"""The file that a report or an export goes to."""

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from tracelens.model.errors import TracelensError

REPORT_SUFFIXES = (".html", ".md", ".json", ".csv")
EXPORT_SUFFIXES = (".json", ".json.gz")
HEAD = 2**18

_OUR_OWN = re.compile(rb'\{\s*"(schema|tracelens_export)":')
_TRACE = re.compile(rb'"(traceEvents|schemaVersion|deviceProperties|distributedInfo|ph)"\s*:')


def checked_target(path: str | os.PathLike[str], suffixes: Sequence[str]) -> tuple[Path, str]:
    """The path and its suffix. It is cheap, so a command can fail before it reads any trace."""
    target = Path(os.path.expanduser(path))
    suffix = next((ending for ending in suffixes if target.name.lower().endswith(ending)), None)
    if suffix is None:
        raise TracelensError(f"{path}: the name must end in {', '.join(suffixes[:-1])} or {suffixes[-1]}")
    if not os.path.isdir(target.parent):
        raise TracelensError(f"{path}: cannot write: there is no folder {target.parent}")
    # The loaded files are guarded by name. This also spares a rank that was left out, or another run's.
    if suffix in EXPORT_SUFFIXES and _holds_trace(target):
        raise TracelensError(f"{path}: is a trace, and would be overwritten; choose another name")
    return target, suffix


def _holds_trace(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with path.open("rb") as stream:
            head = stream.read(HEAD)
        if head.startswith(b"\x1f\x8b"):
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD)
    except (OSError, zlib.error):
        return True  # it cannot be shown to be anything else
    return not _OUR_OWN.match(head) and bool(_TRACE.search(head))
