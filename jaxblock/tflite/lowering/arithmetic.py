"""Operators that combine values, or cross between floats and integers."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jaxblock.quantization import FixedPoint, quantize_multiplier
from jaxblock.quantization.stages import MAX_SHIFT
from jaxblock.tflite import kernels
from jaxblock.tflite.graph import Operator
from jaxblock.tflite.kernels import Kernel, bind
from jaxblock.tflite.lowering import tables, windows
from jaxblock.tflite.lowering.activations import fused_bounds, fused_stage


def add(op: Operator, rounding: str) -> Kernel:
    a, b, y = op.input(0), op.input(1), op.output
    return bind(
        kernels.add,
        a_scale=float(a.scale),
        b_scale=float(b.scale),
        y_scale=float(y.scale),
        a_zero_point=a.zero_point,
        b_zero_point=b.zero_point,
        y_zero_point=y.zero_point,
        bounds=fused_bounds(op, rounding),
        rounding=rounding,
        subtract=op.kind == "SUB",
    )


def multiply(op: Operator, rounding: str) -> Kernel:
    a, b = op.input(0), op.input(1)
    kernel = bind(kernels.multiply, a_zero_point=a.zero_point, b_zero_point=b.zero_point)
    return kernel.with_arrays(stage=fused_stage(op, a.scale, b.scale, rounding))


def pool(op: Operator, rounding: str) -> Kernel:
    window = op.option("FilterHeight"), op.option("FilterWidth")
    windows.geometry(op, op.input(rank=4).shape, window)
    return bind(
        kernels.pool,
        average=op.kind == "AVERAGE_POOL_2D",
        window_shape=window,
        strides=op.strides,
        padding=op.padding,
        bounds=fused_bounds(op, rounding),
    )


def mean(op: Operator, rounding: str) -> Kernel:
    x, y, axes = op.input(), op.output, _axes(op)
    settings = {"axes": axes, "keepdims": bool(op.option("KeepDims"))}
    if not (count := math.prod(x.shape[axis] for axis in axes)):
        raise ValueError(f"{x} of shape {x.shape} has nothing to average")
    if rounding == "float32":
        scale = x.scale / y.scale * (1 / np.float32(count))
        offset = y.zero_point - np.float32(count * x.zero_point) * scale
        return bind(kernels.mean_in_float32, **settings).with_arrays(scale=scale, offset=offset)

    # The division is folded into the multiplier, and truncates it.
    multiplier, shift = map(int, quantize_multiplier(np.float64(x.scale) / y.scale))
    extra = min(count.bit_length() - 1, MAX_SHIFT - shift)
    stage = FixedPoint((multiplier << extra) // count, shift + extra, y.zero_point, dtype=y.dtype)
    bias = np.int64(-count * x.zero_point).astype(np.int32)
    return bind(kernels.mean, **settings).with_arrays(bias=bias, stage=stage)


def softmax(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    if (y.scale, y.zero_point) != (1 / 256, y.limits[0]):
        raise ValueError(
            f"its output must have the scale 1/256 and the zero point {y.limits[0]}, but has "
            f"{y.scale} and {y.zero_point}"
        )
    return bind(
        kernels.softmax,
        axes=(normalize_axis_index(-1, len(x.shape)),),
        scale=float(x.scale),
        beta=op.option("Beta"),
        rounding=rounding,
    )


def arg_max(op: Operator, rounding: str) -> Kernel:
    return bind(kernels.arg_max, axes=_axes(op, count=1), dtype=op.output.dtype)


def quantize(op: Operator, rounding: str) -> Kernel:
    if op.input().dtype != "float32":
        return tables.requantize(op, rounding)
    y = op.output
    # XNNPACK multiplies by the reciprocal where the others divide.
    factor, scale = (1 / y.scale, 1) if rounding == "even" else (1, y.scale)
    return bind(
        kernels.quantize,
        factor=float(factor),
        scale=float(scale),
        zero_point=y.zero_point,
        dtype=y.dtype,
        rounding=rounding,
    )


def dequantize(op: Operator, rounding: str) -> Kernel:
    x = op.input()
    return bind(kernels.dequantize, scale=float(x.scale), zero_point=x.zero_point)


def _axes(op: Operator, count: int | None = None) -> tuple[int, ...]:
    rank = len(op.input().shape)
    listed = op.input(1).integers("axes", count)
    return tuple(sorted({normalize_axis_index(axis, rank) for axis in listed}))
