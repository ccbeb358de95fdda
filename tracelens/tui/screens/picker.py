"""Chooses a run: a folder, a file, an archive or a glob."""

import os
import re
from dataclasses import dataclass
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from tracelens.ingest.selection import natural_order
from tracelens.model import units
from tracelens.tui.threads import run_then

_TRACE_LIKE = re.compile(r"\.(json|gz|zst|xz|bz2|zip|tar|tgz|tzst|txz)$", re.IGNORECASE)
_MOST_LISTED = 300


@dataclass(frozen=True)
class Choice:
    path: str
    name: str
    remark: str = ""
    opens: bool = True  # or else it is a folder to look into


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(os.path.expanduser(folder or "."))
    except (OSError, ValueError):
        return []


def _trace_files(folder: str) -> str:
    files = sum(1 for name in _names(folder) if _TRACE_LIKE.search(name))
    return f"{units.count(files, 'file')} to read" if files else ""


def choices(typed: str) -> list[Choice]:
    """What the typed text can be completed to."""
    folder, part = os.path.split(typed)
    matching = (name for name in _names(folder) if part.lower() in name.lower())
    visible = (name for name in matching if not name.startswith(".") or part.startswith("."))
    entries = []
    for name in sorted(visible, key=lambda name: (name != part, natural_order(name))):
        path = os.path.join(folder, name)
        if os.path.isdir(real := os.path.expanduser(path)):
            entries.append(Choice(path + os.sep, name + os.sep, _trace_files(path), opens=False))
        elif (_TRACE_LIKE.search(name) or name == part) and os.path.isfile(real):
            entries.append(Choice(path, name, units.size(os.path.getsize(real))))
        if len(entries) == _MOST_LISTED:
            return [*entries, Choice(typed, "…", "type part of a name to see the rest", opens=False)]
    if part:
        return entries or [Choice(typed, f"Open {part}")]
    above = os.path.dirname(os.path.abspath(os.path.expanduser(folder)))
    here = Choice(folder or ".", "Open this folder", _trace_files(folder))
    return [here, Choice(os.path.join(above, ""), f"..{os.sep}", opens=False), *entries]


class Picker(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Cancel"),
        Binding("up", "move(-1)"),
        Binding("down", "move(1)"),
        Binding("tab", "complete"),
    ]

    def __init__(self, title: str, typed: str, error: str = "") -> None:
        super().__init__(classes="over")
        self._heading, self._error = title, error
        self._input, self._list = Input(typed, compact=True, select_on_focus=False), OptionList(compact=True)
        self._list.can_focus = False
        self._choices: list[Choice] = []
        self._listed: str | None = None

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title = self._heading
            dialog.border_subtitle = "type a path or glob · ↑ ↓ choose · enter · esc cancels"
            yield self._input
            yield self._list
            if self._error:
                yield Static(units.printable(self._error), classes="wrong", markup=False)

    def on_input_changed(self, event: Input.Changed) -> None:
        run_then(self, lambda: (event.value, choices(event.value)), lambda listing: self._show(*listing), "list")

    def _show(self, typed: str, entries: list[Choice]) -> None:
        self._listed, self._choices = typed, entries
        width = min(max(len(choice.name) for choice in entries), 48) + 2
        self._list.set_options(
            Option(Content.assemble(units.printable(choice.name + "  ").ljust(width), (choice.remark, "$text-muted")))
            for choice in entries
        )
        self._list.highlighted = 0

    def action_move(self, by: int) -> None:
        self._list.highlighted = min(max((self._list.highlighted or 0) + by, 0), len(self._choices) - 1)

    def _chosen(self) -> Choice:
        if self._listed != self._input.value:  # typed faster than the folder was listed
            self._show(self._input.value, choices(self._input.value))
        return self._choices[self._list.highlighted or 0]

    def action_complete(self) -> None:
        choice = self._chosen()
        self._input.value = choice.path if choice.path != self._input.value.rstrip(os.sep) else self._input.value
        self._input.action_end()

    def on_input_submitted(self) -> None:
        if not (choice := self._chosen()).opens:
            self.action_complete()
        elif self.is_active:
            self.dismiss(choice.path)

    def on_option_list_option_selected(self) -> None:
        self.on_input_submitted()
