"""A loaded model: a pytree, and a pure function of its inputs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxblock._pytree import register
from jaxblock.backends import target
from jaxblock.ops import operands, sharding
from jaxblock.quantization import dequantize, quantize
from jaxblock.tflite.fusion import fuse_adds
from jaxblock.tflite.kernels import Kernel

# The most that one activation should hold on a CPU.
_CPU_ELEMENTS = 6 * 2**20


@register("index", "name", "shape", "dtype", "scale", "zero_point")
@dataclasses.dataclass(frozen=True)
class Tensor:
    """What the file says of a tensor: `real = scale * (integer - zero_point)`.

    Attributes:
        index: Its place in the file's list of tensors.
        name: Its name in the file.
        shape: Its shape with the file's own batch size, which is usually 1.
        dtype: Its dtype.
        scale: None if it is not quantized.
        zero_point: Likewise.
    """

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    scale: float | None
    zero_point: int | None

    def __str__(self) -> str:
        text = f"{self.name!r} {self.dtype}{list(self.shape)}"
        if self.scale is None:
            return text
        return f"{text}, scale {np.float32(self.scale)!s}, zero point {self.zero_point}"

    def quantize(self, x: ArrayLike) -> jax.Array:
        """Real numbers as values of this tensor. Ties go away from zero, as in LiteRT."""
        if self.scale is None or self.zero_point is None:
            return jnp.asarray(x, self.dtype)
        return quantize(x, self.scale, self.zero_point, dtype=self.dtype, rounding="away")

    def dequantize(self, q: ArrayLike) -> jax.Array:
        """Values of this tensor as float32."""
        if self.scale is None or self.zero_point is None:
            return jnp.asarray(q, jnp.float32)
        return dequantize(q, self.scale, self.zero_point)


@register("kind", "rounding")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One operator of the file.

    Attributes:
        kind: The operator's name, such as "CONV_2D".
        rounding: The rule that the runtime's profile gives it, or None if it rounds nothing.
        inputs: The tensors that it reads, but for weights and other parameters.
        output: The tensor that it writes.
    """

    kind: str
    rounding: str | None
    inputs: tuple[Tensor, ...]
    output: Tensor
    _kernel: Kernel

    def __repr__(self) -> str:
        return f"Layer({self.kind} -> {self.output})"


@register("runtime", "_samples_are_independent")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """What `load` returns. Its leaves are the packed weights and the other parameters.

    Attributes:
        runtime: The runtime whose integers it gives.
        inputs: The tensors that a call takes, in order.
        outputs: The tensors that a call returns.
        layers: The operators, in file order.
    """

    runtime: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    _constants: tuple[tuple[Tensor, Any], ...]
    _samples_are_independent: bool

    def __call__(self, *inputs: ArrayLike) -> Any:
        """The output, or a tuple if there are several.

        The first axis of each input is a batch of any size. A result is what the runtime gives for
        each sample, joined along the first axis.
        """
        results = evaluate(self, inputs, self.outputs)
        return results[0] if len(results) == 1 else results

    def trace(self, *inputs: ArrayLike) -> tuple[jax.Array, ...]:
        """The output of every layer, in file order."""
        return evaluate(self, inputs, tuple(layer.output for layer in self.layers))

    def __repr__(self) -> str:
        lines = [f"  input  {t}" for t in self.inputs] + [f"  output {t}" for t in self.outputs]
        return "\n".join([f"Model of {len(self.layers)} layers, runtime {self.runtime!r}", *lines])


def rows_per_run(tensor: Tensor) -> int:
    """How much one run of the file's graph adds to the first axis of a tensor's array."""
    return tensor.shape[0] if tensor.shape else 1


def count_runs(model: Model, inputs: Sequence[Any]) -> int:
    """How many runs of the file's graph the inputs take. Refuses inputs that do not fit."""
    if len(inputs) != len(model.inputs):
        wanted = "; ".join(map(str, model.inputs))
        raise TypeError(
            f"the model takes {len(model.inputs)} input(s), each as an argument of its own, but "
            f"got {len(inputs)}: {wanted}"
        )
    counts = set()
    for place, (tensor, x) in enumerate(zip(model.inputs, inputs, strict=True)):
        _check_input(place, tensor, x)
        rows = rows_per_run(tensor)
        if x.shape[0] % rows and not model._samples_are_independent:
            raise ValueError(
                f"input {place} has shape {x.shape}, but the model works on {rows} rows together, "
                f"as {tensor.shape}; give a multiple of {rows}"
            )
        counts.add((-(-x.shape[0] // rows), x.shape[0] % rows))
    if len(counts) > 1:
        shapes = ", ".join(str(x.shape) for x in inputs)
        raise ValueError(f"the inputs must hold the same number of samples, but are {shapes}")
    return counts.pop()[0]


def evaluate(
    model: Model, inputs: Sequence[ArrayLike], wanted: tuple[Tensor, ...]
) -> tuple[jax.Array, ...]:
    """The values of any of the model's tensors."""
    arrays = tuple(map(operands.array, inputs))
    runs = count_runs(model, arrays)
    with target.known_from(model, arrays):
        return _evaluate(model.layers, model._constants, arrays, model.inputs, wanted, runs)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@sharding.result_split(lambda layers, constants, inputs: sharding.by_batch(*inputs), operands=3)
def _evaluate(
    layers: Sequence[Layer],
    constants: Sequence[tuple[Tensor, Any]],
    inputs: Sequence[jax.Array],
    given: tuple[Tensor, ...],
    wanted: tuple[Tensor, ...],
    runs: int,
) -> tuple[jax.Array, ...]:
    batch, parts = rows_per_run(given[0]), _count_parts(layers, inputs, runs)
    each = -(-runs // parts)

    def split(tensor: Tensor, x: jax.Array) -> jax.Array:
        filler = parts * each * rows_per_run(tensor) - len(x)
        x = jnp.pad(x, [(0, filler)] + [(0, 0)] * (x.ndim - 1)) if filler else x
        return x.reshape(*(parts,) * (parts > 1), each, *tensor.shape)

    def run(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        values = {tensor.index: jnp.asarray(value)[None] for tensor, value in constants}
        values |= {tensor.index: x for tensor, x in zip(given, arrays, strict=True)}
        for layer in fuse_adds(layers, given, wanted):
            y = layer._kernel(*(values[tensor.index] for tensor in layer.inputs))
            # XLA would otherwise recompute a layer inside each tap of the next, and merge the
            # float factors of neighbouring layers.
            values[layer.output.index] = lax.optimization_barrier(y)
        return [jnp.broadcast_to(values[t.index], (each, *t.shape)) for t in wanted]

    def joined(tensor: Tensor, y: jax.Array) -> jax.Array:
        rows = rows_per_run(tensor)
        y = y.reshape(parts * each * rows, *tensor.shape[1:])
        return y[: len(inputs[0]) if rows == batch else runs * rows]

    arrays = list(map(split, given, inputs))
    return tuple(map(joined, wanted, lax.map(run, arrays) if parts > 1 else run(arrays)))


def _count_parts(layers: Sequence[Layer], inputs: Sequence[jax.Array], runs: int) -> int:
    """A CPU takes a large batch in parts, whose activations stay in its cache."""
    device = target.current(inputs)
    if device.kind != "cpu" or device.may_be_sharded:
        return 1
    largest = max((math.prod(layer.output.shape) for layer in layers), default=0)
    least = max(1, -(-runs // max(1, _CPU_ELEMENTS // max(1, largest))))
    # Parts are filled up to one size, and a few more of them may need less filling.
    return min(range(least, 2 * least), key=lambda parts: -runs % parts)


def _check_input(place: int, tensor: Tensor, x: Any) -> None:
    expected = f"{tensor.dtype} of shape ({', '.join(map(str, ('batch', *tensor.shape[1:])))})"
    if x.dtype != tensor.dtype:
        fix = ""
        if tensor.scale is not None and jnp.issubdtype(x.dtype, jnp.floating):
            fix = f"; model.inputs[{place}].quantize(x) converts real numbers"
        raise TypeError(f"input {place} ({tensor.name!r}) must be {expected}, not {x.dtype}{fix}")
    if not x.shape or x.shape[1:] != tensor.shape[1:]:
        fix = "; x[None] is a batch of one" if x.shape == tensor.shape[1:] else ""
        raise ValueError(f"input {place} ({tensor.name!r}) must be {expected}, not {x.shape}{fix}")
