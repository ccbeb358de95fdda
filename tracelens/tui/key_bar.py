"""The line of keys at the bottom. Unlike Textual's footer it drops keys that do not fit, and is one cheap widget."""

from textual import events
from textual.binding import Binding
from textual.content import Content
from textual.widget import Widget

_ALWAYS = ("help", "quit", "back")


class KeyBar(Widget):
    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__()
        self._placed: list[tuple[range, str]] = []

    def on_mount(self) -> None:
        self.screen.bindings_updated_signal.subscribe(self, lambda _: self.refresh())

    def _labelled(self) -> list[tuple[Binding, Content]]:
        shown: dict[str, Binding] = {}
        for active in self.screen.active_bindings.values():
            if active.binding.show and active.enabled:
                shown.setdefault(active.binding.action, active.binding)
        return [
            (binding, Content.assemble((self.app.get_key_display(binding), "bold $primary"), " ", binding.description))
            for binding in shown.values()
        ]

    def render(self) -> Content:
        keys = self._labelled()

        def gap() -> int:
            return (self.size.width - sum(label.cell_length for _, label in keys)) // max(len(keys) - 1, 1)

        for key in reversed([key for key in keys if key[0].action not in _ALWAYS]):
            if gap() < 2:
                keys.remove(key)
        between, column, self._placed = min(max(gap(), 1), 3), 0, []
        for binding, label in keys:
            self._placed.append((range(column, column + label.cell_length), binding.key))
            column += label.cell_length + between
        return Content(" " * between).join(label for _, label in keys)

    def on_click(self, event: events.Click) -> None:
        for columns, key in self._placed:
            if event.x - self.gutter.left in columns:
                self.app.simulate_key(key)
