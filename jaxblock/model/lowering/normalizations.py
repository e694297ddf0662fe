"""Quantized operations that scale or shift each row by a function of the whole row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.graph import Node, Tensor
from jaxblock.graph import operations as ops
from jaxblock.model.lowering import integers
from jaxblock.model.program import Ints, Step, frozen
from jaxblock.ops.lookup import look_up
from jaxblock.quantization import checks, floats, quantize_multiplier, transcendental
from jaxblock.runtimes import Rule
from pallas_kernels.fixed_point import (
    INT32_MAX,
    INT32_MIN,
    mul_high_under_xla,
    scale_double,
    shift_right_ties_away,
)

# The integer bits of a difference between logits, of a sum of exponentials, and of a result.
_DIFFERENCE_BITS, _SUM_BITS, _RESULT_BITS = 5, 12, 4


@frozen()
class AlongRows(Step):
    """`axis` is the last."""

    axis: int

    @property
    def mixes(self) -> Ints:
        return (self.axis,)


@frozen()
class L2Normalize(AlongRows):
    """The result has the scale 1/128, and zero in the middle of its dtype."""

    zero_point: int

    def __call__(self, x: jax.Array) -> jax.Array:
        steps, limits = x.astype(np.int32) - self.zero_point, np.iinfo(x.dtype)
        squares = jnp.sum(steps * steps, -1, dtype=np.int32, keepdims=True)
        multiplier, shift = lax.optimization_barrier(transcendental.inverse_root(squares))
        # The two kernels multiply by 128 at different points.
        steps, shift = (steps, shift - 7) if x.dtype == np.int8 else (steps << 7, shift)
        y = _scaled(steps, multiplier, shift)
        return (jnp.clip(y, -128, 127) + (limits.min + 128)).astype(x.dtype)


@frozen("differences", "terms", "inverse")
class LogSoftmax(AlongRows):
    """Two tables have a row for each count of steps below the largest logit.

    `differences` are in Q5, and `terms`, their exponentials, in Q12. `inverse` is the multiplier
    and the shift that take Q5 back to steps. Logits beyond `reach` steps give the least result.
    """

    differences: Any
    terms: Any
    inverse: Any
    reach: int

    def __call__(self, x: jax.Array) -> jax.Array:
        below, limits = below_largest(x), np.iinfo(x.dtype)
        total = jnp.sum(look_up(self.terms, below), -1, dtype=np.int32, keepdims=True)
        log = lax.optimization_barrier(transcendental.log(total, _SUM_BITS))
        least = _scaled(log + INT32_MIN, *self.inverse)
        fine = look_up(self.differences, below) - log
        steps = shift_right_ties_away(fine, jnp.int32(31 - _DIFFERENCE_BITS - _RESULT_BITS))
        steps = jnp.where((below <= self.reach) & (-below > least), steps, -255)
        return (jnp.clip(steps, -255, 0) + limits.max).astype(x.dtype)


@frozen("terms")
class LogSoftmaxInFloat32(AlongRows):
    terms: Any
    scale: float

    def __call__(self, x: jax.Array) -> jax.Array:
        scale, per_unit = np.float32(self.scale), np.float32(2**_RESULT_BITS)
        log = jnp.log(jnp.sum(look_up(self.terms, below_largest(x)), -1, keepdims=True))
        largest = jnp.max(x, -1, keepdims=True).astype(np.float32)
        offset = (floats.rounded(largest * scale) + log) * per_unit
        steps = floats.rounded(x.astype(np.float32) * (scale * per_unit)) - offset
        return (jnp.clip(jnp.rint(steps), -255, 0) + np.iinfo(x.dtype).max).astype(x.dtype)


@frozen("exps")
class WideSoftmax(AlongRows):
    """From int8 to int16. `exps` has a row for each count of steps below the largest logit."""

    exps: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        shares = self.shares(look_up(self.exps, below_largest(x)))
        return (jnp.minimum(shares, 2**16 - 1) - 2**15).astype(np.int16)

    def shares(self, exps: jax.Array) -> jax.Array:
        terms = shift_right_ties_away(exps, jnp.int32(_SUM_BITS))
        total = jnp.sum(terms, -1, dtype=np.int32, keepdims=True)
        zeros = lax.clz(total)
        inverse = transcendental.one_over_one_plus((total << zeros) & INT32_MAX)
        fine = transcendental.multiply(exps, lax.optimization_barrier(inverse))
        return shift_right_ties_away(fine, _SUM_BITS + 31 - 16 - zeros)


@frozen("exps")
class WideSoftmaxInFloat32(WideSoftmax):
    y_scale: float

    def shares(self, exps: jax.Array) -> jax.Array:
        # The order of a float sum matters, and a reduction leaves it open.
        columns = jnp.moveaxis(exps, -1, 0)
        total, _ = lax.scan(lambda a, b: (a + b, None), columns[0], columns[1:], unroll=16)
        inverse = floats.divide(jnp.ones_like(total), total * np.float32(self.y_scale))
        return floats.round_ties_away(exps * inverse[..., None]).astype(np.int32)


def l2_normalize(op: ops.L2Normalize, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    _check_output(y, 128, y.limits[0] + 128)
    return L2Normalize(last_axis(x), x.zero_point)


def log_softmax(op: ops.LogSoftmax, node: Node, rule: Rule) -> Step:
    (x,), y, below = node.inputs, node.output, np.arange(256)
    _check_output(y, 2**_RESULT_BITS, y.limits[1])
    if rule.rounding == "float32":
        terms = np.exp(np.float64(-x.scale * np.float32(below))).astype(np.float32)
        return LogSoftmaxInFloat32(last_axis(x), terms, float(x.scale))

    multiplier, shift, reach = _to_differences(x)
    differences, exps = _exponentials(multiplier, shift, reach)
    terms = integers.shift_ties_away(exps.astype(np.int64), _SUM_BITS)
    inverse = quantize_multiplier(2.0 ** (31 + shift) / multiplier)
    return LogSoftmax(last_axis(x), differences, terms.astype(np.int32), inverse, reach)


def wide_softmax(op: ops.Softmax, node: Node, rule: Rule) -> Step:
    (x,), y, beta = node.inputs, node.output, checks.one_scale("beta", op.beta)
    if abs(y.scale * 2**16 - 1) > 0.001 or y.zero_point != -(2**15):
        raise ValueError("from int8 to int16, it needs the scale 1/65536 and the zero point -32768")
    if rule.rounding == "float32":
        exps = np.exp(np.float64(-np.minimum(x.scale * beta, 128) * np.arange(256, dtype="f")))
        return WideSoftmaxInFloat32(last_axis(x), exps.astype(np.float32), float(y.scale))
    if x.shape[last_axis(x)] >= 2**_SUM_BITS:
        raise ValueError(f"the runtimes' sum can overflow with {2**_SUM_BITS:,} classes or more")
    return WideSoftmax(last_axis(x), _exponentials(*_to_differences(x, float(beta)))[1])


def _to_differences(x: Tensor, beta: float = 1) -> tuple[int, int, int]:
    """The multiplier and the shift from steps to Q5, and the most steps that Q5 holds."""
    one = 2 ** (31 - _DIFFERENCE_BITS)
    multiplier, shift = map(int, quantize_multiplier(min(float(x.scale) * beta * one, INT32_MAX)))
    if shift >= 0:
        raise ValueError(f"the scale of {x} must be above 2**-26")
    return multiplier, shift, math.floor(math.ldexp((2**_DIFFERENCE_BITS - 1) * one, shift))


def _exponentials(multiplier: int, shift: int, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """For each count of steps below the largest logit: that in Q5, and its exponential in Q0."""
    below = np.arange(256)
    differences = integers.times(-np.minimum(below, reach), multiplier, shift).astype(np.int32)
    return differences, np.where(below <= reach, _exp(differences, _DIFFERENCE_BITS), 0)


def last_axis(x: Tensor) -> int:
    if not x.shape or not x.shape[-1]:
        raise ValueError(f"it works along the last axis, but {x} has the shape {x.shape}")
    return len(x.shape) - 1


_exp = jax.jit(transcendental.exp, static_argnums=1)


def _check_output(y: Tensor, per_unit: int, zero_point: int) -> None:
    if (y.scale, y.zero_point) != (1 / per_unit, zero_point):
        raise ValueError(
            f"its output must have the scale 1/{per_unit} and the zero point {zero_point}, but "
            f"has {y.scale!s} and {y.zero_point}"
        )


def _scaled(*operands: jax.Array) -> jax.Array:
    x, multiplier, shift = jnp.broadcast_arrays(*operands)
    return scale_double(x, multiplier, shift, mul_high_under_xla)


def below_largest(x: jax.Array) -> jax.Array:
    return jnp.max(x, -1, keepdims=True).astype(np.int32) - x.astype(np.int32)
