"""A convolution and the depthwise layer or pool that reads it, as one kernel.

An item is a strip of output rows, across the whole image. A team of consumers first convolves the
band of rows that the strip's windows read, tile by tile, and leaves those bytes in shared memory.
It then applies the filter to them there. Rows that two bands share are computed twice.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.geometry import out_shape
from pallas_kernels.gpu import stencil, strips, tables
from pallas_kernels.gpu.epilogue import Epilogue
from pallas_kernels.gpu.filters import Filter
from pallas_kernels.gpu.hopper import memory, operands, pipeline
from pallas_kernels.gpu.hopper.conv_stencil_tiles import Sizes, Tiles
from pallas_kernels.gpu.indices import divide, repeat, unravel
from pallas_kernels.gpu.tiles import QUAD


def conv_stencil(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    epilogue: Epilogue,
    applied: Filter,
    sizes: Sizes,
    tiles: Tiles,
    interpret: bool = False,
) -> jax.Array:
    """`stencil(epilogue(conv(x, w) + bias))`: (batch, *out, channels).

    Args:
        x: As for `implicit_gemm`, of `sizes.gemm`.
        w: Likewise.
        bias: int32, (features,).
        epilogue: It gives int8, by one formula, with no operand that varies by row.
        applied: The stencil's filter.
        sizes: Those of both layers.
        tiles: Any of `conv_stencil_tiles.candidates`. They never change the result.
        interpret: Whether to run in the interpreter.
    """
    if x.dtype != jnp.int8 or w.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {w.dtype}")
    plan = _Plan(sizes, tiles, epilogue.formulas[0], applied.combine, interpret)

    def by_feature(array: jax.Array) -> jax.Array:
        if not array.ndim:
            return array
        missing = [(0, -len(array) % tiles.n)] + [(0, 0)] * (array.ndim - 1)
        return memory.in_runs(jnp.pad(array, missing), plan.run)

    w, bias, parameters = jax.tree.map(by_feature, (w, bias, epilogue.operands))
    inputs = _Inputs(
        x.reshape(sizes.batch, -1, x.shape[-1]),
        w,
        bias,
        parameters,
        (epilogue.table, applied.table),
        applied.pad_value,
        applied.operands,
    )
    arrays, structure = jax.tree.flatten(inputs)

    def kernel(*refs: Any) -> None:
        gmem = jax.tree.unflatten(structure, refs[: len(arrays)])
        out_gmem, *scratch = refs[len(arrays) :]
        smem = _Scratch(*scratch)
        roles: Any = _preload, _fetch, _prepare, functools.partial(_compute, out_gmem)
        work = pipeline.Work(*(functools.partial(role, plan, gmem, smem) for role in roles))
        pipeline.run(smem.ring, tiles, plan.items, math.prod(plan.steps), work)

    buffers = functools.partial(memory.box_buffers, dtype=jnp.int8, interpret=interpret)
    weight_tiles = math.prod(plan.steps[1:])
    scratch = _Scratch(
        x=buffers(tiles.stages * tiles.team, (1, tiles.rows), tiles.k),
        w=buffers(weight_tiles, (tiles.n,), tiles.k),
        bands=plgpu.SMEM((tiles.teams * sizes.band_bytes(tiles.strip),), jnp.int8),
        tables=[tables.scratch(table) for table in inputs.tables],
        ring=pipeline.ring(tiles),
        preloaded=plgpu.Barrier(num_arrivals=weight_tiles),
    )
    shape = sizes.batch, *out_shape(sizes.window), sizes.channels
    options: Any = {"scratch_types": list(scratch), "kernel_name": f"int8_conv_{applied.name}"}
    options["out_type"] = jax.ShapeDtypeStruct((math.prod(shape),), applied.dtype)
    launch = pipeline.launch(kernel, tiles, plan.items, interpret, **options)
    return launch(*map(jnp.atleast_1d, arrays)).reshape(shape)


class _Inputs(NamedTuple):
    x: Any
    w: Any
    bias: Any
    operands: Any
    tables: Any
    pad_value: Any
    filter: Any


class _Scratch(NamedTuple):
    """Shared memory. Each team has one of the `bands`, whose bytes lie as an image's do."""

    x: Any
    w: Any
    bands: Any
    tables: Any
    ring: pipeline.Ring
    preloaded: Any


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that is static about a launch."""

    sizes: Sizes
    tiles: Tiles
    formula: Callable[..., jax.Array]
    combine: Callable[..., None]
    interpret: bool

    @property
    def items(self) -> int:
        return self.sizes.batch * self.sizes.strips(self.tiles.strip)

    @property
    def steps(self) -> tuple[int, ...]:
        """Those of an item: (teams' worth of rows, columns of tiles, planes, taps, channels)."""
        return self.sizes.steps(self.tiles)

    @property
    def run(self) -> int:
        """The bytes that a thread stores at once."""
        return 16 if self.tiles.n % 64 == self.sizes.gemm.features % 16 == 0 else 8


def _preload(plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array) -> None:
    (columns, planes, taps, blocks), tiles = plan.steps[1:], plan.tiles

    @repeat(math.prod(plan.steps[1:]))
    def _(slot: jax.Array) -> None:
        column, tap, block = unravel(slot, (columns, planes * taps, blocks))
        index = [pl.ds(column * tiles.n, tiles.n), tap, pl.ds(block * tiles.k, tiles.k)]
        memory.load_box(gmem.w, index, smem.w, slot, smem.preloaded, plan.interpret)


def _fetch(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array
) -> Callable[[jax.Array, jax.Array, Any], None]:
    sizes, tiles, down = plan.sizes, plan.tiles, plan.sizes.window[0]
    image, strip = divide(item, sizes.strips(tiles.strip))
    top = strip * (tiles.strip * down.stride) - down.before

    def start_copies(step: jax.Array, slot: jax.Array, barrier: Any) -> None:
        group, _, _, tap, block = unravel(step, plan.steps)
        first = (top + tap * sizes.taps.dilation) * sizes.width + group * tiles.team * tiles.rows
        for member in range(tiles.team):
            rows = pl.ds(first + member * tiles.rows, tiles.rows)
            index, at = [pl.ds(image, 1), rows, pl.ds(block * tiles.k, tiles.k)], slot * tiles.team
            memory.load_box(gmem.x, index, smem.x, at + member, barrier, plan.interpret)

    return start_copies


def _prepare(plan: _Plan, gmem: _Inputs, smem: _Scratch, *_: Any) -> None:
    for table_gmem, table_smem in zip(gmem.tables, smem.tables, strict=True):
        if table_gmem is not None:  # Each consumer writes all of it, so none waits for another.
            tables.copy(table_gmem, table_smem, 1, plan.interpret)
    plgpu.barrier_wait(smem.preloaded)


def _compute(
    out_gmem: Any, plan: _Plan, gmem: _Inputs, smem: _Scratch, turn: pipeline.Turn
) -> None:
    sizes, tiles = plan.sizes, plan.tiles
    team = divide(turn.consumer, tiles.team)[0]
    start = team * sizes.band_bytes(tiles.strip)
    repeat(math.prod(plan.steps[:2]))(functools.partial(_convolve, plan, gmem, smem, turn, start))
    memory.meet(team, tiles.team, plan.interpret)

    @repeat(divide(sizes.passes - turn.member + tiles.team - 1, tiles.team)[0])
    def _(number: jax.Array) -> None:
        _filter(plan, gmem, smem, out_gmem, turn.item, start, number * tiles.team + turn.member)

    memory.meet(team, tiles.team, plan.interpret)


def _convolve(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, turn: pipeline.Turn, start: Any, tile: jax.Array
) -> None:
    """Puts one tile into the band that lies from `start` on."""
    sizes, tiles, depth = plan.sizes, plan.tiles, math.prod(plan.steps[2:])
    group, column = divide(tile, plan.steps[1])
    shape, at = (tiles.rows, tiles.n), column * tiles.n
    load = functools.partial(
        operands.load, box=None, column=at, shape=shape, interpret=plan.interpret
    )

    def multiply(acc: Any, step: jax.Array, slot: jax.Array) -> None:
        x_smem = smem.x[1].at[slot * tiles.team + turn.member]
        plgpu.wgmma(acc, x_smem, smem.w[1].at[column * depth + step].T)

    def add_products(acc: Any) -> None:
        turn.each_step(functools.partial(multiply, acc), tile * depth, depth)

    (sums,) = memory.accumulate(
        [shape], jax.tree.map(load, gmem.bias), add_products, plan.interpret
    )
    y = plan.formula(sums, jax.tree.map(load, gmem.operands), None, smem.tables[0])
    row = plgpu.broadcasted_iota(jnp.int32, (tiles.rows, 8), 0, layout=memory.WGMMA)
    row, features = row + (group * tiles.team + turn.member) * tiles.rows, sizes.gemm.features
    room = jnp.where(row < sizes.band_rows(tiles.strip), features - at, 0)
    place = divide(start + at, plan.run)[0] + row * (features // plan.run), room
    memory.store_runs(y, plan.run, smem.bands, *place, features % tiles.n > 0, plan.interpret)


def _filter(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, out_gmem: Any, item: Any, start: Any, number: Any
) -> None:
    """Computes the item's strips for one warpgroup's worth of columns and channels."""
    sizes, rows, (down, across) = plan.sizes, plan.tiles.strip, plan.sizes.window
    threads = sizes.batch, sizes.strips(rows), across.out, sizes.channels // QUAD
    column, quad = strips.places(number, threads[2:])
    image, strip = (jnp.full_like(quad, at) for at in divide(item, threads[1]))
    fill = jnp.int32(0) if gmem.pad_value is None else gmem.pad_value[0]

    def read(top: jax.Array, column: jax.Array) -> Callable[[Sequence[int]], jax.Array]:
        nearest = jnp.clip(column, 0, across.size - 1)
        at = strips.Strips(
            divide(start, QUAD)[0] + nearest * threads[-1] + quad,
            jnp.where(column == nearest, top, np.int32(strips.NOWHERE)),
            across.size * threads[-1],
            down.size,
            stencil.inner_rows(down, rows),
        )
        return lambda wanted: strips.load_shared(smem.bands, at, wanted, fill, plan.interpret)

    image = jnp.where(column < across.out, image, np.int32(sizes.batch))
    where = threads, (image, strip, column, quad), out_gmem
    windows = stencil.windows(
        sizes.window, rows, *where, read, lambda: smem.tables[1], plan.interpret
    )
    plan.combine(windows, gmem.filter)
