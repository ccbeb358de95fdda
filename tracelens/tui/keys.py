"""The keys that work on a screen, for the help and the command palette."""

from collections.abc import Iterable
from typing import NamedTuple

from textual.binding import Binding
from textual.dom import DOMNode
from textual.keys import format_key

_NAMES = {"enter": "enter", "space": "space", "plus": "+", "equals_sign": "=", "minus": "-"}


class Key(NamedTuple):
    node: DOMNode
    action: str
    keys: str
    meaning: str


def keys_of(nodes: Iterable[DOMNode]) -> list[Key]:
    """Those that this app declares, once each. Textual's own, such as scrolling, are left out."""
    by_meaning: dict[str, Key] = {}
    for node in nodes:
        for owner in (ancestor for ancestor in type(node).__mro__ if ancestor.__module__.startswith("tracelens.")):
            for binding in vars(owner).get("BINDINGS", ()):
                if isinstance(binding, Binding) and binding.description:
                    meaning = binding.tooltip or binding.description
                    keys = " ".join(map(_shown, binding.key.split(",")[:2]))
                    by_meaning.setdefault(meaning, Key(node, binding.action, keys, meaning))
    return list(by_meaning.values())


def _shown(key: str) -> str:
    *modifiers, last = key.split("+")
    return "+".join((*modifiers, _NAMES.get(last) or format_key(last)))
