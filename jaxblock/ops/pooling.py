"""Quantized pooling. Results have the scale and zero point of the input."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.ops import operands
from jaxblock.quantization.checks import Array
from pallas_kernels.geometry import Geometry, kernel_shape


def qmax_pool(
    x: operands.Operand,
    window_shape: operands.PerAxis,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
) -> jax.Array:
    """The largest value in each window. Padding takes no part.

    Args:
        x: int8 or uint8, (N, *spatial, C) with 1 to 3 spatial axes, or a `BlockedArray`.
        window_shape: One size, or one per spatial axis.
        strides: One, or one per spatial axis.
        padding: "SAME", "VALID", one count, or a count or (before, after) per spatial axis.
    """
    return _max_pool(*_checked(x, window_shape, strides, padding))


def qavg_pool(
    x: operands.Operand,
    window_shape: operands.PerAxis,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
) -> jax.Array:
    """The mean of each window, as in LiteRT. The arguments are `qmax_pool`'s.

    Padding is not counted. Ties go away from the integer 0, whatever the zero point.
    """
    return _avg_pool(*_checked(x, window_shape, strides, padding))


def _checked(
    x: operands.Operand,
    window_shape: operands.PerAxis,
    strides: operands.PerAxis,
    padding: operands.Padding,
) -> tuple[Array, Geometry]:
    image = operands.bytes_of("x", operands.image(x))
    rank = operands.spatial_rank(image.shape)
    window = operands.positive_per_axis("window_shape", window_shape, rank)
    geometry = operands.geometry(image.shape, window, strides, padding, 1)
    if any(max(axis.before, axis.after) >= axis.taps for axis in geometry):
        raise ValueError(
            f"padding {padding} would leave windows of {tuple(window)} with nothing to pool; pad "
            "by less than the window"
        )
    return image, geometry


@functools.partial(jax.jit, static_argnums=1)
def _max_pool(x: jax.Array, geometry: Geometry) -> jax.Array:
    return _reduce(x, np.iinfo(x.dtype).min, lax.max, geometry)


@functools.partial(jax.jit, static_argnums=1)
def _avg_pool(x: jax.Array, geometry: Geometry) -> jax.Array:
    sums = _reduce(x.astype(jnp.int32), 0, lax.add, geometry)
    counts = jnp.ones_like(sums)
    for dim, axis in enumerate(geometry, 1):
        start = lax.broadcasted_iota(jnp.int32, sums.shape, dim) * axis.stride - axis.before
        counts *= jnp.minimum(start + axis.taps, axis.size) - jnp.maximum(start, 0)
    return lax.div(sums + jnp.sign(sums) * (counts >> 1), counts).astype(x.dtype)


def _reduce(x: jax.Array, start: int, combine: Callable, geometry: Geometry) -> jax.Array:
    return lax.reduce_window(
        x,
        x.dtype.type(start),
        combine,
        (1, *kernel_shape(geometry), 1),
        (1, *(axis.stride for axis in geometry), 1),
        ((0, 0), *((axis.before, axis.after) for axis in geometry), (0, 0)),
    )
