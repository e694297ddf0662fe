"""oneDNN's reorder with conversion: a new layout and a new dtype in one pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxblock.layout import BlockedArray, Layout, pack
from jaxblock.layout.movement import move
from jaxblock.quantization import affine, checks, floats
from jaxblock.quantization.checks import Array, Numbers

_DTYPES = checks.INTEGER_DTYPES + checks.FLOAT_DTYPES


def quantizing_reorder(
    x: BlockedArray | ArrayLike,
    layout: str | Layout,
    dtype: DTypeLike,
    *,
    source: str | Layout | None = None,
    src_scale: Numbers = 1.0,
    src_zero_point: Numbers = 0,
    dst_scale: Numbers = 1.0,
    dst_zero_point: Numbers = 0,
    axis: int | str | None = None,
) -> BlockedArray:
    """`(x - src_zero_point) * src_scale / dst_scale + dst_zero_point` in float32, in `layout`.

    An integer result is then rounded half to even and saturated, and NaN gives its zero point.
    Padding is 0 whatever the zero point, as in oneDNN.

    Args:
        x: A packed array, or a plain one as `pack` takes it.
        layout: The result's layout.
        dtype: The result's: int8, uint8, int16, int32, float32, bfloat16 or float16.
        source: The order of a plain x's axes; see `pack`.
        src_scale: One value, a vector along `axis`, or an array that has an axis for each logical
            dimension and broadcasts. The three that follow have the same choice.
        src_zero_point: A value of x's dtype.
        dst_scale: The real size of one step of the result.
        dst_zero_point: A value of `dtype`.
        axis: The logical dimension of a vector, as a number or a letter. By default it is "c" or
            "o" in a layout that has one, and otherwise dimension 1.
    """
    layout, dtype = Layout(layout), checks.dtype_among("dtype", dtype, _DTYPES)
    if not isinstance(x, BlockedArray):
        x = pack(x if isinstance(x, jax.Array) else _narrowed(x), layout.letters, source)
    elif source is not None:
        raise ValueError(f"source is for plain arrays, and {x} knows its order; leave it out")
    checks.dtype_among("x's dtype", x.dtype, _DTYPES)
    layout.physical_shape(x.dims)  # Refuses another rank.

    along = _dimension(axis, layout)
    src = affine.parameters(x.dims, src_scale, src_zero_point, _integer(x.dtype), along, "src_")
    dst = affine.parameters(x.dims, dst_scale, dst_zero_point, _integer(dtype), along, "dst_")
    return _convert(x, (*src, *dst), layout, dtype)


def _integer(dtype: np.dtype) -> np.dtype:
    """The dtype of a tensor's zero point."""
    return dtype if dtype.name in checks.INTEGER_DTYPES else np.dtype(np.int32)


def _narrowed(x: Numbers) -> Array:
    """Python's and NumPy's 64-bit defaults in 32 bits, whether or not `jax_enable_x64` is on."""
    if (array := checks.as_array(x)).dtype == np.int64:
        return checks.integers("x", array)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _dimension(axis: int | str | None, layout: Layout) -> int:
    letters = layout.letters
    if axis is None:
        channels = [letters.index(c) for c in "co" if c in letters and "a" not in letters]
        return channels[0] if channels else min(1, layout.ndim - 1)
    if isinstance(axis, str):
        checks.choice("axis", axis, letters)
        return letters.index(axis)
    return axis


@functools.partial(jax.jit, static_argnums=(2, 3))
def _convert(
    b: BlockedArray, parameters: tuple[jax.Array, ...], layout: Layout, dtype: np.dtype
) -> BlockedArray:
    logical = Layout(layout.letters)
    x = move(b.data, b.dims, b.layout, logical, fuse=True).astype(np.float32)
    src_scale, src_zero_point, dst_scale, dst_zero_point = (
        jnp.array(value, np.float32, ndmin=x.ndim) for value in parameters
    )
    real = (x - src_zero_point) * src_scale
    if dtype.name in checks.FLOAT_DTYPES:
        y = real / dst_scale + dst_zero_point
    else:
        steps = floats.divide(jnp.where(jnp.isnan(real), 0, real), dst_scale)
        y = floats.to_int32(floats.round_ties_even(steps + dst_zero_point))
        y = jnp.clip(y, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return BlockedArray(move(y.astype(dtype), b.dims, logical, layout, fuse=True), layout, b.shape)
