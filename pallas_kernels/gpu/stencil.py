"""Depthwise convolution and pooling: windows that never mix channels, on the threads' own ALUs.

Threads take the output's pixels and channels in memory order, so every access is coalesced. Each
computes several rows, which share their loads; neighbouring columns meet in the L1 cache.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_kernels.geometry import Axis, Geometry, out_shape, taps
from pallas_kernels.gpu import strips, tables
from pallas_kernels.gpu.filters import Filter, Windows
from pallas_kernels.gpu.strips import Strips
from pallas_kernels.gpu.tiles import QUAD

# Given the image row at which strips start and their column, a function that gives rows of them.
Reader = Callable[[jax.Array, jax.Array], Callable[[Sequence[int]], jax.Array]]


def stencil(
    x: jax.Array, geometry: Geometry, applied: Filter, rows: int, interpret: bool = False
) -> jax.Array:
    """The filter's result for each window: (batch, *out, channels).

    Args:
        x: Bytes, (batch, height, width, channels). 4 divides the channels.
        geometry: The two spatial axes.
        applied: One of `filters`.
        rows: How many output rows a thread computes. They never change the result.
        interpret: Whether to run in the interpreter.
    """
    (down, across), batch, quads = geometry, len(x), x.shape[-1] // QUAD
    threads = (batch, pl.cdiv(down.out, rows), across.out, quads)

    def kernel(inputs: Any, out_gmem: Any, table_smem: Any) -> None:
        x_gmem, pad_gmem, table_gmem, refs = inputs
        # L2 still holds the end of a large image that was just written.
        image, *place = strips.coordinates(threads, backwards=True)
        fill = None if pad_gmem is None else pad_gmem[0]

        def read(top: jax.Array, column: jax.Array) -> Callable[[Sequence[int]], jax.Array]:
            at = _strips((batch, down.size, across.size, quads), image, top, column, place[-1])
            at = at._replace(alike=inner_rows(down, rows))
            return lambda wanted: strips.load(x_gmem, at, wanted, fill, interpret)

        def table() -> Any:
            if table_gmem is not None:  # Its barrier comes late, so as to hold up no load.
                tables.copy(table_gmem, table_smem, 1, interpret)
            return table_smem

        where = threads, [image, *place], out_gmem
        applied.combine(windows(geometry, rows, *where, read, table, interpret), refs)

    inputs = x.ravel(), applied.pad_value, applied.table, applied.operands
    result = jax.ShapeDtypeStruct((batch, *out_shape(geometry), x.shape[-1]), applied.dtype)
    how = math.prod(threads), interpret, [tables.scratch(applied.table)]
    return strips.launch(f"int8_{applied.name}", kernel, inputs, result, *how)


def windows(
    geometry: Geometry,
    rows: int,
    threads: tuple[int, ...],
    coordinates: Sequence[jax.Array],
    out_gmem: Any,
    read: Reader,
    table: Callable[[], Any],
    interpret: bool,
) -> Windows:
    """The windows of threads at these coordinates in a grid of (images, strips, columns, quads).

    The result is flat in `out_gmem`. A thread outside the grid stores nothing.
    """
    (down, across), (image, strip, column, quad) = geometry, coordinates
    top, left = strip * (rows * down.stride) - down.before, column * across.stride - across.before
    steps = range(0, rows * down.stride, down.stride)
    columns = [read(top, left + tap * across.dilation) for tap in range(across.taps)]
    pixels = [columns[j]([r + i * down.dilation for r in steps]) for i, j in taps(geometry)]
    shape = threads[0], down.out, across.out, threads[-1]
    target = _strips(shape, image, strip * rows, column, quad)
    target = target._replace(alike=inner_rows(Axis(down.out, 1), rows))
    store = functools.partial(strips.store, out_gmem, target, interpret=interpret)
    load = functools.partial(strips.load_operand, quad=quad, rows=rows, interpret=interpret)
    return Windows(pixels, top, left, load, table, store)


def inner_rows(down: Axis, rows: int) -> range:
    """The rows, counted from the top of a strip's windows, that no strip has outside the image."""
    last = (pl.cdiv(down.out, rows) - 1) * rows * down.stride - down.before
    return range(down.before, down.size - last)


def _strips(
    shape: tuple[int, ...], image: jax.Array, top: jax.Array, column: jax.Array, quad: jax.Array
) -> Strips:
    batch, height, width, quads = shape
    start = ((image * height + top) * width + column) * quads + quad
    inside = (image < batch) & (column >= 0) & (column < width)
    return Strips(start, jnp.where(inside, top, np.int32(strips.NOWHERE)), width * quads, height)
