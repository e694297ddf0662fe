"""A progress bar on standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

_WIDTH = 30
# Seconds between redrawings on a terminal, and between lines in a log.
_TERMINAL_PAUSE, _LOG_PAUSE = 0.1, 10


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number done so far."""
    terminal = sys.stderr.isatty()
    started = drawn = time.monotonic()

    def advance(done: int) -> None:
        nonlocal drawn
        now = time.monotonic()
        if 0 < done < total and now - drawn < (_TERMINAL_PAUSE if terminal else _LOG_PAUSE):
            return
        drawn, bar = now, "#" * (_WIDTH * done // total)
        line = f"[{bar:.<{_WIDTH}}] {100 * done // total:3}% {done}/{total} {now - started:.1f} s"
        print(f"\r{line}" if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)

    if terminal:
        advance(0)
    try:
        yield advance
    finally:
        if terminal:
            print(file=sys.stderr)
