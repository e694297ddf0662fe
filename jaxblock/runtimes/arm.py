"""LiteRT's default on 64-bit Arm: XNNPACK, over LiteRT's own kernels for NEON."""

import dataclasses
import functools
import math

from jaxblock.graph import BYTES, Node
from jaxblock.graph import operations as ops
from jaxblock.runtimes import int16, xnnpack
from jaxblock.runtimes.builtin import BUILTIN
from jaxblock.runtimes.reference import REFERENCE
from jaxblock.runtimes.runtime import Declined, Tail, is_overshifted

_HARD_SWISH_LANES = 32
# With more, XNNPACK runs a depthwise convolution as a grouped one.
_MOST_DEPTHWISE_TAPS = 25
_UNKNOWN = "the rounding of LiteRT's own kernel for Arm is not known, so it may differ by 1"
_NORMS = "LiteRT's layer norms for Arm round otherwise, and can overflow. x86-64's result is given"


def _builtin_declines(node: Node) -> Declined | None:
    x, y = node.inputs[0], node.outputs[0]
    match node.operation:
        case ops.Conv(depthwise=False, groups=groups) if groups > 1:
            return Declined(REFERENCE)
        case ops.Conv(depthwise=False) | ops.Dense() | ops.ComputedDense() if x.dtype in BYTES:
            # A product with one row has a kernel of its own, which rounds as x86's do.
            return Declined(BUILTIN) if math.prod(y.shape[:-1]) == 1 else None
        case ops.TransposedConv() | ops.Quantize() if not int16.is_used(node):
            return Declined(BUILTIN)
        case ops.Weighted() if x.dtype in BYTES or int16.by_builtin(node) == "double_up":
            return Declined(BUILTIN, _UNKNOWN)
        case ops.Binary() if is_overshifted(node):
            return Declined(BUILTIN, _UNKNOWN if isinstance(node.operation, ops.Subtract) else None)
        case ops.Lstm(parts=parts) if "norm" in dict(parts):
            return Declined(BUILTIN, _NORMS)
        case ops.Lstm(parts=parts) if "projection" in dict(parts):
            return Declined(BUILTIN, _UNKNOWN)
        case ops.Exp() | ops.Log() | ops.Rsqrt() if x.dtype == "int16":
            return Declined(BUILTIN, _UNKNOWN)
        case _ if int16.is_used(node) or x.dtype == "float16" or x.scales.size > 1:
            return Declined(BUILTIN)
        case ops.Mean() | ops.Sum() | ops.ResizeBilinear() | ops.Dequantize():
            return Declined(BUILTIN, _UNKNOWN)
    return None


def _builtin_tail(node: Node) -> Tail | None:
    size = node.outputs[0].size
    is_ragged = isinstance(node.operation, ops.HardSwish) and size % _HARD_SWISH_LANES
    return Tail(size - size % _HARD_SWISH_LANES, of_channels=False) if is_ragged else None


_BUILTIN = dataclasses.replace(
    BUILTIN,
    name="builtin-arm",
    conv="single",
    dense="single",
    softmax="table16",
    hard_swish="floor16",
    declines=_builtin_declines,
    tail=_builtin_tail,
)


def _unsigned(node: Node) -> str:
    return "single32"


def _unsigned_on_a53(node: Node) -> str:
    """Its kernels for one filter a channel are those of the other cores."""
    op, shape = node.operation, node.inputs[1].shape
    is_by_channel = isinstance(op, ops.Conv) and shape[2:] == (1, op.groups)
    return (
        "single32" if is_by_channel and math.prod(shape[:2]) <= _MOST_DEPTHWISE_TAPS else "narrow16"
    )


XNNPACK_ARM = dataclasses.replace(
    xnnpack.XNNPACK,
    name="xnnpack-arm",
    multiply="single32",
    mean="fused",
    sum="fused",
    uint8_weighted=_unsigned,
    declines=functools.partial(xnnpack.declines, to=_BUILTIN),
)
XNNPACK_A53 = dataclasses.replace(XNNPACK_ARM, name="xnnpack-a53", uint8_weighted=_unsigned_on_a53)
