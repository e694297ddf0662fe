"""From a batch of any size to runs of a graph that has a batch size of its own, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxblock.backends.target import Target
from jaxblock.model.layers import Tensor
from jaxblock.model.program import Program, Value

# The most that one activation should hold on a CPU.
_CPU_ELEMENTS = 6 * 2**20


def rows_per_run(tensor: Tensor | Value) -> int:
    """How much one run of the graph adds to the first axis of a tensor's array."""
    return tensor.shape[0] if tensor.shape else 1


def count_runs(given: Sequence[Tensor], inputs: Sequence[Any], are_independent: bool) -> int:
    """How many runs of the graph the inputs take. Refuses inputs that do not fit."""
    if len(inputs) != len(given):
        wanted = "; ".join(map(str, given))
        raise TypeError(
            f"the model takes {len(given)} input(s), each as an argument of its own, but "
            f"got {len(inputs)}: {wanted}"
        )
    counts = set()
    for place, (tensor, x) in enumerate(zip(given, inputs, strict=True)):
        _check_input(place, tensor, x)
        if jax.export.is_symbolic_dim(x.shape[0]):
            raise ValueError(
                f"input {place} has the symbolic batch {x.shape[0]}, but a model's kernels are "
                "chosen for fixed shapes; export it once for each batch size"
            )
        rows = rows_per_run(tensor)
        if x.shape[0] % rows and not are_independent:
            raise ValueError(
                f"input {place} has shape {x.shape}, but the model works on {rows} rows together, "
                f"as {tensor.shape}; give a multiple of {rows}"
            )
        counts.add((-(-x.shape[0] // rows), x.shape[0] % rows))
    if len(counts) > 1:
        shapes = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"the inputs must hold the same number of samples, but are {shapes}")
    return counts.pop()[0]


def samples_are_independent(program: Program) -> bool:
    """Whether row i of every value is sure to depend on row i of the inputs alone.

    If so, a graph whose batch size is above 1 can take any number of samples, by filling up.
    """
    batch, varying = rows_per_run(program.inputs[0]), program.varying()
    if any(x.shape[:1] != (batch,) for x in varying):
        return False
    for call in program.calls:
        if call.outputs[0] not in varying:
            continue
        if 0 in call.step.mixes:
            return False
        for x in call.inputs:
            broadcast = call.step.ELEMENTWISE and len(x.shape) < len(call.output.shape)
            if (x.shape[:1] == (batch,) and not broadcast) != (x in varying):
                return False
    return True


def runs_at_once(program: Program, runs: int, device: Target) -> int:
    """A CPU takes a large batch in parts, whose activations stay in its cache."""
    if device.kind != "cpu" or device.may_be_sharded:
        return runs
    largest = max((math.prod(y.shape) for y in program.writers()), default=0)
    least = max(1, -(-runs // max(1, _CPU_ELEMENTS // max(1, largest))))
    # Parts are filled up to one size, and a few more of them may need less filling.
    return -(-runs // min(range(least, 2 * least), key=lambda parts: -runs % parts))


def in_parts(
    function: Callable[..., Sequence[jax.Array]],
    given: Sequence[Value],
    wanted: Sequence[Value],
    inputs: Sequence[jax.Array],
    runs: int,
    each: int,
) -> tuple[jax.Array, ...]:
    """Applies a function of `each` runs to users' batches, which are filled up as need be."""
    batch, parts = rows_per_run(given[0]), -(-runs // each) if runs else 1

    def split(value: Value, x: jax.Array) -> jax.Array:
        filler = parts * each * rows_per_run(value) - len(x)
        x = jnp.pad(x, [(0, filler)] + [(0, 0)] * (x.ndim - 1)) if filler else x
        return x.reshape(*(parts,) * (parts > 1), each, *value.shape)

    def run(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        pairs = zip(wanted, function(*arrays), strict=True)
        return [jnp.broadcast_to(y, (each, *value.shape)) for value, y in pairs]

    def joined(value: Value, y: jax.Array) -> jax.Array:
        rows = rows_per_run(value)
        y = y.reshape(parts * each * rows, *value.shape[1:])
        return y[: len(inputs[0]) if rows == batch else runs * rows]

    arrays = list(map(split, given, inputs))
    return tuple(map(joined, wanted, lax.map(run, arrays) if parts > 1 else run(arrays)))


def _check_input(place: int, tensor: Tensor, x: Any) -> None:
    if x.dtype == tensor.dtype and x.shape and x.shape[1:] == tensor.shape[1:]:
        return
    expected = f"{tensor.dtype} of shape ({', '.join(map(str, ('batch', *tensor.shape[1:])))})"
    if x.dtype != tensor.dtype:
        fix = ""
        if tensor.scale is not None and jnp.issubdtype(x.dtype, jnp.floating):
            fix = f"; model.inputs[{place}].quantize(x) converts real numbers"
        raise TypeError(f"input {place} ({tensor.name!r}) must be {expected}, not {x.dtype}{fix}")
    fix = "; x[None] is a batch of one" if x.shape == tensor.shape[1:] else ""
    raise ValueError(f"input {place} ({tensor.name!r}) must be {expected}, not {x.shape}{fix}")
