"""Operators with weights."""

import math
from typing import Any

import jax
import numpy as np

from jaxblock.tflite import kernels
from jaxblock.tflite.graph import FileTensor, Operator, checked_shape
from jaxblock.tflite.kernels import Kernel, bind
from jaxblock.tflite.lowering import windows
from jaxblock.tflite.lowering.activations import fused_stage
from pallas_kernels.geometry import out_shape

# Splitting a filter into phases pads it to a whole stride, so a stride costs memory.
_MAX_STRIDE_PER_TAP = 8


def conv(op: Operator, rounding: str) -> Kernel:
    x, w = op.input(0, rank=4), op.input(1, rank=4)
    weights = w.constant("weights").transpose(1, 2, 3, 0)
    return _convolution(op, rounding, weights, x.shape[3] // w.shape[3], feature_axis=0)


def depthwise_conv(op: Operator, rounding: str) -> Kernel:
    # The depth multiplier among the options is often wrong, so the shapes decide.
    x, w = op.input(0, rank=4), op.input(1, rank=4)
    weights = w.constant("weights").transpose(1, 2, 0, 3)
    return _convolution(op, rounding, weights, x.shape[3], feature_axis=3)


def fully_connected(op: Operator, rounding: str) -> Kernel:
    x, w = op.input(0), op.input(1, rank=2)
    weights, depth = w.constant("weights").T, w.shape[1]
    if op.option("WeightsFormat"):
        raise ValueError("shuffled weights are not supported")
    keep = op.option("KeepNumDims")
    if x.shape[-1:] != (depth,) if keep else x.size % depth:
        raise ValueError(f"an input of shape {x.shape} does not fit weights of shape {w.shape}")
    rows = x.shape[:-1] if keep else (x.size // depth,)
    kernel = bind(kernels.dense, shape=(*rows, w.shape[0]), **_zero_points(op, x))
    return kernel.with_arrays(weights=weights, **_ending(op, x, op.optional(2), 0, rounding))


def transpose_conv(op: Operator, rounding: str) -> Kernel:
    x, w = op.input(2, rank=4), op.input(1, rank=4)
    shape = checked_shape("its output", op.input(0).integers("output sizes", 4))
    filters, taps = w.constant("weights").transpose(1, 2, 3, 0), w.shape[1:3]
    if (x.shape[0], x.shape[3], w.shape[0]) != (shape[0], w.shape[3], shape[3]) or 0 in shape:
        raise ValueError(f"{x.shape} and weights {w.shape} cannot give the shape {shape}")
    # The operator is the gradient of this convolution of its output.
    forward = windows.geometry(op, shape, taps)
    if any(axis.stride > _MAX_STRIDE_PER_TAP * axis.taps for axis in forward):
        raise ValueError(f"strides {op.strides} are too large for a filter of {taps}")

    weights = split_phases(filters, op.strides, w.zero_point)
    padding = tuple(
        (count - 1, max(0, -(-(axis.before + axis.size) // axis.stride) - size))
        for axis, count, size in zip(forward, weights.shape, x.shape[1:3], strict=False)
    )
    kernel = bind(
        kernels.convolve_transposed,
        shape=shape,
        phases=op.strides,
        start=tuple(axis.before for axis in forward),
        taps=taps,
        padding=padding,
        **_zero_points(op, x),
    )
    ending = jax.tree.map(
        lambda p: np.tile(p, math.prod(op.strides)) if p.ndim else p,
        _ending(op, x, op.optional(3), 0, rounding),
    )
    return kernel.with_arrays(weights=weights, **ending)


def split_phases(w: np.ndarray, strides: tuple[int, int], zero_point: int) -> np.ndarray:
    """A transposed convolution's (H, W, C, O) filter as a plain one with strides * O outputs."""
    missing = [(0, -taps % stride) for taps, stride in zip(w.shape, strides, strict=False)]
    w = np.pad(w, [*missing, (0, 0), (0, 0)], constant_values=zero_point)
    height, width, channels, features = w.shape
    w = w.reshape(height // strides[0], strides[0], -1, strides[1], channels, features)
    w = w[::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
    return w.reshape(height // strides[0], width // strides[1], channels, -1)


def join_phases(w: np.ndarray, strides: tuple[int, int], taps: tuple[int, int]) -> np.ndarray:
    """Undoes `split_phases`."""
    height, width, channels, _ = w.shape
    w = w.reshape(height, width, channels, *strides, -1)[::-1, ::-1].transpose(0, 3, 1, 4, 2, 5)
    return w.reshape(height * strides[0], width * strides[1], channels, -1)[: taps[0], : taps[1]]


def _convolution(
    op: Operator, rounding: str, weights: np.ndarray, groups: int, feature_axis: int
) -> Kernel:
    x, (*taps, depth, features) = op.input(0), weights.shape
    if not groups or depth * groups != x.shape[3] or features % groups:
        raise ValueError(f"{x.shape[3]} channels do not fit weights of shape {op.input(1).shape}")
    dilation = op.option("DilationHFactor", 1), op.option("DilationWFactor", 1)
    kernel = bind(
        kernels.convolve,
        shape=(x.shape[0], *out_shape(windows.geometry(op, x.shape, taps, dilation)), features),
        strides=op.strides,
        padding=op.padding,
        dilation=dilation,
        groups=groups,
        **_zero_points(op, x),
    )
    ending = _ending(op, x, op.optional(2), feature_axis, rounding)
    return kernel.with_arrays(weights=weights, **ending)


def _zero_points(op: Operator, x: FileTensor) -> dict[str, int]:
    w = op.input(1)
    if w.dtype == "int8" and w.zero_point and (op.kind != "FULLY_CONNECTED" or w.scales.size > 1):
        raise ValueError(f"int8 weights must have the zero point 0, but {w} has {w.zero_point}")
    return {"x_zero_point": x.zero_point, "w_zero_point": w.zero_point}


def _ending(
    op: Operator, x: FileTensor, bias: FileTensor | None, feature_axis: int, rounding: str
) -> dict[str, Any]:
    """The bias and the stage. The bias's own quantization is not read: the runtimes ignore it."""
    w = op.input(1)
    features = w.shape[feature_axis]
    if w.scales.size != 1 and (w.scales.size, w.axis) != (features, feature_axis):
        raise ValueError(
            f"{w} must have one scale, or {features} along axis {feature_axis}, but has "
            f"{w.scales.size} along axis {w.axis}"
        )
    if bias is not None and (bias.dtype, bias.size) != ("int32", features):
        raise ValueError(
            f"its bias must be int32[{features}], but {bias} is {bias.dtype}{list(bias.shape)}"
        )
    return {
        "bias": np.zeros(features, np.int32) if bias is None else bias.constant("biases").ravel(),
        "stage": fused_stage(op, x.scale, w.scales.squeeze(), rounding),
    }
