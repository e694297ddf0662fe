"""The memory accesses that the interpreter cannot run, or runs wrongly, each with its twin.

The interpreter has no `inline_mgpu` and no store to an accumulator. It silently gives wrong values
for a `RefUnion`, whose members it does not alias, and for a copy that starts at a negative index.
Apart from these and `instructions`, a kernel is the same code on the card and in the interpreter.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels._compat import ref_union
from pallas_kernels.gpu import instructions
from pallas_kernels.gpu.epilogue import WORDS
from pallas_kernels.gpu.tiles import THREADS

WGMMA = plgpu.Layout.WGMMA
_SCALAR = plgpu.Layout.WG_SPLAT(())

_FIRST_FREE_BARRIER = 8  # Pallas has one for the block, and one for each warpgroup.
_SECTOR_WORDS = 8  # What a load brings into the L1 cache.


def box_buffers(
    count: int, box: Sequence[int], width: int, dtype: DTypeLike, interpret: bool
) -> Any:
    """Shared memory for `count` tiles, as a pair of views: boxes for copies, and rows for wgmma.

    Pallas tiles the global side of a copy as it does the shared side, which ragged arrays do not
    allow. A box is only swizzled, so it may overhang.
    """
    swizzle = plgpu.SwizzleTransform(width * jnp.dtype(dtype).itemsize)  # type: ignore[abstract]
    boxes = plgpu.SMEM((count, *box, width), dtype, transforms=(swizzle,))
    tiling = plgpu.TilingTransform((8, width))  # type: ignore[abstract]
    rows = plgpu.SMEM((count, math.prod(box), width), dtype, transforms=(tiling, swizzle))
    return (boxes, rows) if interpret else ref_union(boxes, rows)


def load_box(
    source_gmem: Any,
    index: Sequence[Any],
    views: Any,
    slot: Any,
    barrier: Any,
    interpret: bool,
    wanted: jax.Array | None = None,
) -> None:
    """Starts copying a box into a slot, with zeros for what lies outside the source.

    A copy that is not `wanted` may be left out, but still arrives at the barrier.
    """
    boxes_smem, rows_smem = views
    if not interpret:
        source = source_gmem.at[tuple(index)]
        plgpu.copy_gmem_to_smem(source, boxes_smem.at[slot], barrier, predicate=wanted)
    elif len(boxes_smem.shape) == 3:  # Rows already, and none before the start.
        plgpu.copy_gmem_to_smem(source_gmem.at[tuple(index)], rows_smem.at[slot], barrier)
    else:
        box = source_gmem[...]
        for axis, at in enumerate(index):
            start, size = (at.start, at.size) if isinstance(at, pl.Slice) else (at, 1)
            wanted = start + jnp.arange(size, dtype=jnp.int32)
            wanted = jnp.where(wanted < 0, box.shape[axis], wanted)
            box = jnp.take(box, wanted, axis, mode="fill", fill_value=0)
        rows_smem[slot] = box.reshape(rows_smem.shape[1:])
        plgpu.commit_smem()
        plgpu.barrier_arrive(barrier)


def store_box(value: jax.Array, views: Any, slot: Any, target_gmem: Any, interpret: bool) -> None:
    """Starts copying rows to a box of the target, through a slot. Any overhang is dropped."""
    boxes_smem, rows_smem = views
    if not interpret:
        rows_smem[slot] = value
    elif len(boxes_smem.shape) == 3:  # Rows already, which wgmma may go on to read.
        rows_smem[slot], boxes_smem = value, rows_smem
    else:
        boxes_smem[slot] = value.reshape(boxes_smem.shape[1:])
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(boxes_smem.at[slot], target_gmem)


def in_runs(features: jax.Array, run: int) -> jax.Array:
    """The first axis in the order that leaves each thread `run` neighbouring features of a row.

    wgmma gives a thread two columns of every eight.
    """
    split = features.reshape(-1, 4, run // 2, 2, *features.shape[1:])
    return split.swapaxes(1, 2).reshape(features.shape)


def store_runs(
    value: jax.Array,
    run: int,
    flat_ref: Any,
    start: jax.Array,
    room: jax.Array,
    is_ragged: bool,
    interpret: bool,
) -> None:
    """Stores a tile of bytes, whose columns are `in_runs`: each row from run `start` on.

    Only a row's first `room` bytes are stored, which are all or none unless `is_ragged`. Both
    arrays are (rows, 8), and the same along each row.
    """
    if interpret:
        column = in_runs(lax.iota(jnp.int32, value.shape[1]), run)[None]
        index = jnp.where(column < room[:, :1], start[:, :1] * run + column, flat_ref.shape[0])
        flat_ref[...] = flat_ref[...].at[index].set(value, mode="drop")
        return
    thread = plgpu.broadcasted_iota(jnp.int32, start.shape, 1, layout=WGMMA) >> 1

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), WGMMA, WGMMA, WGMMA))
    def inline(_: Any, flat: Any, tile: Any, first: Any, room: Any) -> None:
        for block, _, *rest in np.ndindex(first.registers.shape):
            at, left = (
                vector.extract(a.registers[block, 0, *rest], [], [0]) for a in (first, room)
            )
            for ahead in range(0, value.shape[1], 4 * run):
                pairs = tile.registers[block, ahead // 8 : (ahead + 4 * run) // 8, *rest]
                least = mgpu.c(ahead if is_ragged else 0, left.type)
                with mgpu.when(arith.cmpi(arith.CmpIPredicate.sgt, left, least)):
                    runs = arith.index_cast(ir.IndexType.get(), at)
                    index = arith.muli(runs, mgpu.c(run, runs.type))
                    index = arith.addi(index, mgpu.c(ahead, runs.type))
                    vector.store(instructions.joined(pairs), flat, [index], alignment=run)

    operands = value, start + thread, room - thread * run
    inline(flat_ref, *(plgpu.layout_cast(each, WGMMA) for each in operands))


def meet(team: jax.Array, members: int, interpret: bool) -> None:
    """Waits until all the threads of a team of warpgroups are here, and sees what they stored."""
    if interpret:
        return

    @plgpu.inline_mgpu(arg_types=(_SCALAR,))
    def inline(_: Any, number: Any) -> None:
        ptx, void = f"bar.sync $0, {members * THREADS};", ir.Type.parse("!llvm.void")
        llvm.inline_asm(void, [number.registers.item()], ptx, "r,~{memory}", has_side_effects=True)

    inline(team + _FIRST_FREE_BARRIER)


def accumulate(
    shapes: Sequence[tuple[int, int]],
    start: jax.Array | None,
    body: Callable[..., None],
    interpret: bool,
) -> list[jax.Array]:
    """What `body` adds to accumulators. `start` is loaded straight into the first's registers."""

    def scope(*accs: Any) -> list[jax.Array]:
        if start is not None and not interpret:
            accs[0][...] = start
        body(*accs)
        return [acc[...] for acc in accs]

    first, *rest = pl.run_scoped(scope, *(plgpu.ACC(shape, jnp.int32) for shape in shapes))
    return [first + start if start is not None and interpret else first, *rest]


def repeat_columns(x: jax.Array, columns: int, interpret: bool) -> jax.Array:
    """Copies of (rows, 8) side by side, which are the same registers."""
    if interpret:
        return jnp.tile(x, (1, columns // x.shape[1]))

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,),
        return_type=plgpu.ShapeDtypeStruct((len(x), columns), x.dtype, layout=WGMMA),
    )
    def inline(_: Any, array: Any) -> Any:
        registers = np.repeat(array.registers, columns // x.shape[1], axis=1)
        return instructions.from_registers(registers, WGMMA, x.dtype)

    return inline(x)


def gather_rows(table_gmem: Any, first: jax.Array, columns: int, interpret: bool) -> jax.Array:
    """`table[first[i, 0] + j]` at (i, j). `first` is (rows, 8), and rises by 1 along each row."""
    if interpret:
        return _gathered(table_gmem, first, columns)

    def load_pair(table: Any, at: Any) -> list[Any]:
        kind = ir.VectorType.get([2], table.type.element_type)
        return [vector.load(kind, table, [at], alignment=8)]

    return _gather(table_gmem, first, columns, load_pair)[0]


def gather_words(
    table_gmem: Any, first: jax.Array, columns: int, interpret: bool
) -> list[jax.Array]:
    """`gather_rows` of each column of a table that is `WORDS` wide."""
    if interpret:
        return list(jnp.unstack(_gathered(table_gmem, first, columns), axis=-1))

    def load_pair(table: Any, at: Any) -> list[Any]:
        kind = ir.VectorType.get([WORDS], table.type.element_type)
        places = [[arith.addi(at, mgpu.c(i, at.type)), mgpu.c(0, at.type)] for i in range(2)]
        a, b = (vector.load(kind, table, place, alignment=16) for place in places)
        return [vector.shuffle(a, b, [word, WORDS + word]) for word in range(WORDS)]

    return _gather(table_gmem, first, columns, load_pair)


@contextlib.contextmanager
def caching(table_gmem: Any, first: jax.Array, count: int) -> Iterator[None]:
    """Brings `count` entries of a table into the L1 cache while the block runs. It has no twin.

    PTX's prefetch to L1 gains nothing, so each thread loads a word. The assembler would drop a load
    that nothing reads, so afterwards the word decides on a hint, which changes no value.
    """
    words = math.prod(table_gmem.shape[1:])

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, _SCALAR),
        return_type=plgpu.ShapeDtypeStruct((), jnp.int32, layout=_SCALAR),
    )
    def load(_: Any, table: Any, start: Any) -> Any:
        start = start.registers.item()
        i32, thread = start.type, arith.andi(mgpu.thread_idx(), mgpu.c(THREADS - 1, start.type))
        ahead = arith.muli(thread, mgpu.c(_SECTOR_WORDS, i32))
        at = arith.addi(start, arith.minui(ahead, mgpu.c(count * words - 1, i32)))
        address = mgpu.utils.getelementptr(mgpu.utils.memref_ptr(table), [at], i32)
        ptx = "ld.global.ca.b32 $0, [$1];"
        word = llvm.inline_asm(i32, [address], ptx, "=r,l", has_side_effects=True)
        return mgpu.FragmentedArray.splat(word, (), is_signed=True)

    @plgpu.inline_mgpu(arg_types=(instructions.READ_ONLY, _SCALAR))
    def read(_: Any, table: Any, word: Any) -> None:
        ptx = "{ .reg .pred p; setp.eq.b32 p, $0, 0x5A5A5A5B; @p prefetch.global.L2 [$1]; }"
        given = [word.registers.item(), mgpu.utils.memref_ptr(table)]
        llvm.inline_asm(ir.Type.parse("!llvm.void"), given, ptx, "r,l", has_side_effects=True)

    word = load(table_gmem, first * words)
    yield
    read(table_gmem, word)


def _gathered(table_gmem: Any, first: jax.Array, columns: int) -> jax.Array:
    return table_gmem[...][first[:, :1] + lax.broadcasted_iota(jnp.int32, (len(first), columns), 1)]


def _gather(
    table_gmem: Any, first: jax.Array, columns: int, load_pair: Callable[[Any, Any], list[Any]]
) -> list[jax.Array]:
    """`load_pair(table, index)` gives one register of each result: two neighbouring columns."""
    shape, count = (len(first), columns), math.prod(table_gmem.shape[1:])

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, WGMMA),
        return_type=[plgpu.ShapeDtypeStruct(shape, table_gmem.dtype, layout=WGMMA)] * count,
    )
    def gather(_: Any, table: Any, first: Any) -> Any:
        # A register's second index counts groups of eight columns.
        results = np.empty((count, *first.layout.registers_shape(shape)), object)
        for row, group, *rest in np.ndindex(results.shape[1:]):
            pair = first.registers[row, 0, *rest]
            start = arith.index_cast(ir.IndexType.get(), vector.extract(pair, [], [0]))
            at = arith.addi(start, mgpu.c(8 * group, start.type))
            for registers, register in zip(results, load_pair(table, at), strict=True):
                registers[row, group, *rest] = register
        return [instructions.from_registers(each, WGMMA, table_gmem.dtype) for each in results]

    return gather(table_gmem, first)
