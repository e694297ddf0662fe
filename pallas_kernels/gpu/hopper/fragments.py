"""The left operand of wgmma, loaded from an image straight into registers.

The four threads that share a row each load a whole word of 4 to 16 bytes at once, and multiply it
where it lands. That shuffles the row's bytes, so the weights are shuffled alike. Each function has
a twin for the interpreter. Row by row values are (64, 8), and the same along each row.
"""

import itertools
from collections.abc import Iterable, Sequence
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
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels.gpu import instructions, strips
from pallas_kernels.gpu.hopper.memory import WGMMA
from pallas_kernels.gpu.hopper.resident_tiles import ROWS, WARP_ROWS

_BYTES = plgpu.Layout.WGMMA_8BIT


class Ends(NamedTuple):
    """Word j of stretch i is padding, of the byte `fill`, unless `0 <= column + j < widths[i]`."""

    column: jax.Array
    widths: Sequence[Any]
    fill: Any


class Product(NamedTuple):
    """`start` or 0, plus the blocks side by side times the tiles of weights from `first` on."""

    blocks: Sequence[jax.Array]
    weights_smem: Any
    first: jax.Array
    start: jax.Array | None = None


def as_loaded(rows: jax.Array, word: int) -> jax.Array:
    """The last axis in the order in which `load` leaves it."""
    split = rows.reshape(*rows.shape[:-1], -1, 4, word // 4, 4)
    return split.swapaxes(-3, -2).reshape(rows.shape)


def load(
    image_gmem: Any,
    start: jax.Array,
    offsets: Sequence[int],
    length: int,
    word: int,
    ends: Ends | None,
    interpret: bool,
) -> jax.Array:
    """For each row, `as_loaded`: stretches of `length` words, at these offsets from `start`."""
    if interpret:
        byte = lax.broadcasted_iota(jnp.int32, (ROWS, length * word), 1)
        stretches = [image_gmem[...][(start[:, :1] + i) * word + byte] for i in offsets]
        if ends:
            at, fill = ends.column[:, :1] + byte // word, jnp.int32(ends.fill).astype(jnp.int8)
            pairs = zip(stretches, ends.widths, strict=True)
            stretches = [jnp.where((at >= 0) & (at < width), x, fill) for x, width in pairs]
        return as_loaded(jnp.concatenate(stretches, 1), word)
    shape = ROWS, len(offsets) * length * word
    thread = plgpu.broadcasted_iota(jnp.int32, start.shape, 1, layout=WGMMA) >> 1
    values = [start + thread]
    if ends:
        values += [ends.column + thread, (ends.fill & 0xFF) * 0x01010101, *ends.widths]

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, [WGMMA] * len(values)),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.int8, layout=_BYTES),
    )
    def inline(_: Any, image: Any, arrays: Any) -> Any:
        base, halves = strips.address_of(image), []
        for half in range(2):
            first, *own = (vector.extract(a.registers.flat[half], [], [0]) for a in arrays)
            ahead = arith.muli(arith.extsi(base.type, first), mgpu.c(word, base.type))
            address, loaded = arith.addi(base, ahead), []
            for (i, offset), j in itertools.product(enumerate(offsets), range(0, length, 4)):
                bounds = own and [arith.addi(own[0], mgpu.c(j, first.type)), own[2 + i], own[1]]
                loaded += _load_word(address, (offset + j) * word, word, bounds)
            halves.append(loaded)
        return _array(itertools.chain(*zip(*halves, strict=True)), shape, np.int8, _BYTES)

    spread = (jnp.broadcast_to(jnp.int32(value), start.shape) for value in values)
    return inline(image_gmem, [plgpu.layout_cast(value, WGMMA) for value in spread])


def _load_word(address: Any, ahead: int, size: int, bounds: Sequence[Any]) -> list[Any]:
    """The registers of the word `ahead` bytes on. `bounds` is nothing, or (column, width, fill)."""
    count = size // 4
    names = [f"r{i}" for i in range(count)]
    # L2 fetches the bytes nearby too, which later loads will want.
    kind = f"global.nc.L2::256B{f'.v{count}' * (count > 1)}.b32"
    ptx = f"ld.{kind} {{{', '.join(names)}}}, [$4 + {ahead}];"
    if bounds:
        fills = "".join(f" mov.b32 {name}, $7;" for name in names)
        ptx = f".reg .pred p; setp.lt.u32 p, $5, $6;{fills} @p {ptx}"
    results = "".join(f" mov.b32 ${i}, {name};" for i, name in enumerate(names))
    # As a side effect, it stays ahead of the multiplies that are to hide its wait.
    words = llvm.inline_asm(
        ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>"),
        [address, *bounds],
        f"{{ .reg .b32 {', '.join(names)}; {ptx}{results} }}",
        "=r,=r,=r,=r,l" + ",r" * len(bounds),
        has_side_effects=True,
    )
    each = (llvm.extractvalue(ir.IntegerType.get_signless(32), words, [i]) for i in range(count))
    return [instructions.from_word(word, 8) for word in each]


def sums(products: Sequence[Product], interpret: bool) -> list[jax.Array]:
    """The results of several products, which are under way together."""

    def factors(product: Product) -> Any:
        depth = product.weights_smem.shape[-1]
        each = (x[:, at : at + depth] for x in product.blocks for at in range(0, x.shape[1], depth))
        return ((x, product.weights_smem.at[product.first + i]) for i, x in enumerate(each))

    def by_dots(product: Product) -> Any:
        dots = (x.astype(jnp.int32) @ w[...].astype(jnp.int32).T for x, w in factors(product))
        return sum(dots, 0 if product.start is None else product.start)

    def by_wgmma(*accs: Any) -> list[jax.Array]:
        for acc, product in zip(accs, products, strict=True):
            if product.start is not None:
                acc[...] = product.start
        for acc, product in zip(accs, products, strict=True):
            for x, w in factors(product):
                plgpu.wgmma(acc, x, w.T)
        return [acc[...] for acc in accs]

    if interpret:  # It has no wgmma of registers.
        return [by_dots(product) for product in products]
    shapes = ((ROWS, product.weights_smem.shape[1]) for product in products)
    return pl.run_scoped(by_wgmma, *(plgpu.ACC(shape, jnp.int32) for shape in shapes))


def as_results(x: jax.Array, interpret: bool) -> jax.Array:
    """Bytes that were loaded by words of 16, as int32 where results `in_runs` of 16 have them."""
    if interpret:
        return x.reshape(ROWS, -1, 4, 2, 2).swapaxes(2, 3).reshape(x.shape).astype(jnp.int32)

    def pair(register: Any, first: int) -> Any:
        word = instructions.to_word(register)
        # A digit of 8 or more picks the sign of a byte.
        ptx = (f"prmt.b32 $0, $1, 0, {0x8880 + 0x1111 * i};" for i in (first, first + 1))
        values = [instructions.asm(each, [word]) for each in ptx]
        return vector.from_elements(ir.VectorType.get([2], word.type), values)

    @plgpu.inline_mgpu(
        arg_types=(_BYTES,), return_type=plgpu.ShapeDtypeStruct(x.shape, jnp.int32, layout=WGMMA)
    )
    def inline(_: Any, array: Any) -> Any:
        halves = array.registers.reshape(-1, 2)
        pairs = (pair(half, first) for both in halves for first in (0, 2) for half in both)
        return _array(pairs, x.shape, np.int32, WGMMA)

    return inline(x)


def of_results(y: jax.Array, interpret: bool) -> jax.Array:
    """Bytes whose columns are `in_runs` of 16, as if they had been stored and loaded."""
    if interpret:
        return y.reshape(ROWS, -1, 2, 4, 2).swapaxes(2, 3).reshape(y.shape)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(y.shape, y.dtype, layout=_BYTES)
    )
    def inline(_: Any, array: Any) -> Any:
        pairs = array.registers.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 2)
        return _array(map(instructions.joined, pairs), y.shape, y.dtype, _BYTES)

    return inline(y)


def place_in_warp(row: jax.Array) -> jax.Array:
    """A count of each warp's 16 rows in which a thread's two are neighbours."""
    return 2 * (row & 7) + (row >> 3 & 1)


def preceding(x: jax.Array, interpret: bool) -> jax.Array:
    """For each row of int32, the one before it by `place_in_warp`. A warp's first gets any."""
    if interpret:
        halves = x.reshape(-1, 2, WARP_ROWS // 2, x.shape[1])
        return jnp.stack([jnp.roll(halves[:, 1], 1, 1), halves[:, 0]], 1).reshape(x.shape)

    @plgpu.inline_mgpu(
        arg_types=(WGMMA,), return_type=plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=WGMMA)
    )
    def inline(_: Any, array: Any) -> Any:
        registers = []
        for upper, lower in array.registers.reshape(-1, 2):
            moved = [_from_four_lanes_before(value) for value in instructions.lanes(lower)]
            registers += [vector.from_elements(lower.type, moved), upper]
        return _array(registers, x.shape, x.dtype, WGMMA)

    return inline(x)


def _from_four_lanes_before(value: Any) -> Any:
    ptx = "shfl.sync.up.b32 $0, $1, 4, 0, -1;"
    return llvm.inline_asm(value.type, [value], ptx, "=r,r", has_side_effects=True)


def _array(registers: Iterable[Any], shape: tuple[int, ...], dtype: DTypeLike, layout: Any) -> Any:
    """In both layouts, a thread's registers take its two rows in turn, from left to right."""
    shaped = np.fromiter(registers, object).reshape(layout.to_mgpu().registers_shape(shape))
    return instructions.from_registers(shaped, layout, np.dtype(dtype))
