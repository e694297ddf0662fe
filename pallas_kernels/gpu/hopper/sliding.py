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

from pallas_kernels.fixed_point import INT32_MAX, INT32_MIN
from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.hopper import fragments, memory, resident
from pallas_kernels.gpu.hopper.resident import Parameters
from pallas_kernels.gpu.hopper.resident_tiles import DEPTH, WARP_ROWS
from pallas_kernels.gpu.hopper.sliding_tiles import Sizes, Tiles
from pallas_kernels.gpu.indices import divide, repeat, unravel
from pallas_kernels.gpu.tiles import WARPS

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
    """`epilogue(conv(x, w) + bias)`, or the pool of that.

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
    if x.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype}")
    plan = _Plan(sizes, tiles, interpret)
    # A tile has the same features of each of its pixels.
    w = w.reshape(sizes.pixels, -1, tiles.n, sizes.depth).swapaxes(0, 1).reshape(-1, sizes.depth)
    layer = resident.Layer(w, bias, epilogue)

    def work(turns: resident.Turns, images: Any, layers: Any, results: Any) -> None:
        x_gmem, pad_gmem, choice_gmem = images
        refs = _Refs(x_gmem, 0 if pad_gmem is None else pad_gmem[0], layers[0], results[0])
        epilogue.branch(choice_gmem, functools.partial(_work, plan, turns, refs))

    (y,) = resident.launch(
        work,
        (x.ravel(), pad_value, epilogue.choice),
        [resident.arranged(layer, tiles.n, sizes.unfolding.channels, sizes.pixels)],
        [jax.ShapeDtypeStruct((math.prod(sizes.out_shape),), epilogue.dtype)],
        math.prod(sizes.grid(tiles)),
        tiles,
        "int8_sliding_conv" + "_max_pool" * bool(sizes.window),
        interpret,
    )
    return y.reshape(sizes.out_shape)


class _Refs(NamedTuple):
    x_gmem: Any
    pad_value: Any
    layer: Parameters
    out_gmem: Any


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
    def looks_left(self) -> bool:
        """Whether a window's third pixel is on the left of its pair."""
        return not self.sizes.halo or self.sizes.window[1].before == 1

    def locate(self, tile: jax.Array) -> _Place:
        """With a halo, a warp's first row only lends its sums to the second."""
        sizes, (batch, _, width) = self.sizes, self.sizes.gemm.pixels
        row = resident.row_numbers()
        warp, place = divide(row, WARP_ROWS)
        place = fragments.place_in_warp(row) - 1 if sizes.halo else place
        number = (tile * WARPS + warp) * (WARP_ROWS - sizes.halo) + place
        last = batch * width - 1
        nearest = jnp.clip(number, 0, last)
        image, across = divide(nearest if self.looks_left else last - nearest, width)
        return _Place(
            image, across, (place >= 0) & (number <= last) & (across < sizes.out_shape[2])
        )


def _work(plan: _Plan, turns: resident.Turns, refs: _Refs, formula: Formula) -> None:
    sizes, tiles = plan.sizes, plan.tiles

    @repeat(turns.length)
    def _(turn: jax.Array) -> None:
        tile, strip, column = unravel(turns.item(turn), sizes.grid(tiles))
        place, first = plan.locate(tile), strip * tiles.strip
        rows = first, jnp.minimum(first + tiles.strip, sizes.out_shape[1])
        load = functools.partial(_load, plan, refs, place)

        def start(row: jax.Array) -> Window:
            return [load(row + tap) for tap in range(sizes.taps)]

        def advance(window: Window, row: jax.Array) -> tuple[Window, jax.Array]:
            """The next row's window, and this row's sums."""
            ahead, weights = load(row + sizes.taps), column * (sizes.depth // DEPTH)
            product = fragments.Product(window * sizes.gemm.planes, refs.layer.w, weights)
            return [*window[1:], ahead], fragments.sums([product], plan.interpret)[0]

        store = functools.partial(_store, plan, refs, formula, place, column * tiles.n)
        slide = functools.partial(_slide_pool, plan, place) if sizes.window else _slide
        slide(rows, start, advance, store)


def _slide(rows: Any, start: Callable[..., Window], advance: Any, store: Any) -> None:
    def step(row: jax.Array, window: Window) -> Window:
        window, sums = advance(window, row)
        store(row, sums)
        return window

    lax.fori_loop(rows[0], rows[1], step, start(rows[0]))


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
            most = jnp.where(is_inside, np.int32(INT32_MAX), np.int32(INT32_MIN))
            largest = jnp.minimum(largest, most)
        return window, largest

    def step(row: jax.Array, carried: Any) -> Any:
        (window, above), top = carried, 2 * row - down.before + shared
        window, upper = pooled(window, top, overhangs)
        upper = jnp.maximum(upper, above[0]) if shared else upper
        window, lower = pooled(window, top + 1, overhangs)
        store(row, jnp.maximum(upper, lower))
        return window, [lower] * shared

    top = 2 * rows[0] - down.before
    window, *above = pooled(start(top), top, down.before) if shared else (start(top),)
    lax.fori_loop(rows[0], rows[1], step, (window, above))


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


def _load(plan: _Plan, refs: _Refs, place: _Place, row: jax.Array) -> jax.Array:
    """What the tile's pixels have in one row of the unfolded image."""
    (down, across), word = plan.sizes.unfolding.geometry, plan.sizes.unfolding.channels
    top, column = row * down.stride - down.before, place.across * across.stride - across.before
    start = (place.image * down.size + top) * across.size + column
    is_inside = ((top >= -i) & (top < down.size - i) for i in range(down.taps))
    widths = [jnp.where(each, np.int32(across.size), np.int32(0)) for each in is_inside]
    stretches = [i * across.size for i in range(down.taps)], across.taps, word
    ends = fragments.Ends(column, widths, refs.pad_value)
    return fragments.load(refs.x_gmem, start, *stretches, ends, plan.interpret)


def _store(
    plan: _Plan, refs: _Refs, formula: Formula, place: _Place, at: Any, row: Any, sums: jax.Array
) -> None:
    (_, height, width, features), n, layer = plan.sizes.out_shape, plan.tiles.n, refs.layer
    bias, operands = resident.load((layer.bias, layer.operands), at, n, plan.interpret)
    y = formula(sums if bias is None else sums + bias, operands, None, layer.table)
    pixel, run = (place.image * height + row) * width + place.across, resident.run_of(n)
    start = pixel * (features // run) + divide(at, run)[0]
    room = jnp.where(place.is_kept, np.int32(n), np.int32(0))
    memory.store_runs(y, run, refs.out_gmem, start, room, False, plan.interpret)
