"""Where the window of a convolution or a pool lands."""

from collections.abc import Sequence

from jaxblock.ops import operands
from jaxblock.tflite.graph import Operator, checked_shape
from pallas_kernels.geometry import Geometry


def geometry(
    op: Operator, shape: Sequence[int], taps: Sequence[int], dilation: operands.PerAxis = 1
) -> Geometry:
    """On an image of `shape`, with the operator's strides and padding."""
    axes = operands.geometry(shape, taps, op.strides, op.padding, dilation)
    checked_shape("the padded image", (shape[0], *(axis.padded for axis in axes), shape[3]))
    return axes
