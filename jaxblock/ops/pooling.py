"""Quantized pooling. Results have the scale and zero point of the input."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxblock.backends import choice
from jaxblock.backends.problem import Sizes
from jaxblock.backends.xla.pooling import reduce_windows
from jaxblock.ops import operands
from jaxblock.quantization.checks import Array
from pallas_kernels.geometry import Geometry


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
        backend: As for `qconv`. One that has no pooling kernel leaves the call to XLA.
        interpret: Whether to interpret a kernel on the CPU. None leaves it to `use_backend`.
    """
    image, geometry = _checked(x, window_shape, strides, padding)
    channels = image.shape[-1]
    sizes = Sizes(len(image), channels, channels, channels, geometry)
    name, _ = choice.requested(backend, interpret)
    # A whole model must run under `use_backend`, pools included.
    if not image.size or (name != "auto" and not hasattr(choice.BACKENDS[name], "max_pool")):
        name = "xla"

    def why_not(module: Any, *where: Any) -> str | None:
        has_kernel = hasattr(module, "max_pool")
        return module.why_not_pool(sizes, *where) if has_kernel else "it has no pooling kernel"

    route = choice.route(
        "qmax_pool",
        f"{image.dtype}{list(image.shape)} -> {image.dtype}{list(sizes.out_shape)}",
        why_not,
        lambda module, *where: module.configure_pool(sizes, *where),
        image,
        name,
        interpret,
    )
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
    if any(max(a.before, a.after) >= a.taps or (a.out and not a.size) for a in geometry):
        raise ValueError(
            f"padding {padding} would leave windows of {tuple(window)} on {image.shape} with "
            "nothing to pool; pad by less than the window, and not an empty image"
        )
    return image, geometry


@functools.partial(jax.jit, static_argnums=(1, 2))
def _max_pool(x: jax.Array, geometry: Geometry, route: choice.Route) -> jax.Array:
    return choice.follow(route, lambda module, *how: module.max_pool(x, geometry, *how))


@functools.partial(jax.jit, static_argnums=1)
def _avg_pool(x: jax.Array, geometry: Geometry) -> jax.Array:
    sums = reduce_windows(x.astype(jnp.int32), 0, lax.add, geometry)
    counts = jnp.ones_like(sums)
    for dim, axis in enumerate(geometry, 1):
        start = lax.broadcasted_iota(jnp.int32, sums.shape, dim) * axis.stride - axis.before
        counts *= jnp.minimum(start + axis.taps, axis.size) - jnp.maximum(start, 0)
    return lax.div(sums + jnp.sign(sums) * (counts >> 1), counts).astype(x.dtype)
