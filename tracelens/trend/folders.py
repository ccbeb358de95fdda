"""The folders that a job writes its recordings into."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracelens.ingest.selection import ITERATION
from tracelens.model.errors import TracelensError
from tracelens.model.run import Run

TEMPORARY = (".tmp", ".part", ".partial")


class Folder(NamedTuple):
    """It is equal to an earlier look at the same folder until a file in it changes."""

    iteration: int
    path: Path
    files: frozenset[tuple[str, int, int]]  # path, size and time of change

    @property
    def temporary_file(self) -> str | None:
        return min((os.path.basename(path) for path, *_ in self.files if path.endswith(TEMPORARY)), default=None)


def recording_folders(job: Path) -> list[Folder]:
    """Oldest first."""
    try:
        named = [(int(name[1]), path) for path in job.iterdir() if (name := ITERATION.fullmatch(path.name))]
    except OSError as error:
        raise TracelensError(f"{job}: cannot list its recordings: {error.strerror}") from error
    return [Folder(iteration, path, _files(path)) for iteration, path in sorted(named) if not os.path.isfile(path)]


def _files(folder: Path) -> frozenset[tuple[str, int, int]]:
    files = set()
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # it was renamed since the listing
                status = os.stat(path := os.path.join(parent, name))
                files.add((path, status.st_size, status.st_mtime_ns))
    return frozenset(files)


def folder_of(run: Run) -> Path | None:
    """The recording folder that holds all of a run's traces."""
    common = Path(os.path.commonpath([timeline.info.source.path for timeline in run.ranks.values()]))
    return next((folder for folder in (common, *common.parents) if ITERATION.fullmatch(folder.name)), None)


def no_recordings(job: Path) -> TracelensError:
    """Says which folder was probably meant."""
    nearby = (path for pattern in ("*/*", "*/*/*") for path in job.glob(pattern))
    meant = next((path.parent for path in (job, *nearby) if ITERATION.fullmatch(path.name)), None)
    return TracelensError(
        f"{job}: holds no folders named like iteration_20, iter_20 or step_20{f'; try {meant}' if meant else ''}"
    )
