"""Operations on int16 activations. Those on one value at a time are in `tables`."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.graph import Node
from jaxblock.graph import operations as ops
from jaxblock.graph.operations import Pair
from jaxblock.model.lowering import contractions, curves16, integers, pairs, plain
from jaxblock.model.lowering.activations import bounded, product_stage, quantized_range
from jaxblock.model.lowering.lookups import LookUpWide
from jaxblock.model.lowering.normalizations import AlongRows, below_largest, last_axis
from jaxblock.model.program import Step, frozen, same_rank
from jaxblock.ops import int16
from jaxblock.ops.lookup import look_up
from jaxblock.quantization import FixedPoint, checks, quantize_multiplier, transcendental, wide
from jaxblock.runtimes import Rule
from pallas_kernels.fixed_point import INT32_MAX, shift_right_ties_away, shift_right_ties_up

# A sum brings its terms to a common scale that is this many bits finer.
_EXTRA_BITS = 15
_ONE = 2**15 - 1
# A softmax's table of exponentials reaches this far below the largest logit.
_LOGIT_RANGE = 10


@frozen("of_bytes", "bias", "stage", "tail")
class Contract(Step):
    """`of_bytes` gives the int32 sums of an int8 operand. `is_narrow` sums wrap at 32 bits.

    From channel `start` on, such sums go through the stage `tail`, if there is one.
    """

    of_bytes: contractions.Contraction
    bias: wide.Wide
    stage: Any
    zero_point: int
    is_narrow: bool
    tail: Any = None
    start: int = 0

    def __call__(self, x: jax.Array) -> jax.Array:
        def sums(part: jax.Array, zero_point: int) -> jax.Array:
            return self.of_bytes.with_product(x_zero_point=zero_point)(part)

        # A transposed convolution's product has other channels than its bias.
        if not self.is_narrow and not isinstance(self.of_bytes, contractions.ConvolveTransposed):
            stage = wide.WideStage(*self.bias, self.stage)
            return self.of_bytes.with_product(stage=stage, x_zero_point=self.zero_point)(x)
        total = wide.biased(int16.sums(sums, x, self.zero_point), self.bias)
        if self.tail is not None:
            is_head = (
                lax.broadcasted_iota(np.int32, total.low.shape, total.low.ndim - 1) < self.start
            )
            return jnp.where(is_head, self.stage(total.low), self.tail(total.low))
        return self.stage(total.low) if self.is_narrow else wide.apply(self.stage, total)


@frozen("terms", "stage")
class Combine(Step):
    """The product of the operands less their zero points, or the sum of those through `terms`."""

    ELEMENTWISE = True
    terms: tuple[FixedPoint, ...] | None
    stage: Any
    zero_points: Pair
    sign: int = 1

    def __call__(self, *operands: jax.Array) -> jax.Array:
        a, b = _centred(operands, self.zero_points)
        if self.terms is None:
            return self.stage(a * b)
        a, b = (term(x << _EXTRA_BITS) for term, x in zip(self.terms, (a, b), strict=True))
        return self.stage(a + self.sign * b)


@frozen("multiplier", "shift")
class Divide(Step):
    """A product with the divisor's reciprocal, as `pairs.divide` tabulates for bytes."""

    ELEMENTWISE = True
    multiplier: Any
    shift: Any
    zero_points: Pair
    zero_point: int
    bounds: Pair

    def __call__(self, *operands: jax.Array) -> jax.Array:
        top, bottom = _centred(operands, self.zero_points)
        top, size = jnp.where(bottom < 0, -top, top), jnp.maximum(jnp.abs(bottom), 1)
        zeros, headroom = lax.clz(size), lax.clz(top ^ (top >> 31)) - 1
        reciprocal = transcendental.one_over_one_plus((size << zeros) & INT32_MAX)
        quotient = transcendental.multiply(top << headroom, lax.optimization_barrier(reciprocal))
        fine = transcendental.multiply(quotient, self.multiplier)
        count = (self.shift + 31 - zeros + headroom) & 63
        overshot = (fine >> (count & 31)) + (fine >= 0).astype(np.int32)
        steps = jnp.where(count > 31, overshot, shift_right_ties_away(fine, count & 31))
        steps = jnp.where(bottom == 0, jnp.sign(top) << 16, steps)
        return jnp.clip(steps + self.zero_point, *self.bounds).astype(np.int16)


@frozen("below", "above")
class Prelu(Step):
    """`below` scales the products of the negative values, and `above` the other values."""

    ELEMENTWISE = True
    below: FixedPoint
    above: FixedPoint
    zero_points: Pair

    def __call__(self, *operands: jax.Array) -> jax.Array:
        x, slopes = _centred(operands, self.zero_points)
        return jnp.where(x < 0, self.below(x * slopes), self.above(x))


@frozen("terms", "stage")
class SquaredDifference(Step):
    ELEMENTWISE = True
    terms: tuple[FixedPoint, ...]
    stage: FixedPoint
    zero_points: Pair

    def __call__(self, *operands: jax.Array) -> jax.Array:
        each = zip(self.terms, _centred(operands, self.zero_points), strict=True)
        return self.stage(jnp.square(jnp.subtract(*(term(x) for term, x in each))))


@frozen("terms")
class Compare(Step):
    """Of real numbers that `terms` round to multiples of 1/256."""

    ELEMENTWISE = True
    terms: tuple[FixedPoint, ...]
    relation: str
    zero_points: Pair

    def __call__(self, *operands: jax.Array) -> jax.Array:
        each = zip(self.terms, _centred(operands, self.zero_points), strict=True)
        return getattr(jnp, self.relation)(*(term(x << 8) for term, x in each))


@frozen()
class Pool(Step):
    operation: ops.Pool
    padding: tuple[Pair, ...]
    bounds: Pair

    def __call__(self, x: jax.Array) -> jax.Array:
        op, x = self.operation, x.astype(np.int32)
        window = (
            (1, 1, *op.window, 1),
            (1, 1, *op.strides, 1),
            ((0, 0), (0, 0), *self.padding, (0, 0)),
        )
        if isinstance(op, ops.MaxPool):
            y = lax.reduce_window(x, np.int32(-(2**31)), lax.max, *window)
        else:
            ones = jnp.ones((1, 1, *x.shape[2:4], 1), np.int32)
            total, count = (lax.reduce_window(v, np.int32(0), lax.add, *window) for v in (x, ones))
            y = jnp.sign(total) * ((jnp.abs(total) + count // 2) // count)
        return jnp.clip(y, *self.bounds).astype(np.int16)


@frozen("exps", "reciprocals")
class Softmax(AlongRows):
    """`exps` has a row for each count of steps below the largest logit.

    `reciprocals` is `1 / (1 + i / 65536)` in Q15.
    """

    exps: Any
    reciprocals: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        exps = look_up(self.exps, below_largest(x)).astype(np.int32)
        total = jnp.sum(exps, -1, dtype=np.int32, keepdims=True)
        zeros = lax.clz(total)
        fraction = shift_right_ties_up(total << (zeros - 1), jnp.int32(14)) - 2**16
        reciprocal = look_up(self.reciprocals, jnp.clip(fraction, 0, 2**16 - 1)).astype(np.int32)
        return jnp.clip(shift_right_ties_up(exps * reciprocal, 31 - zeros), 0, _ONE).astype(
            np.int16
        )


def contract(op: ops.Weighted, node: Node, rule: Rule) -> Step:
    (x, w, *bias), y = node.inputs, node.output
    int16.check_depth(w.constant("weights"), w.zero_point)
    # The runtimes disagree on the others, and only TFLite Micro's dense kernel reads them all.
    if w.zero_point or x.zero_point or y.zero_point:
        raise ValueError("with int16, its input, weights and output must have the zero point 0")
    is_narrow = rule.rounding != "single16" and op.has_narrow_sums(*(b.dtype for b in bias))
    is_narrow |= rule.rounding in ("double", "double_up")
    named = rule._replace(rounding="double") if rule.rounding == "single16" else rule
    stage = product_stage(x.scale, w.scales.squeeze(), y, op.activation, named)
    if not is_narrow and isinstance(stage, FixedPoint):
        wide.check_shift(stage.shift)
    words = wide.split(bias[0].constant("biases").ravel() if bias else 0)
    step = Contract(contractions.bare(op, node), words, stage, x.zero_point, is_narrow)
    if rule.tail is None:
        return step
    tail = product_stage(
        x.scale, w.scales.squeeze(), y, op.activation, rule._replace(rounding="double")
    )
    return dataclasses.replace(step, tail=tail, start=rule.tail.start)


def add(op: ops.Add | ops.Subtract, node: Node, rule: Rule) -> Step:
    (a, b), y = node.inputs, node.output
    common = 2 * float(max(a.scale, b.scale))
    terms = tuple(_stage(float(x.scale) / common, 0, "int32") for x in (a, b))
    stage = _stage(common / (2**_EXTRA_BITS * float(y.scale)), y.zero_point, "int16")
    stage = bounded(stage, quantized_range(y, op.activation, rule.bounds), y.dtype)
    sign = -1 if isinstance(op, ops.Subtract) else 1
    return Combine(terms, stage, (a.zero_point, b.zero_point), sign)


def multiply(op: ops.Multiply, node: Node, rule: Rule) -> Step:
    a, b = node.inputs
    stage = product_stage(a.scale, b.scale, node.output, op.activation, rule)
    return Combine(None, stage, (a.zero_point, b.zero_point))


def divide(op: ops.Divide, node: Node, rule: Rule) -> Step:
    (a, b), y = node.inputs, node.output
    factor = quantize_multiplier(float(a.scale) / (float(b.scale) * float(y.scale)))
    bounds = quantized_range(y, op.activation, rule.bounds)
    return Divide(*factor, (a.zero_point, b.zero_point), y.zero_point, bounds)


def prelu(op: ops.Prelu, node: Node, rule: Rule) -> Step:
    (x, slopes), y = node.inputs, node.output
    below, above = (
        _stage(float(x.scale) * slope / float(y.scale), y.zero_point, "int16")
        for slope in (float(slopes.scale), 1)
    )
    return Prelu(below, above, (x.zero_point, slopes.zero_point))


def squared_difference(op: ops.SquaredDifference, node: Node, rule: Rule) -> Step:
    (a, b), y = node.inputs, node.output
    common = 2 * float(max(a.scale, b.scale))
    terms = tuple(_stage(float(x.scale) / common, 0, "int32") for x in (a, b))
    stage = _stage(common**2 / float(y.scale), y.zero_point, "int16")
    return SquaredDifference(terms, stage, (a.zero_point, b.zero_point))


def compare(op: ops.Compare, node: Node, rule: Rule) -> Step:
    if rule.rounding is None:
        return plain.elementwise(op, node, rule)
    a, b = node.inputs
    pairs.check_compared_scales(node)
    terms = tuple(_stage(float(x.scale), 0, "int32") for x in (a, b))
    return Compare(terms, op.relation, (a.zero_point, b.zero_point))


def pool(op: ops.Pool, node: Node, rule: Rule) -> Step:
    padding = tuple((axis.before, axis.after) for axis in op.geometry(node.inputs[0].shape))
    return Pool(op, padding, quantized_range(node.output, op.activation, rule.bounds))


def curve(op: ops.Logistic | ops.Tanh, node: Node, rule: Rule) -> Step:
    (x,), is_tanh = node.inputs, isinstance(op, ops.Tanh)
    _check_fraction(node)
    if rule.rounding == "series":
        table = curves16.tanh_by_series(3) if is_tanh else curves16.logistic_by_series()
        as_q3 = curves16.EVERY_INT16 * round(float(x.scale) * 2**12)
        return LookUpWide(table[np.clip(as_q3, -(2**15), _ONE) + 2**15])
    if x.is_power_of_two(-12) or (is_tanh and x.is_power_of_two(-11)):
        multiplier, shift = 3 * round(float(x.scale) * 2**12), 0
    else:  # The factor to steps of 1 / (3 * 4096) is doubled until it has 15 bits, and then cut.
        factor = float(x.scale) * 3 * 4096
        shift = next((n for n in range(31) if factor * 2**n > _ONE / 2), 31)
        multiplier = int(factor * 2**shift)
    if not 0 < multiplier < 2**16:
        raise ValueError(f"the scale of {x} is beyond what the runtimes' int32 holds")
    by_samples = curves16.tanh_by_samples if is_tanh else curves16.logistic_by_samples
    return LookUpWide(by_samples(multiplier, shift))


def softmax(op: ops.Softmax, node: Node, rule: Rule) -> Step:
    (x,), real = node.inputs, np.float64 if rule.rounding == "samples" else np.float32
    _check_fraction(node)
    per_step = x.scale * checks.one_scale("beta", op.beta) / np.float64(_LOGIT_RANGE / 65535)
    # A mask's huge logits give a huge scale. The processor takes a left shift's count modulo 32.
    multiplier, shift = quantize_multiplier(per_step)
    below = integers.times(-np.arange(2**16), multiplier, shift if shift > 0 else -(-shift % 32))
    places, unit = (integers.wrapped(below + _ONE) + 2**15).clip(0, 2**16 - 1), real(2 / 65535)
    exps = curves16.sampled(
        lambda v: np.exp(np.float64(v)), real(_LOGIT_RANGE / 65535), -65535, unit
    )
    reciprocals = curves16.sampled(lambda v: 1 / (1 + v), real(1 / 65535), 0, unit)
    return Softmax(last_axis(x), exps[places], reciprocals)


def _centred(operands: tuple[jax.Array, ...], zero_points: Pair) -> list[jax.Array]:
    each = zip(same_rank(*operands), zero_points, strict=True)
    return [x.astype(np.int32) - zero_point for x, zero_point in each]


def _check_fraction(node: Node) -> None:
    x, y = node.inputs[0], node.output
    if x.zero_point or y.zero_point or not math.isclose(y.scale, 2**-15, rel_tol=1e-3):
        raise ValueError("with int16, it needs the zero points 0 and the output scale 1/32768")


def _stage(factor: float, zero_point: int, dtype: str) -> FixedPoint:
    return FixedPoint(*quantize_multiplier(factor), zero_point, dtype=dtype)
