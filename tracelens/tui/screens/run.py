"""One open run: the header, the numbered tabs and their views."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Tab, Tabs

from tracelens.advice.diagnosis import Diagnosis
from tracelens.report.writer import write_report, write_trend_report
from tracelens.trend.watch import Watch
from tracelens.tui.exporting import export
from tracelens.tui.header import RunHeader
from tracelens.tui.key_bar import KeyBar
from tracelens.tui.screens.help import HelpScreen
from tracelens.tui.timeline.widget import Timeline
from tracelens.tui.view import ShowCollective, ShowPlace, ShowView, View
from tracelens.tui.views.advice import AdviceView
from tracelens.tui.views.breakdown import BreakdownView
from tracelens.tui.views.buckets import BucketsView
from tracelens.tui.views.compare import CompareView
from tracelens.tui.views.memory import MemoryView
from tracelens.tui.views.overview import OverviewView
from tracelens.tui.views.ranks import RanksView
from tracelens.tui.views.timeline import TimelineView
from tracelens.tui.views.trend import TrendView

VIEWS: dict[str, type[View]] = {
    view.TITLE: view
    for view in (
        OverviewView, TimelineView, BucketsView, RanksView, MemoryView, AdviceView, CompareView, BreakdownView,
        TrendView,
    )
}  # fmt: skip
SHORT_TITLES = {"Overview": "Run", "Timeline": "Time", "Breakdown": "Ops"}


class ViewTabs(Tabs, can_focus=False):
    """The digits and the mouse choose a tab, so the focus can stay in the view."""

    def on_resize(self) -> None:
        """Where the titles do not fit, they move closer, and all but the open one are shortened."""
        self.set_class(sum(len(f" 1 {title} ") for title in VIEWS) > self.size.width, "-narrow")
        self.relabel()

    def relabel(self) -> None:
        for digit, (title, tab) in enumerate(zip(VIEWS, self.query(Tab), strict=True), 1):
            is_short = self.has_class("-narrow") and tab.id != self.active
            tab.label = Content.assemble(
                (f"{digit} ", "$primary"), SHORT_TITLES.get(title, title) if is_short else title
            )


class RunScreen(Screen[None]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [
        *(
            Binding(str(digit), f"show({title!r})", title, show=False, priority=True)
            for digit, title in enumerate(VIEWS, 1)
        ),
        Binding("escape", "back", "Back", tooltip="Go back to where you came from"),
        Binding("e", "export", "Export", tooltip="Export a report"),
        Binding("question_mark", "help", "Help", tooltip="Explain this view"),
    ]

    def __init__(self, diagnosis: Diagnosis, against: Diagnosis | None, job_watch: Watch | None = None) -> None:
        super().__init__()
        self.diagnosis, self.against, self._job_watch = diagnosis, against, job_watch
        self._views: dict[str, View] = {}
        self._focus: dict[str, Widget | None] = {}
        self._title = CompareView.TITLE if against else OverviewView.TITLE
        self._trail: list[str] = []

    @property
    def view(self) -> View:
        return self._views[self._title]

    def compose(self) -> ComposeResult:
        yield RunHeader(self.diagnosis.analysis)
        yield ViewTabs(*(Tab(title, id=f"tab-{title}") for title in VIEWS), active=f"tab-{self._title}")
        yield Container(id="views")
        yield KeyBar()

    async def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self._restyle())
        await self._show(self._title)

    def _restyle(self) -> None:
        for view in self._views.values():
            view.restyle()

    def _build(self, title: str) -> View:
        if title == CompareView.TITLE:
            return CompareView(self.diagnosis, self.against)
        return TrendView(self.diagnosis, self._job_watch) if title == TrendView.TITLE else VIEWS[title](self.diagnosis)

    async def _show(self, title: str) -> View:
        self._focus[self._title], self._title = self.focused, title
        self.set_focus(None)
        for other in self._views.values():
            other.display = title == other.TITLE
        if title not in self._views:
            self._views[title] = self._build(title)
            await self.query_one("#views").mount(self.view)
        with self.prevent(Tabs.TabActivated):
            self.query_one(ViewTabs).active = f"tab-{title}"
        self.query_one(ViewTabs).relabel()
        last = self._focus.get(title)
        if self.focused is None:
            self.set_focus(last if last in self.focus_chain else next(iter(self.focus_chain), None), False)
        self.refresh_bindings()
        return self.view

    async def _visit(self, title: str) -> View:
        if title != self._title:
            self._trail.append(self._title)
        return await self._show(title)

    async def action_show(self, title: str) -> None:
        self._trail.clear()
        await self._show(title)

    async def action_back(self) -> None:
        await self._show(self._trail.pop())

    def action_help(self) -> None:
        self.app.push_screen(HelpScreen(self.view, len(VIEWS)))

    def action_export(self) -> None:
        if isinstance(self.view, TrendView) and self.view.history:
            export(self, "trend", partial(write_trend_report, history=self.view.history))
        else:
            against = self.against if self._title == CompareView.TITLE else None
            export(
                self,
                "comparison" if against else "report",
                partial(write_report, diagnosis=self.diagnosis, against=against),
            )

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return bool(self._trail) if action == "back" else True

    async def on_tabs_tab_activated(self, event: Tabs.TabActivated) -> None:
        title = (event.tab.id or "").removeprefix("tab-")
        if isinstance(event.tabs, ViewTabs) and event.tabs.active_tab is event.tab and title != self._title:
            await self.action_show(title)

    async def on_show_view(self, message: ShowView) -> None:
        await self._visit(message.title)

    async def on_show_place(self, message: ShowPlace) -> None:
        (await self._visit_timeline()).show_place(*message.place)

    async def on_show_collective(self, message: ShowCollective) -> None:
        (await self._visit_timeline()).show_collective(message.rank, message.collective)

    async def _visit_timeline(self) -> Timeline:
        view = await self._visit(TimelineView.TITLE)
        self.set_focus(timeline := view.query_one(Timeline))
        return timeline
