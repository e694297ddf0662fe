"""Padding with a zero point, for kernels whose copies can only fill with zeros.

An output whose taps fall outside the image lacks `pad_value * sum(weights of those taps)`. Along
each axis, all outputs of the interior miss no tap, so they form one *class*, and every other output
is a class of its own. A small table then holds the bias of each combination of classes.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.geometry import Axis, Geometry


def corrections(geometry: Geometry, tap_sums: jax.Array, pad_value: jax.Array) -> jax.Array:
    """(classes, features): what zeros in place of `pad_value` leave out of each class's sums.

    `tap_sums` is (taps, features), the int32 sums of the weights over channels.
    """
    inside = functools.reduce(np.kron, map(_taps_inside, geometry))
    missed = jnp.where(inside[:, :, None], 0, tap_sums[None])
    return pad_value * missed.sum(axis=1, dtype=jnp.int32)


def class_of(geometry: Geometry, position: Sequence[jax.Array]) -> jax.Array:
    """The row of `corrections` for each output position. One past the end gets the last's."""
    index = jnp.zeros_like(position[0])
    for axis, at in zip(geometry, position, strict=True):
        at = jnp.minimum(at, axis.out - 1)
        merged = jnp.clip(at - axis.interior.start, 0, _merged(axis))
        index = index * (axis.out - _merged(axis)) + at - merged
    return index


def _merged(axis: Axis) -> int:
    """How many outputs share the class of the one before them."""
    return max(0, len(axis.interior) - 1)


def _taps_inside(axis: Axis) -> np.ndarray:
    """(classes, taps): whether each tap reads the image."""
    outputs = np.delete(np.arange(axis.out), axis.interior[1:])
    pixels = outputs[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - axis.before
    return (pixels >= 0) & (pixels < axis.size)
