"""Kernels in which each thread has a strip: four channels, down a column.

A value holds the strips of a warpgroup's 128 threads, row after row, in the `quads` layout. Each
load and store has a twin for the interpreter, which cannot run `inline_mgpu`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import instructions
from pallas_kernels.gpu.indices import unravel
from pallas_kernels.gpu.tiles import QUAD, THREADS

BLOCK_AXIS, WARPGROUP_AXIS = "block", "warpgroup"
PER_THREAD = plgpu.Layout.WG_STRIDED((THREADS,), vec_size=1)
NOWHERE = -(2**30)  # A `top` from which no row is inside the image.


class Strips(NamedTuple):
    """Where the threads' strips lie in an image that is flat in memory. Indices count quads.

    Attributes:
        start: int32, (128,): the index of each strip's row 0, which may lie outside the image.
        top: int32, (128,): the image row that this is.
        pitch: The quads in one row of the image. For `load_among` it is int32, (128,).
        height: The rows of the image.
        alike: Rows that are all inside the image, unless `top` is `NOWHERE`. They share one check.
    """

    start: jax.Array
    top: jax.Array
    pitch: Any
    height: int
    alike: range = range(0)

    def checked(self, row: int) -> int:
        """The row whose check decides whether this one is inside the image."""
        return self.alike[0] if row in self.alike else row


def launch(
    name: str,
    kernel: Callable[..., None],
    inputs: Any,
    result: jax.ShapeDtypeStruct,
    threads: int,
    interpret: bool,
    scratch: Sequence[Any] = (),
    warpgroups: int = 1,
    is_flat: bool = True,
) -> jax.Array:
    """Runs `kernel(refs like inputs, the result, *scratch)` on at least this many threads.

    Strips need the result flat, and every array to have fewer than 2**30 quads.
    """
    arrays, structure = jax.tree.flatten(inputs)

    def body(*refs: Any) -> None:
        kernel(jax.tree.unflatten(structure, refs[: len(arrays)]), *refs[len(arrays) :])

    out = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((result.size,), result.dtype) if is_flat else result,
        scratch_types=list(scratch),
        grid=(pl.cdiv(threads, warpgroups * THREADS),),
        grid_names=(BLOCK_AXIS,),
        num_threads=warpgroups,
        thread_name=WARPGROUP_AXIS,
        kernel_name=name,
        # Lane semantics would lower in half the time, but there a bitcast to uint32 stays signed.
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*map(jnp.atleast_1d, arrays))
    return out.reshape(result.shape)


def coordinates(
    shape: tuple[int, ...], warpgroups: int = 1, backwards: bool = False
) -> list[jax.Array]:
    """Each thread's place in a grid of threads. The last few may be beyond its first axis.

    With `backwards`, the blocks that start first have the end of the grid.
    """
    warpgroup = lax.axis_index(BLOCK_AXIS)
    if backwards:
        warpgroup = pl.cdiv(math.prod(shape), warpgroups * THREADS) - 1 - warpgroup
    if warpgroups > 1:
        warpgroup = warpgroup * warpgroups + lax.axis_index(WARPGROUP_AXIS)
    return places(warpgroup, shape)


def places(warpgroup: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """The places in a grid of the threads of the warpgroup that has this number."""
    # Unsigned, because dividing by a constant then takes fewer instructions.
    thread = plgpu.broadcasted_iota(jnp.uint32, (THREADS,), 0, layout=PER_THREAD)
    thread += warpgroup.astype(jnp.uint32) * THREADS
    return [i.astype(jnp.int32) for i in unravel(thread, shape)]


def in_rows(
    image: jax.Array, top: jax.Array, column: jax.Array, shape: tuple[int, int], pitch: int
) -> Strips:
    """Strips of (images, quads), with each image cut into rows of which the last may be short."""
    (images, length), height = shape, pl.cdiv(shape[1], pitch)
    # A column that lacks the last row ends where it would if it began one row further down.
    lowered = jnp.where(column < length - (height - 1) * pitch, top, top + 1)
    lowered = jnp.where(image < images, lowered, np.int32(NOWHERE))
    return Strips(image * length + column + top * pitch, lowered, pitch, height)


def load(
    image_gmem: Any, at: Strips, rows: Sequence[int], fill: jax.Array | None, interpret: bool
) -> jax.Array:
    """These rows of strips of bytes. Rows outside the image are the int32 scalar `fill`, or 0."""
    dtype, fill = image_gmem.dtype, jnp.int32(0) if fill is None else fill
    if interpret:
        index, inside = _elements(at, rows)
        return jnp.where(inside, image_gmem[...][index], fill.astype(dtype))

    def words(image: Any, start: Any, top: Any, word: Any) -> list[Any]:
        address = _advance(address_of(image), start)
        # The offset is an immediate, and the compiler merges the taps that read the same row.
        each = ((row * at.pitch, at.checked(row)) for row in rows)
        return [_load_word(address, ahead, top, row, at.height, word) for ahead, row in each]

    return _from_threads(words, len(rows), dtype, [image_gmem], at.start, at.top, _four_times(fill))


def load_shared(
    band_smem: Any, at: Strips, rows: Sequence[int], fill: jax.Array, interpret: bool
) -> jax.Array:
    """`load` from shared memory, which must hold something at every index, even for no pixel."""
    if interpret:
        return load(band_smem, at, rows, fill, True)

    # Unlike `load`'s PTX, these loads are known to the compiler, which keeps them behind barriers.
    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), PER_THREAD, PER_THREAD, PER_THREAD),
        return_type=_strips_type(len(rows), band_smem.dtype),
    )
    def inline(_: Any, band: Any, *values: Any) -> Any:
        (start, top, word), found = map(own, values), []
        kind = ir.VectorType.get([QUAD], band.type.element_type)
        for row in rows:
            quad = vector.load(kind, band, [_element(start, row * at.pitch)], alignment=QUAD)
            inside = _is_inside(top, at.checked(row), at.height)
            chosen = arith.select(inside, instructions.to_word(quad), word)
            found.append(instructions.from_word(chosen, 8))
        return as_strips(found, band_smem.dtype)

    return inline(band_smem, *per_thread(at.start, at.top, _four_times(fill)))


def load_among(
    images_gmem: Sequence[Any], which: jax.Array, at: Strips, rows: int, interpret: bool
) -> jax.Array:
    """`load` of the first rows, where each thread has its own image and pitch."""
    if interpret:
        every = (load(ref, at, range(rows), None, True) for ref in images_gmem)
        return lax.select_n(jnp.tile(jnp.repeat(which, QUAD), rows), *every)

    def words(*arguments: Any) -> list[Any]:
        first, *others, which, start, top, pitch = arguments
        address, found = address_of(first), []
        for i, image in enumerate(others, 1):
            chosen = arith.cmpi(arith.CmpIPredicate.eq, which, mgpu.c(i, which.type))
            address = arith.select(chosen, address_of(image), address)
        address = _advance(address, start)
        for row in range(rows):
            found.append(_load_word(address, 0, top, row, at.height, mgpu.c(0, top.type)))
            address = _advance(address, pitch)
        return found

    dtype = images_gmem[0].dtype
    return _from_threads(words, rows, dtype, images_gmem, which, at.start, at.top, at.pitch)


def load_operand(operand_gmem: Any, quad: jax.Array, rows: int, interpret: bool) -> jax.Array:
    """A 32-bit scalar, or each thread's `quad` of a vector, in every one of `rows` rows."""
    if operand_gmem.shape == (1,):
        return jnp.broadcast_to(operand_gmem[0], (rows * THREADS * QUAD,))
    if interpret:
        return jnp.tile(operand_gmem[...].reshape(-1, QUAD)[quad].ravel(), rows)

    def registers(operand: Any, quad: Any) -> list[Any]:
        kind = ir.VectorType.get([QUAD], operand.type.element_type)
        return [vector.load(kind, operand, [_element(quad, 0)], alignment=4 * QUAD)] * rows

    return _from_threads(registers, rows, operand_gmem.dtype, [operand_gmem], quad)


def spread(rows: Sequence[jax.Array], interpret: bool) -> jax.Array:
    """Strips whose rows hold these values, each int32 (128,), in all four channels."""
    if interpret:
        return jnp.repeat(jnp.concatenate(rows), QUAD)

    def registers(*values: Any) -> list[Any]:
        return [vector.broadcast(ir.VectorType.get([QUAD], x.type), x) for x in values]

    return _from_threads(registers, len(rows), rows[0].dtype, [], *rows)


def add_rows(total: jax.Array, value: jax.Array, interpret: bool) -> jax.Array:
    """One row of int32, plus every row of a value of bytes."""
    if interpret:
        return total + value.reshape(-1, len(total)).sum(0, dtype=jnp.int32)
    layouts = instructions.quads(len(total)), instructions.quads(len(value))
    ptx = f"dp4a.{'s' if value.dtype == jnp.int8 else 'u'}32.u32 $0, $1, {{}}, $2;"

    @plgpu.inline_mgpu(
        arg_types=layouts,
        return_type=plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=layouts[0]),
    )
    def inline(_: Any, start: Any, strips: Any) -> Any:
        register = start.registers.item()
        sums = instructions.lanes(register)
        for word in map(instructions.to_word, strips.registers):
            sums = [instructions.asm(ptx.format(1 << 8 * i), [word, s]) for i, s in enumerate(sums)]
        return as_strips([vector.from_elements(register.type, sums)], total.dtype)

    return inline(*map(plgpu.layout_cast, (total, value), layouts))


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
        for row, register in zip(rows, strips.registers, strict=True):
            with mgpu.when(_is_inside(own(top), at.checked(row), at.height)):
                index = _element(own(start), row * at.pitch)
                vector.store(register, image, [index], alignment=QUAD * value.dtype.itemsize)

    inline(image_gmem, plgpu.layout_cast(value, layout), *per_thread(at.start, at.top))


def _elements(at: Strips, rows: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The index of each element of a value, and whether it is inside the image."""
    down = jnp.stack([jnp.full(1, row, jnp.int32) for row in rows])  # Kernels hold no constants.
    pitch = jnp.broadcast_to(jnp.int32(at.pitch), (1, THREADS))
    checked = jnp.stack([at.top + at.checked(row) for row in rows])
    row, quad = (jnp.repeat(x.ravel(), QUAD) for x in (checked, at.start[None] + down * pitch))
    lane = jnp.arange(len(quad), dtype=jnp.int32) % QUAD
    return quad * QUAD + lane, (row >= 0) & (row < at.height)


def _from_threads(
    function: Callable[..., list[Any]],
    rows: int,
    dtype: np.dtype,
    refs: Sequence[Any],
    *values: jax.Array,
) -> jax.Array:
    """Strips whose rows are the registers of `function(*refs, *a thread's own values)`."""

    @plgpu.inline_mgpu(
        arg_types=([instructions.READ_ONLY] * len(refs), [PER_THREAD] * len(values)),
        return_type=_strips_type(rows, dtype),
    )
    def inline(_: Any, refs: Any, values: Any) -> Any:
        return as_strips(function(*refs, *map(own, values)), dtype)

    return inline(list(refs), per_thread(*values))


def _strips_type(rows: int, dtype: np.dtype) -> Any:
    length = rows * THREADS * QUAD
    return plgpu.ShapeDtypeStruct((length,), dtype, layout=instructions.quads(length))


def _four_times(byte: jax.Array) -> jax.Array:
    return jnp.broadcast_to((byte & 0xFF) * 0x01010101, (THREADS,))


def _is_inside(top: Any, row: int, height: int) -> Any:
    below = arith.addi(top, mgpu.c(row, top.type))
    return arith.cmpi(arith.CmpIPredicate.ult, below, mgpu.c(height, top.type))


def as_strips(rows: list[Any], dtype: np.dtype) -> Any:
    layout = instructions.quads(len(rows) * THREADS * QUAD)
    return instructions.from_registers(np.fromiter(rows, object), layout, dtype)


def address_of(image: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(image))


def _advance(address: Any, quads: Any) -> Any:
    wide = address.type
    return arith.addi(address, arith.muli(arith.extsi(wide, quads), mgpu.c(QUAD, wide)))


def _load_word(address: Any, ahead: int, top: Any, row: int, height: int, fill: Any) -> Any:
    """The word `ahead` quads from an address, or `fill` unless `0 <= top + row < height`."""
    ptx = (
        f"{{ .reg .pred p; .reg .b32 r; add.s32 r, $2, {row};"
        f" setp.lt.u32 p, r, {height}; mov.b32 r, $3;"
        f" @p ld.global.nc.b32 r, [$1 + {ahead * QUAD}]; mov.b32 $0, r; }}"
    )
    return instructions.from_word(instructions.asm(ptx, [address, top, fill]), 8)


def per_thread(*values: jax.Array) -> list[jax.Array]:
    return [plgpu.layout_cast(value, PER_THREAD) for value in values]


def own(array: Any) -> Any:
    """This thread's element of a `PER_THREAD` array."""
    return vector.extract(array.registers.item(), [], [0])


def _element(quad: Any, ahead: int) -> Any:
    """The index of the first element of `quad + ahead`, in 64 bits."""
    index = arith.index_cast(ir.IndexType.get(), quad)
    return arith.muli(arith.addi(index, mgpu.c(ahead, index.type)), mgpu.c(QUAD, index.type))
