"""The adapter to the kernels for depthwise convolution and pooling."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxblock.backends import adapters, weights
from jaxblock.backends.gpu import device, elementwise, epilogues
from jaxblock.backends.interface import Operation
from jaxblock.backends.problems import (
    AveragePool,
    Contraction,
    ContractionArrays,
    MaxPool,
    Pool,
    Problem,
    SumPixels,
)
from jaxblock.backends.target import Target
from jaxblock.backends.xla.pooling import means
from jaxblock.quantization import stages
from pallas_kernels.fixed_point import mul_high_under_xla
from pallas_kernels.geometry import Axis, Geometry, tap_count
from pallas_kernels.gpu import tiles as tiling


def why_not(batch: int, geometry: Geometry, features: int) -> str | None:
    if len(geometry) > 2:
        return "its depthwise and pooling kernels take one or two spatial axes"
    if (count := tap_count(geometry)) > tiling.MAX_STENCIL_TAPS:
        return f"it unrolls at most {tiling.MAX_STENCIL_TAPS} taps, and the window has {count}"
    padded = batch * math.prod(axis.padded for axis in geometry)
    if padded * -(-features // tiling.QUAD) >= 2**30:
        return "it counts an image's words in 30 bits; split the batch"
    return None


def rows(batch: int, geometry: Geometry, features: int, cores: int, in_bytes: bool = False) -> int:
    return tiling.strip_rows(batch, _two_axes(geometry), features, cores, in_bytes)


def depthwise(
    arrays: ContractionArrays,
    problem: Contraction,
    rows: int,
    roundings: tuple[Any, ...],
    interpret: bool,
) -> jax.Array:
    fused = not problem.is_per_row
    own = arrays if fused else arrays._replace(stage=None)
    applied = depthwise_filter(own, problem, roundings, interpret)
    x = jnp.repeat(arrays.x, problem.features // problem.channels, axis=-1)
    y = _filtered(x, problem, applied, rows, interpret)
    y = adapters.varying_like(arrays, y)
    if not fused and arrays.stage is not None:
        y = stages.apply(arrays.stage, y, mul_high_under_xla)
    return y


def depthwise_filter(
    arrays: ContractionArrays, problem: Contraction, roundings: tuple[Any, ...], interpret: bool
) -> Any:
    from pallas_kernels.gpu import filters

    w = weights.plain(arrays.w.blocks).reshape(-1, problem.features)
    if arrays.w_zero_point is not None:
        w = (w.astype(jnp.int32) - jnp.broadcast_to(arrays.w_zero_point, w.shape)).astype(jnp.int16)
    w, bias, stage = jax.tree.map(_whole_quads, (w, arrays.bias, arrays.stage))
    epilogue = epilogues.epilogue(stage, arrays.table, None, roundings, interpret)
    geometry = _two_axes(problem.geometry)
    return filters.depthwise(w, bias, arrays.pad_value, geometry, epilogue, interpret)


def why_not_pool(problem: Pool, target: Target, interpret: bool) -> str | None:
    return why_not(problem.batch, problem.geometry, problem.channels)


def configure_pool(problem: Pool, target: Target, interpret: bool) -> int:
    return rows(problem.batch, problem.geometry, problem.channels, device.cores(target, interpret))


def max_pool(in_halves: bool, x: jax.Array, problem: Pool, rows: int, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu import filters

    return _filtered(x, problem, filters.maximum(x.dtype, in_halves, interpret), rows, interpret)


def why_not_average(problem: AveragePool, target: Target, interpret: bool) -> str | None:
    if sums := _as_sums(problem):
        return elementwise.why_not_sum(sums, target, interpret)
    return why_not_pool(problem, target, interpret)


def configure_average(problem: AveragePool, target: Target, interpret: bool) -> int | tiling.Rows:
    if sums := _as_sums(problem):
        return elementwise.configure_sum(sums, target, interpret)
    return configure_pool(problem, target, interpret)


def average_pool(x: jax.Array, problem: AveragePool, cut: Any, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu import filters

    if sums := _as_sums(problem):
        totals = elementwise.sum_pixels(x.reshape(len(x), sums.pixels, -1), sums, cut, interpret)
        return means(totals.reshape(problem.out_shape), problem)
    applied = filters.mean(x.dtype, _two_axes(problem.geometry), problem.ties_up, interpret)
    return _filtered(x, problem, applied, cut, interpret)


def _filtered(
    x: jax.Array, problem: Contraction | Pool, applied: Any, rows: int, interpret: bool
) -> jax.Array:
    from pallas_kernels.gpu.stencil import stencil

    image = _whole_quads(x if x.ndim == 4 else x[:, :, None])
    y = stencil(image, _two_axes(problem.geometry), applied, rows, interpret)
    return y[..., : x.shape[-1]].reshape(problem.out_shape)


def _as_sums(problem: AveragePool) -> SumPixels | None:
    """The sums of a pool whose one window is the whole image, and too large for the stencil."""
    pixels = tap_count(problem.geometry)
    is_whole = all(axis.size == axis.taps == axis.padded for axis in problem.geometry)
    if is_whole and pixels > tiling.MAX_STENCIL_TAPS:
        return SumPixels(problem.batch, pixels, problem.channels, problem.x_dtype)
    return None


def _two_axes(geometry: Geometry) -> Geometry:
    return (*geometry, Axis(1, 1))[:2]


def _whole_quads(x: jax.Array) -> jax.Array:
    """Fills up the channels with copies of the last, which suit whichever formula it suits."""
    if not x.ndim:
        return x
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -x.shape[-1] % tiling.QUAD)], mode="edge")


def pools(in_halves: bool) -> dict[type[Problem], Operation]:
    """`in_halves` takes maxima with an instruction that cards before Hopper lack."""
    largest = functools.partial(max_pool, in_halves)
    return {
        MaxPool: Operation(why_not=why_not_pool, configure=configure_pool, run=largest),
        AveragePool: Operation(
            why_not=why_not_average, configure=configure_average, run=average_pool
        ),
    }
