"""The one problem that every backend solves. A matmul is a convolution with no spatial axes."""

import dataclasses
import math
from typing import NamedTuple

import jax
import numpy as np

from jaxblock.backends.weights import PackedWeights
from jaxblock.quantization import OutputStage, checks
from jaxblock.quantization.addition import Addition
from pallas_kernels.geometry import Geometry, out_shape, tap_count


@dataclasses.dataclass(frozen=True)
class Sizes:
    """All that is static about a problem. For a matmul, the first three are M, K and N."""

    batch: int
    channels: int
    features: int
    groups: int = 1
    geometry: Geometry = ()
    has_w_zero_point: bool = False
    has_residual: bool = False

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.batch, *out_shape(self.geometry), self.features)

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels > 1

    @property
    def is_empty(self) -> bool:
        """Whether there is not one product to compute."""
        return 0 in (self.channels, *self.out_shape, *(axis.size for axis in self.geometry))


class Problem(NamedTuple):
    """`stage(sum(pad(x) * (w - w_zero_point)) + bias)`, in wrapping int32. None stands for zero.

    Attributes:
        x: int8, (batch, *image, channels).
        w: Weights in any layout, of which only the int8 values count.
        pad_value: An int32 scalar. What x's zero point adds to the sum is in `bias` already.
        w_zero_point: int32, () or (features,).
        bias: int32, (features,).
        stage: Fitted to the output, or None for int32.
        residual: An array like the result, and the sum to take of the two. Only a backend that
            sets `FUSES_RESIDUAL` is given one.
    """

    x: jax.Array
    w: PackedWeights
    pad_value: jax.Array | None
    w_zero_point: jax.Array | None
    bias: jax.Array | None
    stage: OutputStage | None
    residual: tuple[jax.Array, Addition] | None = None

    def plus_residual(self, y: jax.Array) -> jax.Array:
        """y with any residual added under XLA, for when a kernel has not done it."""
        if self.residual is None:
            return y
        b, add = self.residual
        return add(y, b)


def largest_sum(sizes: Sizes, bias: checks.Array | None) -> float:
    """A bound on the size of what the stage is given, whatever the operands and zero points."""
    if checks.is_traced(bias):
        return math.inf
    products = 2**16 * sizes.channels // sizes.groups * tap_count(sizes.geometry)
    return products + int(np.abs(np.asarray(0 if bias is None else bias, np.int64)).max(initial=0))


def is_per_row(parameter: jax.Array) -> bool:
    """Whether a fitted stage's parameter is (*rows, 1), and not () or (features,)."""
    return parameter.ndim > 1
