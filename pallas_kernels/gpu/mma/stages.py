"""The ring of stages in shared memory: cp.async fills it, and ldmatrix feeds mma.sync from it.

All places count chunks of 16 bytes. The interpreter runs none of these instructions, so each has a
twin that takes the same places from the same threads, as the PTX manual lays them out.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, vector
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import instructions, strips
from pallas_kernels.gpu.mma.tiles import Tiles
from pallas_kernels.gpu.tiles import ALIGNMENT, LANES, QUAD, THREADS, WARPS

_COPY = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16;"
_FILL = "st.shared.v4.b32 [$0], {$1, $1, $1, $1};"
_LOAD = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {{$0, $1, $2, $3}}, [$4 + {}];"
_MULTIPLY = (
    "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
    " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
)


class Copies(NamedTuple):
    """A few copies for each thread, in the layout `each`.

    Attributes:
        sources: The chunk that each reads.
        inside: Whether it reads at all, or None if all do.
        fill: uint32, (128,): the word that a thread's other copies write.
    """

    sources: jax.Array
    inside: jax.Array | None = None
    fill: jax.Array | None = None


def each(count: int) -> Any:
    """The layout in which thread t holds the elements t, t + 128, and so on: `count` of them."""
    return plgpu.Layout.WG_STRIDED((count * THREADS,), vec_size=1)


def numbered(count: int, interpret: bool) -> jax.Array:
    """0, 1, 2 and on in that layout. Unsigned, since dividing then takes fewer instructions.

    What follows from an iota would be worked out once for all tiles, and then hold registers that
    the output stage needs. The compiler does not move this.
    """
    if interpret:
        return jnp.arange(count * THREADS, dtype=jnp.uint32)
    result = plgpu.ShapeDtypeStruct((count * THREADS,), jnp.uint32, layout=each(count))

    @plgpu.inline_mgpu(return_type=result)
    def inline(_: Any) -> Any:
        word = ir.IntegerType.get_signless(32)
        thread = llvm.inline_asm(word, [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True)
        thread = arith.andi(thread, mgpu.c(THREADS - 1, word))
        numbers = (arith.addi(thread, mgpu.c(i * THREADS, word)) for i in range(count))
        registers = np.fromiter((instructions.from_word(n, 32) for n in numbers), object)
        return instructions.from_registers(registers, each(count), np.dtype(np.uint32))

    return inline()


def repeated(x: jax.Array, count: int, interpret: bool) -> jax.Array:
    """Each thread's one element, `count` times. The compiler then sees that they are the same."""
    if interpret:
        return jnp.tile(x, count)
    result = plgpu.ShapeDtypeStruct((count * THREADS,), x.dtype, layout=each(count))

    @plgpu.inline_mgpu(arg_types=(each(1),), return_type=result)
    def inline(_: Any, array: Any) -> Any:
        return instructions.from_registers(array.registers.repeat(count), each(count), x.dtype)

    return inline(plgpu.layout_cast(x, each(1)))


def swizzled(chunk: jax.Array, tiles: Tiles) -> jax.Array:
    """Where a stage keeps a chunk, so that any eight rows of a column lie in different banks."""
    return chunk ^ ((chunk >> 3) & (tiles.chunks - 1))


def copy(
    source_gmem: Any, copies: Copies, ring_smem: Any, target: jax.Array, interpret: bool
) -> None:
    """Starts each thread's copies: to `target`, `target + 128`, and so on."""
    (sources, inside, fill), count = copies, len(copies.sources) // THREADS
    if interpret:
        chunks = source_gmem[...].reshape(-1, ALIGNMENT)
        # A read outside the array would be a fault on the card, so it must show here.
        found = chunks.at[sources].get(mode="fill", fill_value=99)
        if inside is not None and fill is not None:
            found = jnp.where(inside[:, None], found, jnp.tile(fill, count).astype("int8")[:, None])
        targets = jnp.concatenate([target + i * THREADS for i in range(count)])
        ring_smem[...] = ring_smem[...].reshape(-1, ALIGNMENT).at[targets].set(found).ravel()
        return
    values = (
        [target, sources] if inside is None or fill is None else [target, sources, inside, fill]
    )
    layouts = [each(len(value) // THREADS) for value in values]

    @plgpu.inline_mgpu(arg_types=(instructions.READ_ONLY, plgpu.RefType(), layouts))
    def inline(_: Any, source: Any, ring: Any, values: Any) -> None:
        (target,), chunks, *masks = map(_scalars, values)
        first, start = strips.address_of(source), _shared_address(ring, target)
        to = [arith.addi(start, mgpu.c(i * THREADS * ALIGNMENT, start.type)) for i in range(count)]
        for i, chunk in enumerate(chunks):
            offset = arith.muli(arith.extui(first.type, chunk), mgpu.c(ALIGNMENT, first.type))
            places = [to[i], arith.addi(first, offset)]
            _in_order(*(("@$2 " + _COPY, [*places, masks[0][i]]) if masks else (_COPY, places)))
        # These come last, since the assembler puts a delay between a store and a later copy.
        for i in range(count if masks else 0):
            _in_order("@!$2 " + _FILL, [to[i], *masks[1], masks[0][i]])

    inline(source_gmem, ring_smem, list(map(plgpu.layout_cast, values, layouts)))


def commit(interpret: bool) -> None:
    """Closes a group of copies, which may be empty."""
    if not interpret:
        plgpu.inline_mgpu()(lambda _: _in_order("cp.async.commit_group;", []))()


def wait(pending: int, interpret: bool) -> None:
    """Waits for all but the last `pending` groups of copies, of every thread in the warpgroup."""

    def inline(_: Any) -> None:
        _in_order(f"cp.async.wait_group {pending};", [])
        mgpu.warpgroup_barrier()

    if not interpret:
        plgpu.inline_mgpu()(inline)()


def multiply(
    accumulators: Sequence[jax.Array],
    ring_smem: Any,
    x_at: jax.Array,
    w_at: jax.Array,
    parts: range,
    tiles: Tiles,
    interpret: bool,
) -> list[jax.Array]:
    """Adds products of one stage.

    Args:
        accumulators: The values that `results` describes. One more, if given, gains the sum of
            each row of x.
        ring_smem: The stages.
        x_at: The chunk that each thread names to ldmatrix for its warp's first 16 x 32 of x.
        w_at: Likewise of the weights.
        parts: Which of the stage's parts of 32 bytes to multiply.
        tiles: The tiles.
        interpret: Whether to run in the interpreter.
    """
    if interpret:
        added = _products(ring_smem[...], x_at, w_at, parts, tiles)
        return [acc + more.ravel() for acc, more in zip(accumulators, added, strict=False)]
    layouts = [instructions.quads(len(acc)) for acc in accumulators]

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, each(1), each(1), layouts),
        return_type=[
            plgpu.ShapeDtypeStruct(acc.shape, acc.dtype, layout=layout)
            for acc, layout in zip(accumulators, layouts, strict=True)
        ],
    )
    def inline(_: Any, ring: Any, x_at: Any, w_at: Any, arrays: Any) -> list[Any]:
        # [value][row][feature]
        held = np.array([[*map(instructions.lanes, x.registers)] for x in arrays], object)
        ones = [mgpu.c(0x01010101, held.flat[0].type)] * 2
        for part in parts:
            xs = _load_matrices(ring, strips.own(x_at), part, tiles.rows // 2, tiles)
            ws = _load_matrices(ring, strips.own(w_at), part, tiles.quads, tiles)
            for value, w in zip(held, ws, strict=False):
                _multiply(value, xs, [w[:2], w[2:]])
            for sums in held[tiles.quads :]:
                _multiply(sums, xs, [ones])
                sums[:, 2:] = sums[:, :2]
        kind, dtype = arrays[0].registers[0].type, accumulators[0].dtype
        return [
            strips.as_strips([vector.from_elements(kind, list(row)) for row in value], dtype)
            for value in held
        ]

    places = (plgpu.layout_cast(at, each(1)) for at in (x_at, w_at))
    return inline(ring_smem, *places, list(map(plgpu.layout_cast, accumulators, layouts)))


def _load_matrices(ring: Any, chunk: Any, part: int, count: int, tiles: Tiles) -> list[list[Any]]:
    """The four registers of each of `count` groups of 16 rows, for one part of 32 bytes."""
    start = _shared_address(ring, arith.xori(chunk, mgpu.c(2 * part, chunk.type)))
    loads = [_LOAD.format(16 * group * tiles.k) for group in range(count)]
    return [_four_words(ptx, [start]) for ptx in loads]


def _multiply(held: np.ndarray, xs: list[list[Any]], ws: list[list[Any]]) -> None:
    """One mma.sync adds to two of a thread's rows, in two of its features."""
    for j, w in enumerate(ws):
        for i, x in enumerate(xs):
            corner = held[2 * i : 2 * i + 2, 2 * j : 2 * j + 2]
            for at, word in enumerate(_four_words(_MULTIPLY, [*x, *w, *corner.flat])):
                corner[divmod(at, 2)] = word


def _products(
    ring: jax.Array, x_at: jax.Array, w_at: jax.Array, parts: range, tiles: Tiles
) -> list[jax.Array]:
    """The twin of ldmatrix and mma.sync: what each accumulator gains."""

    def matrices(at: jax.Array, groups: int) -> jax.Array:
        """[part, group, warp, matrix // 2, matrix % 2, row, byte]: eight lanes name a matrix."""
        shape = (len(parts), groups, THREADS)
        part, group = (lax.broadcasted_iota(jnp.uint32, shape, axis) for axis in range(2))
        chunks = (jnp.broadcast_to(at, shape) ^ 2 * (parts[0] + part)) + group * (16 * tiles.chunks)
        found = ring.reshape(-1, ALIGNMENT)[chunks].astype(jnp.int32)
        return found.reshape(*shape[:2], WARPS, 2, 2, 8, ALIGNMENT)

    x, w = matrices(x_at, tiles.rows // 2), matrices(w_at, tiles.quads)
    # x's matrices go down (d) and then along k; the weights' go along k and then across (a).
    # Lane 4r + t of a warp (v) receives row r, and the columns 2t and 2t + 1 (c).
    w = w.reshape(*w.shape[:5], LANES // 8, 2, ALIGNMENT)
    results = jnp.einsum("pivkdrb,pqvaktcb->qidvrtac", x, w)
    sums = jnp.einsum("pivkdrb->idvr", x)
    return [*results, jnp.broadcast_to(sums[..., None, None], (*sums.shape, LANES // 8, QUAD))]


def _shared_address(ring: Any, chunk: Any) -> Any:
    start = llvm.ptrtoint(chunk.type, mgpu.utils.memref_ptr(ring))
    return arith.addi(start, arith.muli(chunk, mgpu.c(ALIGNMENT, chunk.type)))


def _scalars(array: Any) -> list[Any]:
    return [instructions.lanes(register)[0] for register in array.registers]


def _in_order(ptx: str, operands: Sequence[Any]) -> None:
    """PTX with no result, which stays where it is among the memory accesses."""
    kinds = {1: "b", 32: "r", 64: "l"}
    constraints = ",".join([*(kinds[x.type.width] for x in operands), "~{memory}"])
    llvm.inline_asm(ir.Type.parse("!llvm.void"), operands, ptx, constraints, has_side_effects=True)


def _four_words(ptx: str, operands: Sequence[Any]) -> list[Any]:
    """A whole warp must run these together. As side effects, they are not moved into a branch."""
    kind = ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>")
    constraints = ",".join(["=r"] * 4 + ["r"] * len(operands))
    words = llvm.inline_asm(kind, operands, ptx, constraints, has_side_effects=True)
    return [llvm.extractvalue(operands[0].type, words, [i]) for i in range(4)]
