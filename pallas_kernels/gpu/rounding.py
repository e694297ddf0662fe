"""A faster twin of the fixed-point roundings, for the right shifts that nearly all layers have."""

import jax
import jax.numpy as jnp

from pallas_kernels.fixed_point import INT32_MIN
from pallas_kernels.gpu import instructions


def scale_down(
    x: jax.Array, multiplier: jax.Array, shift: jax.Array, rounding: str, interpret: bool
) -> jax.Array:
    """`fixed_point.scale_<rounding>` as one multiply-add and one shift, within 2**30 of zero.

    Wherever the multiplier is not zero, the shift must be at least 1, and for "double" at least 2.

    Flooring twice is flooring once, so each rounding is `(x * multiplier + nudge) >> (31 + shift)`:

        single      nudge = 2**(30 + shift)
        double_up   nudge = 2**(30 + shift) + 2**30
        double      nudge = 2**(30 + shift) + 2**30 - (2**31 if x < 0 else 0)
    """
    last = jnp.maximum(shift - 1, int(rounding == "double"))
    high = instructions.half_of_power(last, interpret)
    if rounding == "double":
        high, low = high + (x >> 31), instructions.with_sign_bit(2**30, x, interpret)
    else:
        low = (INT32_MIN << last) + (2**30 if rounding == "double_up" else 0)
    return instructions.multiply_add_high(x, multiplier, high, low, interpret) >> last
