"""LiteRT's own optimized kernels on x86-64 with AVX2, which run whatever XNNPACK declines."""

import dataclasses

from jaxblock.graph import BYTES, Node
from jaxblock.graph import operations as ops
from jaxblock.runtimes import int16
from jaxblock.runtimes.reference import REFERENCE
from jaxblock.runtimes.runtime import Declined, Tail, is_overshifted

_NOT_MODELLED = "LiteRT's own kernel runs it, and may differ by 1"
_OVERFLOWS = "its scales make LiteRT's own kernel overflow. The reference's result is given"


def _declines(node: Node) -> Declined | None:
    """Some cases have no optimized kernel, and some have one whose arithmetic is not known here."""
    x = node.inputs[0]
    match node.operation:
        case ops.Conv(depthwise=False, groups=groups) if groups > 1:
            return Declined(REFERENCE)
        case ops.Conv(depthwise=True) if x.dtype == "uint8":
            return Declined(REFERENCE)
        case ops.Multiply() if is_overshifted(node) and not _is_shifted_out(node):
            return Declined(REFERENCE, _OVERFLOWS)
        case ops.Mean() if not _is_global_mean(node):
            return Declined(REFERENCE)
        case ops.ResizeBilinear() if x.dtype == "uint8":
            return Declined(REFERENCE, _NOT_MODELLED)
        case ops.Weighted() if (tail := _tail(node)) and not tail.start:
            return Declined(REFERENCE)
    return None


def _is_shifted_out(node: Node) -> bool:
    """Whether all of a product goes through vector shifts of 32 to 127 bits, which give zero."""
    (a, b), y = node.inputs, node.output
    factor = float(a.scale) * float(b.scale) / float(y.scale)
    return a.shape == b.shape and not y.size % 16 and 2**31 <= factor < 2**126


def _is_global_mean(node: Node) -> bool:
    x = node.inputs[0]
    return node.operation == ops.Mean((1, 2), True) and len(x.shape) == 4 and x.dtype in BYTES


def _doubts(node: Node) -> str | None:
    if isinstance(node.operation, ops.LogSoftmax):
        return "LiteRT's own kernel takes a logarithm from the C library, and may differ by 1"
    return REFERENCE.doubts(node)


def _tail(node: Node) -> Tail | None:
    """What is left over once these kernels have filled their last whole vector."""
    y = node.outputs[0]
    match node.operation:
        case ops.Quantize() if node.inputs[0].dtype == "float32":
            of_channels, size, lanes = False, y.size, 8
        case ops.Mean():
            of_channels, size, lanes = True, y.shape[-1], 16
        case ops.TransposedConv() if y.dtype == "int16" and int16.has_narrow_sums(node):
            of_channels, size, lanes = True, y.shape[-1], 8
        case ops.Weighted() | ops.Quantize() if int16.is_used(node):
            return None
        case ops.TransposedConv() if y.dtype == "uint8":
            of_channels, size, lanes = False, y.size, 16
        case ops.TransposedConv() | ops.Conv(depthwise=True):
            of_channels, size, lanes = True, y.shape[-1], 8
        case ops.Quantize():
            of_channels, size, lanes = False, y.size, 16
        case ops.Dequantize():
            of_channels, size, lanes = False, y.size, 8
        case _:
            return None
    return Tail(size - size % lanes, of_channels) if size % lanes else None


BUILTIN = dataclasses.replace(
    REFERENCE,
    name="builtin",
    conv="double_up",
    depthwise_conv="double_up",
    transposed_conv="double_up",
    dense="double_up",
    huge_product="shifted_out",
    mean="offset",
    softmax="float32",
    quantize="even",
    log_softmax="float32",
    sum="away",
    lone_product=None,
    dequantize="float32",
    requantize="double_up",
    change_sign="double_up",
    nearest_uint8="fixed16",
    int16_curves="series",
    int16_weighted=int16.by_builtin,
    declines=_declines,
    doubts=_doubts,
    tail=_tail,
)
