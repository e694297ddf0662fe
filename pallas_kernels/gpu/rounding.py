"""A faster twin of the fixed-point roundings, for the right shifts that nearly all layers have."""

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
    high = instructions.shift_with_half(offset, last, interpret)
    low = (INT32_MIN << last) + (2**30 if rounding == "double_up" else 0)
    return instructions.multiply_add_high(x, multiplier, high, low, interpret) >> last
