"""Between real numbers and integers: `real = scale * (integer - zero_point)`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxblock.quantization import checks, floats
from jaxblock.quantization.checks import Array, Numbers
from pallas_kernels.fixed_point import add_saturating

_ROUNDINGS = {"even": floats.round_ties_even, "away": floats.round_ties_away}


def quantize(
    x: Numbers,
    scale: Numbers,
    zero_point: Numbers = 0,
    *,
    dtype: DTypeLike = jnp.int8,
    axis: int = -1,
    rounding: str = "even",
) -> jax.Array:
    """`jaxblock.quantize` of a plain array; that function describes the arguments."""
    checks.choice("rounding", rounding, _ROUNDINGS)
    dtype = checks.dtype_among("dtype", dtype, checks.INTEGER_DTYPES)
    if dtype == jnp.int32:
        checks.integers("zero_point", zero_point, 0, 0, "; int32 tensors have no zero point")
    x = _reals("x", x)
    scale, zero_point = parameters(x.shape, scale, zero_point, dtype, axis)
    # A traced zero point is unchecked, so a quotient of any size may matter.
    is_small = dtype.itemsize == 1 and not checks.is_traced(zero_point)
    return _quantize(x, scale, zero_point, dtype, rounding, is_small)


def dequantize(
    q: Numbers,
    scale: Numbers,
    zero_point: Numbers = 0,
    *,
    dtype: DTypeLike = jnp.float32,
    axis: int = -1,
) -> jax.Array:
    """`jaxblock.dequantize` of a plain array."""
    dtype = checks.dtype_among("dtype", dtype, checks.FLOAT_DTYPES)
    q = q if isinstance(q, jax.Array) else checks.as_array(q)
    if q.dtype.name not in checks.INTEGER_DTYPES:
        q = checks.integers("q", q)
    return _dequantize(q, *parameters(q.shape, scale, zero_point, q.dtype, axis), dtype)


def choose_quantization(
    low: Numbers, high: Numbers, *, dtype: DTypeLike = jnp.int8, symmetric: bool = False
) -> tuple[jax.Array, jax.Array]:
    """The float32 scale and int32 zero point that spread [low, high] over `dtype`.

    The range is widened to include 0, which is then held exactly, as padding needs. An empty
    range gets the scale 1. Arrays give one pair per element. The bounds may be traced.

    Args:
        low: The least real value.
        high: The greatest real value.
        dtype: int8, uint8 or int16.
        symmetric: Puts the zero point in the middle and leaves the least integer unused, as is
            usual for weights.
    """
    dtype = checks.dtype_among("dtype", dtype, ("int8", "uint8", "int16"))
    low, high = _reals("low", checks.as_array(low)), _reals("high", checks.as_array(high))
    if not checks.is_traced((low, high)):
        low, high = np.broadcast_arrays(low, high)
        with np.errstate(over="ignore", invalid="ignore"):
            span = np.maximum(high, 0) - np.minimum(low, 0)
        if (bad := ~(np.isfinite(span) & (low <= high))).any():
            raise ValueError(
                f"a range must be finite with low <= high, not [{low[bad][0]}, {high[bad][0]}]"
            )
    # Concrete bounds give concrete results even inside a jit, so that output_stage takes them.
    with jax.ensure_compile_time_eval():
        return _choose(low, high, dtype, symmetric)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _quantize(
    x: jax.Array,
    scale: jax.Array,
    zero_point: jax.Array,
    dtype: np.dtype,
    rounding: str,
    is_small: bool,
) -> jax.Array:
    limits = np.iinfo(dtype)
    if is_small:
        total = floats.small_quotient(x, scale, rounding == "even") + zero_point
    else:
        steps = _ROUNDINGS[rounding](floats.divide(jnp.where(jnp.isnan(x), 0, x), scale))
        total = add_saturating(floats.to_int32(steps), zero_point)
    return jnp.clip(total, limits.min, limits.max).astype(dtype)


@functools.partial(jax.jit, static_argnums=3)
def _dequantize(
    q: jax.Array, scale: jax.Array, zero_point: jax.Array, dtype: np.dtype
) -> jax.Array:
    return ((q.astype(jnp.int32) - zero_point).astype(jnp.float32) * scale).astype(dtype)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _choose(
    low: jax.Array, high: jax.Array, dtype: np.dtype, symmetric: bool
) -> tuple[jax.Array, jax.Array]:
    low, high = jnp.broadcast_arrays(jnp.minimum(low, 0), jnp.maximum(high, 0))
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    middle = (least + greatest + 1) // 2
    if symmetric:
        scale = floats.divide(jnp.maximum(-low, high), jnp.float32(greatest - middle))
    else:
        scale = floats.divide(high - low, jnp.float32(greatest - least))
    scale = jnp.where(scale < np.finfo(np.float32).tiny, 1, scale)
    if symmetric:
        return scale, jnp.full(scale.shape, middle, jnp.int32)
    zero_point = floats.round_ties_even(least - floats.divide(low, scale))
    return scale, jnp.clip(zero_point, least, greatest).astype(jnp.int32)


def _reals(name: str, value: Numbers) -> Array:
    array = value if isinstance(value, jax.Array) else checks.as_array(value)
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32)


def parameters(
    shape: tuple[int, ...],
    scale: Numbers,
    zero_point: Numbers,
    dtype: np.dtype,
    axis: int,
    prefix: str = "",
) -> tuple[Array, Array]:
    """The scale and zero point, checked and ready to broadcast to `shape`. Errors use `prefix`."""

    def aligned(name: str, value: Array) -> Array:
        if value.size == 1 and value.ndim <= max(len(shape), 1):
            return value.reshape(())
        given = value.shape
        if value.ndim == 1 and shape:
            along = np.lib.array_utils.normalize_axis_index(axis, len(shape))
            value = value.reshape([value.size if d == along else 1 for d in range(len(shape))])
        sizes = zip(value.shape, shape, strict=False)
        if value.ndim != len(shape) or any(have not in (1, want) for have, want in sizes):
            raise ValueError(
                f"{name} has shape {given}, which does not fit an array of shape {shape}; give one "
                f"value, a vector along axis {axis}, or an array of the same rank that broadcasts"
            )
        return value

    return (
        aligned(f"{prefix}scale", checks.scales(f"{prefix}scale", scale)),
        aligned(f"{prefix}zero_point", checks.zero_point(f"{prefix}zero_point", zero_point, dtype)),
    )
