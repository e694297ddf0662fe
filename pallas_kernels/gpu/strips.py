"""Loads and stores for kernels in which each thread has a strip: four channels, down a column.

A value holds the strips of a block's 128 threads, row after row, in the `quads` layout. Each
function has a twin for the interpreter, which cannot run `inline_mgpu`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import instructions
from pallas_kernels.gpu.tiles import QUAD, THREADS

PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
NOWHERE = -(2**30)  # A `top` from which no row is inside the image.


class Strips(NamedTuple):
    """Where the threads' strips lie in an image that is flat in memory. Indices count quads.

    Attributes:
        start: int32, (128,): the index of each strip's row 0, which may lie outside the image.
        top: int32, (128,): the image row that this is.
        pitch: The quads in one row of the image.
        height: The rows of the image.
    """

    start: jax.Array
    top: jax.Array
    pitch: int
    height: int


def load(
    image_gmem: Any, at: Strips, rows: Sequence[int], fill: jax.Array, interpret: bool
) -> jax.Array:
    """These rows of strips of bytes. Rows outside the image are the int32 scalar `fill`."""
    dtype, length = image_gmem.dtype, len(rows) * THREADS * QUAD
    if interpret:
        index, inside = _elements(at, rows)
        return jnp.where(inside, image_gmem[...][index], fill.astype(dtype))

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, *(PER_THREAD,) * 3),
        return_type=plgpu.ShapeDtypeStruct((length,), dtype, layout=instructions.quads(length)),
    )
    def inline(_: Any, image: Any, *scalars: Any) -> Any:
        start, top, word = map(_own, scalars)
        wide = ir.IntegerType.get_signless(64)
        offset = arith.muli(arith.extsi(wide, start), mgpu.c(QUAD, wide))
        address = arith.addi(llvm.ptrtoint(wide, mgpu.utils.memref_ptr(image)), offset)
        registers = np.empty(len(rows), object)
        for i, row in enumerate(rows):
            # The offset is an immediate, and the compiler merges the taps that read the same row.
            ptx = (
                f"{{ .reg .pred p; .reg .b32 r; add.s32 r, $2, {row};"
                f" setp.lt.u32 p, r, {at.height}; mov.b32 r, $3;"
                f" @p ld.global.nc.b32 r, [$1 + {row * at.pitch * QUAD}]; mov.b32 $0, r; }}"
            )
            registers[i] = instructions.from_word(instructions.asm(ptx, [address, top, word]), 8)
        return instructions.from_registers(registers, instructions.quads(length), dtype)

    word = jnp.broadcast_to((fill & 0xFF) * 0x01010101, (THREADS,))
    return inline(image_gmem, *_per_thread(at.start, at.top, word))


def load_channels(table_gmem: Any, quad: jax.Array, rows: int, interpret: bool) -> jax.Array:
    """Each thread's `quad` of a vector of 32-bit values, in every one of `rows` rows."""
    dtype, length = table_gmem.dtype, rows * THREADS * QUAD
    if interpret:
        return jnp.tile(table_gmem[...].reshape(-1, QUAD)[quad].ravel(), rows)

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, PER_THREAD),
        return_type=plgpu.ShapeDtypeStruct((length,), dtype, layout=instructions.quads(length)),
    )
    def inline(_: Any, table: Any, quad: Any) -> Any:
        kind = ir.VectorType.get([QUAD], table.type.element_type)
        registers = np.empty(rows, object)
        registers.fill(vector.load(kind, table, [_element(_own(quad), 0)], alignment=4 * QUAD))
        return instructions.from_registers(registers, instructions.quads(length), dtype)

    return inline(table_gmem, *_per_thread(quad))


def store(image_gmem: Any, at: Strips, value: jax.Array, interpret: bool) -> None:
    """Stores rows 0 and on of the strips, but none outside the image."""
    rows = range(len(value) // (THREADS * QUAD))
    if interpret:
        index, inside = _elements(at, rows)
        index = jnp.where(inside, index, image_gmem.shape[0])
        image_gmem[...] = image_gmem[...].at[index].set(value, mode="drop")
        return
    layout = instructions.quads(len(value))

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, PER_THREAD, PER_THREAD))
    def inline(_: Any, image: Any, strips: Any, start: Any, top: Any) -> None:
        first = _own(top)
        for row, register in zip(rows, strips.registers, strict=True):
            below = arith.addi(first, mgpu.c(row, first.type))
            with mgpu.when(
                arith.cmpi(arith.CmpIPredicate.ult, below, mgpu.c(at.height, below.type))
            ):
                index = _element(_own(start), row * at.pitch)
                vector.store(register, image, [index], alignment=QUAD * value.dtype.itemsize)

    inline(image_gmem, plgpu.layout_cast(value, layout), *_per_thread(at.start, at.top))


def _elements(at: Strips, rows: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The index of each element of a value, and whether it is inside the image."""
    down = jnp.stack([jnp.full(1, row, jnp.int32) for row in rows])  # Kernels hold no constants.
    row, quad = (
        jnp.repeat(x.ravel(), QUAD) for x in (at.top[None] + down, at.start[None] + down * at.pitch)
    )
    lane = jnp.arange(len(quad), dtype=jnp.int32) % QUAD
    return quad * QUAD + lane, (row >= 0) & (row < at.height)


def _per_thread(*values: jax.Array) -> list[jax.Array]:
    return [plgpu.layout_cast(value, PER_THREAD) for value in values]


def _own(array: Any) -> Any:
    """This thread's element of a `PER_THREAD` array."""
    return vector.extract(array.registers.item(), [], [0])


def _element(quad: Any, ahead: int) -> Any:
    """The index of the first element of `quad + ahead`, in 64 bits."""
    index = arith.index_cast(ir.IndexType.get(), quad)
    return arith.muli(arith.addi(index, mgpu.c(ahead, index.type)), mgpu.c(QUAD, index.type))
