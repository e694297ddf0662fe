"""Quantized pooling. Results have the scale and zero point of the input."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.backends import adapters, choice, mosaic_gpu, xla
from jaxblock.backends.problem import Sizes
from jaxblock.ops import operands
from jaxblock.quantization.checks import Array
from pallas_kernels.geometry import Geometry, kernel_shape


def qmax_pool(
    x: operands.Operand,
    window_shape: operands.PerAxis,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
    backend: str = "auto",
    interpret: bool | None = None,
) -> jax.Array:
    """The largest value in each window. Padding takes no part.

    Args:
        x: int8 or uint8, (N, *spatial, C) with 1 to 3 spatial axes, or a `BlockedArray`.
        window_shape: One size, or one per spatial axis.
        strides: One, or one per spatial axis.
        padding: "SAME", "VALID", one count, or a count or (before, after) per spatial axis.
        backend: As for `qconv`. Only "mosaic_gpu" has a pooling kernel; the others leave it to XLA.
        interpret: Whether to interpret a kernel on the CPU. None leaves it to `use_backend`.
    """
    image, geometry = _checked(x, window_shape, strides, padding)
    channels = image.shape[-1]
    sizes = Sizes(len(image), channels, channels, channels, geometry)

    def why_not(module: Any, *where: Any) -> str | None:
        if module is mosaic_gpu:
            return module.why_not_pool(sizes, *where)
        return None if module is xla else "it has no pooling kernel"

    def configure(module: Any, *where: Any) -> int | None:
        return None if module is xla else module.pool_rows(sizes, *where)

    name, _ = choice.requested(backend, interpret)
    name = name if name in ("auto", "mosaic_gpu") and image.size else "xla"
    shapes = f"{image.dtype}{list(image.shape)} -> {list(sizes.out_shape)}"
    route = choice.route("qmax_pool", shapes, why_not, configure, image, name, interpret)
    return _max_pool(image, geometry, route)


def qavg_pool(
    x: operands.Operand,
    window_shape: operands.PerAxis,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
) -> jax.Array:
    """The mean of each window, as in LiteRT. It runs under XLA; see `qmax_pool` for the rest.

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


@functools.partial(jax.jit, static_argnums=(1, 2))
def _max_pool(x: jax.Array, geometry: Geometry, route: choice.Route) -> jax.Array:
    def run(module: Any, rows: Any, interpret: bool) -> jax.Array:
        if module is xla:
            return _reduce(x, np.iinfo(x.dtype).min, lax.max, geometry)
        return adapters.map_as_batch(lambda x: module.max_pool(x, geometry, rows, interpret), x)

    return choice.follow(route, run)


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
