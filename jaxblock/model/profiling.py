"""The steps that a model really runs: their backends, and their times on the device at hand."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxblock.backends import target
from jaxblock.backends.choice import Plan, explain
from jaxblock.model import batching, running
from jaxblock.model.lowering.movement import Reshape
from jaxblock.model.model import Model
from jaxblock.model.passes import fuse_layers
from jaxblock.model.program import Call, Constant, Program, Value

_REPEATS = 7


class Planned(NamedTuple):
    """A step of the fused program, and the plan of each op that it calls."""

    call: Call
    plans: Sequence[Plan]

    @property
    def backends(self) -> str:
        """Most steps that only move values call no op, and are XLA's."""
        return "+".join(dict.fromkeys(plan.backend for plan in self.plans)) or "xla"


def steps(model: Model, runs: int) -> list[Planned]:
    """The steps that do any work, in the order in which they run."""
    program = model._programs.fused
    varying, found = program.varying(), []
    with target.known_from(model):  # The command gives each device a program of its own.
        for call in fuse_layers(program, runs).calls:
            if not isinstance(call.step, Constant | Reshape):
                shapes = [(runs if x in varying else 1, *x.shape) for x in call.inputs]
                operands = map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in call.inputs))
                found.append(Planned(call, explain(call.step, *operands)))
    return found


def step_seconds(model: Model, runs: int) -> Iterator[tuple[Planned, float]]:
    """Each step with its time for this many runs, compiled and run alone on random values."""
    program = model._programs.fused
    varying, writers = program.varying(), program.writers()
    # A CPU takes a batch in parts, so a step must be timed on one of those.
    each = batching.runs_at_once(program, runs, target.current(model))
    for step in steps(model, each):
        operands = tuple(dict.fromkeys(x for x in step.call.inputs if x in varying))
        if operands:  # A step on constants alone runs once, ahead of the calls.
            constants = [call for y, call in writers.items() if y not in varying]
            alone = Program(operands, step.call.outputs, ()).rewritten([*constants, step.call])
            function = running.prepare(alone, each, model._leaves)
            yield step, _device_seconds(function, random_batch(operands, each)) * -(-runs // each)


def random_batch(values: Sequence[Value], runs: int) -> list[jax.Array]:
    """An array for each value, as a caller would give it."""
    rng, arrays = np.random.default_rng(0), []
    for x in values:
        shape = (runs * batching.rows_per_run(x), *x.shape[1:])
        arrays.append(rng.integers(0, 256, shape, np.uint8).astype(x.dtype))
    return jax.device_put(arrays)


def wall_seconds(function: Callable[..., Any], arguments: Sequence[Any], queued: int = 4) -> float:
    """The median time of a call, of several that are queued without waiting."""
    times = []
    for _ in range(1 + _REPEATS):
        start = time.perf_counter()
        jax.block_until_ready([function(*arguments) for _ in range(queued)])
        times.append((time.perf_counter() - start) / queued)
    return statistics.median(times[1:])


def kernel_seconds(
    function: Callable[..., Any], arguments: Sequence[Any]
) -> list[tuple[str, float]]:
    """The name and time of each kernel that a call launches on an NVIDIA GPU: the median run."""
    from jax.experimental.mosaic.gpu import profiler

    unchanged = _AsItIs(function)  # type: ignore[abstract]
    measure = profiler.Cupti(finalize=False).measure(unchanged, aggregate=False)
    runs = [
        [(name, ms / 1e3) for name, ms in measure(*arguments)[1] or ()] for _ in range(_REPEATS)
    ]
    return sorted(runs, key=lambda run: sum(seconds for _, seconds in run))[_REPEATS // 2]


class _AsItIs(jax.stages.Wrapped):
    """Keeps the profiler from jitting a function anew, which would change the program it times."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _device_seconds(function: Callable[..., Any], arguments: Sequence[Any]) -> float:
    """Launching a kernel on a GPU takes longer than many steps do, so there the card times them."""
    if target.current(arguments).capability is None:
        return wall_seconds(function, arguments)
    return sum(seconds for _, seconds in kernel_seconds(function, arguments))
