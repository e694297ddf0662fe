"""float32 steps that give IEEE results however XLA rewrites them, on every device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.fixed_point import INT32_MAX

_MANTISSA_BITS = 23
_LEADING_ONE = 1 << _MANTISSA_BITS


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """`x / y` correctly rounded, for float32 with y positive and normal.

    XLA multiplies by a reciprocal on CPUs and approximates on GPUs and TPUs, each a step or two
    off. So its quotient is only a guess, which the integer remainder corrects. Where x or the
    result is zero, subnormal, infinite or NaN, XLA's own result stands.
    """
    x, y = jnp.broadcast_arrays(x, y)  # The last selects need them split alike over a mesh.
    (x_exponent, top), (y_exponent, bottom) = _split(x), _split(y)
    smaller = (top < bottom).astype(jnp.int32)
    top <<= smaller
    guess = (_ratio(top, bottom) * np.float32(_LEADING_ONE)).astype(jnp.int32)
    # Both terms wrap, but their difference is small and so comes out right.
    remainder = (top << _MANTISSA_BITS) - guess * bottom
    steps = round_ties_even(_ratio(remainder, bottom)).astype(jnp.int32)
    twice = 2 * (remainder - steps * bottom)
    last_step = (twice > bottom).astype(jnp.int32) - (twice < -bottom).astype(jnp.int32)
    exponent = x_exponent - y_exponent - smaller + 127
    bits = ((exponent - 1) << _MANTISSA_BITS) + guess + steps + last_step
    magnitude = lax.bitcast_convert_type(bits, jnp.float32)
    ordinary = (x_exponent > 0) & (x_exponent < 255) & (exponent > 0) & (exponent < 255)
    return jnp.where(ordinary, jnp.where(x < 0, -magnitude, magnitude), x / y)


def small_quotient(x: jax.Array, y: jax.Array, ties_even: bool) -> jax.Array:
    """`divide(x, y)` rounded to int32, for a third of its work. NaN gives 0.

    A quotient beyond 256 in size gives only some integer that is as large and below 513. A
    subnormal x may count as 0.

    An approximate quotient tells which tie is nearest. The exact remainder then tells whether the
    true one, as a float32, is below that tie, on it or above it.
    """
    x, (exponent, mantissa) = jnp.broadcast_arrays(x, y)[0], _split(y)  # Split alike over a mesh.
    # Scaling both by a power of two, until y is in [2, 4), keeps all that follows normal.
    size = abs(jnp.where(jnp.isnan(x), 0, x)) * _power_of_two(255 - exponent)
    size = jnp.minimum(size, np.float32(1024))
    unit = np.float32(2 / _LEADING_ONE)
    high, low = ((mantissa & mask).astype(jnp.float32) * unit for mask in (-4096, 4095))
    below = (size * (1 / (high + low))).astype(jnp.int32)
    tie = below.astype(jnp.float32) + np.float32(0.5)
    remainder = size - tie * high - tie * low  # Each product has at most 23 bits.
    # A quotient becomes the tie if it is within half a step. Below 0.5, steps are half as long.
    stays = ties_even & (below & 1 == 0)
    bits = lax.bitcast_convert_type(tie, jnp.int32) - (~stays).astype(jnp.int32)
    margin = _power_of_two((bits >> _MANTISSA_BITS) - _MANTISSA_BITS - 1) * (high + low)
    steps = below + (remainder > jnp.where(stays, margin, -margin)).astype(jnp.int32)
    return jnp.where(x < 0, -steps, steps)


def square_root(x: jax.Array) -> jax.Array:
    """Correctly rounded, for float32. As in `divide`, the integer remainder corrects a guess."""
    exponent, mantissa = _split(x)
    mantissa <<= 1 - (exponent & 1)
    guess = jnp.sqrt(mantissa.astype(jnp.float32) * np.float32(_LEADING_ONE)).astype(jnp.int32)
    square = mantissa << _MANTISSA_BITS
    guess += round_ties_even(_ratio(square - guess * guess, 2 * guess)).astype(jnp.int32)
    remainder = square - guess * guess
    guess += (remainder > guess).astype(jnp.int32) - (remainder <= -guess).astype(jnp.int32)
    bits = ((((exponent + 127) >> 1) - 1) << _MANTISSA_BITS) + guess
    ordinary = (x > 0) & (exponent > 0) & (exponent < 255)
    return jnp.where(ordinary, lax.bitcast_convert_type(bits, jnp.float32), jnp.sqrt(x))


def rounded(x: jax.Array) -> jax.Array:
    """x itself, in a form that compilers cannot fuse with the next operation into one rounding."""
    return jnp.where(jnp.isnan(x), np.float32(np.nan), x)


def multiply_then_add(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """`a * b + c` with two roundings, for results that will be saturated to int32."""
    # Compilers fuse the two into one rounding unless something stands between them.
    return jnp.clip(a * b, np.float32(-(2**40)), np.float32(2**40)) + c


def fused_multiply_add(byte: Any, b: Any, c: Any, xp: Any = jnp) -> Any:
    """`byte * b + c` with one rounding, for a first factor of at most 12 significant bits.

    Each half of b gives an exact product, so it does not matter whether a compiler fuses anything.
    The three terms are then summed as Boldo and Melquiond showed: the errors of two sums are added
    with rounding to odd, which keeps enough of them for the last sum to round as the true one does.
    No value may be subnormal. `xp` is NumPy or its JAX counterpart.
    """
    high = (b.view(np.int32) & np.int32(-(1 << 12))).view(np.float32)
    product, product_error = _sum_and_error(byte * high, byte * (b - high), xp)
    total, total_error = _sum_and_error(product, c, xp)
    rest, lost = _sum_and_error(product_error, total_error, xp)
    bits = rest.view(np.int32)
    truncated = bits + ((bits ^ lost.view(np.int32)) >> 31)
    return total + xp.where(lost == 0, bits, truncated | 1).view(np.float32)


def round_ties_even(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def round_ties_away(x: jax.Array) -> jax.Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


def to_int32(x: jax.Array) -> jax.Array:
    """Whole floats as int32, saturated. The float32 nearest to 2**31 - 1 is out of range."""
    inside = jnp.clip(x, np.float32(-(2**31)), np.float32(2**31 - 128)).astype(jnp.int32)
    return jnp.where(x >= np.float32(2**31), jnp.full_like(inside, INT32_MAX), inside)


def _sum_and_error(a: Any, b: Any, xp: Any) -> tuple[Any, Any]:
    """`a + b` rounded, and exactly what the rounding lost.

    Sorting the two also hides from XLA which is a constant; it would cancel `(x + c) - c`.
    """
    is_first = abs(a) >= abs(b)
    large, small = xp.where(is_first, a, b), xp.where(is_first, b, a)
    total = large + small
    return total, small - (total - large)


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The biased exponent, and the mantissa with its leading one."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return (bits >> _MANTISSA_BITS) & 0xFF, (bits & (_LEADING_ONE - 1)) | _LEADING_ONE


def _power_of_two(biased_exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(biased_exponent << _MANTISSA_BITS, jnp.float32)


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    return a.astype(jnp.float32) / b.astype(jnp.float32)
