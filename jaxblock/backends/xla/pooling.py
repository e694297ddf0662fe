"""Pooling as a windowed reduction."""

from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from jaxblock.backends.problem import Sizes
from jaxblock.backends.target import Target
from pallas_kernels.geometry import Geometry, kernel_shape


def why_not_pool(sizes: Sizes, target: Target, interpret: bool) -> None:
    return None


def configure_pool(sizes: Sizes, target: Target, interpret: bool) -> None:
    return None


def max_pool(x: jax.Array, geometry: Geometry, config: None, interpret: bool) -> jax.Array:
    return reduce_windows(x, np.iinfo(x.dtype).min, lax.max, geometry)


def reduce_windows(x: jax.Array, start: int, combine: Callable, geometry: Geometry) -> jax.Array:
    """Combines the pixels of each window, channel by channel. Padding holds `start`."""
    return lax.reduce_window(
        x,
        x.dtype.type(start),
        combine,
        (1, *kernel_shape(geometry), 1),
        (1, *(axis.stride for axis in geometry), 1),
        ((0, 0), *((axis.before, axis.after) for axis in geometry), (0, 0)),
        window_dilation=(1, *(axis.dilation for axis in geometry), 1),
    )
