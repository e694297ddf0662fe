"""Times CPU libraries that each have threads of their own, which must not overlap."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager

from benchmarks import timing

_TURN_SECONDS = 0.03
_MOST_REPEATS = 15


@contextlib.contextmanager
def until_quiet() -> Iterator[None]:
    """A turn that ends when the library's threads have stopped spinning."""
    yield
    for _ in range(100):
        start = time.process_time()
        time.sleep(0.005)
        if time.process_time() - start < 0.001:
            break


def best_seconds(
    calls: Mapping[str, Callable[[], object]],
    turns: Mapping[str, Callable[[], AbstractContextManager]] = {},
    rounds: int = 5,
) -> dict[str, float]:
    """The median time of each call in its best turn: other processes only ever add time."""
    best = dict.fromkeys(calls, math.inf)
    for _ in range(rounds):
        for name, call in calls.items():
            repeats = min(max(int(_TURN_SECONDS / best[name]), 1), _MOST_REPEATS)
            with until_quiet(), turns.get(name, contextlib.nullcontext)():
                median = timing.median_seconds({name: (call, ())}, 1, repeats)[name]
            best[name] = min(best[name], median)
    return best
