"""Matmul and convolution under XLA, in pieces whose temporaries stay small."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.backends import weights
from jaxblock.backends.problem import Problem, Sizes, is_per_row, largest_sum
from jaxblock.backends.target import Target
from jaxblock.backends.xla import patches, products, rounding
from jaxblock.quantization import FixedPoint, OutputStage, stages
from jaxblock.quantization.checks import Array
from jaxblock.window import Window
from pallas_kernels.fixed_point import mul_high_under_xla
from pallas_kernels.geometry import Geometry, tap_count, without_padding

Product = Callable[[jax.Array, weights.PackedWeights, Geometry, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    """The most bytes of accumulators and patches to hold at once.

    On CPUs, larger temporaries are page-faulted in on every call, which can triple its time.
    """

    cpu_budget: float = 2**24
    device_budget: float = 2**30
    may_be_sharded: bool = False
    shortcut: rounding.Shortcut | None = None


def why_not(sizes: Sizes, target: Target, interpret: bool) -> None:
    return None


def configure(
    sizes: Sizes, stage: OutputStage | None, bias: Array | None, target: Target, interpret: bool
) -> Config:
    # A loop over a sharded batch would gather it.
    config = Config(math.inf, math.inf, True) if target.may_be_sharded else Config()
    if target.kind != "cpu":
        return config
    return dataclasses.replace(config, shortcut=rounding.shortcut(stage, largest_sum(sizes, bias)))


def weight_layout(rank: int) -> str:
    return weights.spatial_letters(rank) + "io" if rank else "oi"


def run(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    if not sizes.channels or not math.prod(sizes.out_shape):
        return _finish(jnp.zeros(sizes.out_shape, jnp.int32), problem, config)
    if any(axis.padded > axis.size for axis in sizes.geometry):
        padding = problem.x, sizes.geometry, problem.pad_value
        padded = lax.platform_dependent(
            cpu=lambda: patches.pad_on_cpu(*padding, config.may_be_sharded),
            default=lambda: patches.pad(*padding),
        )
        problem = problem._replace(x=padded)
    sizes = dataclasses.replace(sizes, geometry=without_padding(sizes.geometry))
    # Bytes of temporaries per output pixel. Without a stage, the accumulators are the result.
    # Those of a depthwise filter never leave its one fused loop.
    is_fused = sizes.is_depthwise and tap_count(sizes.geometry) <= patches.MAX_UNROLLED_TAPS
    accumulators = 0 if problem.stage is None or is_fused else 4 * sizes.features
    depth = 0 if sizes.is_depthwise else tap_count(sizes.geometry) * sizes.channels
    unfolded = sizes.geometry[0].taps * sizes.channels if len(sizes.geometry) == 3 else 0
    unfolded = unfolded if products.HAS_CPU_CONVOLUTION else depth
    partial_sums = 4 * sizes.features * math.ceil(depth / sizes.groups / products.EXACT_FLOAT_DEPTH)

    def branch(product: Product, pixel_bytes: int, budget: float) -> Callable[[], jax.Array]:
        window = tiling(sizes.out_shape[:-1], budget / max(pixel_bytes, 1))
        return lambda: _in_tiles(problem, sizes, window, functools.partial(_solve, product, config))

    # XLA gathers the batch of a grouped convolution, but not that of patches and a dot.
    on_cpu = products.on_tpu if config.may_be_sharded and sizes.groups > 1 else products.on_cpu
    return lax.platform_dependent(
        cpu=branch(on_cpu, accumulators + unfolded, config.cpu_budget),
        tpu=branch(products.on_tpu, accumulators + depth, config.device_budget),
        default=branch(products.on_gpu, partial_sums + 2 * depth, config.device_budget),
    )


def tiling(shape: Sequence[int], most: float) -> Window:
    """Covers `shape` by equal tiles of at most `most` elements, each contiguous in memory."""
    steps = list(shape)
    for axis, size in enumerate(shape):
        if (inner := math.prod(shape[axis + 1 :])) * size <= most:
            break
        parts = math.ceil(size / max(1, most // inner))
        steps[axis] = math.ceil(size / parts)
        if inner <= most:
            break
    return Window.over(shape, steps)


def _in_tiles(
    problem: Problem, sizes: Sizes, window: Window, solve: Callable[[Problem, Sizes], jax.Array]
) -> jax.Array:
    """Solves the tiles of a window over the output pixels one after another."""
    if math.prod(window.grid) == 1:
        return solve(problem, sizes)
    steps = [dimension.step for dimension in window.dimensions]
    covered = [count * step for count, step in zip(window.grid, steps, strict=True)]
    strides = np.array([1, *(axis.stride for axis in sizes.geometry)], np.int32)

    def pixels_read(outputs: Sequence[int]) -> list[int]:
        return [outputs[0], *(a.span(n) for a, n in zip(sizes.geometry, outputs[1:], strict=True))]

    def cut(array: jax.Array, start: jax.Array, shape: Sequence[int]) -> jax.Array:
        return lax.dynamic_slice(array, (*start, jnp.int32(0)), (*shape, array.shape[-1]))

    def extend(array: jax.Array, shape: Sequence[int]) -> jax.Array:
        missing = [max(0, want - have) for want, have in zip(shape, array.shape, strict=False)]
        return jnp.pad(array, [(0, n) for n in (*missing, 0)])

    x = extend(problem.x, pixels_read(covered))
    stage = jax.tree.map(lambda p: extend(p, covered) if is_per_row(p) else p, problem.stage)
    batch, *image = tile = pixels_read(steps)
    geometry = [dataclasses.replace(a, size=n) for a, n in zip(sizes.geometry, image, strict=True)]
    tile_sizes = dataclasses.replace(sizes, batch=batch, geometry=tuple(geometry))

    def one_tile(start: jax.Array) -> jax.Array:
        part = jax.tree.map(lambda p: cut(p, start, steps) if is_per_row(p) else p, stage)
        # A CPU runs loops slowly that have a moving slice fused in, at either end.
        pixels = lax.optimization_barrier(cut(x, start * strides, tile))
        return lax.optimization_barrier(solve(problem._replace(x=pixels, stage=part), tile_sizes))

    result = lax.map(one_tile, np.array(list(window), np.int32))
    return result.reshape(*covered, sizes.features)[window.region()]


def _solve(product: Product, config: Config, problem: Problem, sizes: Sizes) -> jax.Array:
    x, geometry, zero_point = problem.x, sizes.geometry, problem.w_zero_point
    if sizes.is_depthwise:
        w = weights.plain(problem.w.blocks)[..., 0, :].astype(jnp.int32)
        w = w if zero_point is None else w - jnp.broadcast_to(zero_point, w.shape)
        return _finish(products.depthwise(x, w, geometry), problem, config)

    acc = product(x, problem.w, geometry, sizes.groups)
    if zero_point is not None:
        sums = patches.window_sums(x, geometry, sizes.groups)
        sums = jnp.repeat(sums, sizes.features // sizes.groups, axis=-1)
        acc -= sums * jnp.broadcast_to(zero_point, acc.shape)
    return _finish(acc, problem, config)


def _finish(acc: jax.Array, problem: Problem, config: Config) -> jax.Array:
    if problem.bias is not None:
        acc += jnp.broadcast_to(problem.bias, acc.shape)
    if config.shortcut and isinstance(problem.stage, FixedPoint):
        return rounding.scale_down(problem.stage, acc, config.shortcut)
    return acc if problem.stage is None else stages.apply(problem.stage, acc, mul_high_under_xla)
