"""The adapter to the im2col kernel."""

import math

import jax
import numpy as np

from jaxblock.backends import adapters
from jaxblock.backends.mosaic_gpu import device
from jaxblock.backends.target import Target
from pallas_kernels.patches import Im2colProblem, Patches

_MOVABLE = ("int8", "uint8", "int16", "int32", "float16", "bfloat16", "float32")


def why_not_im2col(
    patches: Patches, dtype: np.dtype, target: Target, interpret: bool
) -> str | None:
    if reason := device.why_not(target, interpret):
        return reason
    if dtype.name not in _MOVABLE:
        return f"it moves {', '.join(_MOVABLE)}, not {dtype}"
    pixels = patches.batch * math.prod(axis.padded for axis in patches.geometry)
    if max(pixels, patches.columns) >= 2**31:
        return "it counts pixels and columns in 31 bits; take a window"
    return None


def im2col(
    x: jax.Array, pad_value: jax.Array, patches: Patches, problem: Im2colProblem, interpret: bool
) -> jax.Array:
    from pallas_kernels.gpu.im2col import im2col as kernel

    return adapters.varying_like((x, pad_value), kernel(x, pad_value, patches, problem, interpret))
