"""A view that tells its style sheet how much room there is."""

from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget

from tracelens.model.units import printable
from tracelens.tui.view import View

NARROW_BELOW, WIDE_FROM, SHORT_BELOW = 104, 160, 32


def flip_binding(description: str) -> Binding:
    return Binding("v", "flip", description, tooltip="Show the part that a small terminal has no room for")


def titled(widget: Widget, title: str, subtitle: str = "") -> Widget:
    widget.border_title, widget.border_subtitle = Content(printable(title)), Content(printable(subtitle))
    return widget


class ResponsiveView(View):
    """Has the classes -narrow, -wide and -small. A small one shows one of two pages, and is -flipped on the second."""

    def on_mount(self) -> None:
        self._set_size_classes(*self.expected_size)  # the first resize can be lost while the view mounts

    def on_resize(self, event: events.Resize) -> None:
        self._set_size_classes(*event.size)

    def _set_size_classes(self, width: int, height: int) -> None:
        self.set_class(width < NARROW_BELOW, "-narrow")
        self.set_class(width >= WIDE_FROM, "-wide")
        self.set_class(width < NARROW_BELOW or height < SHORT_BELOW, "-small")
        self.refresh_bindings()
        self.call_after_refresh(self._keep_focus)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "flip" or self.has_class("-small")

    def action_flip(self) -> None:
        self.show_page(second=not self.has_class("-flipped"))

    def show_page(self, second: bool) -> None:
        self.set_class(second, "-flipped")
        self.call_after_refresh(self._keep_focus)

    def _keep_focus(self) -> None:
        """Keys reach a view only while something in it has the focus."""
        if self.display and self.screen.focused not in (chain := self.screen.focus_chain):
            self.screen.set_focus(next(iter(chain), None), scroll_visible=False)
