"""int8 convolution as an implicit GEMM. A matmul is the case with no spatial axes.

A tile's rows are a box of output pixels. For each filter tap, the copy engine fetches that box of
the image, shifted, and fills what lies outside with zeros. No patch matrix is ever stored.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import borders
from pallas_kernels.geometry import Geometry, kernel_shape, out_shape
from pallas_kernels.gpu import epilogue as epilogues
from pallas_kernels.gpu import memory, pipeline
from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.indices import divide, unravel
from pallas_kernels.gpu.tiles import ALIGNMENT, CONSUMERS, Tiles, box_counts

# Blocks that run at the same time stay within this many features, so that they meet in L2.
_BAND_FEATURES = 2048


def implicit_gemm(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    geometry: Geometry,
    epilogue: Epilogue,
    tiles: Tiles,
    interpret: bool = False,
) -> jax.Array:
    """`epilogue(conv(x, w) + bias)` with zeros as padding: (batch, *out, features).

    Args:
        x: int8, (batch, *image, channels).
        w: int8, (features, taps, channels rounded up to 16 with zeros). 8-bit wgmma cannot
            transpose an operand, so channels come last.
        bias: int32: (features,), or one such row for each class of `borders`.
        geometry: The spatial axes, whose `copy_rank` is at most 5.
        epilogue: What to make of the sums.
        tiles: Any of `tiles.candidates`. They never change the result.
        interpret: Whether to run in the interpreter.
    """
    if x.dtype != jnp.int8 or w.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {w.dtype}")
    features, _, channels = w.shape
    pixels = (x.shape[0], *out_shape(geometry))
    itemsize = jnp.dtype(epilogue.dtype).itemsize
    stored_features = features + -features % (ALIGNMENT // itemsize)

    counts = box_counts(pixels, tiles.box)
    boxes = math.prod(counts)
    grid = (pl.cdiv(boxes, tiles.team), pl.cdiv(features, tiles.n))
    steps = (*kernel_shape(geometry), pl.cdiv(channels, tiles.k))
    bias_is_table = bias is not None and bias.ndim == 2

    def locate(item: jax.Array, member: Any) -> tuple[jax.Array, list[jax.Array], jax.Array]:
        """A consumer's box, which may be one past the last; its first pixel; its first feature."""
        group, column = _banded(item, grid, _BAND_FEATURES // tiles.n)
        box = group * tiles.team + member
        index = unravel(jnp.minimum(box, boxes - 1), counts)
        return box, [i * side for i, side in zip(index, tiles.box, strict=True)], column * tiles.n

    def kernel(inputs: Any, out_gmem: Any, x_views: Any, w_views: Any, *scratch: Any) -> None:
        x_gmem, w_gmem, bias_gmem, operands_gmem, shortcut_gmem = inputs
        out_views, ring = scratch

        def fetch(item: jax.Array) -> Callable[[jax.Array, jax.Array, Any], None]:
            places = [locate(item, member) for member in range(tiles.team)]

            def start_copies(step: jax.Array, slot: jax.Array, barrier: Any) -> None:
                *tap, block = unravel(step, steps)
                for member, (_, corner, _) in enumerate(places):
                    index = _box_index(geometry, tiles, corner, tap, block * tiles.k, channels)
                    at = slot * tiles.team + member
                    memory.load_box(x_gmem, index, x_views, at, barrier, interpret)
                columns, depth = pl.ds(places[0][2], tiles.n), pl.ds(block * tiles.k, tiles.k)
                index = [columns, divide(step, steps[-1])[0], depth]
                memory.load_box(w_gmem, index, w_views, slot, barrier, interpret)

            return start_copies

        def compute_tile(
            formula: Formula, item: jax.Array, consumer: Any, member: Any, each_step: Any
        ) -> None:
            box, corner, column = locate(item, member)
            shape = (tiles.rows, tiles.n)
            if bias_is_table:
                first = _table_index(geometry, tiles, corner, grid[1] * tiles.n) + column
                start = memory.gather_rows(bias_gmem, first, tiles.n, interpret)
            else:
                start = None if bias is None else epilogues.load(bias_gmem, box, column, shape)

            def multiply(acc: Any, slot: jax.Array) -> None:
                plgpu.wgmma(acc, x_views[1].at[slot * tiles.team + member], w_views[1].at[slot].T)

            acc = memory.accumulate(
                shape, start, lambda acc: each_step(functools.partial(multiply, acc)), interpret
            )

            @pl.when(box < boxes)
            def _store() -> None:
                width, buffers = tiles.store_columns(itemsize), tiles.store_buffers(itemsize)
                rows = [pl.ds(at, side) for at, side in zip(corner, tiles.box, strict=True)]
                for chunk, at in enumerate(range(0, tiles.n, width)):
                    load = functools.partial(
                        epilogues.load, box=box, column=column + at, shape=(tiles.rows, width)
                    )
                    value = formula(acc[:, at : at + width], jax.tree.map(load, operands_gmem))
                    plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
                    target = out_gmem.at[(*rows, pl.ds(column + at, width))]
                    slot = consumer * buffers + chunk % buffers
                    memory.store_box(value, out_views, slot, target, interpret)

        def compute(*work: Any) -> None:
            general = functools.partial(compute_tile, epilogue.formula, *work)
            if epilogue.shortcut is None:
                return general()
            # Branching any later lets the compiler merge the two epilogues' starts, and spill.
            shortcut = functools.partial(compute_tile, epilogue.shortcut[0], *work)
            return lax.cond(shortcut_gmem[0] != 0, shortcut, general)

        pipeline.run(ring, tiles, math.prod(grid), math.prod(steps), fetch, compute)

    inputs = (
        _strided_view(x, geometry, channels),
        w,
        None if bias is None else epilogues.whole_tiles(bias, tiles).ravel(),
        jax.tree.map(lambda operand: epilogues.arrange(operand, tiles), epilogue.operands),
        None if epilogue.shortcut is None else epilogue.shortcut[1].astype(jnp.int32).reshape(1),
    )
    arrays, structure = jax.tree.flatten(inputs)
    buffers = functools.partial(memory.box_buffers, interpret=interpret)
    out = plgpu.kernel(
        lambda *refs: kernel(structure.unflatten(refs[: len(arrays)]), *refs[len(arrays) :]),
        out_type=jax.ShapeDtypeStruct((*pixels, stored_features), epilogue.dtype),
        scratch_types=[
            buffers(tiles.stages * tiles.team, tiles.box, tiles.k, jnp.int8),
            buffers(tiles.stages, (tiles.n,), tiles.k, jnp.int8),
            buffers(
                CONSUMERS * tiles.store_buffers(itemsize),
                tiles.box,
                tiles.store_columns(itemsize),
                epilogue.dtype,
            ),
            pipeline.ring(tiles),
        ],
        grid=(min(math.prod(grid), tiles.blocks),),
        grid_names=(pipeline.BLOCK_AXIS,),
        num_threads=CONSUMERS + 1,
        thread_name=pipeline.WARPGROUP_AXIS,
        kernel_name="int8_conv" if geometry else "int8_matmul",
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*arrays)
    return out[..., :features]


def _banded(item: jax.Array, grid: tuple[int, int], band: int) -> tuple[jax.Array, jax.Array]:
    """The row and column of an item, when each band of columns is finished before the next."""
    if grid[1] <= band:
        return divide(item, grid[1])
    return plgpu.planar_snake(item, grid, 1, band)


def _strided_view(x: jax.Array, geometry: Geometry, channels: int) -> jax.Array:
    """The image with each strided axis split as (position, phase), since copies have no stride.

    The last axis's phase joins the channels. This is free unless a size has to be rounded up.
    """
    # Pallas leaves an axis of one position out of a copy, and its bounds check with it.
    positions = [max(pl.cdiv(a.size, a.stride), 1 + (a.padded > a.size)) for a in geometry]
    pairs = list(zip(positions, geometry, strict=True))
    missing = [0, *(n * a.stride - a.size for n, a in pairs), channels - x.shape[-1]]
    x = jnp.pad(x, [(0, n) for n in missing])
    shape = [x.shape[0]]
    for n, axis in pairs[:-1]:
        shape += [n, axis.stride] if axis.stride > 1 else [n]
    return x.reshape(*shape, *positions[-1:], -1)


def _box_index(
    geometry: Geometry,
    tiles: Tiles,
    corner: list[jax.Array],
    tap: list[jax.Array],
    channel: jax.Array,
    channels: int,
) -> list[Any]:
    """Where in the strided view a box of outputs reads through one tap."""
    index: list[Any] = [pl.ds(corner[0], tiles.box[0])]
    for dim, (axis, t) in enumerate(zip(geometry, tap, strict=True), 1):
        back = pl.cdiv(axis.before, axis.stride)
        ahead, phase = divide(t * axis.dilation + back * axis.stride - axis.before, axis.stride)
        index.append(pl.ds(corner[dim] + ahead - back, tiles.box[dim]))
        if dim == len(geometry):
            # A last block of channels may run into the next pixel, where it meets zero weights.
            channel += phase * channels
        elif axis.stride > 1:
            index.append(phase)
    return [*index, pl.ds(channel, tiles.k)]


def _table_index(
    geometry: Geometry, tiles: Tiles, corner: list[jax.Array], row_length: int
) -> jax.Array:
    """(rows, 8): where each pixel of a box finds its first eight biases in the flat table."""
    row, lane = (
        plgpu.broadcasted_iota(jnp.int32, (tiles.rows, 8), axis, layout=memory.WGMMA)
        for axis in range(2)
    )
    position = []
    for at, side in zip(corner[:0:-1], tiles.box[:0:-1], strict=True):
        position.insert(0, at + (row & (side - 1)))
        row >>= side.bit_length() - 1
    return borders.class_of(geometry, position) * row_length + lane
