"""Turns what users pass into int32 and float32 arrays, checking the values that are concrete.

Concrete values stay in NumPy, so that they remain readable inside a `jit`.
"""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.fixed_point import INT32_MAX, INT32_MIN

Array = jax.Array | np.ndarray
Numbers = jax.typing.ArrayLike | Sequence[Any]

INTEGER_DTYPES = ("int8", "uint8", "int16", "int32")
FLOAT_DTYPES = ("float32", "bfloat16", "float16")

# Devices flush smaller numbers to zero, and not all in the same places.
_SMALLEST_SCALE = np.finfo(np.float32).tiny


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def as_array(value: Numbers) -> Array:
    # NumPy would convert a BlockedArray, but only outside `jit`, and not to channels-last.
    if type(value).__module__.startswith("jaxblock."):
        raise TypeError(
            f"expected a plain array, not a {type(value).__name__}; for packed ones, "
            "jb.unpack(b, 'nhwc') and weights.unpack() give it"
        )
    return jnp.asarray(value) if is_traced(value) else np.asarray(value)


def integers(
    name: str, value: Numbers, low: int = INT32_MIN, high: int = INT32_MAX, hint: str = ""
) -> Array:
    """`value` as int32, with every element in [low, high]."""
    array = as_array(value)
    # NumPy holds a Python int beyond 64 bits as an object; the range check below names it.
    huge = array.dtype == object and all(isinstance(v, int) for v in array.ravel())
    if array.size and not huge and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer or integers, not {array.dtype}")
    if isinstance(array, np.ndarray) and (bad := array[(array < low) | (array > high)]).size:
        raise ValueError(f"{name} must lie in [{low}, {high}], but has {bad[0]}{hint}")
    return array.astype(np.int32)


def zero_point(name: str, value: Numbers, dtype: DTypeLike) -> Array:
    """`value` as int32, with every element inside `dtype`."""
    limits = jnp.iinfo(dtype)
    hint = (
        f", which is outside {limits.dtype}. A zero point is a value of its tensor's dtype; "
        "the input offsets of gemmlowp and Arm are zero points negated"
    )
    return integers(name, value, limits.min, limits.max, hint)


def scales(
    name: str, value: Numbers, *, zero_ok: bool = False, dtype: DTypeLike = np.float32
) -> Array:
    """`value` as floats, each finite and positive."""
    array = as_array(value)
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must be a real number or numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    if isinstance(result, np.ndarray):
        least = 0 if zero_ok else _SMALLEST_SCALE
        if (bad := array[~(np.isfinite(result) & (result >= least))]).size:
            sign = "not negative" if zero_ok else f"positive (at least {least:.2g})"
            raise ValueError(f"{name} must be finite and {sign}, but has {bad[0]}")
    return result


def dtype_among(name: str, dtype: DTypeLike, allowed: Collection[str]) -> np.dtype:
    if (found := jnp.dtype(dtype)).name not in allowed:
        raise TypeError(f"{name} must be one of {', '.join(allowed)}, not {found}")
    return found


def choice(name: str, value: object, allowed: Collection[object]) -> None:
    if value not in tuple(allowed):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}")


def per_channel(name: str, value: Array, channels: int) -> Array:
    """`value` with shape () or (channels,)."""
    if value.shape == (1,):
        return as_array(value).reshape(())  # Under jit, reshaping a device's array would trace it.
    if value.shape not in ((), (channels,)):
        raise ValueError(
            f"{name} has shape {value.shape}; give one value, or one for each of the "
            f"{channels} channels"
        )
    return value


def same_channels(**values: Array) -> None:
    """Refuses values that cannot belong to one layer."""
    try:
        np.broadcast_shapes(*(value.shape for value in values.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {value.shape}" for name, value in values.items())
        raise ValueError(f"each must be one value or one per channel, but got {shapes}") from None


def concrete(function: str, *values: Any) -> None:
    if is_traced(values):
        raise TypeError(
            f"{function} needs concrete values, because it works in float64 on the host. Call it "
            "outside jit and pass its result in, or use FloatScale, which takes traced scales"
        )


def one_scale(name: str, value: Numbers) -> np.float32:
    """A scale from which multipliers or a table can be worked out on the host."""
    if is_traced(value):
        raise TypeError(f"{name} must be concrete; close over it, or make it a static argument")
    return np.float32(_one(name, scales(name, value)))


def one_zero_point(name: str, value: Numbers, dtype: DTypeLike) -> Array:
    return _one(name, zero_point(name, value, dtype))


def _one(name: str, value: Array) -> Array:
    if value.size != 1:
        raise ValueError(f"{name} must be one value, but has shape {value.shape}")
    return value.reshape(())
