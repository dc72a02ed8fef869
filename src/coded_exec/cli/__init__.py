"""The `coded-exec` command. Each subcommand has a file, in which it parses, calls the library and prints.

Start at `main`, which turns errors into one line. A subcommand imports the library only when it runs, so that
`--help` is quick.
"""

import sys
import warnings
from typing import Annotated

import typer

from .. import __version__
from ..errors import CodedExecError
from . import plan, report, run, theory, watch

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (run.run, theory.theory, plan.plan, report.report, watch.watch):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"coded-exec {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Coded computation and backup tasks on Ray, so that slow or dead workers do not hold up a job."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    warnings.simplefilter("default", UserWarning)  # `ray exec` and `ray submit` switch all warnings off
    try:
        app(prog_name="coded-exec")
    except (CodedExecError, ValueError, TypeError, MemoryError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
