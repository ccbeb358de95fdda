"""The `tracelens` command."""

import copy
import gc
import os
import sys
import traceback
from typing import Annotated

import typer

from tracelens.cli import cache
from tracelens.cli.breakdown import breakdown
from tracelens.cli.buckets import buckets
from tracelens.cli.compare import compare
from tracelens.cli.critical_path import critical_path
from tracelens.cli.crosscheck import crosscheck
from tracelens.cli.estimate import estimate
from tracelens.cli.export import export
from tracelens.cli.open import demo, open_
from tracelens.cli.predict import predict
from tracelens.cli.recommend import recommend
from tracelens.cli.report import report
from tracelens.cli.run import PASSES_ARGUMENTS_ON, run
from tracelens.cli.shell import guarded_output, unwinding_on_signals
from tracelens.cli.summary import summary
from tracelens.cli.trend import trend
from tracelens.cli.tune import tune
from tracelens.model.errors import TracelensError
from tracelens.model.units import printable

# Plain help text: Rich's would double the start-up time.
app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
app.command("open")(open_)
app.command()(demo)
app.command(context_settings=PASSES_ARGUMENTS_ON)(run)
app.command(context_settings=PASSES_ARGUMENTS_ON)(tune)
app.command()(summary)
app.command()(breakdown)
app.command()(critical_path)
app.command()(buckets)
app.command()(recommend)
app.command()(predict)
app.command()(compare)
app.command()(trend)
app.command()(report)
app.command()(export)
app.command()(crosscheck)
app.command()(estimate)
app.add_typer(cache.app, name="cache")


def _print_version(requested: bool) -> None:
    if requested:
        from tracelens.model.version import __version__

        print(f"tracelens {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find out why FSDP training is slow, and what to change, from PyTorch profiler traces."""


def _narrowed_to(words: list[str]) -> typer.Typer:
    """The app with only the command that is asked for. Setting up the others' options would slow every start."""
    narrowed = copy.copy(app)
    narrowed.registered_commands = [
        command
        for command in app.registered_commands
        if command.callback and [command.name or command.callback.__name__.replace("_", "-")] == words
    ]
    return narrowed if narrowed.registered_commands else app


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here uses BLAS, and starting its threads takes time
    gc.set_threshold(200_000)  # imports, decoding and simulating make many objects and no cycles
    with guarded_output(), unwinding_on_signals():
        try:
            _narrowed_to(sys.argv[1:2])(prog_name="tracelens")
        except TracelensError as error:
            print(f"tracelens: {printable(str(error))}", file=sys.stderr)
            sys.exit(2)
        except Exception:  # Python would exit with 1, which means that the gate failed
            traceback.print_exc()
            sys.exit(os.EX_SOFTWARE)
        finally:
            gc.freeze()  # spares the interpreter a last search for cycles in all that was imported
