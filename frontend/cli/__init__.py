"""The `frontend` command. Each subcommand has a file of its own."""

import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from frontend import FrontendError, __version__

from . import cache
from .calibrate import calibrate
from .compile import compile_graph
from .demo import demo
from .doctor import doctor
from .find_conv import find_conv
from .run import run


@contextmanager
def _without_traceback() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # a reader such as `head` has had enough, and Typer then ends quietly
        raise
    except (FrontendError, MemoryError, OSError) as error:
        typer.echo(f"error: {str(error) or 'out of memory'}", err=True)
        raise typer.Exit(1) from error


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"frontend {__version__}")
        raise typer.Exit


app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
_find = typer.Typer(no_args_is_help=True, help="Find the fastest algorithm for an operation.")
_cache = typer.Typer()
app.command("demo")(_without_traceback()(demo))
app.command("doctor")(_without_traceback()(doctor))
app.command("calibrate")(_without_traceback()(calibrate))
app.command("compile")(_without_traceback()(compile_graph))
app.command("run")(_without_traceback()(run))
_find.command("conv")(_without_traceback()(find_conv))
_cache.callback(invoke_without_command=True)(_without_traceback()(cache.show))
_cache.command("clear")(_without_traceback()(cache.clear))
app.add_typer(_find, name="find")
app.add_typer(_cache, name="cache")


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Run graphs of deep-learning operations on generated CUDA kernels, or on NumPy.

    Example: frontend demo
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a tensor's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
