"""Sums of int8 products in int32, each in a form that XLA runs well.

Images come padded. Operands reach every dot as int8: widening one first costs 20 times on CPUs.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxblock.backends.xla import patches
from pallas_kernels.geometry import Axis, Geometry, out_shape, tap_count, taps

# The CPU's int8 convolution is several times slower on other channel counts.
_CPU_CHANNEL_MULTIPLE = 4


def matmul(x: jax.Array, w: jax.Array, k_axis: int) -> jax.Array:
    """(M, K) times w, whose axis `k_axis` is K."""
    rows, columns = x.shape[0], w.shape[1 - k_axis]
    # A single row or column leaves the CPU's int8 library for a loop up to 30 times slower.
    x, w = _at_least_two(x, 0), _at_least_two(w, 1 - k_axis)
    acc = lax.dot_general(x, w, (((1,), (k_axis,)), ((), ())), preferred_element_type=jnp.int32)
    return acc[:rows, :columns]


def conv_by_patches(x: jax.Array, w: jax.Array, geometry: Geometry, groups: int) -> jax.Array:
    """For GPUs, where XLA cannot compile an int8 convolution with an int32 result."""
    columns = patches.extract(x, geometry)
    features = w.shape[-1]
    if groups == 1:
        acc = matmul(columns.reshape(-1, columns.shape[-1]), w.reshape(-1, features), 0)
    else:
        acc = jnp.einsum(
            "...gk,kgn->...gn",
            patches.by_group(columns, geometry, groups),
            w.reshape(-1, groups, features // groups),
            preferred_element_type=jnp.int32,
        )
    return acc.reshape(*columns.shape[:-1], features)


def conv_on_cpu(x: jax.Array, w: jax.Array, geometry: Geometry, groups: int) -> jax.Array:
    """XLA's own convolution, always on two spatial axes: on one or three it is 50 times slower."""
    shape = (x.shape[0], *out_shape(geometry), w.shape[-1])
    if groups == 1 and patches.suits_space_to_depth(geometry, x.shape[-1]):
        x, w, geometry = patches.space_to_depth(x, w, geometry)
    if len(geometry) == 1:
        x, w, geometry = x[:, None], w[None], (Axis(1, 1), *geometry)
    if len(geometry) == 3:
        x = patches.by_group(patches.unfold_axis(x, geometry, 0), geometry[:1], groups)
        x = x.reshape(-1, *x.shape[2:4], x.shape[4] * x.shape[5])
        w = jnp.moveaxis(w, 0, 2).reshape(*w.shape[1:3], -1, w.shape[-1])
        geometry = geometry[1:]
    if groups == 1 and (missing := -x.shape[-1] % _CPU_CHANNEL_MULTIPLE):
        x, w = _grow(x, 3, missing), _grow(w, 2, missing)
    acc = lax.conv_general_dilated(
        x,
        w,
        [axis.stride for axis in geometry],
        "VALID",
        rhs_dilation=[axis.dilation for axis in geometry],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        preferred_element_type=jnp.int32,
    )
    return acc.reshape(shape)


def depthwise(x: jax.Array, w: jax.Array, geometry: Geometry) -> jax.Array:
    """Shifted multiply-adds: a grouped convolution is 45 times slower. w is int32 (*kernel, O)."""
    x = jnp.repeat(x, w.shape[-1] // x.shape[-1], axis=-1)

    def product(pixels: jax.Array, weights: jax.Array) -> jax.Array:
        return pixels.astype(jnp.int32) * jnp.broadcast_to(weights, pixels.shape)

    if tap_count(geometry) <= patches.MAX_UNROLLED_TAPS:
        terms = [product(patches.tap_slice(x, geometry, tap), w[tap]) for tap in taps(geometry)]
        return sum(terms[1:], terms[0])

    def term(index: jax.Array) -> jax.Array:
        tap = jnp.unravel_index(index, w.shape[:-1])
        moved = x
        for dim, (t, axis) in enumerate(zip(tap, geometry, strict=True), 1):
            length = x.shape[dim] - axis.reach + 1
            moved = lax.dynamic_slice_in_dim(moved, t * axis.dilation, length, dim)
        return product(patches.tap_slice(moved, geometry, [0] * len(geometry)), w[tap])

    return lax.fori_loop(1, tap_count(geometry), lambda i, acc: acc + term(i), term(jnp.int32(0)))


def _at_least_two(x: jax.Array, axis: int) -> jax.Array:
    return _grow(x, axis, 1) if x.shape[axis] == 1 else x


def _grow(x: jax.Array, axis: int, by: int) -> jax.Array:
    return jnp.pad(x, [(0, by if dim == axis else 0) for dim in range(x.ndim)])
