"""A faster twin of the fixed-point roundings, for the right shifts that nearly all layers have."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_kernels.fixed_point import INT32_MIN
from pallas_kernels.gpu import instructions


def scale_down(
    x: jax.Array,
    multiplier: jax.Array,
    shift: jax.Array,
    offset: jax.Array,
    rounding: str,
    interpret: bool,
) -> jax.Array:
    """`fixed_point.scale_<rounding>` plus `offset`, as one multiply-add and one shift.

    Wherever the multiplier is not zero, the shift must be at least 2 for "double". For the others
    it must be at least 1, and `abs(offset) << shift` below 2**31, since the offset joins the nudge.

    Flooring twice is flooring once, so each rounding is `(x * multiplier + nudge) >> (31 + shift)`:

        single      nudge = 2**(30 + shift)
        double_up   nudge = 2**(30 + shift) + 2**30
        double      nudge = 2**(30 + shift) + 2**30 - (2**31 if x < 0 else 0)
    """
    last = jnp.maximum(shift - 1, int(rounding == "double"))
    if rounding == "double":
        high = instructions.shift_with_half(jnp.zeros_like(last), last, interpret) + (x >> 31)
        low = instructions.with_sign_bit(2**30, x, interpret)
        return (
            instructions.multiply_add_high(x, multiplier, high, low, interpret) >> last
        ) + offset
    high, low = _nudge(last, offset, rounding, interpret)
    return instructions.multiply_add_high(x, multiplier, high, low, interpret) >> last


def fold(
    bias: jax.Array, multiplier: jax.Array, shift: jax.Array, offset: jax.Array, rounding: str
) -> jax.Array:
    """(features, 4): what `scale_folded` needs, worked out once and not for every tile.

    The limits of `scale_down` hold, and `x + bias` must not wrap. For "double" it must stay within
    2**30, and so must `(abs(offset) + 1) << shift`.
    """
    bias, multiplier, shift, offset = jnp.broadcast_arrays(bias, multiplier, shift, offset)
    shift = jnp.maximum(shift, 1)
    if rounding == "double":
        return jnp.stack([2 * bias, 2 * offset + 1 << shift - 1, multiplier, shift], -1)
    high, low = _nudge(shift - 1, offset, rounding, True)
    high = instructions.multiply_add_high(bias, multiplier, high, low, True)
    return jnp.stack([bias * multiplier + low, high, multiplier, shift - 1], -1)


def scale_folded(
    x: jax.Array, words: Sequence[jax.Array], rounding: str, interpret: bool
) -> jax.Array:
    """`scale_down(x + bias, ...)`, from the four words of `fold`.

    The bias times the multiplier joins the nudge. "double" needs the sum's sign, so it adds the
    bias and doubles in one step. The high word is then the first rounding's result, and the sign
    takes one from it.
    """
    first, high, multiplier, shift = words
    if rounding != "double":
        return instructions.multiply_add_high(x, multiplier, high, first, interpret) >> shift
    x = x + x + first
    half = jnp.full_like(x, INT32_MIN)
    return instructions.multiply_add_high(x, multiplier, high, half, interpret) + (x >> 31) >> shift


def _nudge(
    last: jax.Array, offset: jax.Array, rounding: str, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """The high and low words of the nudge and the offset, for ties that go up."""
    low = (INT32_MIN << last) + (2**30 if rounding == "double_up" else 0)
    return instructions.shift_with_half(offset, last, interpret), low
