"""The app: it opens runs, and holds the keys that work everywhere."""

import gc
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import ClassVar

from textual import work
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widget import Widget

from tracelens.advice.diagnosis import Diagnosis
from tracelens.advice.opening import Opener, open_run
from tracelens.model.errors import TracelensError
from tracelens.model.units import printable
from tracelens.trend.folders import folder_of
from tracelens.trend.watch import Watch
from tracelens.tui.keys import Key, keys_of
from tracelens.tui.opening import Source
from tracelens.tui.screens.loading import LoadingScreen
from tracelens.tui.screens.picker import Picker
from tracelens.tui.screens.run import VIEWS, RunScreen
from tracelens.tui.screens.trials import TrialsScreen
from tracelens.tui.theme import DARK, LIGHT, mark_variables
from tracelens.tui.threads import AnalysisFailed
from tracelens.tui.view import OpenRuns
from tracelens.tuning.judgement import Judgement
from tracelens.tuning.record import tuning_among


class TracelensApp(App[TracelensError | None]):
    """Exits with the error if a run that it was started on cannot be read."""

    TITLE = "tracelens"
    CSS_PATH: ClassVar = [*sorted(Path(__file__).parent.rglob("*.tcss"))]
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("o", "open", "Open another run", show=False),
        Binding("c", "compare", "Compare with a second run", show=False),
        Binding("T", "trials", "Trials", tooltip="Go back to the tuning's trials"),
        Binding("t", "toggle_theme", "Switch between dark and light", show=False),
        Binding("colon", "command_palette", "Commands", tooltip="Find a command; ctrl+p does too"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, run: Source = (), against: Source = (), opener: Opener = open_run) -> None:
        super().__init__()
        self._sources, self._opener = [source for source in (run, against) if source], opener
        self._tuning = None if isinstance(run, Diagnosis) else tuning_among(run)
        self._judgement = self._tuning and Judgement.of(self._tuning)
        self._shown: RunScreen | None = None
        self._job_watch: Watch | None = None
        self._folder = os.path.join(os.getcwd(), "")
        self.animation_level = "none"
        self.register_theme(DARK)
        self.register_theme(LIGHT)
        self.theme = DARK.name

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return mark_variables(self.current_theme.dark)

    def on_mount(self) -> None:
        # A frame makes thousands of short-lived objects, and at the default rate collecting them drops frames.
        gc.set_threshold(30_000)
        self._start()

    @work
    async def _start(self) -> None:
        if self._tuning:
            return await self._show_trials(self._tuning)
        runs = []
        for source in self._sources or [None]:  # type: ignore[list-item]
            run = await (self._load(source) if source else self._pick("Open a run"))
            if isinstance(run, AnalysisFailed):
                run = await self._pick("Open another run", str(run))
            if not isinstance(run, Diagnosis):
                return self.exit(run)
            runs.append(run)
        return await self._show(*runs)

    async def _show_trials(self, folder: Path) -> None:
        """Asks until a trial opens."""
        assert self._judgement
        runs: list[Diagnosis | TracelensError | None] = [None]
        while not all(isinstance(run, Diagnosis) for run in runs):
            for error in (run for run in runs if isinstance(run, TracelensError)):
                self.notify(printable(str(error)), severity="error", markup=False)
            runs = [
                await self._load(paths) for paths in await self.push_screen_wait(TrialsScreen(folder, self._judgement))
            ]
        await self._show(*(run for run in runs if isinstance(run, Diagnosis)))

    @work
    async def action_trials(self) -> None:
        if self._tuning and self.screen is self._shown:
            await self._show_trials(self._tuning)

    async def _load(self, source: Source) -> Diagnosis | TracelensError | None:
        run = await self.push_screen_wait(LoadingScreen(source, self._opener))
        if isinstance(run, Diagnosis) and not isinstance(source, Diagnosis):
            self._folder = os.path.join(os.path.dirname(os.path.abspath(os.path.expanduser(source[0]))), "")
        return run

    async def _pick(self, title: str, error: str = "") -> Diagnosis | None:
        """Asks until a run opens or the user gives up."""
        typed = self._folder
        while path := await self.push_screen_wait(Picker(title, typed, error)):
            run = await self._load([path])
            if isinstance(run, Diagnosis):
                return run
            typed, error = os.path.join(path, "") if os.path.isdir(path) else path, str(run or "")
        return None

    async def _show(self, run: Diagnosis, against: Diagnosis | None = None) -> None:
        show = self.switch_screen if self._shown else self.push_screen
        self._shown = RunScreen(run, against, self._watch_beside(run))
        await show(self._shown)

    def _watch_beside(self, run: Diagnosis) -> Watch | None:
        """It is kept from one recording of a job to the next, so that the others are not read again."""
        if (folder := folder_of(run.analysis.run)) is None:
            return None
        if self._job_watch is None or self._job_watch.job != folder.parent:
            self._job_watch = Watch(folder.parent, self._opener)
        return self._job_watch

    @work
    async def on_open_runs(self, message: OpenRuns) -> None:
        runs = []
        for folder in message.folders:
            run = await self._load([str(folder)])
            if isinstance(run, TracelensError):
                self.notify(printable(str(run)), severity="error", markup=False)
            if not isinstance(run, Diagnosis):
                return
            runs.append(run)
        await self._show(*runs)

    @work
    async def action_open(self) -> None:
        if self.screen is self._shown and (run := await self._pick("Open a run")):
            await self._show(run)

    @work
    async def action_compare(self) -> None:
        if self._shown and self.screen is self._shown and (against := await self._pick("Compare with")):
            await self._show(self._shown.diagnosis, against)

    @work
    async def action_swap(self) -> None:
        if self._shown and self.screen is self._shown and self._shown.against:
            await self._show(self._shown.against, self._shown.diagnosis)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "trials":
            return bool(self._tuning) and self.screen is self._shown
        return action != "swap" or bool(self._shown and self._shown.against)

    def action_toggle_theme(self) -> None:
        self.theme = (LIGHT if self.current_theme.dark else DARK).name

    def get_system_commands(self, screen: Screen[object]) -> Iterable[SystemCommand]:
        if not isinstance(screen, RunScreen):
            yield SystemCommand("Quit", "Key: q", self.action_quit)
            return
        for digit, (title, view) in enumerate(VIEWS.items(), 1):
            yield SystemCommand(
                f"{digit} {title}", view.ABOUT.split(". ")[0].rstrip("."), partial(screen.action_show, title)
            )
        focused = [screen.focused] if screen.focused else []
        for key in keys_of([*focused, *screen.view.walk_children(), screen.view, screen, self]):
            action = key.action.partition("(")[0]
            if action not in ("show", "command_palette") and key.node.check_action(action, ()):
                yield SystemCommand(key.meaning, f"Key: {key.keys}", partial(self._press, key))

    async def _press(self, key: Key) -> None:
        if isinstance(key.node, Widget) and key.node.focusable:
            key.node.focus()
        await self.run_action(key.action, key.node)
