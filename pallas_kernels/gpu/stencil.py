"""Depthwise convolution and max pooling: windows that never mix channels, on the threads' own ALUs.

Threads take the output's pixels and channels in memory order, so every access is coalesced. Each
computes several rows, which share their loads; neighbouring columns meet in the L1 cache.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.geometry import Geometry, out_shape, taps
from pallas_kernels.gpu import instructions, strips
from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.indices import unravel
from pallas_kernels.gpu.strips import Strips
from pallas_kernels.gpu.tiles import QUAD, THREADS

# combine(what each tap reads, the operands' refs, a function that loads one, one that stores).
Combine = Callable[[list[jax.Array], Any, Callable[[Any], jax.Array], Callable[..., None]], None]


def depthwise(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    pad_value: jax.Array,
    geometry: Geometry,
    epilogue: Epilogue,
    rows: int,
    interpret: bool = False,
) -> jax.Array:
    """`epilogue(conv(x, w) + bias)` with a filter for each channel: (batch, *out, channels).

    Args:
        x: int8, (batch, height, width, channels). 4 divides the channels.
        w: int32, (taps, channels), within int16: so a zero point can be taken off beforehand.
        bias: int32, (channels,).
        pad_value: An int32 scalar.
        geometry: The two spatial axes.
        epilogue: What to make of the sums. Its operands are () or (channels,).
        rows: How many output rows a thread computes. They never change the result.
        interpret: Whether to run in the interpreter.
    """
    w = jnp.pad(w, [(0, len(w) % 2), (0, 0)])
    halves = (w[0::2] & 0xFFFF) | (w[1::2] << 16)

    def combine(pixels: list[jax.Array], refs: Any, load: Any, store: Any) -> None:
        halves_gmem, bias_gmem, operands_gmem, choice_gmem = refs
        acc = jnp.zeros(pixels[0].shape, jnp.int32) if bias_gmem is None else load(bias_gmem)
        for i, pair in enumerate(zip(pixels[0::2], [*pixels[1::2], pixels[-1]], strict=False)):
            acc = instructions.add_two_products(acc, *pair, load(halves_gmem.at[i]), interpret)
        operands = jax.tree.map(load, operands_gmem)

        def finish(formula: Formula) -> None:
            store(formula(acc, operands, None))

        epilogue.branch(choice_gmem, finish)

    operands = (halves, bias, epilogue.operands, epilogue.choice)
    name = "int8_depthwise"
    return _launch(name, x, pad_value, geometry, combine, operands, epilogue.dtype, rows, interpret)


def max_pool(x: jax.Array, geometry: Geometry, rows: int, interpret: bool = False) -> jax.Array:
    """The largest of each window of int8 or uint8. The arguments are `depthwise`'s."""

    def combine(pixels: list[jax.Array], refs: Any, load: Any, store: Any) -> None:
        store(instructions.largest(pixels, interpret))

    least = jnp.int32(jnp.iinfo(x.dtype).min)
    return _launch("int8_max_pool", x, least, geometry, combine, (), x.dtype, rows, interpret)


def _launch(
    name: str,
    x: jax.Array,
    pad_value: jax.Array,
    geometry: Geometry,
    combine: Combine,
    operands: Any,
    dtype: DTypeLike,
    rows: int,
    interpret: bool,
) -> jax.Array:
    (down, across), batch, quads = geometry, len(x), x.shape[-1] // QUAD
    shape = (batch, *out_shape(geometry), x.shape[-1])
    threads = (batch, pl.cdiv(down.out, rows), across.out, quads)

    if max(x.size, math.prod(shape)) // QUAD >= 2**30:  # A vmap may have joined several batches.
        raise ValueError(f"{name} counts words in 30 bits, too few for {x.shape}; split the batch")

    def kernel(inputs: Any, out_gmem: Any) -> None:
        x_gmem, pad_gmem, refs = inputs
        # Unsigned, because dividing by a constant then takes fewer instructions.
        thread = plgpu.broadcasted_iota(jnp.uint32, (THREADS,), 0, layout=strips.PER_THREAD)
        thread += lax.axis_index("block").astype(jnp.uint32) * THREADS
        image, strip, column, quad = (i.astype(jnp.int32) for i in unravel(thread, threads))

        def place(top: jax.Array, column: jax.Array, height: int, width: int) -> Strips:
            start = ((image * height + top) * width + column) * quads + quad
            inside = (image < batch) & (column >= 0) & (column < width)
            return Strips(
                start, jnp.where(inside, top, np.int32(strips.NOWHERE)), width * quads, height
            )

        def load(ref: Any) -> jax.Array:
            if ref.shape == (1,):
                return jnp.broadcast_to(ref[0], (rows * THREADS * QUAD,))
            return strips.load_channels(ref, quad, rows, interpret)

        top, left = (
            strip * (rows * down.stride) - down.before,
            column * across.stride - across.before,
        )
        columns = [
            place(top, left + tap * across.dilation, down.size, across.size)
            for tap in range(across.taps)
        ]
        fill, steps = pad_gmem[0], range(0, rows * down.stride, down.stride)
        pixels = [
            strips.load(x_gmem, columns[j], [r + i * down.dilation for r in steps], fill, interpret)
            for i, j in taps(geometry)
        ]
        target = place(strip * rows, column, down.out, across.out)
        store = functools.partial(strips.store, out_gmem, target, interpret=interpret)
        combine(pixels, refs, load, store)

    arrays, structure = jax.tree.flatten((x.ravel(), pad_value, operands))
    out = plgpu.kernel(
        lambda *refs: kernel(jax.tree.unflatten(structure, refs[:-1]), refs[-1]),
        out_type=jax.ShapeDtypeStruct((math.prod(shape),), dtype),
        grid=(pl.cdiv(math.prod(threads), THREADS),),
        grid_names=("block",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(reduction_scratch_bytes=0),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*map(jnp.atleast_1d, arrays))
    return out.reshape(shape)
