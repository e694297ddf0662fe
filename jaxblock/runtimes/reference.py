"""LiteRT's reference kernels: its BUILTIN_REF resolver. The other runtimes start from these."""

import math

import numpy as np

from jaxblock.graph import QUANTIZED, Node, Tensor
from jaxblock.graph import operations as ops
from jaxblock.runtimes import int16, plain, refusals
from jaxblock.runtimes.runtime import Runtime, is_overshifted


def _doubts(node: Node) -> str | None:
    """A factor of 1 or more starts as a left shift of an int32, in which the runtimes wrap."""
    x, y = node.inputs[0], node.outputs[0]
    factor: np.floating | np.ndarray
    most: int | np.ndarray
    match node.operation:
        case ops.Multiply() if not is_overshifted(node):
            other = node.inputs[1]
            factor, most = np.float64(x.scale) * other.scale / y.scale, _reach(x) * _reach(other)
        case ops.Add() | ops.Subtract():
            # Up to these ratios, the runtimes' vector and scalar shifts give the same.
            limit = 2**14 if y.dtype == "int16" else 2**23
            is_far = max(each.scale for each in node.inputs) / y.scale >= limit
            return "its scales make the runtime shift by a negative count" if is_far else None
        case ops.Gelu() if x.dtype == "int16":
            return "the C library decides the last place of its samples, so it may differ by 1"
        case ops.Prelu() if x.dtype == "int16":
            slopes = node.inputs[1]
            factor = np.float64(x.scale) / y.scale * np.array([1, slopes.scale])
            most = _reach(x) * np.array([1, _reach(slopes)])
        case ops.Weighted() if x.dtype == "int16":  # Its result passes through int32 too.
            factor = np.float64(x.scale) * node.inputs[1].scales / y.scale
            factor, most = np.maximum(factor, 1), _largest_sums(node) * np.minimum(factor, 1)
        case ops.Weighted():
            factor = np.float64(x.scale) * node.inputs[1].scales / y.scale
            most = _largest_sums(node) if factor.max() >= 1 else 0
        case ops.LeakyRelu(slope):
            factor, most = np.float64(x.scale) * max(1, abs(slope)) / y.scale, _reach(x)
        case ops.Mean():
            factor, most = np.float64(x.scale) / y.scale, 2 * _reach(x)
        case ops.Sum(axes):
            count = math.prod(x.shape[axis] for axis in axes)
            factor, most = np.float64(x.scale) / y.scale, count * _reach(x)
        case ops.BatchMatMul(transpose_a) if x.dtype == "int8":
            factor = np.float64(x.scale) * node.inputs[1].scale / y.scale
            most = x.shape[-1 - transpose_a] * _reach(x) * _reach(node.inputs[1])
        case ops.ComputedDense():
            w, *bias = node.inputs[1:]
            factor, most = (
                np.float64(x.scale) * w.scale / y.scale,
                w.shape[1] * _reach(x) * _reach(w),
            )
            most += sum(int(np.abs(np.int64(b.constant("biases"))).max()) for b in bias)
        case ops.Svdf() if node.inputs[1].dtype == "int8":
            return "only TFLite Micro runs an SVDF with an int8 memory. Its result is given"
        case ops.Exp() if (
            x.dtype == "int8"
        ):  # Its table is converted to int32 before it is clamped.
            factor, most = np.exp((x.limits[1] - x.zero_point) * x.scale) / y.scale, 1
            factor = np.minimum(factor / 2, 2.0**32)
        case ops.Quantize() | ops.Clamp() if (
            x.dtype in QUANTIZED and x.scales.size == y.scales.size
        ):
            factor, most = np.float64(x.scale) / y.scale, _reach(x)
        case _:
            return None
    if np.any((factor >= 1) & (np.ldexp(np.float64(most), np.frexp(factor)[1]) >= 2**31)):
        return "its scales let the runtime's int32 overflow, where jaxblock saturates"
    return None


def _plain_doubts(node: Node) -> str | None:
    match node.operation:
        case ops.Conv(depthwise=True) if plain.has_int8_weights(node):
            if node.inputs[1].scales.size < node.output.shape[-1]:
                return "LiteRT reads a scale for each channel, past the one that the weights have"
    return None


def _reach(x: Tensor) -> int:
    """The most steps that a value lies from the zero point."""
    return max(abs(limit - x.zero_point) for limit in x.limits)


def _largest_sums(node: Node) -> np.ndarray:
    x, w, *bias = node.inputs
    sizes = np.abs(w.constant("weights").astype(np.int16) - w.zero_point)
    sums = sizes.reshape(-1, w.shape[-1]).sum(0, np.int64) * _reach(x)
    return sums + sum(np.abs(b.constant("biases").ravel().astype(np.int64)) for b in bias)


REFERENCE = Runtime(
    name="reference",
    conv="double",
    depthwise_conv="double",
    transposed_conv="double",
    dense="float64",
    multiply="double",
    huge_product="overshifted",
    square=None,
    add="double",
    mean="double",
    softmax="double",
    log_softmax="double",
    sum="double",
    lone_product="single16",
    batch_matmul="double",
    bounds="away",
    quantize="away",
    dequantize=None,
    requantize="double",
    change_sign="double",
    curves="away",
    relu6="double",
    leaky_relu="double",
    bilinear_int8="fixed10",
    bilinear_uint8="float32",
    nearest_uint8="float32",
    hard_swish="double16",
    lstm="series",
    elu="away",
    rsqrt="double",
    floats="finite",
    roots="ieee",
    cast="nan_high",
    int16_softmax="samples",
    int16_curves="samples",
    int16_rsqrt="samples32",
    int16_weighted=int16.by_reference,
    doubts=_doubts,
    plain_doubts=_plain_doubts,
    refuses=refusals.by_kernels,
)
