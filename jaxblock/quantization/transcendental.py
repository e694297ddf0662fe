"""exp, 1 / (1 + x), logistic and tanh in int32 fixed point, equal to gemmlowp's bit for bit.

A value in Qn has n integer bits and 31 - n fractional ones. Results are in Q0, where the largest
int32 stands for 1.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import fixed_point
from pallas_kernels.fixed_point import (
    INT32_MAX,
    mul_high_under_xla,
    shift_left_saturating,
    shift_right_ties_away,
)


def multiply(a: jax.Array, b: jax.Array | np.int32) -> jax.Array:
    """The product of a Qm and a Qn, in Q(m + n)."""
    return fixed_point.doubling_high_mul(a, jnp.broadcast_to(b, a.shape), mul_high_under_xla)


def exp(x: jax.Array, integer_bits: int) -> jax.Array:
    """For x <= 0 in Q`integer_bits`, of which there are at most 5."""
    quarter = _constant(1 / 4, integer_bits)
    rest = (x & (quarter - 1)) - quarter
    whole_quarters = rest - x

    # Taylor's series to the fourth power, about the middle of rest's range, [-1/4, 0).
    t = (rest << integer_bits) + _constant(1 / 8)
    square = multiply(t, t)
    higher = shift_right_ties_away(multiply(square, square), jnp.int32(2)) + multiply(square, t)
    series = t + shift_right_ties_away(multiply(higher, _constant(1 / 3)) + square, jnp.int32(1))
    middle = _constant(math.exp(-1 / 8))
    result = multiply(series, middle) + middle

    for bit in range(integer_bits + 2):
        scaled = multiply(result, _constant(math.exp(-(2**bit) / 4)))
        result = jnp.where(whole_quarters & (quarter << bit) != 0, scaled, result)
    return jnp.where(x == 0, INT32_MAX, result)


def one_over_one_plus(x: jax.Array) -> jax.Array:
    """For x in [0, 1), in Q0."""
    return shift_left_saturating(_two_over_one_plus(x), jnp.int32(1))


def logistic(x: jax.Array) -> jax.Array:
    """For x in Q4."""
    upper = one_over_one_plus(exp(-jnp.abs(x), 4))
    return jnp.where(x == 0, _constant(1 / 2), jnp.where(x > 0, upper, INT32_MAX - upper))


def tanh(x: jax.Array) -> jax.Array:
    """For x in Q4."""
    # Reading x as Q5 doubles it.
    ratio = _two_over_one_plus(exp(-jnp.abs(x), 5)) - _constant(1, 2)
    return jnp.sign(x) * shift_left_saturating(ratio, jnp.int32(2))


def _two_over_one_plus(x: jax.Array) -> jax.Array:
    """In Q2, by three of Newton's steps from the best straight line."""
    half = (x >> 1) + _constant(1 / 2)
    guess = multiply(half, _constant(-32 / 17, 2)) + _constant(48 / 17, 2)
    for _ in range(3):
        error = _constant(1, 2) - multiply(half, guess)
        guess += shift_left_saturating(multiply(guess, error), jnp.int32(2))
    return guess


def _constant(value: float, integer_bits: int = 0) -> np.int32:
    return np.int32(round(value * 2 ** (31 - integer_bits)))
