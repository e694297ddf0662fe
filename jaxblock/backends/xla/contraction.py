"""Matmul and convolution under XLA, in pieces whose temporaries stay small."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock import _compat
from jaxblock.backends import weights
from jaxblock.backends.problems import Contraction, ContractionArrays, is_per_row
from jaxblock.backends.target import Target
from jaxblock.backends.xla import cudnn, elementwise, patches, products, rounding
from jaxblock.quantization import FixedPoint, stages, wide
from jaxblock.window import Window
from pallas_kernels.fixed_point import mul_high_under_xla
from pallas_kernels.geometry import Axis, Geometry, tap_count, without_padding

Product = Callable[[jax.Array, weights.PackedWeights, Geometry, int], jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    """How a problem runs.

    Attributes:
        cpu_budget: The most bytes of accumulators and patches to hold at once on a CPU, where
            larger temporaries are page-faulted in on every call, which can triple its time.
        device_budget: Likewise elsewhere.
        shortcut: The twin of the stage to run, if any.
        has_int8_tpu: Whether a TPU that runs it is known to sum int8 products in int32.
        has_cudnn: Whether a GPU that runs it has cuDNN's int8 convolution.
        platform: "cpu", "tpu" or "default", if the program needs no other's form.
    """

    cpu_budget: float = 2**24
    device_budget: float = 2**30
    may_be_sharded: bool = False
    shortcut: rounding.Shortcut | None = None
    has_int8_tpu: bool = False
    has_cudnn: bool = True
    platform: str | None = None


def configure(problem: Contraction, target: Target, interpret: bool) -> Config:
    # A loop over a sharded batch would gather it.
    config = Config(math.inf, math.inf, True) if target.may_be_sharded else Config()
    platform = {"cpu": "cpu", "TPU": "tpu"}.get(target.kind[:3], "default")
    return dataclasses.replace(
        config,
        shortcut=rounding.shortcut(problem) if platform == "cpu" else None,
        has_int8_tpu=target.has_int8_matrix_unit,
        has_cudnn=cudnn.runs_on(target.capability),
        platform=platform if target.is_certain else None,
    )


def weight_layout(rank: int) -> str:
    return weights.spatial_letters(rank) + "io" if rank else "oi"


def run(
    arrays: ContractionArrays, problem: Contraction, config: Config, interpret: bool
) -> jax.Array:
    if isinstance(arrays.stage, wide.WideStage):
        upper, lower = wide.bytes_of(arrays.x)
        each = dataclasses.replace(problem, x_dtype=upper.dtype, stage=None)
        parts = {"x": upper, "pad_value": None, "bias": None}, {"x": lower}
        sums = (_through_stage(arrays._replace(stage=None, **p), each, config) for p in parts)
        return arrays.stage.of_sums(*sums)
    y = _through_stage(arrays, problem, config)
    if arrays.table is not None:
        y = elementwise.through_table(y, arrays.table)
    if arrays.residual is None:
        return y
    b, add = arrays.residual
    return add(y, b)


def _through_stage(arrays: ContractionArrays, problem: Contraction, config: Config) -> jax.Array:
    if not problem.channels or not math.prod(problem.out_shape):
        return _finish(jnp.zeros(problem.out_shape, jnp.int32), arrays, config)
    if any(axis.padded > axis.size for axis in problem.geometry):
        padding = arrays.x, problem.geometry, arrays.pad_value
        padded = _by_platform(
            config,
            cpu=lambda: patches.pad_on_cpu(*padding, config.may_be_sharded),
            default=lambda: patches.pad(*padding),
        )
        arrays = arrays._replace(x=padded)
    problem = dataclasses.replace(problem, geometry=without_padding(problem.geometry))
    # Bytes of temporaries per output pixel. Without a stage, the accumulators are the result.
    # Those of a depthwise filter never leave its one fused loop.
    is_fused = problem.is_depthwise and tap_count(problem.geometry) <= patches.MAX_UNROLLED_TAPS
    accumulators = 0 if arrays.stage is None or is_fused else 4 * problem.features
    depth = 0 if problem.is_depthwise else tap_count(problem.geometry) * problem.channels
    unfolded = problem.geometry[0].taps * problem.channels if len(problem.geometry) == 3 else 0
    unfolded = unfolded if _compat.HAS_CPU_CONVOLUTION else depth
    runs = math.ceil(depth / problem.groups / products.EXACT_FLOAT_DEPTH)
    partial_sums = 4 * problem.features * runs

    def branch(product: Product, pixel_bytes: int, budget: float) -> Callable[[], jax.Array]:
        window = tiling(problem.out_shape[:-1], budget / max(pixel_bytes, 1))
        solve = functools.partial(_solve, product, config)
        return lambda: _in_tiles(arrays, problem, window, solve)

    # XLA gathers the batch of a grouped convolution, but not that of patches and a dot.
    on_cpu = products.in_int8 if config.may_be_sharded and problem.groups > 1 else products.on_cpu
    devices = max(jax.device_count(), jax.sharding.get_abstract_mesh().size)
    devices = devices if config.may_be_sharded else 1
    on_gpu = functools.partial(products.on_gpu, devices=devices, has_cudnn=config.has_cudnn)
    sizes = problem.batch, problem.geometry, problem.channels, problem.features, problem.groups
    # Only a program that is sure to stay in this process is sure to get cuDNN, and no patches.
    gpu_patches = 0 if config.platform and config.has_cudnn and cudnn.takes(*sizes) else 4 * depth
    in_int8 = branch(products.in_int8, accumulators + depth, config.device_budget)
    in_float32 = branch(products.in_float32, partial_sums + 4 * depth, config.device_budget)
    return _by_platform(
        config,
        cpu=branch(on_cpu, accumulators + unfolded, config.cpu_budget),
        tpu=in_int8 if config.has_int8_tpu else in_float32,
        default=branch(on_gpu, partial_sums + gpu_patches, config.device_budget),
    )


def _by_platform(config: Config, **branches: Callable[[], jax.Array]) -> jax.Array:
    if config.platform is None:
        return lax.platform_dependent(**branches)
    return branches.get(config.platform, branches["default"])()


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
    arrays: ContractionArrays,
    problem: Contraction,
    window: Window,
    solve: Callable[[ContractionArrays, Contraction], jax.Array],
) -> jax.Array:
    """Solves the tiles of a window over the output pixels one after another."""
    if math.prod(window.grid) == 1:
        return solve(arrays, problem)
    steps = [dimension.step for dimension in window.dimensions]
    covered = [count * step for count, step in zip(window.grid, steps, strict=True)]
    strides = np.array([1, *(axis.stride for axis in problem.geometry)], np.int32)

    def pixels_read(outputs: Sequence[int]) -> list[int]:
        return [outputs[0], *map(Axis.span, problem.geometry, outputs[1:])]

    def cut(array: jax.Array, start: jax.Array, shape: Sequence[int]) -> jax.Array:
        return lax.dynamic_slice(array, (*start, jnp.int32(0)), (*shape, array.shape[-1]))

    def extend(array: jax.Array, shape: Sequence[int]) -> jax.Array:
        missing = [max(0, want - have) for want, have in zip(shape, array.shape, strict=False)]
        return jnp.pad(array, [(0, n) for n in (*missing, 0)])

    x = extend(arrays.x, pixels_read(covered))
    stage = jax.tree.map(lambda p: extend(p, covered) if is_per_row(p) else p, arrays.stage)
    batch, *image = tile = pixels_read(steps)
    geometry = [
        dataclasses.replace(a, size=n) for a, n in zip(problem.geometry, image, strict=True)
    ]
    tile_problem = dataclasses.replace(problem, batch=batch, geometry=tuple(geometry))

    def one_tile(start: jax.Array) -> jax.Array:
        part = jax.tree.map(lambda p: cut(p, start, steps) if is_per_row(p) else p, stage)
        # A CPU runs loops slowly that have a moving slice fused in, at either end.
        pixels = lax.optimization_barrier(cut(x, start * strides, tile))
        return lax.optimization_barrier(solve(arrays._replace(x=pixels, stage=part), tile_problem))

    result = lax.map(one_tile, np.array(list(window), np.int32))
    return result.reshape(*covered, problem.features)[window.region()]


def _solve(
    product: Product, config: Config, arrays: ContractionArrays, problem: Contraction
) -> jax.Array:
    x, geometry, zero_point = arrays.x, problem.geometry, arrays.w_zero_point
    if problem.is_depthwise:
        w = weights.plain(arrays.w.blocks)[..., 0, :].astype(jnp.int32)
        w = w if zero_point is None else w - jnp.broadcast_to(zero_point, w.shape)
        return _finish(products.depthwise(x, w, geometry), arrays, config)

    acc = product(x, arrays.w, geometry, problem.groups)
    if zero_point is not None:
        sums = patches.window_sums(x, geometry, problem.groups)
        sums = jnp.repeat(sums, problem.features // problem.groups, axis=-1)
        acc -= sums * jnp.broadcast_to(zero_point, acc.shape)
    return _finish(acc, arrays, config)


def _finish(acc: jax.Array, arrays: ContractionArrays, config: Config) -> jax.Array:
    if arrays.bias is not None:
        acc += jnp.broadcast_to(arrays.bias, acc.shape)
    if config.shortcut and isinstance(arrays.stage, FixedPoint):
        return rounding.scale_down(arrays.stage, acc, config.shortcut)
    return acc if arrays.stage is None else stages.apply(arrays.stage, acc, mul_high_under_xla)
