"""What runs on the device for each operator.

Every array has one axis in front of the file's own, which counts runs of the graph. So a graph
that reshapes, reduces or joins along its batch axis still treats each sample as the runtime does,
while a convolution sees one large batch. Constants have 1 there.

The loader reads two settings. `axes` lists all the file's axes along which a kernel combines or
moves values. `shape` is the shape of one run's result, and vouches that the arguments were checked.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock._pytree import assign, register
from jaxblock.backends.weights import PackedWeights
from jaxblock.ops import lookup
from jaxblock.ops.conv import qconv
from jaxblock.ops.elementwise import Residual, qadd, qmul
from jaxblock.ops.matmul import qmatmul
from jaxblock.ops.pooling import qavg_pool, qmax_pool
from jaxblock.ops.softmax import qsoftmax
from jaxblock.quantization import OutputStage, affine, floats
from pallas_kernels.fixed_point import shift_right_ties_away, shift_right_ties_up

Ints = tuple[int, ...]
# For each output position along an axis: the two positions that it reads, and the second's weight.
Taps = tuple[jax.Array, jax.Array, jax.Array]


@register("name", "settings")
@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function of this module with its keyword arguments, as a pytree that can be serialized."""

    name: str
    settings: tuple[tuple[str, Any], ...]
    arrays: dict[str, Any]

    def __call__(self, *operands: jax.Array) -> jax.Array:
        return globals()[self.name](*operands, **dict(self.settings), **self.arrays)

    def setting(self, name: str, default: Any = None) -> Any:
        return dict(self.settings).get(name, default)

    def with_arrays(self, **arrays: Any) -> Kernel:
        return Kernel(self.name, self.settings, self.arrays | arrays)


def bind(function: Callable[..., jax.Array], **settings: Any) -> Kernel:
    """Settings are static: Python numbers, text and tuples of them."""
    return Kernel(function.__name__, tuple(settings.items()), {})


def convolve(x: jax.Array, *, shape: Ints, **arguments: Any) -> jax.Array:
    return _convolved(x, **arguments).reshape(len(x), *shape)


def convolve_and_add(x: jax.Array, b: jax.Array, *, add: Any, **arguments: Any) -> jax.Array:
    """`add` holds the settings of the kernel of that name."""
    settings = dict(add)
    (low, high), limits = settings.pop("bounds"), np.iinfo(b.dtype)
    residual = Residual(lax.collapse(b, 0, 2), **settings)
    if (low, high) != (limits.min, limits.max):
        assign(residual._addition, min=np.int32(low), max=np.int32(high))
    return convolve(x, residual=residual, **arguments)


def convolve_transposed(
    x: jax.Array, *, shape: Ints, phases: Ints, start: Ints, taps: Ints, **arguments: Any
) -> jax.Array:
    """The weights give each pixel's `phases` block of outputs as channels: no zeros are inserted.

    `taps`, the shape of the file's filter, is kept for `export_layer`.
    """
    y = _convolved(x, **arguments)
    images, height, width, _ = y.shape
    y = y.reshape(images, height, width, *phases, shape[3]).swapaxes(2, 3)
    y = y.reshape(len(x), shape[0], height * phases[0], width * phases[1], shape[3])
    return y[:, :, start[0] : start[0] + shape[1], start[1] : start[1] + shape[2]]


def dense(
    x: jax.Array,
    *,
    shape: Ints,
    weights: PackedWeights,
    bias: jax.Array,
    stage: OutputStage | None,
    x_zero_point: int,
    w_zero_point: int,
) -> jax.Array:
    x = x.reshape(len(x), *shape[:-1], weights.shape[0])
    return qmatmul(
        x, weights, a_zero_point=x_zero_point, b_zero_point=w_zero_point, bias=bias, output=stage
    )


def add(a: jax.Array, b: jax.Array, *, bounds: Ints, **arguments: Any) -> jax.Array:
    return jnp.clip(qadd(*_same_rank(a, b), **arguments), *bounds)


def multiply(a: jax.Array, b: jax.Array, *, stage: OutputStage, **zero_points: Any) -> jax.Array:
    return qmul(*_same_rank(a, b), output=stage, **zero_points)


def pool(x: jax.Array, *, average: bool, bounds: Ints, **window: Any) -> jax.Array:
    y = (qavg_pool if average else qmax_pool)(lax.collapse(x, 0, 2), **window)
    return jnp.clip(y, *bounds).reshape(*x.shape[:2], *y.shape[1:])


def mean(
    x: jax.Array, *, axes: Ints, keepdims: bool, bias: jax.Array, stage: OutputStage
) -> jax.Array:
    return stage(jnp.sum(x, _shifted(axes), dtype=jnp.int32, keepdims=keepdims) + bias)


def mean_in_float32(
    x: jax.Array, *, axes: Ints, keepdims: bool, scale: jax.Array, offset: jax.Array
) -> jax.Array:
    total = jnp.sum(x, _shifted(axes), dtype=jnp.int32, keepdims=keepdims).astype(jnp.float32)
    rounded = floats.round_ties_even(floats.multiply_then_add(total, scale, offset))
    return jnp.clip(rounded, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)


def softmax(x: jax.Array, *, axes: Ints, **arguments: Any) -> jax.Array:
    return qsoftmax(x, axis=axes[0] + 1, **arguments)


def arg_max(x: jax.Array, *, axes: Ints, dtype: str) -> jax.Array:
    return lax.argmax(x, axes[0] + 1, jax.dtypes.canonicalize_dtype(dtype))


def quantize(x: jax.Array, *, factor: float, **arguments: Any) -> jax.Array:
    return affine.quantize(x * np.float32(factor), **arguments)


def dequantize(x: jax.Array, **arguments: Any) -> jax.Array:
    return affine.dequantize(x, **arguments)


def look_up(x: jax.Array, *, table: jax.Array) -> jax.Array:
    """The table starts at the least value of x's dtype."""
    return lookup.look_up(table, x.astype(jnp.int32) - np.iinfo(x.dtype).min)


def look_up_with_tail(
    x: jax.Array, *, table: jax.Array, tail: jax.Array, start: int, axes: Ints
) -> jax.Array:
    """From flat position `start` on, a run's values go through another table."""
    flat = x.reshape(len(x), math.prod(x.shape[1:]))
    parts = look_up(flat[:, :start], table=table), look_up(flat[:, start:], table=tail)
    return jnp.concatenate(parts, axis=1).reshape(x.shape)


def shift_and_clamp(x: jax.Array, *, offset: int, bounds: Ints, dtype: str) -> jax.Array:
    return jnp.clip(x.astype(jnp.int32) + offset, *bounds).astype(dtype)


def constant(*, value: jax.Array) -> jax.Array:
    return jnp.asarray(value)[None]


def reshape(x: jax.Array, *, shape: Ints) -> jax.Array:
    return x.reshape(len(x), *shape)


def transpose(x: jax.Array, *, axes: Ints, places: Ints) -> jax.Array:
    return jnp.moveaxis(x, _shifted(axes), _shifted(places))


def pad(x: jax.Array, *, widths: tuple[Ints, ...], value: int) -> jax.Array:
    return jnp.pad(x, ((0, 0), *widths), constant_values=x.dtype.type(value))


def strided_slice(x: jax.Array, *, axes: Ints, ranges: tuple[Ints, ...], shape: Ints) -> jax.Array:
    for axis, (start, stop, step) in zip(_shifted(axes), ranges, strict=True):
        taken = range(start, stop, step)
        low, high = sorted((taken[0], taken[-1])) if taken else (0, -1)
        x = lax.slice_in_dim(x, low, high + 1, abs(step), axis)
        x = x if step > 0 else jnp.flip(x, axis)
    return reshape(x, shape=shape)


def concatenate(*xs: jax.Array, axes: Ints, tables: Sequence[jax.Array | None]) -> jax.Array:
    parts = [x if t is None else look_up(x, table=t) for x, t in zip(xs, tables, strict=True)]
    return jnp.concatenate(_same_runs(parts), axes[0] + 1)


def stack(*xs: jax.Array, axes: Ints) -> jax.Array:
    return jnp.stack(_same_runs(xs), axes[0] + 1)


def resize_nearest(x: jax.Array, *, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return _take(_take(x, rows, 2), columns, 3)


def resize_bilinear(x: jax.Array, *, rows: Taps, columns: Taps, bits: int, ties: str) -> jax.Array:
    """Weights have `bits` fractional bits."""
    y = x
    for axis, (first, second, weight) in ((2, rows), (3, columns)):
        a, b = (_take(y, index, axis).astype(jnp.int32) for index in (first, second))
        y = (a << bits) + (b - a) * _along(weight, axis)
    shift_right = shift_right_ties_away if ties == "away" else shift_right_ties_up
    return shift_right(y, jnp.int32(2 * bits)).astype(x.dtype)


def resize_bilinear_in_float32(x: jax.Array, *, rows: Taps, columns: Taps) -> jax.Array:
    def corners(taps: Taps, axis: int) -> list[tuple[jax.Array, jax.Array]]:
        return [(taps[0], _along(1 - taps[2], axis)), (taps[1], _along(taps[2], axis))]

    total = zero = jnp.float32(0)
    for column, across in corners(columns, 3):
        for row, down in corners(rows, 2):
            pixels = resize_nearest(x, rows=row, columns=column).astype(jnp.float32)
            # In two steps, or XLA would multiply the weights together first.
            weighted = floats.multiply_then_add(pixels, down, zero)
            total = floats.multiply_then_add(weighted, across, total)
    return floats.round_ties_away(total).astype(x.dtype)


def _convolved(
    x: jax.Array, *, weights: PackedWeights, stage: OutputStage | None, **arguments: Any
) -> jax.Array:
    return qconv(lax.collapse(x, 0, 2), weights, output=stage, **arguments)


def _shifted(axes: Ints) -> Ints:
    return tuple(axis + 1 for axis in axes)


def _same_rank(*xs: jax.Array) -> list[jax.Array]:
    rank = max(x.ndim for x in xs)
    return [jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in xs]


def _same_runs(xs: Sequence[jax.Array]) -> list[jax.Array]:
    runs = np.broadcast_shapes(*(x.shape[:1] for x in xs))
    return [jnp.broadcast_to(x, runs + x.shape[1:]) for x in xs]


def _take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")


def _along(vector: jax.Array, axis: int) -> jax.Array:
    """A vector that lies along one axis of (runs, N, H, W, C)."""
    return jnp.expand_dims(vector, [dim for dim in range(5) if dim != axis])
