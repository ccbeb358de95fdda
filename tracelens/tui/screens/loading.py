"""Loads a run, with progress, until it is done or the user cancels."""

import asyncio
import threading
from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import ProgressBar, Static

from tracelens.advice.diagnosis import Diagnosis
from tracelens.advice.opening import Opener
from tracelens.model import units
from tracelens.model.errors import Cancelled, TracelensError
from tracelens.tui.header import shorten_left
from tracelens.tui.opening import WORKERS_STOP, Source, measured
from tracelens.tui.threads import in_thread


class LoadingScreen(ModalScreen[Diagnosis | TracelensError | None]):
    """Its result is None if the user cancelled."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q", "dismiss", "Cancel")]

    def __init__(self, source: Source, opener: Opener) -> None:
        super().__init__(classes="over")
        self._source, self._opener = source, opener
        self._cancel, self._read = threading.Event(), threading.Event()
        self._progress = 0, 0

    def compose(self) -> ComposeResult:
        paths: Sequence[str] = (
            [self._source.analysis.run.label] if isinstance(self._source, Diagnosis) else self._source
        )
        more = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        with Vertical(classes="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = "Opening", "esc cancels"
            yield Static(shorten_left(units.printable(paths[0]) + more, 70), markup=False)
            yield ProgressBar(total=1, show_eta=False)
            yield Static("Looking for traces…", id="stage", classes="muted")

    def on_mount(self) -> None:
        self.set_interval(0.1, self._show_progress)
        self.run_worker(self._load())

    async def on_unmount(self) -> None:
        # The app may be about to exit, and the processes that read must not outlive it.
        self._cancel.set()
        await asyncio.to_thread(self._read.wait, WORKERS_STOP)

    def _note_progress(self, done: int, total: int) -> None:
        self._progress = done, total

    def _show_progress(self) -> None:
        done, total = self._progress
        if total and self.is_active:
            self.query_one(ProgressBar).update(total=total, progress=done)
            stage = f"Reading: {units.size(done)} of {units.size(total)}" if done < total else "Measuring…"
            self.query_one("#stage", Static).update(stage)

    def _open(self) -> Diagnosis:
        try:
            source = self._source
            diagnosis = (
                source if isinstance(source, Diagnosis) else self._opener(source, self._note_progress, self._cancel)
            )
        finally:
            self._read.set()
        return measured(diagnosis, self._cancel)

    async def _load(self) -> None:
        result: Diagnosis | TracelensError
        try:
            result = await in_thread(self._open)
        except Cancelled:
            return
        except TracelensError as error:
            result = error
        while not self.is_active:  # the command palette is open above it
            await asyncio.sleep(0.1)
        self.dismiss(result)
