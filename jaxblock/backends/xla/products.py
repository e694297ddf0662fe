"""Sums of int8 products in int32, each in a form that XLA runs both well and rightly.

Images come padded. `on_cpu`, `on_gpu`, `in_float32` and `in_int8` give (batch, *out, features).
Every product states its precision, or else `jax_default_matmul_precision` could make it inexact.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxblock import _compat
from jaxblock.backends import local, weights
from jaxblock.backends.sums import INTO_INT32
from jaxblock.backends.weights import PackedWeights
from jaxblock.backends.xla import cudnn, patches
from pallas_kernels.geometry import Axis, Geometry, out_shape, tap_count, taps
from pallas_kernels.tpu.tiles import EXACT_FLOAT_DEPTH

# The CPU's int8 convolution is several times slower on other channel counts.
_CPU_CHANNEL_MULTIPLE = 4
# With fewer features and few channels, it can take ten times as long.
_CPU_LEAST_FEATURES = 17
_CPU_FEW_ROWS = 32
# A matrix with a shorter side than this gains nothing from tensor cores.
_TENSOR_CORE_SIDE = 16
_IN_FLOAT16 = lax.DotAlgorithmPreset.F16_F16_F32


def on_cpu(x: jax.Array, w: PackedWeights, geometry: Geometry, groups: int) -> jax.Array:
    """Operands stay int8: widening one before the product costs 20 times."""
    if geometry:
        return _conv_on_cpu(x, weights.plain(w.blocks), geometry, groups)
    k_axis = 0 if w.layout.tag == "io" else 1
    return _dot_on_cpu(x, weights.stored_as(w, ("io", "oi")[k_axis]), k_axis)


def on_gpu(
    x: jax.Array,
    w: PackedWeights,
    geometry: Geometry,
    groups: int,
    devices: int = 1,
    has_cudnn: bool = True,
) -> jax.Array:
    """cuDNN's convolution or float dots. XLA may split the dots over this many devices.

    XLA cannot compile a convolution into int32 for a GPU, and its int8 dot cannot be trusted there:
    a tile 16 deep doubles every sum (JAX 0.11.2, H100). A 16-bit dot may become a loop that
    rounds each product to 16 bits, even if it names the algorithm BF16_BF16_F32. One that names
    F16_F16_F32 is compiled as it says or not at all. So dots that may get the loop take float32.
    """
    shape = (len(x), *out_shape(geometry), w.shape[-1])
    sides = math.prod(shape[:-1]), math.prod(w.shape[:-1]), shape[-1] // groups

    def wide(arrays: Any) -> jax.Array:
        return in_float32(arrays[0], arrays[1], geometry, groups)

    def narrow(arrays: Any) -> jax.Array:
        return _in_runs(arrays[0], arrays[1], geometry, groups, jnp.float16, _IN_FLOAT16)

    def convolution(arrays: Any) -> jax.Array:
        return cudnn.convolve(arrays[0], weights.plain(arrays[1].blocks), geometry, groups)

    if has_cudnn and devices == 1 and cudnn.takes(len(x), geometry, x.shape[-1], shape[-1], groups):
        return local.here_or_elsewhere((x, w), shape, jnp.int32, "cuda", convolution, wide)
    if min(sides) < _TENSOR_CORE_SIDE * devices:
        return wide((x, w))
    # A program for several platforms cannot so much as name an algorithm that one of them lacks.
    return local.here_or_elsewhere((x, w), shape, jnp.int32, "cuda", narrow, wide)


def in_float32(x: jax.Array, w: PackedWeights, geometry: Geometry, groups: int) -> jax.Array:
    """Exact however it is compiled: bfloat16 and TF32 hold a byte, and float32 a product of two."""
    return _in_runs(x, w, geometry, groups, jnp.float32, lax.Precision.DEFAULT)


def in_int8(x: jax.Array, w: PackedWeights, geometry: Geometry, groups: int) -> jax.Array:
    """Patches and an int8 dot."""
    rows, columns = _as_matrices(x, w, geometry, groups)
    acc = jnp.einsum("mgk,gkn->mgn", rows, columns, **INTO_INT32)
    return acc.reshape(len(x), *out_shape(geometry), -1)


def _in_runs(
    x: jax.Array,
    w: PackedWeights,
    geometry: Geometry,
    groups: int,
    dtype: DTypeLike,
    precision: lax.PrecisionLike,
) -> jax.Array:
    """Dots into float32, in runs so short that every partial sum is an exact integer."""
    rows, columns = _as_matrices(x.astype(dtype), w, geometry, groups)
    depth = rows.shape[-1]
    runs = math.ceil(depth / EXACT_FLOAT_DEPTH)
    missing = -depth % (runs * 8)  # Tensor cores want rows of whole 16 bytes.
    rows = _grow(rows, 2, missing).reshape(len(rows), groups * runs, -1)
    columns = _grow(columns, 1, missing).reshape(groups * runs, -1, columns.shape[-1])
    # The barriers keep int8, and layouts that it fails to compile, out of XLA's matmul kernel.
    operands = _row_major(rows, 1), _row_major(columns.astype(dtype), 0 if groups > 1 else 2)
    sums = jnp.einsum(
        "mgk,gkn->gmn", *operands, precision=precision, preferred_element_type=jnp.float32
    )
    sums = lax.optimization_barrier(sums).astype(jnp.int32).reshape(groups, runs, *sums.shape[1:])
    acc = sums.sum(axis=1, dtype=jnp.int32).swapaxes(0, 1)
    return acc.reshape(len(x), *out_shape(geometry), -1)


def _as_matrices(
    x: jax.Array, w: PackedWeights, geometry: Geometry, groups: int
) -> tuple[jax.Array, jax.Array]:
    """Patches as (pixels, groups, K), and weights as (groups, K, features / groups)."""
    rows = patches.by_group(patches.extract(x, geometry), geometry, groups)
    columns = weights.plain(w.blocks).reshape(rows.shape[-1], groups, -1).swapaxes(0, 1)
    return rows.reshape(-1, *rows.shape[-2:]), columns


def _dot_on_cpu(x: jax.Array, matrix: jax.Array, k_axis: int) -> jax.Array:
    rows, columns = x.shape[0], matrix.shape[1 - k_axis]
    # A single row or column leaves the int8 library for a loop up to 30 times slower.
    x, matrix = _at_least_two(x, 0), _at_least_two(matrix, 1 - k_axis)
    if k_axis == 1 and rows <= _CPU_FEW_ROWS < columns:
        # The library repacks its right operand on every call, so that should be the small one.
        return lax.optimization_barrier(_dot(matrix, x, 1)).T[:rows]
    return _dot(x, matrix, k_axis)[:rows, :columns]


def _dot(a: jax.Array, b: jax.Array, k_axis: int) -> jax.Array:
    return lax.dot_general(a, b, (((1,), (k_axis,)), ((), ())), **INTO_INT32)


def _conv_on_cpu(x: jax.Array, w: jax.Array, geometry: Geometry, groups: int) -> jax.Array:
    """XLA's own convolution, always on two spatial axes: on one or three it is 50 times slower."""
    shape = (x.shape[0], *out_shape(geometry), w.shape[-1])
    if groups == 1 and patches.suits_space_to_depth(geometry, x.shape[-1]):
        x, w, geometry = patches.space_to_depth(x, w, geometry)
    if groups == 1 and not _compat.HAS_CPU_CONVOLUTION:
        rows = patches.extract(lax.optimization_barrier(x), geometry)
        return _dot_on_cpu(lax.collapse(rows, 0, -1), lax.collapse(w, 0, -1), 0).reshape(shape)
    if len(geometry) == 1:
        x, w, geometry = x[:, None], w[None], (Axis(1, 1), *geometry)
    if len(geometry) == 3:
        x = patches.by_group(patches.unfold_axis(x, geometry, 0), geometry[:1], groups)
        x = x.reshape(-1, *x.shape[2:4], x.shape[4] * x.shape[5])
        w = jnp.moveaxis(w, 0, 2).reshape(*w.shape[1:3], -1, w.shape[-1])
        geometry = geometry[1:]
    if groups == 1 and (missing := -x.shape[-1] % _CPU_CHANNEL_MULTIPLE):
        x, w = _grow(x, 3, missing), _grow(w, 2, missing)
    if groups == 1 and w.shape[-1] < _CPU_LEAST_FEATURES:
        w = _grow(w, 3, _CPU_LEAST_FEATURES - w.shape[-1])
    acc = lax.conv_general_dilated(
        # Fused with the flattening, a pad would divide to find each byte's place.
        _row_major(lax.optimization_barrier(x), 1),
        _row_major(w, 0),
        [axis.stride for axis in geometry],
        "VALID",
        rhs_dilation=[axis.dilation for axis in geometry],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
        **INTO_INT32,
    )
    return _row_major(acc, 1)[..., : shape[-1]].reshape(shape)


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


def _row_major(x: jax.Array, kept: int) -> jax.Array:
    """Pins the memory order of all but the first `kept` axes, which may be sharded.

    XLA folds a neighbouring transpose into a product's layouts; a CPU then runs the convolution as
    a plain loop, 60 times slower. A layout constraint would say it, but cannot be exported.
    """
    return lax.optimization_barrier(x.reshape(*x.shape[:kept], -1)).reshape(x.shape)


def _at_least_two(x: jax.Array, axis: int) -> jax.Array:
    return _grow(x, axis, 1) if x.shape[axis] == 1 else x


def _grow(x: jax.Array, axis: int, by: int) -> jax.Array:
    return jnp.pad(x, [(0, by if dim == axis else 0) for dim in range(x.ndim)])
