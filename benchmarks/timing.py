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
    measure = _device_seconds if jax.default_backend() == "gpu" else _wall_seconds
    for _ in range(rounds):
        for name, (function, args) in calls.items():
            samples[name] += measure(function, args, repeats)
    return {name: statistics.median(times) for name, times in samples.items()}


def kernel_seconds(
    function: Callable[..., Any], args: tuple[Any, ...], repeats: int
) -> list[tuple[str, float]]:
    """The name and the median time of each GPU kernel that a call launches."""
    runs = _profile(function, args, repeats)
    medians = (statistics.median(ms for _, ms in each) / 1e3 for each in zip(*runs, strict=True))
    return [(name, median) for (name, _), median in zip(runs[0], medians, strict=True)]


def _profile(function: Callable[..., Any], args: tuple[Any, ...], repeats: int) -> Any:
    """Each run's kernels as (name, milliseconds), from CUPTI: no launch overhead."""
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.Cupti(finalize=False)
    return cupti.measure(function, aggregate=False, iterations=repeats)(*args)[1]


def _device_seconds(
    function: Callable[..., Any], args: tuple[Any, ...], repeats: int
) -> list[float]:
    return [sum(ms for _, ms in run) / 1e3 for run in _profile(function, args, repeats)]


def _wall_seconds(function: Callable[..., Any], args: tuple[Any, ...], repeats: int) -> list[float]:
    jax.block_until_ready(function(*args))
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(function(*args))
        times.append(time.perf_counter() - start)
    return times
