"""Reading a job's recordings, one at a time, and each again only when its files change."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

from tracelens.advice.opening import Opener, Progress, open_run
from tracelens.model.errors import TracelensError
from tracelens.model.run import Run
from tracelens.model.units import count
from tracelens.trend.folders import Folder, no_recordings, recording_folders
from tracelens.trend.history import History, LeftOut
from tracelens.trend.recording import Recording, measure

UNFINISHED = ("unreadable", "truncated", "damaged")  # codes of notes


def _unwatched(done: int, total: int) -> None:
    pass


class Watch:
    def __init__(self, job: Path, opener: Opener = open_run) -> None:
        self.job, self._opener = job, opener
        self.reading = threading.Lock()
        self._outcomes: dict[Folder, Recording | str] = {}  # its figures, or why it has none
        self._history = History.of(job, [])

    def look(self, progress: Progress = _unwatched, cancel: threading.Event | None = None) -> History:
        """The same object as last time if nothing has changed. `progress` counts the recordings that must be read."""
        with self.reading:
            folders = recording_folders(self.job)
            unread = [folder for folder in folders if folder not in self._outcomes]
            for done, folder in enumerate(unread):
                progress(done, len(unread))
                self._outcomes[folder] = self._read(folder, cancel)
            self._outcomes = {folder: self._outcomes[folder] for folder in folders}
            if (entries := self._entries()) != self._history.entries:
                self._history = History.of(self.job, entries)
            return self._history

    def _read(self, folder: Folder, cancel: threading.Event | None) -> Recording | str:
        try:
            diagnosis = self._opener([str(folder.path)], _unwatched, cancel)
            outcome = _damage(diagnosis.analysis.run) or measure(folder, diagnosis)
        except TracelensError as error:
            outcome = str(error)
        if isinstance(outcome, Recording):
            return outcome
        return outcome.removeprefix(f"{folder.path}: ").replace(os.path.join(folder.path, ""), "")

    def _entries(self) -> list[Recording | LeftOut]:
        entries: list[Recording | LeftOut] = []
        for folder, outcome in self._outcomes.items():
            is_newest = len(entries) == len(self._outcomes) - 1
            whole = isinstance(outcome, Recording) and not _missing_ranks(outcome, entries)
            if folder.temporary_file and (is_newest or not whole):
                outcome = f"{folder.temporary_file} is a temporary file"
            elif is_newest and isinstance(outcome, Recording):
                outcome = _missing_ranks(outcome, entries) or outcome
            if isinstance(outcome, str):
                entries.append(LeftOut(folder.path, folder.iteration, outcome.rstrip("."), waiting=is_newest))
            else:
                entries.append(outcome)
        return entries


def _damage(run: Run) -> str | None:
    notes = [("", note) for note in run.notes]
    notes += [(f"rank {rank}: ", note) for rank, timeline in run.ranks.items() for note in timeline.info.notes]
    return next(
        (where + note.message.removeprefix("Left out ") for where, note in notes if note.code in UNFINISHED), None
    )


def _missing_ranks(recording: Recording, earlier: Sequence[Recording | LeftOut]) -> str | None:
    """A job may record only some of its ranks, so the recordings just before say how many to expect."""
    setup = recording.setup
    alike = [each.setup for each in earlier[-3:] if isinstance(each, Recording)]
    expected = max((other.ranks for other in alike if other.world_size == setup.world_size), default=0)
    return (
        f"it has {setup.ranks:,} of the {count(expected, 'rank')} recorded before" if setup.ranks < expected else None
    )


def read_history(job: str | Path, opener: Opener = open_run, progress: Progress = _unwatched) -> History:
    """Raises if the folder has no recording that is whole or may still become so."""
    folder = Path(os.path.abspath(os.path.expanduser(job)))
    history = Watch(folder, opener).look(progress)
    if not history.entries:
        raise no_recordings(folder)
    if not history.recordings and not (oldest := history.left_out[0]).waiting:
        raise TracelensError(f"{folder}: none of its recordings can be read; {oldest.label}: {oldest.cause}")
    return history
