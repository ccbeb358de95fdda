"""The app's two themes, from the palette that the reports use."""

from textual.dom import DOMNode
from textual.theme import Theme

from tracelens.report import palette
from tracelens.report.palette import Mark


def mark_variables(dark: bool) -> dict[str, str]:
    """`$compute`, `$exposed` and so on, for style sheets and `Content`."""
    return {name: mark.colour(dark) for name, mark in palette.MARKS.items() if mark is not palette.WARNING}


def colour(node: DOMNode, mark: Mark) -> str:
    return mark.colour(node.app.current_theme.dark)


def _theme(dark: bool, *, text: str, muted: str, background: str, surface: str, panel: str, cursor: str) -> Theme:
    primary = palette.COMPUTE.colour(dark)
    return Theme(
        name="tracelens-dark" if dark else "tracelens-light",
        dark=dark,
        primary=primary,
        secondary=palette.HIDDEN.colour(dark),
        accent=primary,
        success=palette.HIDDEN.colour(dark),
        warning=palette.WARNING.colour(dark),
        error=palette.EXPOSED.colour(dark),
        foreground=text,
        background=background,
        surface=surface,
        panel=panel,
        variables={
            **mark_variables(dark),
            "text-muted": muted,
            "border": primary,
            "border-blurred": cursor,
            "block-cursor-background": cursor,
            "block-cursor-foreground": text,
            "block-cursor-blurred-background": panel,
            "scrollbar": cursor,
            "scrollbar-background": background,
        },
    )


DARK = _theme(
    True, text="#dfe4ec", muted="#939cac", background="#12161d", surface="#1a202a", panel="#242c39", cursor="#38465c"
)
LIGHT = _theme(
    False, text="#1d232c", muted="#5b6472", background="#fcfcfa", surface="#f0f1f1", panel="#e3e6ea", cursor="#c3d2e2"
)
