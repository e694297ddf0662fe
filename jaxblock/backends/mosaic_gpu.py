"""The adapter to the Hopper kernels."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.backends import weights, xla
from jaxblock.backends.problem import Problem, Sizes, is_per_row
from jaxblock.backends.target import Target
from jaxblock.backends.xla import patches
from jaxblock.quantization import FixedPoint, OutputStage, checks
from pallas_kernels import borders
from pallas_kernels.geometry import reads_padding, tap_count
from pallas_kernels.gpu import tiles as tiling
from pallas_kernels.patches import Im2colProblem, Patches

PLATFORM = "cuda"

_HOPPER = re.compile(r"\bG?H\d{2,3}\b")  # H20, H100, H200, H800, GH200.
_LEAST_JAX = (0, 11, 2)
_MOVABLE = ("int8", "uint8", "int16", "int32", "float16", "bfloat16", "float32")
_H100_CORES = 132
_INTERPRETED_CORES = 2  # Few, so that small tests loop over tiles as large problems do.


@dataclasses.dataclass(frozen=True)
class Config:
    """The tiles, and whether the stage's shifts allow its fast twin: None if they are traced."""

    tiles: tiling.Tiles
    fast_rounding: bool | None


def why_not(sizes: Sizes, target: Target, interpret: bool) -> str | None:
    if reason := _why_not_here(target, interpret):
        return reason
    if sizes.groups > 1:
        return "it has no grouped or depthwise convolution"
    if tiling.copy_rank(_kernel_sizes(sizes).geometry) > tiling.MAX_COPY_RANK:
        return "a 3-D convolution may be strided only along its last axis"
    return None


def why_not_im2col(
    patches: Patches, dtype: np.dtype, target: Target, interpret: bool
) -> str | None:
    if reason := _why_not_here(target, interpret):
        return reason
    if dtype.name not in _MOVABLE:
        return f"it moves {', '.join(_MOVABLE)}, not {dtype}"
    pixels = patches.batch * math.prod(axis.padded for axis in patches.geometry)
    if max(pixels, patches.columns) >= 2**31:
        return "it counts pixels and columns in 31 bits; take a window"
    return None


def im2col(
    x: jax.Array, pad_value: jax.Array, patches: Patches, problem: Im2colProblem, interpret: bool
) -> jax.Array:
    from pallas_kernels.gpu.im2col import im2col as kernel

    return _varying_like((x, pad_value), kernel(x, pad_value, patches, problem, interpret))


def configure(sizes: Sizes, stage: OutputStage | None, target: Target, interpret: bool) -> Config:
    cores = _INTERPRETED_CORES if interpret else target.cores or _H100_CORES
    fast: bool | None = False
    if isinstance(stage, FixedPoint) and stage.dtype != jnp.int32:
        fast = None if checks.is_traced(stage.shift) else bool(_shifts_right(stage.shift))
    return Config(_tiles(sizes, stage, cores), fast)


def weight_layout(rank: int) -> str:
    return f"o{weights.spatial_letters(rank)}I{tiling.ALIGNMENT}i"


def run(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    if sizes.is_empty:
        return xla.run(problem, sizes, xla.Config(), False)
    launch = jax.custom_batching.custom_vmap(lambda p: _launch(p, sizes, config, interpret))
    launch.def_vmap(
        lambda count, mapped, p: (_run_mapped(p, mapped[0], count, sizes, config, interpret), True)
    )
    return _varying_like(problem, launch(problem))


def _why_not_here(target: Target, interpret: bool) -> str | None:
    if not interpret and not _HOPPER.search(target.kind):
        return f"it needs a Hopper GPU, but the target is {target.kind}"
    if jax.__version_info__ < _LEAST_JAX:
        return f"it needs JAX {'.'.join(map(str, _LEAST_JAX))} or later, not {jax.__version__}"
    if target.may_be_sharded:
        return "XLA cannot split a kernel over devices; call the op inside jax.shard_map"
    return None


def _varying_like(operands: Any, out: jax.Array) -> jax.Array:
    """Inside shard_map, a kernel's result is not marked as varying where its operands are."""
    done, *axes = (jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves((out, operands)))
    return lax.pcast(out, tuple(frozenset().union(*axes) - done), to="varying")


def _run_mapped(
    problem: Problem, mapped: Any, count: int, sizes: Sizes, config: Config, interpret: bool
) -> jax.Array:
    """`run` for `count` problems. `mapped` says which of the leaves have that leading axis."""

    def retiled(sizes: Sizes, cores: int) -> Config:
        return dataclasses.replace(config, tiles=_tiles(sizes, problem.stage, cores))

    only_x = not any(jax.tree.leaves(mapped._replace(x=False)))
    if only_x and not any(map(is_per_row, jax.tree.leaves(problem.stage))):
        merged = dataclasses.replace(sizes, batch=count * sizes.batch)
        problem = problem._replace(x=problem.x.reshape(merged.batch, *problem.x.shape[2:]))
        out = run(problem, merged, retiled(merged, config.tiles.blocks), interpret)
        return out.reshape(count, *sizes.out_shape)

    def one(i: jax.Array) -> jax.Array:
        element = jax.tree.map(lambda leaf, has: leaf[i] if has else leaf, problem, mapped)
        return _launch(element, sizes, config, interpret)

    if sizes.geometry:  # A convolution's copies have no axis to spare.
        return lax.map(one, jnp.arange(count))
    config = retiled(sizes, max(1, config.tiles.blocks // count))
    axes = jax.tree.map(lambda has: 0 if has else None, mapped)
    return jax.vmap(lambda p: _launch(p, sizes, config, interpret), (axes,))(problem)


def _launch(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu.gemm import implicit_gemm

    x, w, geometry, bias = problem.x, problem.w, sizes.geometry, problem.bias
    pad = functools.partial(patches.pad, x, geometry, problem.pad_value)
    row_term = None
    if problem.w_zero_point is not None:
        row_term = patches.window_sums(pad(), geometry, 1), problem.w_zero_point

    if patches.suits_space_to_depth(geometry, sizes.channels):
        x, folded, geometry = patches.space_to_depth(pad(), weights.plain(w.blocks), geometry)
        w = weights.pack_weights(folded)
    elif problem.pad_value is not None and reads_padding(geometry):
        tap_sums = weights.plain(w.sums).reshape(-1, sizes.features)
        table = borders.corrections(geometry, tap_sums, problem.pad_value)
        bias = table if bias is None else table + bias[None]

    stored = weights.stored_as(w, weight_layout(len(geometry)))
    stored = stored.reshape(sizes.features, tap_count(geometry), -1)
    epilogue = _epilogue(problem.stage, row_term, config.fast_rounding, interpret)
    return implicit_gemm(x, stored, bias, geometry, epilogue, config.tiles, interpret)


def _epilogue(stage: Any, row_term: Any, fast_rounding: bool | None, interpret: bool) -> Any:
    from pallas_kernels.gpu import instructions
    from pallas_kernels.gpu.epilogue import Epilogue
    from pallas_kernels.gpu.rounding import scale_down

    def formula(acc: jax.Array, operands: Any, fast: bool) -> jax.Array:
        stage, row_term = operands
        if row_term is not None:
            acc -= row_term[0] * row_term[1]
        if stage is None:
            return acc
        if not fast:
            return stage._apply(acc, functools.partial(instructions.mul_high, interpret=interpret))
        y = scale_down(acc, stage.multiplier, stage.shift, stage.rounding, interpret) + stage.offset
        return instructions.saturate(jnp.clip(y, stage.min, stage.max), stage.dtype, interpret)

    shortcut = None
    if fast_rounding is None:
        shortcut = functools.partial(formula, fast=True), _shifts_right(stage.shift)
    general = functools.partial(formula, fast=bool(fast_rounding))
    return Epilogue(
        general, (stage, row_term), jnp.int32 if stage is None else stage.dtype, shortcut
    )


def _shifts_right(shift: Any) -> Any:
    return (shift >= tiling.LEAST_FAST_SHIFT).all()


def _kernel_sizes(sizes: Sizes) -> Sizes:
    """The problem as the kernel gets it."""
    if not patches.suits_space_to_depth(sizes.geometry, sizes.channels):
        return sizes
    channels = sizes.channels * math.prod(axis.stride for axis in sizes.geometry)
    geometry = patches.folded_geometry(sizes.geometry)
    return dataclasses.replace(sizes, channels=channels, geometry=geometry)


def _tiles(sizes: Sizes, stage: OutputStage | None, cores: int) -> tiling.Tiles:
    s, itemsize = _kernel_sizes(sizes), 4 if stage is None else stage.dtype.itemsize
    return tiling.choose_tiles(s.batch, s.geometry, s.channels, s.features, itemsize, cores)
