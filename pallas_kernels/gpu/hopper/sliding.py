"""A convolution of few channels whose patches stay in registers, and the max pool after it.

A tile's rows are pixels side by side, through one image and on into the next. A warpgroup slides
them down a strip of the image. At each step it loads only the image rows that are new to its
patches, so no patch matrix is stored and no row is fetched once for each tap.

A pool takes the largest sums, and only those are rounded. That gives the same bytes, because the
output stage never falls as a sum rises. A tile's row then has the two pixels of one stride.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.fixed_point import INT32_MAX, INT32_MIN
from pallas_kernels.gpu import tables
from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.forms import SLIDING_DEPTH
from pallas_kernels.gpu.hopper import fragments, memory, operands
from pallas_kernels.gpu.hopper.sliding_tiles import ROWS, WARP_ROWS, Sizes, Tiles
from pallas_kernels.gpu.indices import divide, repeat, unravel
from pallas_kernels.gpu.tiles import WARPS
from pallas_kernels.patches import Patches

_BLOCK_AXIS, _WARPGROUP_AXIS = "block", "warpgroup"

Window = list[jax.Array]  # A tile's patches: the part that each tap down the filter reads.


def sliding_conv(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    pad_value: jax.Array | None,
    epilogue: Epilogue,
    sizes: Sizes,
    tiles: Tiles,
    interpret: bool = False,
) -> jax.Array:
    """`epilogue(conv(x, w) + bias)`, and any pool of that, flattened.

    Args:
        x: int8: the image of which `sizes.gemm` has the unfolding.
        w: As for `implicit_gemm`, of `sizes.gemm`.
        bias: int32, (features,).
        pad_value: An int32 scalar, or None for zero.
        epilogue: It gives bytes, with no operand that varies by row.
        sizes: Any that `sliding_tiles.takes`.
        tiles: Any of `sliding_tiles.candidates`. They never change the result.
        interpret: Whether to run in the interpreter.
    """
    if x.dtype != jnp.int8 or w.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {w.dtype}")
    plan = _Plan(sizes, tiles, interpret)

    def by_feature(array: jax.Array) -> jax.Array:
        return memory.in_runs(array, plan.run) if array.ndim else array

    w, bias, parameters = jax.tree.map(by_feature, (w, bias, epilogue.operands))
    # A tile has the same features of each of its pixels.
    w = fragments.as_loaded(w, plan.unfolding.channels)
    w = w.reshape(sizes.pixels, -1, tiles.n, sizes.depth).swapaxes(0, 1).reshape(-1, sizes.depth)
    inputs = _Inputs(x.ravel(), w, bias, pad_value, parameters, epilogue.choice, epilogue.table)
    arrays, structure = jax.tree.flatten(inputs)

    def kernel(*refs: Any) -> None:
        gmem = jax.tree.unflatten(structure, refs[: len(arrays)])
        out_gmem, *scratch = refs[len(arrays) :]
        smem = _Scratch(*scratch)
        _preload(plan, gmem, smem)
        epilogue.branch(gmem.choice, functools.partial(_work, plan, gmem, smem, out_gmem))

    scratch = _Scratch(
        w=memory.box_buffers(plan.weight_tiles, (plan.n,), SLIDING_DEPTH, jnp.int8, interpret),
        table=tables.scratch(epilogue.table),
        preloaded=plgpu.Barrier(num_arrivals=plan.weight_tiles),
    )
    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((math.prod(sizes.out_shape),), epilogue.dtype),
        scratch_types=list(scratch),
        grid=(plan.blocks,),
        grid_names=(_BLOCK_AXIS,),
        num_threads=tiles.consumers,
        thread_name=_WARPGROUP_AXIS,
        kernel_name="int8_sliding_conv" + "_max_pool" * bool(sizes.window),
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*map(jnp.atleast_1d, arrays))


class _Inputs(NamedTuple):
    x: Any
    w: Any
    bias: Any
    pad_value: Any
    operands: Any
    choice: Any
    table: Any


class _Scratch(NamedTuple):
    w: Any
    table: Any
    preloaded: Any


class _Place(NamedTuple):
    """For each row of a tile: its image, its place across that, and whether its result counts."""

    image: jax.Array
    across: jax.Array
    is_kept: jax.Array


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that is static about a launch."""

    sizes: Sizes
    tiles: Tiles
    interpret: bool

    @property
    def unfolding(self) -> Patches:
        assert self.sizes.gemm.unfolding
        return self.sizes.gemm.unfolding

    @property
    def grid(self) -> tuple[int, int, int]:
        return self.sizes.grid(self.tiles)

    @property
    def blocks(self) -> int:
        return min(math.prod(self.grid), self.tiles.blocks)

    @property
    def n(self) -> int:
        """The columns of a tile's sums."""
        return self.sizes.pixels * self.tiles.n

    @property
    def steps(self) -> int:
        return self.sizes.depth // SLIDING_DEPTH

    @property
    def weight_tiles(self) -> int:
        return self.grid[2] * self.steps

    @property
    def run(self) -> int:
        """The bytes that a thread stores at once."""
        return min(16, self.tiles.n // 4)

    @property
    def looks_left(self) -> bool:
        """Whether a window's third pixel is on the left of its pair."""
        return not self.sizes.halo or self.sizes.window[1].before == 1

    def locate(self, tile: jax.Array) -> _Place:
        """With a halo, a warp's first row only lends its sums to the second."""
        sizes, (batch, _, width) = self.sizes, self.sizes.gemm.pixels
        row = plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), 0, layout=memory.WGMMA)
        warp, place = divide(row, WARP_ROWS)
        place = fragments.place_in_warp(row) - 1 if sizes.halo else place
        number = (tile * WARPS + warp) * (WARP_ROWS - sizes.halo) + place
        last = batch * width - 1
        nearest = jnp.clip(number, 0, last)
        image, across = divide(nearest if self.looks_left else last - nearest, width)
        return _Place(
            image, across, (place >= 0) & (number <= last) & (across < sizes.out_shape[2])
        )


def _preload(plan: _Plan, gmem: _Inputs, smem: _Scratch) -> None:
    @pl.when(lax.axis_index(_WARPGROUP_AXIS) == 0)
    def _() -> None:
        @repeat(plan.weight_tiles)
        def _(slot: jax.Array) -> None:
            column, step = divide(slot, plan.steps)
            index = [pl.ds(column * plan.n, plan.n), pl.ds(step * SLIDING_DEPTH, SLIDING_DEPTH)]
            memory.load_box(gmem.w, index, smem.w, slot, smem.preloaded, plan.interpret)

    if gmem.table is not None:  # Each warpgroup writes all of it, so none waits for another.
        tables.copy(gmem.table, smem.table, 1, plan.interpret)
    plgpu.barrier_wait(smem.preloaded)


def _work(plan: _Plan, gmem: _Inputs, smem: _Scratch, out_gmem: Any, formula: Formula) -> None:
    sizes, tiles, workers = plan.sizes, plan.tiles, plan.blocks * plan.tiles.consumers
    worker = lax.axis_index(_WARPGROUP_AXIS) * plan.blocks + lax.axis_index(_BLOCK_AXIS)
    fill = jnp.int32(0) if gmem.pad_value is None else gmem.pad_value[0]

    @repeat(divide(math.prod(plan.grid) - worker + workers - 1, workers)[0])
    def _(turn: jax.Array) -> None:
        tile, strip, column = unravel(worker + turn * workers, plan.grid)
        place, first = plan.locate(tile), strip * tiles.strip
        rows = first, jnp.minimum(first + tiles.strip, sizes.out_shape[1])
        load = functools.partial(_load, plan, gmem.x, fill, place)

        def start(row: jax.Array) -> Window:
            return [load(row + tap) for tap in range(sizes.taps)]

        def advance(window: Window, row: jax.Array) -> tuple[Window, jax.Array]:
            """The next row's window, and this row's sums."""
            ahead, planes = load(row + sizes.taps), window * sizes.gemm.planes
            sums = fragments.products(planes, smem.w[1], column * plan.steps, plan.interpret)
            return [*window[1:], ahead], sums

        store = functools.partial(_store, plan, gmem, smem, out_gmem, formula, place, column)
        slide = functools.partial(_slide_pool, plan, place) if sizes.window else _slide
        slide(rows, start, advance, store)


def _slide(rows: Any, start: Callable[..., Window], advance: Any, store: Any) -> None:
    def step(row: jax.Array, window: Window) -> Window:
        window, sums = advance(window, row)
        store(row, sums)
        return window

    lax.fori_loop(*rows, step, start(rows[0]))


def _slide_pool(
    plan: _Plan, place: _Place, rows: Any, start: Callable[..., Window], advance: Any, store: Any
) -> None:
    """Each step convolves two rows. A window of three has the last step's second row too."""
    down, shared = plan.sizes.window[0], plan.sizes.window[0].taps - 2
    overhangs = down.span(down.out) - down.before > down.size

    def pooled(window: Window, row: jax.Array, may_be_padding: Any) -> tuple[Window, jax.Array]:
        window, sums = advance(window, row)
        largest = _across(plan, place, sums)
        if may_be_padding:
            is_inside = (row >= 0) & (row < down.size)
            largest = jnp.minimum(largest, jnp.where(is_inside, *np.int32([INT32_MAX, INT32_MIN])))
        return window, largest

    def step(row: jax.Array, carried: Any) -> Any:
        (window, above), top = carried, 2 * row - down.before + shared
        window, upper = pooled(window, top, overhangs)
        upper = functools.reduce(jnp.maximum, above, upper)
        window, lower = pooled(window, top + 1, overhangs)
        store(row, jnp.maximum(upper, lower))
        return window, [lower] * shared

    top = 2 * rows[0] - down.before
    window, *above = pooled(start(top), top, down.before) if shared else (start(top),)
    lax.fori_loop(*rows, step, (window, above))


def _across(plan: _Plan, place: _Place, sums: jax.Array) -> jax.Array:
    """The largest of each pair of pixels, and of the neighbouring pair's nearer one."""
    n, width = plan.tiles.n, plan.sizes.gemm.pixels[2]
    left, right = sums[:, :n], sums[:, n:]
    if not plan.sizes.halo:
        return jnp.maximum(left, right)
    third = fragments.preceding(right if plan.looks_left else left, plan.interpret)
    at_edge = memory.repeat_columns(place.across, n, plan.interpret) == (
        0 if plan.looks_left else width - 1
    )
    return jnp.maximum(jnp.maximum(left, right), jnp.where(at_edge, left, third))


def _load(plan: _Plan, x_gmem: Any, fill: jax.Array, place: _Place, row: jax.Array) -> jax.Array:
    """What the tile's pixels have in one row of the unfolded image."""
    down, across = plan.unfolding.geometry
    top, column = row * down.stride - down.before, place.across * across.stride - across.before
    start = (place.image * down.size + top) * across.size + column
    widths = [
        jnp.where((top >= -i) & (top < down.size - i), np.int32(across.size), np.int32(0))
        for i in range(down.taps)
    ]
    how = across.size, across.taps, plan.unfolding.channels, fill, plan.interpret
    return fragments.load(x_gmem, start, column, widths, *how)


def _store(
    plan: _Plan,
    gmem: _Inputs,
    smem: _Scratch,
    out_gmem: Any,
    formula: Formula,
    place: _Place,
    column: jax.Array,
    row: jax.Array,
    sums: jax.Array,
) -> None:
    (_, height, width, features), at = plan.sizes.out_shape, column * plan.tiles.n
    load = functools.partial(
        operands.load, box=None, column=at, shape=sums.shape, interpret=plan.interpret
    )
    sums = sums if gmem.bias is None else sums + load(gmem.bias)
    y = formula(sums, jax.tree.map(load, gmem.operands), None, smem.table)
    start = ((place.image * height + row) * width + place.across) * features + at
    room = jnp.where(place.is_kept, np.int32(plan.tiles.n), np.int32(0))
    memory.store_runs(y, plan.run, out_gmem, start, room, False, plan.interpret)
