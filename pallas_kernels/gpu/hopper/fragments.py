"""The left operand of wgmma, loaded from an image straight into registers.

The four threads that share a row each load a whole word of 4 to 16 bytes at once, and multiply it
where it lands. That shuffles the row's bytes, so the weights are shuffled alike. Each function has
a twin for the interpreter. Row by row values are (64, 8), and the same along each row.
"""

import itertools
from collections.abc import Sequence
from typing import Any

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
from pallas_kernels.gpu.hopper import memory
from pallas_kernels.gpu.hopper.memory import WGMMA
from pallas_kernels.gpu.hopper.sliding_tiles import ROWS, WARP_ROWS


def as_loaded(rows: jax.Array, word: int) -> jax.Array:
    """The last axis in the order in which `load` leaves it."""
    split = rows.reshape(*rows.shape[:-1], -1, 4, word // 4, 4)
    return split.swapaxes(-3, -2).reshape(rows.shape)


def load(
    image_gmem: Any,
    start: jax.Array,
    column: jax.Array,
    widths: Sequence[jax.Array],
    pitch: int,
    length: int,
    word: int,
    fill: jax.Array,
    interpret: bool,
) -> jax.Array:
    """For each row, a stretch of `length` words from each of several image rows, `as_loaded`.

    Word j of stretch i is the image's word `start + i * pitch + j`. Its bytes are `fill` instead,
    unless `0 <= column + j < widths[i]`.
    """
    if interpret:
        byte = lax.broadcasted_iota(jnp.int32, (ROWS, length * word), 1)
        first, at = start[:, :1] * word + byte, column[:, :1] + byte // word
        image, fill = image_gmem[...], fill.astype(jnp.int8)
        stretches = [
            jnp.where((at >= 0) & (at < width), image[first + i * pitch * word], fill)
            for i, width in enumerate(widths)
        ]
        return as_loaded(jnp.concatenate(stretches, 1), word)
    shape, layout = (ROWS, len(widths) * length * word), plgpu.Layout.WGMMA_8BIT

    @plgpu.inline_mgpu(
        arg_types=(instructions.READ_ONLY, [WGMMA] * (3 + len(widths))),
        return_type=plgpu.ShapeDtypeStruct(shape, jnp.int8, layout=layout),
    )
    def inline(_: Any, image: Any, arrays: Any) -> Any:
        base, halves = strips.address_of(image), []
        for half in range(2):
            own = (vector.extract(a.registers.flat[half], [], [0]) for a in arrays)
            first, at, filler, *ends = own
            ahead = arith.muli(arith.extsi(base.type, first), mgpu.c(word, base.type))
            address, loaded = arith.addi(base, ahead), []
            for (i, end), j in itertools.product(enumerate(ends), range(0, length, 4)):
                loaded += _load_word(address, (i * pitch + j) * word, word, at, j, end, filler)
            halves.append(loaded)
        registers = np.fromiter(itertools.chain(*zip(*halves, strict=True)), object)
        registers = registers.reshape(layout.to_mgpu().registers_shape(shape))
        return instructions.from_registers(registers, layout, np.dtype(np.int8))

    thread = plgpu.broadcasted_iota(jnp.int32, start.shape, 1, layout=WGMMA) >> 1
    values = start + thread, column + thread, (fill & 0xFF) * 0x01010101, *widths
    return inline(
        image_gmem, [plgpu.layout_cast(jnp.broadcast_to(v, start.shape), WGMMA) for v in values]
    )


def _load_word(
    address: Any, ahead: int, size: int, column: Any, step: int, width: Any, fill: Any
) -> list[Any]:
    """The registers of a word `ahead` bytes on, or of `fill` unless `column + step` is in range."""
    count = size // 4
    names, kind = [f"r{i}" for i in range(count)], f".v{count}" * (count > 1)
    ptx = (
        f"{{ .reg .pred p; .reg .b32 c, {', '.join(names)}; add.s32 c, $5, {step};"
        f" setp.lt.u32 p, c, $6; {''.join(f'mov.b32 {name}, $7; ' for name in names)}"
        f"@p ld.global.nc{kind}.b32 {{{', '.join(names)}}}, [$4 + {ahead}];"
        f"{''.join(f' mov.b32 ${i}, {name};' for i, name in enumerate(names))} }}"
    )
    # As a side effect, it stays ahead of the multiplies that are to hide its wait.
    words = llvm.inline_asm(
        ir.Type.parse("!llvm.struct<(i32, i32, i32, i32)>"),
        [address, column, width, fill],
        ptx,
        "=r,=r,=r,=r,l,r,r,r",
        has_side_effects=True,
    )
    each = (llvm.extractvalue(column.type, words, [i]) for i in range(count))
    return [instructions.from_word(word, 8) for word in each]


def products(blocks: Sequence[jax.Array], weights_smem: Any, first: Any, interpret: bool) -> Any:
    """The blocks side by side, times the tiles of weights from `first` on."""
    depth = weights_smem.shape[-1]
    each = [x[:, at : at + depth] for x in blocks for at in range(0, x.shape[1], depth)]
    if interpret:
        pairs = ((x, weights_smem[first + i].T) for i, x in enumerate(each))
        return sum(jnp.dot(*(m.astype(jnp.int32) for m in pair)) for pair in pairs)

    def multiply(acc: Any) -> None:
        for i, x in enumerate(each):
            plgpu.wgmma(acc, x, weights_smem.at[first + i].T)

    return memory.accumulate([(ROWS, weights_smem.shape[1])], None, multiply, False)[0]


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
        shaped = np.fromiter(registers, object).reshape(array.registers.shape)
        return instructions.from_registers(shaped, WGMMA, x.dtype)

    return inline(x)


def _from_four_lanes_before(value: Any) -> Any:
    ptx = "shfl.sync.up.b32 $0, $1, 4, 0, -1;"
    return llvm.inline_asm(value.type, [value], ptx, "=r,r", has_side_effects=True)
