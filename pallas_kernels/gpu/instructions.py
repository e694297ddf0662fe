"""Elementwise PTX that the compiler does not find by itself, each with a twin for the interpreter.

Operands have one shape. Matrices are in wgmma's register layout, and vectors in `quads`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels._compat import READ_ONLY_ACCESS
from pallas_kernels.fixed_point import INT32_MIN, mul_high_by_limbs

READ_ONLY = plgpu.RefType(**READ_ONLY_ACCESS)


def quads(length: int) -> Any:
    """The layout in which the threads take four neighbouring elements each, in turn."""
    return plgpu.Layout.WG_STRIDED((length,), vec_size=4)


def mul_high(a: jax.Array, b: jax.Array, interpret: bool) -> jax.Array:
    """`(a * b) >> 32`."""
    if interpret:
        return mul_high_by_limbs(a, b)
    return _each(f"mul.hi.{'s' if a.dtype == jnp.int32 else 'u'}32 $0, $1, $2;", a, b)


def multiply_add_high(
    a: jax.Array, b: jax.Array, high: jax.Array, low: jax.Array, interpret: bool
) -> jax.Array:
    """`(a * b + (high << 32) + unsigned(low)) >> 32`."""
    if interpret:
        carries = (a * b + low) ^ INT32_MIN < low ^ INT32_MIN
        return mul_high_by_limbs(a, b) + high + carries.astype(jnp.int32)
    ptx = "{ .reg .b32 t; mad.lo.cc.s32 t, $1, $2, $4; madc.hi.s32 $0, $1, $2, $3; }"
    return _each(ptx, a, b, high, low)


def scale_wide(*words: jax.Array) -> jax.Array:
    """Of (a, b, high, low, multiplier, bits): `(256 * a + b + bias) * multiplier / 2**bits`.

    The bias is `(high << 32) + unsigned(low)`, and the product wraps at 64 bits. Ties go up, and
    the result saturates to int32. Its twin is the caller's.
    """
    ptx = (
        "{ .reg .b64 t, m; .reg .b32 s; mov.b64 t, {$4, $3}; mad.wide.s32 t, $1, 256, t;"
        " mad.wide.s32 t, $2, 1, t; cvt.u64.u32 m, $5; mul.lo.s64 t, t, m; sub.s32 s, $6, 1;"
        " shr.s64 t, t, s; add.s64 t, t, 1; shr.s64 t, t, 1; cvt.sat.s32.s64 $0, t; }"
    )
    return _each(ptx, *words)


def shift_with_half(x: jax.Array, shift: jax.Array, interpret: bool) -> jax.Array:
    """`(x + 1/2) * 2**shift`, floored."""
    if interpret:
        return (x << shift) + ((1 << shift) >> 1)
    return _each("shf.l.clamp.b32 $0, 0x80000000, $1, $2;", x, shift)


def with_sign_bit(bits: int, x: jax.Array, interpret: bool) -> jax.Array:
    """`bits`, with the top bit of x."""
    if interpret:
        return (x & INT32_MIN) | bits
    return _each(f"lop3.b32 $0, $1, 0x80000000, {bits}, 0xEA;", x)  # 0xEA is (a & b) | c.


def saturate(x: jax.Array, dtype: DTypeLike, interpret: bool) -> jax.Array:
    """int32 to int8, uint8 or int16, two values an instruction."""
    limits = jnp.iinfo(dtype)
    if interpret:
        return jnp.clip(x, limits.min, limits.max).astype(dtype)

    def pack(register: Any) -> Any:
        values = lanes(register)
        pairs = [values[at : at + 2] for at in range(0, len(values), 2)]
        if limits.bits == 16:
            words = [asm("cvt.pack.sat.s16.s32 $0, $2, $1;", pair) for pair in pairs]
            return mgpu.utils.vector_concat([from_word(word, 16) for word in words])
        ptx = f"cvt.pack.sat.{'s' if limits.min else 'u'}8.s32.b32 $0, $2, $1, $3;"
        word = mgpu.c(0, values[0].type)
        for pair in reversed(pairs):  # Each moves the earlier results up by two bytes.
            word = asm(ptx, [*pair, word])
        return from_word(word, 8, len(values))

    return by_register(pack, limits.dtype, x)


def above_least(x: jax.Array, dtype: DTypeLike, interpret: bool) -> jax.Array:
    """int32 x below 2**31 - 128, saturated to a byte `dtype`, less that dtype's least value."""
    least = int(jnp.iinfo(dtype).min)
    if interpret:
        return jnp.clip(x - least, 0, 255)
    # In this order the assembler makes one instruction of the three, on cards that have it.
    return _each(f"add.s32 $0, $1, {-least}; min.s32 $0, $0, 255; max.s32 $0, $0, 0;", x)


def add_half_products(
    acc: jax.Array, pixels: Sequence[jax.Array], halves: jax.Array, interpret: bool
) -> jax.Array:
    """`acc` plus one or two int8 quads, each times its int16 half of the int32 `halves`."""
    if interpret:
        return _add_products(acc, pixels, halves, 16)

    def products(acc: Any, halves: Any, *pixels: Any) -> Any:
        zipped = _zipped(to_word(pixels[0]), to_word(pixels[-1]))
        sums = [
            asm(f"dp2a.{('lo', 'hi')[i % 2]}.s32.s32 $0, $1, $2, $3;", [w, zipped[i // 2], total])
            for i, (w, total) in enumerate(zip(lanes(halves), lanes(acc), strict=True))
        ]
        return vector.from_elements(acc.type, sums)

    return by_register(products, acc.dtype, acc, halves, *pixels)


def add_byte_products(
    acc: jax.Array, pixels: Sequence[jax.Array], weights: jax.Array, interpret: bool
) -> jax.Array:
    """`acc` plus one to four int8 quads, each times its byte of the int32 `weights`.

    A channel's bytes start at its `first_bit`, and the others are zeros.
    """
    if interpret:
        first = first_bit(lax.iota(jnp.int32, len(acc)), len(pixels))
        return _add_products(acc, pixels, weights >> first, 8)

    def products(acc: Any, weights: Any, *pixels: Any) -> Any:
        channels = _by_channel([to_word(pixel) for pixel in pixels])
        each = zip(channels, lanes(weights), lanes(acc), strict=True)
        sums = [asm("dp4a.s32.s32 $0, $1, $2, $3;", operands) for operands in each]
        return vector.from_elements(acc.type, sums)

    return by_register(products, acc.dtype, acc, weights, *pixels)


def first_bit(channel: jax.Array, count: int) -> jax.Array:
    """Where a channel's bytes of `count` quads lie in a word. With few, channels share a word."""
    return 8 * count * channel & 31 if count <= 2 else 0 * channel


def _by_channel(quads: list[Any]) -> list[Any]:
    """For each of four channels, a word that has its byte of each quad."""
    if len(quads) == 1:
        return quads * 4
    pairs = _zipped(*quads[:2])
    if len(quads) == 2:
        return [pairs[i // 2] for i in range(4)]
    if len(quads) == 3:
        return [
            _permuted(pairs[i // 2], quads[2], 0x410 + 0x100 * i + 0x22 * (i % 2)) for i in range(4)
        ]
    others = _zipped(*quads[2:])
    return [_permuted(pairs[i // 2], others[i // 2], (0x5410, 0x7632)[i % 2]) for i in range(4)]


def _zipped(a: Any, b: Any) -> list[Any]:
    return [_permuted(a, b, order) for order in (0x5140, 0x7362)]


def _permuted(a: Any, b: Any, order: int) -> Any:
    """Each hexadecimal digit of `order` picks one of the eight bytes."""
    return asm(f"prmt.b32 $0, $1, $2, {order};", [a, b])


def _add_products(
    acc: jax.Array, pixels: Sequence[jax.Array], fields: jax.Array, bits: int
) -> jax.Array:
    for i, pixel in enumerate(pixels, 1):
        acc += pixel.astype(jnp.int32) * (fields << 32 - i * bits >> 32 - bits)
    return acc


def largest(values: Sequence[jax.Array], in_halves: bool, interpret: bool) -> jax.Array:
    """The elementwise maximum of quads of bytes. `in_halves` is faster, and needs Hopper."""
    if interpret:
        return functools.reduce(jnp.maximum, values)
    ptx = f"max.{'s' if values[0].dtype == jnp.int8 else 'u'}{'16x2' if in_halves else 32}"

    def larger(*pair: Any) -> Any:
        return asm(ptx + " $0, $1, $2;", pair)

    def reduce(*registers: Any) -> Any:
        # There is no maximum of bytes, but the larger half or word has the larger top byte.
        words = [to_word(register) for register in registers]
        shifts = (8,) if in_halves else (24, 16, 8)
        raised = [[asm(f"shl.b32 $0, $1, {n};", [word]) for word in words] for n in shifts]
        tops = [functools.reduce(larger, each) for each in (*raised, words)]
        if not in_halves:
            tops = [_permuted(a, b, 0x7030) for a, b in (tops[0::2], tops[1::2])]
        return from_word(_permuted(tops[0], tops[1], 0x7351), 8)

    return by_register(reduce, values[0].dtype, *values)


def asm(ptx: str, operands: Sequence[Any]) -> Any:
    """The 32-bit result of PTX whose operands are 32 or 64 bits wide."""
    constraints = "".join(",r" if x.type.width == 32 else ",l" for x in operands)
    return llvm.inline_asm(ir.IntegerType.get_signless(32), list(operands), ptx, "=r" + constraints)


def to_word(register: Any) -> Any:
    return llvm.bitcast(ir.IntegerType.get_signless(32), register)


def from_word(word: Any, bits: int, count: int | None = None) -> Any:
    """The first `count` integers of `bits` bits in a word, or all of them, as a register."""
    count = count or 32 // bits
    if count * bits < 32:
        narrow = ir.IntegerType.get_signless(count * bits)
        word = llvm.trunc(narrow, word, llvm.IntegerOverflowFlags.none)
    return llvm.bitcast(ir.VectorType.get([count], ir.IntegerType.get_signless(bits)), word)


def joined(pairs: Sequence[Any]) -> Any:
    """Registers of two bytes as one. The compiler would take them apart byte by byte."""
    half, word = (ir.IntegerType.get_signless(bits) for bits in (16, 32))
    halves = [llvm.bitcast(half, pair) for pair in pairs]
    words = [
        llvm.inline_asm(word, halves[at : at + 2], "mov.b32 $0, {$1, $2};", "=r,h,h")
        for at in range(0, len(halves), 2)
    ]
    whole = vector.from_elements(ir.VectorType.get([len(words)], word), words)
    return vector.bitcast(ir.VectorType.get([2 * len(pairs)], pairs[0].type.element_type), whole)


def from_registers(registers: Any, layout: Any, dtype: np.dtype) -> Any:
    signed = None if jnp.issubdtype(dtype, jnp.floating) else dtype.kind == "i"
    return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=signed)


def lanes(register: Any) -> list[Any]:
    return [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]


def _each(ptx: str, *operands: jax.Array) -> jax.Array:
    def every_lane(*registers: Any) -> Any:
        results = [asm(ptx, lane) for lane in zip(*map(lanes, registers), strict=True)]
        return vector.from_elements(registers[0].type, results)

    return by_register(every_lane, operands[0].dtype, *operands)


def by_register(
    function: Callable[..., Any], dtype: np.dtype, *operands: jax.Array, refs: Sequence[Any] = ()
) -> jax.Array:
    """Calls `function` on `refs` and the operands' registers, each a few neighbouring values."""
    shape = operands[0].shape
    layout = quads(*shape) if len(shape) == 1 else plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=([READ_ONLY] * len(refs), *(layout,) * len(operands)),
        return_type=plgpu.ShapeDtypeStruct(shape, dtype, layout=layout),
    )
    def inline(_: Any, refs: Any, *arrays: Any) -> Any:
        registers = np.empty_like(arrays[0].registers)
        for index in np.ndindex(registers.shape):
            registers[index] = function(*refs, *(array.registers[index] for array in arrays))
        return from_registers(registers, layout, dtype)

    # Without the cast, a broadcast scalar arrives in its own layout, and fails to compile.
    return inline(list(refs), *(plgpu.layout_cast(operand, layout) for operand in operands))
