"""What a stencil makes of its windows: a depthwise convolution, a maximum or a mean."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels.geometry import Axis, Geometry, reads_padding, tap_count
from pallas_kernels.gpu import instructions, strips
from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.tiles import QUAD, THREADS, tap_groups

# Multiplying by 2**20 / count, rounded up, and shifting divides exactly while dividend * count is
# below 2**20. Here a dividend is below 384 * count, and a count is at most 49.
_RECIPROCAL_BITS = 20


class Windows(NamedTuple):
    """What a warpgroup's threads have of their windows.

    Attributes:
        pixels: What each tap reads.
        top: The image row of the first tap of each thread's first window.
        left: Its column.
        load: Gives an operand's values for the threads' channels.
        table: Gives the filter's table in shared memory, or None.
        store: Takes the result.
    """

    pixels: list[jax.Array]
    top: jax.Array
    left: jax.Array
    load: Callable[[Any], jax.Array]
    table: Callable[[], Any]
    store: Callable[[jax.Array], None]


class Filter(NamedTuple):
    """A function of windows that never mixes channels.

    Attributes:
        name: Its kernel's.
        combine: Takes the windows and refs like `operands`, and stores its result.
        dtype: That result's.
        pad_value: An int32 scalar, which stands for the pixels outside the image. None is 0.
        operands: A pytree of arrays.
        table: 256 bytes.
    """

    name: str
    combine: Callable[[Windows, Any], None]
    dtype: DTypeLike
    pad_value: jax.Array | None
    operands: Any = ()
    table: jax.Array | None = None


def depthwise(
    w: jax.Array,
    bias: jax.Array | None,
    pad_value: jax.Array | None,
    geometry: Geometry,
    epilogue: Epilogue,
    interpret: bool,
) -> Filter:
    """`epilogue(conv(x, w) + bias)` of int8, with a filter for each channel.

    Args:
        w: (taps, channels): int8, or else int16, from which a zero point can have been taken.
        bias: int32, (channels,).
        pad_value: See `Filter`.
        geometry: The two spatial axes.
        epilogue: What to make of the sums. Its operands are () or (channels,).
        interpret: Whether to run in the interpreter.
    """
    in_bytes = w.dtype == jnp.int8
    groups = tap_groups(geometry, in_bytes)
    add = instructions.add_byte_products if in_bytes else instructions.add_half_products
    words = jnp.stack([_packed([w[tap] for tap in group]) for group in groups])

    def combine(windows: Windows, refs: Any) -> None:
        words_gmem, bias_gmem, operands_gmem, choice_gmem = refs
        pixels, load = windows.pixels, windows.load
        acc = jnp.zeros(pixels[0].shape, jnp.int32) if bias_gmem is None else load(bias_gmem)
        for i, group in enumerate(groups):
            acc = add(acc, [pixels[tap] for tap in group], load(words_gmem.at[i]), interpret)
        operands, table_smem = jax.tree.map(load, operands_gmem), windows.table()

        def finish(formula: Formula) -> None:
            windows.store(formula(acc, operands, None, table_smem))

        epilogue.branch(choice_gmem, finish)

    operands = words, bias, epilogue.operands, epilogue.choice
    return Filter("depthwise", combine, epilogue.dtype, pad_value, operands, epilogue.table)


def maximum(dtype: DTypeLike, in_halves: bool, interpret: bool) -> Filter:
    """The largest of each window of int8 or uint8. `in_halves` is `instructions.largest`'s."""

    def combine(windows: Windows, _: Any) -> None:
        windows.store(instructions.largest(windows.pixels, in_halves, interpret))

    return Filter("max_pool", combine, dtype, jnp.int32(jnp.iinfo(dtype).min))


def mean(dtype: DTypeLike, geometry: Geometry, ties_up: bool, interpret: bool) -> Filter:
    """The mean of what each window has inside the image. Ties go up, or else away from zero.

    The geometry has no dilation.
    """
    down, across = geometry

    def inside(axis: Axis, first: jax.Array) -> jax.Array:
        """At least 1, also for the windows beyond the last, whose results are dropped."""
        return jnp.maximum(jnp.minimum(first + axis.taps, axis.size) - jnp.maximum(first, 0), 1)

    def combine(windows: Windows, _: Any) -> None:
        total = functools.reduce(jnp.add, [pixel.astype(jnp.int32) for pixel in windows.pixels])
        if reads_padding(geometry):
            width, rows = inside(across, windows.left), len(total) // (THREADS * QUAD)
            heights = [inside(down, windows.top + row * down.stride) for row in range(rows)]
            count = strips.spread([width * height for height in heights], interpret)
        else:
            count = jnp.full_like(total, tap_count(geometry))
        reciprocal = lax.div(count + (2**_RECIPROCAL_BITS - 1), count)

        def divided(total: jax.Array) -> jax.Array:
            return (total + (count >> 1)) * reciprocal >> _RECIPROCAL_BITS

        if ties_up or dtype == jnp.uint8:
            y = divided(total + 128 * count) - 128
        else:
            size = divided(jnp.abs(total))
            y = jnp.where(total < 0, -size, size)
        windows.store(instructions.saturate(y, dtype, interpret))

    return Filter("average_pool", combine, dtype, None)


def _packed(taps: list[jax.Array]) -> jax.Array:
    """Each channel's weights as the word that its instruction takes."""
    bits = 8 * taps[0].dtype.itemsize
    fields = ((w.astype(jnp.int32) & (2**bits - 1)) << bits * i for i, w in enumerate(taps))
    word = functools.reduce(jnp.bitwise_or, fields)
    if bits > 8:
        return word
    return word << instructions.first_bit(lax.iota(jnp.int32, len(word)), len(taps))
