"""Compiles GPU benchmarks in many processes at once, and then times them one at a time."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_MOST_PROCESSES = 14  # Each holds a few gigabytes of the card's memory.

_ready: Any = None
_card: Any = None


def measure(
    prepare: Callable[[Job], Callable[[], Result]], jobs: Sequence[Job]
) -> Iterator[tuple[Job, Result]]:
    """`prepare(job)()` for each job. While that second call runs, the other processes are idle."""
    count = min(len(jobs), os.cpu_count() or 1, _MOST_PROCESSES)
    context = multiprocessing.get_context("spawn")
    errors = []
    with ProcessPoolExecutor(
        count, context, _join, (context.Barrier(count), context.Lock())
    ) as pool:
        for start in range(0, len(jobs), count):
            wave: list[Any] = [*jobs[start : start + count], *[None] * count][:count]
            futures = [pool.submit(_run, prepare, job) for job in wave]
            for job, future in zip(wave, futures, strict=True):
                if isinstance(error := future.exception(), Exception):
                    error.add_note(f"in {job}")
                    errors.append(error)
                elif job is not None:
                    yield job, future.result()
    if errors:
        raise ExceptionGroup("some benchmarks failed", errors)


def _join(ready: Any, card: Any) -> None:
    global _ready, _card
    _ready, _card = ready, card


def _run(prepare: Callable[[Any], Callable[[], Any]], job: Any) -> Any:
    try:
        timed = None if job is None else prepare(job)
    finally:
        _ready.wait()
    with _card:
        return timed and timed()
