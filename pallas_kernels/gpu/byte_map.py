"""Concatenation along channels, fused with a table for each channel.

The result is cut into rows of whole pixels, and those into slabs 128 bytes wide. A block keeps to
one slab, whose tables it holds in shared memory. So a thread keeps to four channels: it finds their
piece once, and then only walks down the rows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.gpu import strips, tables
from pallas_kernels.gpu.indices import divide, repeat
from pallas_kernels.gpu.tiles import LANES, QUAD, WARPS, Slabs


def map_bytes(
    pieces: Sequence[jax.Array], table: jax.Array | None, cut: Slabs, interpret: bool = False
) -> jax.Array:
    """`table[x - dtype.min, channel]` for x, the concatenation of the pieces along their last axis.

    Args:
        pieces: Bytes of one dtype, each (pixels, width). 4 divides every width, or if there is one
            piece, its size.
        table: Bytes, (256, channels), or None to keep x.
        cut: How threads share the work, which never changes the result.
        interpret: Whether to run in the interpreter.
    """
    pixels, channels = len(pieces[0]), sum(piece.shape[1] for piece in pieces)
    pitch = cut.pixels * channels // QUAD
    widths = [piece.shape[1] // QUAD for piece in pieces] if len(pieces) > 1 else [pitch]
    slabs, warps = pl.cdiv(pitch, LANES), cut.warpgroups * WARPS
    threads = (cut.blocks, slabs, warps, LANES)
    rows_a_turn = cut.blocks * warps * cut.rows

    def kernel(inputs: Any, out_gmem: Any, slab_smem: Any) -> None:
        pieces_gmem, slabs_gmem = inputs
        if slabs_gmem is not None:
            own = slabs_gmem.at[divide(lax.axis_index(strips.BLOCK_AXIS), slabs)[1]]
            tables.copy(own, slab_smem, cut.warpgroups, interpret)
        block, slab, warp, lane = strips.coordinates(threads, cut.warpgroups)
        column = slab * LANES + lane
        pixel, quad = divide(column, sum(widths))
        piece, offset, width = _locate(widths, quad)
        step = width * (pitch // sum(widths))
        # Lanes beyond the end of a row take a second image, which does not exist.
        image = divide(column, pitch)[0]

        @repeat(pl.cdiv(pixels, cut.pixels * rows_a_turn))
        def _(turn: jax.Array) -> None:
            top = (block * warps + warp) * cut.rows + turn * rows_a_turn
            at = strips.in_rows(image, top, column, (1, pixels * channels // QUAD), pitch)
            source = at._replace(start=top * step + pixel * width + offset, pitch=step)
            x = strips.load_among(pieces_gmem, piece, source, cut.rows, interpret)
            if slab_smem is not None:
                x = tables.look_up_in_slab(slab_smem, x, interpret)
            strips.store(out_gmem, at, x, interpret)

    dtype = pieces[0].dtype if table is None else table.dtype
    arranged = None if table is None else _as_slabs(table, pieces[0].dtype, cut.pixels)
    return strips.launch(
        "int8_map",
        kernel,
        ([piece.ravel() for piece in pieces], arranged),
        jax.ShapeDtypeStruct((pixels, channels), dtype),
        math.prod(threads),
        interpret,
        scratch=[tables.scratch(arranged)],
        warpgroups=cut.warpgroups,
    )


def _as_slabs(table: jax.Array, dtype: np.dtype, pixels: int) -> jax.Array:
    """(slabs, 256 * 128): the tables of a row of pixels, indexed by a value's bits."""
    row = jnp.tile(jnp.roll(table, jnp.iinfo(dtype).min, 0), (1, pixels))
    row = jnp.pad(row, [(0, 0), (0, -row.shape[1] % tables.SLAB_WIDTH)])
    return lax.collapse(row.reshape(len(row), -1, tables.SLAB_WIDTH).swapaxes(0, 1), 1)


def _locate(widths: list[int], quad: jax.Array) -> list[jax.Array]:
    """The piece that holds a quad of a pixel, the quad's place in it, and the piece's width."""
    found: list[jax.Array] = []
    first = 0
    # Neighbours of one width take one division, which keeps the code short for dozens of pieces.
    for width, run in itertools.groupby(widths):
        start = sum(widths[:first])
        piece, offset = divide(quad - start, width)
        here = [piece + first, offset, jnp.full_like(quad, width)]
        found = [jnp.where(quad >= start, *pair) for pair in zip(here, found or here, strict=True)]
        first += len(list(run))
    return found
