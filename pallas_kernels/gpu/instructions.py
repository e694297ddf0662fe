"""Elementwise PTX that the compiler does not find by itself, each with a twin for the interpreter.

Operands are 32-bit integers of one shape, in wgmma's register layout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import vector
from jax.typing import DTypeLike
from jaxlib.mlir.dialects import llvm

from pallas_kernels.fixed_point import INT32_MIN, mul_high_by_limbs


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


def with_sign_bit(bits: int, x: jax.Array, interpret: bool) -> jax.Array:
    """`bits`, with the top bit of x."""
    if interpret:
        return (x & INT32_MIN) | bits
    return _each(f"lop3.b32 $0, $1, 0x80000000, {bits}, 0xEA;", x)  # 0xEA is (a & b) | c.


def saturate(x: jax.Array, dtype: DTypeLike, interpret: bool) -> jax.Array:
    """int32 to int8, uint8 or int16, two values an instruction."""
    limits = np.iinfo(np.dtype(dtype))
    if interpret:
        return jnp.clip(x, limits.min, limits.max).astype(dtype)
    ptx = "cvt.pack.sat.s16.s32 $0, $2, $1;"
    if limits.bits == 8:
        ptx = f"cvt.pack.sat.{'s' if limits.min else 'u'}8.s32.b32 $0, $2, $1, 0;"

    def pack(pair: list[Any]) -> Any:
        word = _asm(ptx, pair)
        if limits.bits == 8:
            word = llvm.trunc(ir.IntegerType.get_signless(16), word, llvm.IntegerOverflowFlags.none)
        return llvm.bitcast(ir.VectorType.get([2], ir.IntegerType.get_signless(limits.bits)), word)

    return _by_register(pack, limits.dtype, x)


def _each(ptx: str, *operands: jax.Array) -> jax.Array:
    def both(*pairs: list[Any]) -> Any:
        results = [_asm(ptx, elements) for elements in zip(*pairs, strict=True)]
        return vector.from_elements(ir.VectorType.get([2], results[0].type), results)

    return _by_register(both, operands[0].dtype, *operands)


def _asm(ptx: str, words: Sequence[Any]) -> Any:
    return llvm.inline_asm(words[0].type, list(words), ptx, "=r" + ",r" * len(words))


def _by_register(function: Callable[..., Any], dtype: np.dtype, *operands: jax.Array) -> jax.Array:
    """Calls `function` with each operand's two neighbouring values, wherever a thread has such."""
    layout = plgpu.Layout.WGMMA

    @plgpu.inline_mgpu(
        arg_types=(layout,) * len(operands),
        return_type=plgpu.ShapeDtypeStruct(operands[0].shape, dtype, layout=layout),
    )
    def inline(_: Any, *arrays: Any) -> Any:
        registers = np.empty_like(arrays[0].registers)
        for index in np.ndindex(registers.shape):
            pairs = ([vector.extract(a.registers[index], [], [i]) for i in (0, 1)] for a in arrays)
            registers[index] = function(*pairs)
        signed = dtype.kind == "i"
        return mgpu.FragmentedArray(
            _registers=registers, _layout=layout.to_mgpu(), _is_signed=signed
        )

    # Without the cast, a broadcast scalar arrives in its own layout, and fails to compile.
    return inline(*(plgpu.layout_cast(operand, layout) for operand in operands))
