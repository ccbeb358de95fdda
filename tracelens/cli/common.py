"""Options and output that the commands share. Heavy imports stay inside functions, so `--help` is quick."""

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import RenderableType

    from tracelens.report.blocks import Page

JSON_SCHEMA = 1

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def warn(warnings: Iterable[str]) -> None:
    from tracelens.model.units import printable

    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def print_json(body: Mapping[str, Any], warnings: Iterable[str] = ()) -> None:
    import orjson

    document = {"schema": JSON_SCHEMA, **body, "warnings": list(warnings)}
    options = orjson.OPT_INDENT_2 | orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE
    sys.stdout.buffer.write(orjson.dumps(document, option=options))


def print_text(renderable: "RenderableType") -> None:
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 120)
    console.print(renderable, crop=False)  # a snippet's long lines must stay whole


def print_page(page: "Page") -> None:
    from tracelens.report.text import as_text

    print_text(as_text(page))
