"""Operators that move values without changing them."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jaxblock.tflite import kernels
from jaxblock.tflite.graph import BYTES, MAX_RANK, FileTensor, Operator
from jaxblock.tflite.kernels import Kernel, bind
from jaxblock.tflite.lowering import tables


def reshape(op: Operator, rounding: str) -> Kernel:
    x, given = op.input(), op.optional(1)
    if given is not None and len(given.shape) == 1 and given.dtype == "int32" and given.size:
        wanted = given.integers("shapes")
    else:
        wanted = tuple(np.asarray(op.option("NewShape", ()))[: MAX_RANK + 1].tolist())
        # Old converters wrote a scalar's shape as [0]; some write none at all.
        wanted = () if wanted == (0,) else wanted or op.output.shape
    known = math.prod(size for size in wanted if size != -1)
    sizes = tuple(x.size // max(known, 1) if size == -1 else size for size in wanted)
    if wanted.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != x.size:
        raise ValueError(f"it cannot reshape {x.shape} to {wanted}")
    return bind(kernels.reshape, shape=sizes)


def squeeze(op: Operator, rounding: str) -> Kernel:
    sizes = op.input().shape
    listed = np.asarray(op.option("SqueezeDims", ()))[: MAX_RANK + 1].tolist()
    ones = {axis for axis, size in enumerate(sizes) if size == 1}
    dropped = {normalize_axis_index(axis, len(sizes)) for axis in listed} or ones
    if not dropped <= ones:
        raise ValueError(f"it cannot squeeze the axes {listed} of {sizes}")
    return bind(kernels.reshape, shape=tuple(n for i, n in enumerate(sizes) if i not in dropped))


def expand_dims(op: Operator, rounding: str) -> Kernel:
    sizes, (axis,) = op.input().shape, op.input(1).integers("axes", 1)
    axis = normalize_axis_index(axis, len(sizes) + 1)
    return bind(kernels.reshape, shape=(*sizes[:axis], 1, *sizes[axis:]))


def transpose(op: Operator, rounding: str) -> Kernel:
    rank = len(op.input().shape)
    order = normalize_axis_tuple(op.input(1).integers("axes", rank), rank)
    places = tuple(place for place, axis in enumerate(order) if place != axis)
    return bind(kernels.transpose, axes=tuple(order[place] for place in places), places=places)


def pad(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    counts = op.input(1).integers("paddings", 2 * len(x.shape))
    if not all(0 <= count < 2**31 for count in counts):
        raise ValueError(f"its paddings must lie in [0, 2**31), but are {counts}")
    widths = tuple(zip(counts[::2], counts[1::2], strict=True))
    return bind(kernels.pad, widths=widths, value=y.zero_point if y.dtype in BYTES else 0)


def strided_slice(op: Operator, rounding: str) -> Kernel:
    """The masks spell out a NumPy index, whose rules TensorFlow follows."""
    sizes = op.input().shape
    begins = op.input(1).integers("bounds")
    ends, steps = (op.input(i).integers("bounds", len(begins)) for i in (2, 3))
    index: list[Any] = []
    for place, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        masks = ("Ellipsis", "NewAxis", "ShrinkAxis", "Begin", "End")
        on = {mask for mask in masks if op.option(f"{mask}Mask") >> place & 1}
        if "Ellipsis" in on or "NewAxis" in on:
            index.append(... if "Ellipsis" in on else None)
        elif "ShrinkAxis" in on:
            index.append(0 if "Begin" in on else begin)
        else:
            end += begin if op.option("Offset") else 0
            index.append(
                slice(None if "Begin" in on else begin, None if "End" in on else end, step)
            )
    index += [] if ... in index else [...]
    shape = np.broadcast_to(0, sizes)[tuple(index)].shape

    parts = [part for part in index if part is not None]
    at = parts.index(...)
    parts[at : at + 1] = [slice(None)] * (len(sizes) - len(parts) + 1)
    ranges = {}
    for axis, (size, part) in enumerate(zip(sizes, parts, strict=True)):
        taken = range(size)[part]
        taken = range(taken, taken + 1) if isinstance(taken, int) else taken
        if taken != range(size):
            ranges[axis] = (taken.start, taken.stop, taken.step)
    return bind(
        kernels.strided_slice, axes=tuple(ranges), ranges=tuple(ranges.values()), shape=shape
    )


def concatenate(op: Operator, rounding: str) -> Kernel:
    if op.option("FusedActivationFunction"):
        raise ValueError("it has a fused activation, which no runtime applies")
    y, parts = op.output, [op.input(i) for i in range(len(op.inputs))]
    axis = normalize_axis_index(op.option("Axis"), len(parts[0].shape))
    rescaled = [y.dtype in BYTES and _quantization(x) != _quantization(y) for x in parts]
    if y.dtype == "int8" and any(rescaled):
        raise ValueError("int8 inputs must have the scale and zero point of the output")
    return bind(kernels.concatenate, axes=(axis,)).with_arrays(
        tables=[
            tables.concatenation_table(x, y) if differs else None
            for x, differs in zip(parts, rescaled, strict=True)
        ]
    )


def pack(op: Operator, rounding: str) -> Kernel:
    axis = normalize_axis_index(op.option("Axis"), len(op.input().shape) + 1)
    return bind(kernels.stack, axes=(axis,))


def shape(op: Operator, rounding: str) -> Kernel:
    return bind(kernels.constant).with_arrays(value=np.array(op.input().shape, op.output.dtype))


def _quantization(x: FileTensor) -> tuple[list[float], int]:
    return x.scales[:2].tolist(), x.zero_point
