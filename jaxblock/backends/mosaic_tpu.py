"""The adapter to the TPU kernels."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.backends import adapters, weights, xla
from jaxblock.backends.problem import Problem, Sizes
from jaxblock.backends.target import Target
from jaxblock.backends.xla import patches
from jaxblock.quantization import Dequantize, OutputStage
from jaxblock.quantization.checks import Array
from pallas_kernels.fixed_point import mul_high_by_limbs
from pallas_kernels.geometry import Geometry, tap_count
from pallas_kernels.patches import Im2colProblem, Patches
from pallas_kernels.tpu import tiles as tiling

PLATFORM = "tpu"

# v5e is "TPU v5 lite", v5p "TPU v5", v6e "TPU v6 lite". v4's matrix unit takes no int8.
_SUPPORTED = re.compile(r"TPU( v5| v6|7x)")
_MOVABLE = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float16", "bfloat16", "float32")
_TOO_LARGE = "the pixels that the filter spans do not fit VMEM"


def why_not(sizes: Sizes, target: Target, interpret: bool) -> str | None:
    if reason := _why_not_here(target, interpret):
        return reason
    if sizes.groups > 1:
        return "it has no grouped or depthwise convolution"
    if sizes.is_empty:
        return None
    return _why_not_unroll(_kernel_sizes(sizes).geometry) or (None if _tiles(sizes) else _TOO_LARGE)


def why_not_im2col(
    patches: Patches, dtype: np.dtype, target: Target, interpret: bool
) -> str | None:
    if reason := _why_not_here(target, interpret) or _why_not_unroll(patches.geometry):
        return reason
    if dtype.name not in _MOVABLE:
        return f"it moves {', '.join(_MOVABLE)}, not {dtype}"
    if 0 in patches.shape or tiling.choose_patch_tiles(patches, (1, 1), dtype.itemsize):
        return None
    return _TOO_LARGE


def im2col(
    x: jax.Array, pad_value: jax.Array, sizes: Patches, problem: Im2colProblem, interpret: bool
) -> jax.Array:
    from pallas_kernels.tpu.im2col import im2col as kernel

    tiles = tiling.choose_patch_tiles(sizes, problem.block_shape, x.dtype.itemsize)
    assert tiles, "why_not_im2col has found the smallest to fit"
    # Mosaic cannot load every dtype on every chip, but it can load integers of each width.
    x_bits, fill = (
        lax.bitcast_convert_type(a, f"int{8 * x.dtype.itemsize}") for a in (x, pad_value)
    )
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
        bits = kernel(x_bits, fill, sizes.geometry, tiles, interpret)
    columns = lax.bitcast_convert_type(bits, x.dtype)
    # The other column orders interleave lanes, which Mosaic's stores cannot do.
    groups = sizes.channels if sizes.channels_first else sizes.groups
    return patches.by_group(columns, sizes.geometry, groups)


def configure(
    sizes: Sizes, stage: OutputStage | None, bias: Array | None, target: Target, interpret: bool
) -> tiling.Tiles | None:
    return None if sizes.is_empty else _tiles(sizes)


def weight_layout(rank: int) -> str:
    return weights.spatial_letters(rank) + "io"


def run(problem: Problem, sizes: Sizes, tiles: tiling.Tiles | None, interpret: bool) -> jax.Array:
    if tiles is None:
        return xla.run(problem, sizes, xla.Config(), False)

    def launch(problem: Problem) -> jax.Array:
        return _launch(problem, sizes, tiles, interpret)

    def retiled(problem: Problem, sizes: Sizes) -> jax.Array:
        return run(problem, sizes, _tiles(sizes), interpret)

    def run_mapped(count: int, mapped: Any, problem: Problem) -> tuple[jax.Array, bool]:
        out = adapters.as_one_batch(problem, mapped[0], count, sizes, retiled)
        return adapters.one_by_one(launch, mapped, problem) if out is None else out, True

    mappable = jax.custom_batching.custom_vmap(launch)
    mappable.def_vmap(run_mapped)
    return mappable(problem)


def _launch(problem: Problem, sizes: Sizes, tiles: tiling.Tiles, interpret: bool) -> jax.Array:
    from pallas_kernels.tpu.gemm import implicit_gemm

    stage = problem.stage
    if isinstance(stage, Dequantize) and stage.dtype == jnp.float16:  # Mosaic cannot round to it.
        wide = problem._replace(stage=Dequantize(stage.scale, stage.row_scale))
        return _launch(wide, sizes, tiles, interpret).astype(stage.dtype)

    x, w, geometry = problem.x, weights.plain(problem.w.blocks), sizes.geometry
    pad = functools.partial(patches.pad, x, geometry, problem.pad_value)
    row_term = None
    if problem.w_zero_point is not None:
        row_term = patches.window_sums(pad(), geometry, 1), problem.w_zero_point
    if patches.suits_space_to_depth(geometry, sizes.channels):
        x, w, geometry = patches.space_to_depth(pad(), w, geometry)

    dtype = np.dtype(np.int32) if stage is None else stage.dtype
    with jax.enable_x64(False):  # Mosaic has no 64-bit indices.
        return implicit_gemm(
            adapters.varying_like(problem, x),
            w.reshape(tap_count(geometry), -1, sizes.features),
            jnp.int32(0) if problem.pad_value is None else problem.pad_value,
            geometry,
            _finish,
            (row_term, problem.bias, stage),
            dtype,
            tiles,
            interpret,
        )


def _finish(acc: jax.Array, operands: Any) -> jax.Array:
    row_term, bias, stage = operands
    if row_term is not None:
        acc -= row_term[0] * row_term[1]
    if bias is not None:
        acc += bias
    return acc if stage is None else stage._apply(acc, mul_high_by_limbs)


def _why_not_here(target: Target, interpret: bool) -> str | None:
    if not interpret and not _SUPPORTED.match(target.kind):
        return f"it needs a TPU v5e, v5p, v6e or 7x, but the target is {target.kind}"
    # Interpreted, the kernel is XLA's int8 dot, which can be wrong on a GPU.
    if interpret and not target.kind.startswith(("cpu", "TPU")):
        return f"it is interpreted on a CPU, not on {target.kind}; use jax.default_device"
    return adapters.MAY_BE_SHARDED if target.may_be_sharded else None


def _why_not_unroll(geometry: Geometry) -> str | None:
    if (count := tap_count(geometry)) > tiling.MAX_TAPS:
        return f"it unrolls at most {tiling.MAX_TAPS} taps, and the filter has {count}"
    return None


def _tiles(sizes: Sizes) -> tiling.Tiles | None:
    s = _kernel_sizes(sizes)
    return tiling.choose_tiles(s.batch, s.geometry, s.channels, s.features)


def _kernel_sizes(sizes: Sizes) -> Sizes:
    """The problem as the kernel gets it: a network's stem goes through `space_to_depth`."""
    if not patches.suits_space_to_depth(sizes.geometry, sizes.channels):
        return sizes
    channels = sizes.channels * math.prod(axis.stride for axis in sizes.geometry)
    geometry = patches.folded_geometry(sizes.geometry)
    return dataclasses.replace(sizes, channels=channels, geometry=geometry)
