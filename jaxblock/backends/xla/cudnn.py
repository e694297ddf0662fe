"""Convolutions as cuDNN's int8 ones, which spare a GPU without our kernels the patch matrix.

They give float32, so each takes so few channels that no sum, partial or whole, can pass 2**24.
cuDNN's grouped convolution has given wrong sums, so it is never asked for one.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxblock.backends.sums import INTO_INT32
from jaxblock.backends.xla import patches
from pallas_kernels.geometry import Axis, Geometry, out_shape, tap_count
from pallas_kernels.tpu.tiles import EXACT_FLOAT_DEPTH

_VECTOR = 16  # Its tensor-core kernels take multiples of this many channels and features.
_WIDE = 4  # So many pixels of that many channels fill a step of those kernels.
_LEAST_ROWS = 1024
_BUNDLE = 128  # Groups are bundled up to this many channels.


def runs_on(capability: str | None) -> bool:
    """Cards before compute capability 6.1, such as the P100, have no int8 convolution."""
    return not (capability or "").startswith(("5.", "6.0"))


def takes(rows: int, geometry: Geometry, channels: int, features: int, groups: int) -> bool:
    """Whether it can, and should, take this many images or rows of a matrix."""
    if tap_count(geometry) == groups == 1 and len(geometry) in (0, 2):
        # A dot writes its sums faster, but first needs a copy of the image in floats.
        is_aligned = channels % _VECTOR == features % _VECTOR == 0
        is_long = rows * math.prod(out_shape(geometry)) >= _LEAST_ROWS
        return is_aligned and is_long and features <= channels <= EXACT_FLOAT_DEPTH
    if len(geometry) != 2 or any(axis.dilation > 1 for axis in geometry):
        return False
    # XLA reads a filter that is larger than its result as a filter's gradient, which has no int8.
    if any(axis.taps > axis.out for axis in geometry):
        return False
    if groups > 1:
        return _bundle(geometry, channels, features, groups) > 0
    return tap_count(geometry) <= EXACT_FLOAT_DEPTH // _VECTOR and features % _VECTOR == 0


def convolve(x: jax.Array, w: jax.Array, geometry: Geometry, groups: int) -> jax.Array:
    """The int32 sums of a padded image and plain weights, for a problem that it `takes`."""
    if not geometry:
        return _dense(x[:, None, None], w[None, None], (Axis(1, 1),) * 2)[:, 0, 0]
    if groups > 1:
        count = _bundle(geometry, x.shape[-1], w.shape[-1], groups)
        pairs = zip(*(jnp.split(a, groups // count, -1) for a in (x, w)), strict=True)
        return jnp.concatenate([_dense(a, _diagonal(b, count), geometry) for a, b in pairs], -1)
    if patches.suits_space_to_depth(geometry, x.shape[-1]):
        x, w, geometry = patches.space_to_depth(x, w, geometry)
    missing = (0, -x.shape[-1] % _VECTOR)
    x, w = jnp.pad(x, [(0, 0)] * 3 + [missing]), jnp.pad(w, [(0, 0), (0, 0), missing, (0, 0)])
    if x.shape[-1] == _VECTOR and _may_widen(geometry):
        return _widened(x, w, geometry)
    vectors, most = x.shape[-1] // _VECTOR, EXACT_FLOAT_DEPTH // _VECTOR // tap_count(geometry)
    runs = -(-vectors // most)
    ends = [_VECTOR * (vectors * run // runs) for run in range(1, runs)]
    pairs = zip(jnp.split(x, ends, 3), jnp.split(w, ends, 2), strict=True)
    return functools.reduce(jnp.add, [_dense(a, b, geometry) for a, b in pairs])


def _may_widen(geometry: Geometry) -> bool:
    across = geometry[1]
    return across.stride == 1 and across.out >= _WIDE * across.taps > _WIDE


def _widened(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """Takes several neighbouring pixels as one, since a kernel pads each tap to 64 channels.

    The filter's new weights are zeros, which add nothing to a sum.
    """
    down, across = geometry
    out, taps = -(-across.out // _WIDE), -(-across.span(_WIDE) // _WIDE)
    x = jnp.pad(x, [(0, 0), (0, 0), (0, _WIDE * (out + taps - 1) - x.shape[2]), (0, 0)])
    edges = ((i, _WIDE * taps - across.taps - i) for i in range(_WIDE))
    w = jnp.concatenate([jnp.pad(w, [(0, 0), edge, (0, 0), (0, 0)]) for edge in edges], -1)
    x, w = x.reshape(*x.shape[:2], -1, _WIDE * _VECTOR), w.reshape(down.taps, taps, -1, w.shape[-1])
    y = _dense(x, w, geometry)
    return y.reshape(*y.shape[:2], _WIDE * out, -1)[:, :, : across.out]


def _bundle(geometry: Geometry, channels: int, features: int, groups: int) -> int:
    """How many groups make one dense convolution, or 0 if none suits."""
    narrow, few = channels // groups, features // groups
    if tap_count(geometry) * narrow > EXACT_FLOAT_DEPTH:  # The zeros between groups add nothing.
        return 0
    counts = (n for n in range(max(_BUNDLE // narrow, 1), 0, -1) if groups % n == 0)
    return next((n for n in counts if not (n * narrow % _VECTOR or n * few % _VECTOR)), 0)


def _diagonal(w: jax.Array, groups: int) -> jax.Array:
    """A grouped filter as a dense one, with zeros from each group to the others."""
    channels, features = w.shape[-2:]
    w = jnp.tile(w, (1, 1, groups, 1))
    row, column = (lax.broadcasted_iota(jnp.int32, w.shape, axis) for axis in (2, 3))
    return jnp.where(row // channels == column // (features // groups), w, jnp.int8(0))


def _dense(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def sums(x: jax.Array, w: jax.Array) -> jax.Array:
        strides, axes = [axis.stride for axis in geometry], ("NHWC", "HWIO", "NHWC")
        x, w = lax.optimization_barrier((x, w))
        y = lax.conv_general_dilated(x, w, strides, "VALID", dimension_numbers=axes, **INTO_INT32)
        # XLA finds cuDNN's kernel only if the conversion follows, and is not undone at once.
        return lax.optimization_barrier(y.astype(jnp.float32)).astype(jnp.int32)

    @sums.def_vmap
    def _(count: int, mapped: list[bool], x: jax.Array, w: jax.Array) -> tuple[jax.Array, bool]:
        if not mapped[1]:
            y = sums(lax.collapse(x, 0, 2), w)
            return y.reshape(*x.shape[:2], *y.shape[1:]), True
        # JAX's own rule for a stack of filters is a grouped convolution.
        images = x if mapped[0] else lax.broadcast(x, [count])
        return lax.map(lambda pair: sums(*pair), (images, w)), True

    return sums(x, w)
