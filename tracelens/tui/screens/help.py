"""What a view's figures mean, and its keys."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from tracelens.tui.keys import keys_of
from tracelens.tui.view import View
from tracelens.tui.widgets.bars import wrapped
from tracelens.tui.widgets.drawing import Drawing


def _section(title: str, rows: Sequence[tuple[str, str]], style: str) -> ComposeResult:
    def draw(width: int) -> list[Content]:
        indent = min(max(len(term) for term, _ in rows), width // 3) + 2
        lines = []
        for term, meaning in rows:
            above = len(term) + 2 > indent
            lines += [Content.styled(term, style)] * above
            lines += wrapped(Content(meaning), width, Content.styled(("" if above else term).ljust(indent), style))
        return lines

    if rows:
        yield Static(title, classes="heading")
        yield Drawing(draw)


class HelpScreen(ModalScreen[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (110, "-wide")]  # noqa: RUF012  (Textual declares it)
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def __init__(self, view: View, views: int) -> None:
        super().__init__(classes="over")
        self._view, self._views = view, views

    def compose(self) -> ComposeResult:
        view = self._view
        of_view = [(key.keys, key.meaning) for key in keys_of([*view.walk_children(), view])]
        shared = [(key.keys, key.meaning) for key in keys_of([view.screen, self.app]) if not key.keys.isdigit()]
        with VerticalScroll(classes="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = view.TITLE, "↑ ↓ scroll · esc closes"
            yield Static(view.ABOUT, markup=False)
            with Container(id="columns"):
                with Vertical(id="keys"):
                    yield from _section("Keys", of_view, "bold")
                    yield from _section(
                        "Everywhere", [(f"1-{self._views}", "Choose a view"), ("tab", "Next panel"), *shared], "bold"
                    )
                with Vertical(id="figures"):
                    yield from _section("On this screen", list(view.FIGURES.items()), "bold")
