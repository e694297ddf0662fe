"""Images to patch matrices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxblock.backends.xla import patches
from jaxblock.ops import operands
from jaxblock.quantization import checks
from pallas_kernels.geometry import Geometry, out_shape, tap_count


def im2col(
    x: operands.Operand,
    kernel_shape: operands.PerAxis,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
    dilation: operands.PerAxis = 1,
    groups: int = 1,
    pad_value: ArrayLike = 0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """The patch that a filter sees at each position: (N, *out, K), or (N, *out, groups, K)."""
    image = jnp.asarray(operands.image(x))
    operands.spatial_rank(image.shape)
    geometry = operands.geometry(image.shape, kernel_shape, strides, padding, dilation)
    groups = operands.group_count(groups, channels=image.shape[-1])
    if jnp.issubdtype(image.dtype, jnp.integer):
        pad_value = checks.zero_point("pad_value", pad_value, image.dtype)
    return _im2col(image, pad_value, geometry, groups, jnp.dtype(dtype or image.dtype))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _im2col(
    x: jax.Array, pad_value: jax.Array, geometry: Geometry, groups: int, dtype: np.dtype
) -> jax.Array:
    shape = (x.shape[0], *out_shape(geometry), tap_count(geometry) * x.shape[-1])
    if math.prod(shape):
        columns = patches.extract(patches.pad(x, geometry, pad_value).astype(dtype), geometry)
    else:
        columns = jnp.zeros(shape, dtype)
    return columns if groups == 1 else patches.by_group(columns, geometry, groups)
