"""Operations that combine the values along some axes of one tensor."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.lib.array_utils import normalize_axis_index

from jaxblock.graph import QUANTIZED, Node
from jaxblock.graph import operations as ops
from jaxblock.graph.operations import Padding, Pair
from jaxblock.model.lowering.activations import quantized_range, round_ties_away
from jaxblock.model.program import Ints, Step, behind_runs, frozen
from jaxblock.ops import operands
from jaxblock.ops.pooling import average_pool, qmax_pool, sum_pixels
from jaxblock.ops.softmax import qsoftmax
from jaxblock.quantization import FixedPoint, OutputStage, checks, floats, quantize_multiplier, wide
from jaxblock.quantization.stages import MAX_SHIFT
from jaxblock.runtimes import Rule
from pallas_kernels.geometry import Geometry

_REDUCERS: dict[type[ops.Reduction], Any] = {
    ops.Mean: jnp.mean,
    ops.Sum: jnp.sum,
    ops.ReduceProduct: jnp.prod,
    ops.ReduceMax: jnp.max,
    ops.ReduceMin: jnp.min,
}


@frozen()
class Pool(Step):
    window: Pair
    strides: Pair
    padding: Padding
    bounds: Pair

    def geometry(self, shape: Ints) -> Geometry:
        return operands.geometry(shape, self.window, self.strides, self.padding, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.pool(
            lax.collapse(x, 0, 2), self.window, strides=self.strides, padding=self.padding
        )
        if self.bounds != (np.iinfo(y.dtype).min, np.iinfo(y.dtype).max):
            y = jnp.clip(y, *self.bounds)
        return y.reshape(*x.shape[:2], *y.shape[1:])

    def pool(self, *args: Any, **geometry: Any) -> jax.Array:
        raise NotImplementedError


@frozen()
class MaxPool(Pool):
    def pool(self, *args: Any, **geometry: Any) -> jax.Array:
        return qmax_pool(*args, **geometry)


@frozen()
class AveragePool(Pool):
    """`ties_up` makes int8 round as uint8 would, whose averages are never negative."""

    ties_up: bool = False

    def pool(self, *args: Any, **geometry: Any) -> jax.Array:
        return average_pool(*args, ties_up=self.ties_up, **geometry)


@frozen()
class Summation(Step):
    """A step that starts from the int32 sums along some axes."""

    axes: Ints
    keep_dims: bool

    @property
    def mixes(self) -> Ints:
        return self.axes

    def sums(self, x: jax.Array, zero_point: int) -> jax.Array:
        """The sums of `x - zero_point`, which wrap."""
        axes = behind_runs(self.axes)
        count = math.prod(x.shape[axis] for axis in axes)
        if x.dtype.itemsize == 1 and axes and axes == tuple(range(axes[0], axes[-1] + 1)):
            images, channels = math.prod(x.shape[: axes[0]]), math.prod(x.shape[axes[-1] + 1 :])
            total = sum_pixels(x.reshape(images, count, channels))
        else:
            total = jnp.sum(x, axes, dtype=jnp.int32)
        total = total.reshape(ops.reduced(x.shape, axes, self.keep_dims))
        return total - np.int64(count * zero_point).astype(np.int32)


@frozen("stage")
class Mean(Summation):
    zero_point: int
    stage: OutputStage

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.stage(self.sums(x, self.zero_point))


@frozen("scale", "offset")
class MeanInFloat32(Summation):
    """`sum(x + lift) * scale + offset - lift`. A lift of 128 makes int8 act as uint8 would."""

    scale: Any
    offset: Any
    lift: int = 0

    def __call__(self, x: jax.Array) -> jax.Array:
        total, limits = self.sums(x, -self.lift).astype(jnp.float32), np.iinfo(x.dtype)
        rounded = floats.round_ties_even(floats.multiply_then_add(total, self.scale, self.offset))
        return jnp.clip(rounded - self.lift, limits.min, limits.max).astype(x.dtype)


@frozen("stages")
class MeanWithOffset(Step):
    """`stage(sum(x)) + offset` over an image. From channel `start` on, the second stage is used."""

    stages: tuple[OutputStage, OutputStage]
    start: int
    offset: int

    @property
    def mixes(self) -> Ints:
        return (1, 2, 3)

    def __call__(self, x: jax.Array) -> jax.Array:
        parts, limits = (
            jnp.split(Summation((1, 2), True).sums(x, 0), [self.start], -1),
            np.iinfo(x.dtype),
        )
        y = jnp.concatenate([f(part) for f, part in zip(self.stages, parts, strict=True)], -1)
        return jnp.clip(y + self.offset, limits.min, limits.max).astype(x.dtype)


@frozen("scale", "offset")
class SumInFloat32(Summation):
    """`round(sum(x) * scale + offset) + zero_point`, with ties away from zero."""

    scale: Any
    offset: Any
    zero_point: int

    def __call__(self, x: jax.Array) -> jax.Array:
        total, limits = self.sums(x, 0).astype(jnp.float32), np.iinfo(x.dtype)
        rounded = floats.round_ties_away(floats.multiply_then_add(total, self.scale, self.offset))
        return jnp.clip(rounded + self.zero_point, limits.min, limits.max).astype(x.dtype)


@frozen()
class Reduce(Step):
    """Of the stored values. Integers wrap."""

    operation: ops.Reduction

    @property
    def mixes(self) -> Ints:
        return self.operation.axes

    def __call__(self, x: jax.Array) -> jax.Array:
        op = self.operation
        return _REDUCERS[type(op)](x, behind_runs(op.axes), keepdims=op.keep_dims).astype(x.dtype)


@frozen("multiplier", "shift")
class ScaledProduct(Reduce):
    """The running product is scaled after each factor, so their order matters. It wraps."""

    multiplier: Any
    shift: Any
    zero_points: Pair

    def __call__(self, x: jax.Array) -> jax.Array:
        def times(product: jax.Array, factor: jax.Array) -> tuple[jax.Array, None]:
            fine = wide.multiply(wide.multiply(wide.widened(product), factor), short)
            return wide.word_from(fine, bits) + (wide.word_from(fine, bits - 1) & 1), None

        short, bits = wide.shortened(self.multiplier, self.shift)
        axes, limits = behind_runs(self.operation.axes), np.iinfo(x.dtype)
        shape = ops.reduced(x.shape, axes, self.operation.keep_dims)
        steps = jnp.moveaxis(x.astype(jnp.int32) - self.zero_points[0], axes, range(len(axes)))
        steps = steps.reshape(math.prod(steps.shape[: len(axes)]), *shape)
        product, _ = lax.scan(
            times, steps[0], jnp.concatenate([steps[1:], jnp.ones_like(steps[:1])])
        )
        return jnp.clip(product + self.zero_points[1], limits.min, limits.max).astype(x.dtype)


@frozen()
class Softmax(Step):
    axis: int
    scale: float
    beta: float
    rounding: str
    y_scale: float = 1 / 256

    @property
    def mixes(self) -> Ints:
        return (self.axis,)

    def __call__(self, x: jax.Array) -> jax.Array:
        return qsoftmax(
            x,
            self.scale,
            beta=self.beta,
            axis=self.axis + 1,
            rounding=self.rounding,
            y_scale=self.y_scale,
        )


@frozen()
class ArgMax(Step):
    """Or the index of the least value."""

    axis: int
    dtype: str
    least: bool = False

    @property
    def mixes(self) -> Ints:
        return (self.axis,)

    def __call__(self, x: jax.Array) -> jax.Array:
        find = lax.argmin if self.least else lax.argmax
        return find(x, self.axis + 1, jax.dtypes.canonicalize_dtype(self.dtype))


@frozen()
class TopK(Step):
    count: int
    axis: int
    dtype: str

    @property
    def mixes(self) -> Ints:
        return (self.axis,)

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        # XLA would put -0.0 behind 0.0.
        key = jnp.where(x == 0, 0, x) if x.dtype == np.float32 else x
        indices = lax.top_k(key, self.count)[1]
        return jnp.take_along_axis(x, indices, -1), indices.astype(self.dtype)


@frozen()
class CumulativeSum(Step):
    operation: ops.CumulativeSum

    @property
    def mixes(self) -> Ints:
        return (self.operation.axis,)

    def __call__(self, x: jax.Array) -> jax.Array:
        op, edges = self.operation, [(0, 0, 0)] * x.ndim
        if op.exclusive and x.size:
            edges[op.axis + 1] = (-1, 1, 0) if op.reverse else (1, -1, 0)
        return lax.cumsum(lax.pad(x, x.dtype.type(0), edges), op.axis + 1, op.reverse)


def pool(op: ops.Pool, node: Node, rule: Rule) -> Step:
    step = AveragePool if isinstance(op, ops.AveragePool) else MaxPool
    bounds = quantized_range(node.output, op.activation, rule.bounds)
    return step(op.window, op.strides, op.padding, bounds)


def mean(op: ops.Mean, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    count = math.prod(x.shape[axis] for axis in op.axes)
    if rule.rounding == "float32":
        scale = x.scale / y.scale * (1 / np.float32(count))
        offset = y.zero_point - np.float32(count * x.zero_point) * scale
        return MeanInFloat32(op.axes, op.keep_dims, scale, offset)

    if rule.rounding == "offset":
        factor = quantize_multiplier(x.scale / (np.float32(count) * y.scale))
        head, tail = (
            FixedPoint(*factor, dtype=np.int32, rounding=r) for r in ("double_up", "double")
        )
        whole = y.zero_point - round_ties_away(np.float32(x.zero_point) * x.scale / y.scale)
        start = rule.tail.start if rule.tail else y.shape[-1]
        return MeanWithOffset((head, tail), start, int(whole.clip(-(2**30), 2**30)))

    # The division is folded into the multiplier, and truncates it.
    multiplier, shift = map(int, quantize_multiplier(np.float64(x.scale) / y.scale))
    extra = min(count.bit_length() - 1, MAX_SHIFT - shift)
    stage = FixedPoint((multiplier << extra) // count, shift + extra, y.zero_point, dtype=y.dtype)
    return Mean(op.axes, op.keep_dims, x.zero_point, stage)


def total(op: ops.Sum, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    count, scale = math.prod(x.shape[axis] for axis in op.axes), x.scale / y.scale
    if rule.rounding == "float32":
        offset = y.zero_point - np.float32(count * x.zero_point) * scale
        return MeanInFloat32(op.axes, op.keep_dims, scale, offset)
    if rule.rounding == "away":
        offset = np.float32(-x.zero_point) * scale * np.float32(count)
        return SumInFloat32(op.axes, op.keep_dims, scale, offset, y.zero_point)
    factor = quantize_multiplier(np.float64(x.scale) / y.scale)
    stage = FixedPoint(*factor, y.zero_point, dtype=y.dtype)
    return Mean(op.axes, op.keep_dims, x.zero_point, stage)


def reduce(op: ops.Reduction, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    if y.dtype in QUANTIZED and not x.is_quantized_like(y):
        raise ValueError("its input must have the scale and zero point of its output")
    return Reduce(op)


def product(op: ops.ReduceProduct, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    if rule.rounding is None:
        return Reduce(op)
    count = math.prod(x.shape[axis] for axis in op.axes)
    factor = quantize_multiplier(float(x.scale) / float(y.scale) ** (1 / count))
    wide.check_shift(factor[1])
    return ScaledProduct(op, *factor, (x.zero_point, y.zero_point))


def softmax(op: ops.Softmax, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    if y.dtype == "int8" and (abs(y.scale * 256 - 1) > 0.001 or y.zero_point != -128):
        raise ValueError(
            "its int8 output must have a scale within 0.1% of 1/256 and the zero point -128, but "
            f"has {y.scale!s} and {y.zero_point}"
        )
    axis, beta = normalize_axis_index(-1, len(x.shape)), float(checks.one_scale("beta", op.beta))
    # No runtime reads the output's zero point, and the fixed-point kernels do not read its scale.
    y_scale = float(y.scale) if rule.rounding == "float32" else 1 / 256
    return Softmax(axis, float(x.scale), beta, str(rule.rounding), y_scale)


def arg_max(op: ops.ArgExtreme, node: Node, rule: Rule) -> Step:
    return ArgMax(op.axis, node.output.dtype, isinstance(op, ops.ArgMin))


def top_k(op: ops.TopK, node: Node, rule: Rule) -> Step:
    (x,), (values, indices) = node.inputs, node.outputs
    if values.dtype != x.dtype or indices.dtype not in ("int16", "int32"):
        raise ValueError(f"its outputs must be {x.dtype}, and int16 or int32")
    return TopK(op.count, len(x.shape) - 1, indices.dtype)


def cumulative_sum(op: ops.CumulativeSum, node: Node, rule: Rule) -> Step:
    return CumulativeSum(op)
