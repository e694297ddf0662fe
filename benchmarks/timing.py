"""Times jitted functions side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

Call = tuple[Callable[..., Any], tuple[Any, ...]]

# What an H100 SXM reaches on a large int8 product and on a large copy (read plus written).
H100_OPS_PER_SECOND = 1570e12
H100_BYTES_PER_SECOND = 3.0e12


def floor_seconds(ops: int, moved_bytes: int) -> float:
    """The least time in which an H100 could do this much arithmetic and move these bytes."""
    return max(ops / H100_OPS_PER_SECOND, moved_bytes / H100_BYTES_PER_SECOND)


def median_seconds(
    calls: Mapping[str, Call], rounds: int = 3, repeats: int = 7
) -> dict[str, float]:
    """The median time of each call. The calls take turns, so drift favours none of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    measure = _kernel_seconds if jax.default_backend() == "gpu" else _wall_seconds
    for _ in range(rounds):
        for name, (function, args) in calls.items():
            samples[name] += measure(function, args, repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def _kernel_seconds(
    function: Callable[..., Any], args: tuple[Any, ...], repeats: int
) -> list[float]:
    """The summed time of all GPU kernels of each run, from CUPTI: no launch overhead."""
    from jax.experimental.mosaic.gpu import profiler

    _, milliseconds = profiler.Cupti(finalize=False).measure(function, iterations=repeats)(*args)
    return [ms / 1e3 for ms in milliseconds]


def _wall_seconds(function: Callable[..., Any], args: tuple[Any, ...], repeats: int) -> list[float]:
    jax.block_until_ready(function(*args))
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return times
