"""Shows how far a long loop has come, if standard error is a terminal."""

import sys
from collections.abc import Collection, Iterator
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
QUIET_SECONDS = 1.0  # a loop that ends sooner shows nothing
WIDTH = 48  # of the line; a narrower terminal would wrap it


def progress(items: Collection[T], activity: str) -> Iterator[T]:
    """Yields the items. Each step rewrites one line, which is blank again at the end."""
    terminal, start, is_shown = sys.stderr, monotonic(), False
    is_watched = terminal is not None and not terminal.closed and terminal.isatty()
    try:
        for done, item in enumerate(items):
            if is_watched and (seconds := monotonic() - start) >= QUIET_SECONDS:
                is_shown = True
                print(
                    f"{activity}: {done} of {len(items)}, {seconds:.0f} s".ljust(WIDTH),
                    end="\r",
                    file=terminal,
                    flush=True,
                )
            yield item
    finally:
        if is_shown:
            print(" " * WIDTH, end="\r", file=terminal, flush=True)
