"""The adapter to the kernels for depthwise convolution and max pooling."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxblock.backends import adapters, weights
from jaxblock.backends.mosaic_gpu import device, epilogues
from jaxblock.backends.problem import Problem, Sizes, is_per_row
from jaxblock.backends.target import Target
from jaxblock.quantization import stages
from pallas_kernels.fixed_point import mul_high_under_xla
from pallas_kernels.geometry import Axis, Geometry, tap_count
from pallas_kernels.gpu import tiles as tiling


def why_not(sizes: Sizes) -> str | None:
    if len(sizes.geometry) > 2:
        return "its depthwise and pooling kernels take one or two spatial axes"
    if (count := tap_count(sizes.geometry)) > tiling.MAX_STENCIL_TAPS:
        return f"it unrolls at most {tiling.MAX_STENCIL_TAPS} taps, and the window has {count}"
    padded = sizes.batch * math.prod(axis.padded for axis in sizes.geometry)
    if padded * -(-sizes.features // tiling.QUAD) >= 2**30:
        return "it counts an image's words in 30 bits; split the batch"
    return None


def rows(sizes: Sizes, cores: int) -> int:
    return tiling.strip_rows(sizes.batch, _two_axes(sizes.geometry), sizes.features, cores)


def depthwise(
    problem: Problem, sizes: Sizes, rows: int, roundings: tuple[Any, ...], interpret: bool
) -> jax.Array:
    from pallas_kernels.gpu import stencil

    w = weights.plain(problem.w.blocks).reshape(-1, sizes.features).astype(jnp.int32)
    if problem.w_zero_point is not None:
        w -= jnp.broadcast_to(problem.w_zero_point, w.shape)
    fused = not any(map(is_per_row, jax.tree.leaves(problem.stage)))
    w, bias, stage = jax.tree.map(_whole_quads, (w, problem.bias, problem.stage if fused else None))
    x = jnp.repeat(problem.x, sizes.features // sizes.channels, axis=-1)
    y = stencil.depthwise(
        _as_image(x),
        w,
        bias,
        jnp.int32(0) if problem.pad_value is None else problem.pad_value,
        _two_axes(sizes.geometry),
        epilogues.epilogue(stage, None, None, roundings, interpret),
        rows,
        interpret,
    )
    y = adapters.varying_like(problem, y[..., : sizes.features].reshape(sizes.out_shape))
    if not fused and problem.stage is not None:
        y = stages.apply(problem.stage, y, mul_high_under_xla)
    return problem.plus_residual(y)


def why_not_pool(sizes: Sizes, target: Target, interpret: bool) -> str | None:
    return device.why_not(target, interpret) or why_not(sizes)


def configure_pool(sizes: Sizes, target: Target, interpret: bool) -> int:
    return rows(sizes, device.cores(target, interpret))


def max_pool(x: jax.Array, geometry: Geometry, rows: int, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu import stencil

    def pool(x: jax.Array) -> jax.Array:
        y = stencil.max_pool(_as_image(x), _two_axes(geometry), rows, interpret)[..., : x.shape[-1]]
        return adapters.varying_like(x, y if len(geometry) == 2 else y[:, :, 0])

    return adapters.map_as_batch(pool, x)


def _two_axes(geometry: Geometry) -> Geometry:
    return (*geometry, Axis(1, 1))[:2]


def _as_image(x: jax.Array) -> jax.Array:
    return _whole_quads(x if x.ndim == 4 else x[:, :, None])


def _whole_quads(x: jax.Array) -> jax.Array:
    """Fills up the channels with copies of the last, which suit whichever formula it suits."""
    if not x.ndim:
        return x
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % tiling.QUAD)], mode="edge")
