"""The image as the kernels read it: padded, and split so that no tap needs a strided load.

Mosaic's strided loads take bytes only for some channel counts. So the copy that pads the image also
sorts its pixels by *phase*, their remainder by the stride, and drops those after the last that is
read. What a tap reads for a box of outputs is then one dense slice of one phase.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.geometry import Geometry, out_shape
from pallas_kernels.tpu.tiles import Box, counts, phases, source_block


def arrange(
    x: jax.Array, pad_value: jax.Array, geometry: Geometry, box: Box, channels: int
) -> jax.Array:
    """(phases, batch, *pixels, channels), large enough for every block to lie within it."""
    if not geometry:
        return x[None]
    boxes = counts((len(x), *out_shape(geometry)), box)
    blocks = zip(boxes, box, source_block(geometry, box)[1:], strict=True)
    batch, *pixels = ((count - 1) * step + side for count, step, side in blocks)
    edges = [
        (axis.before, size * axis.stride - axis.before - axis.size, 0)
        for axis, size in zip(geometry, pixels, strict=True)
    ]
    edges = [(0, batch - len(x), 0), *edges, (0, -x.shape[-1] % channels, 0)]
    padded = lax.pad(x, pad_value.astype(x.dtype), edges)
    # Stacking strided slices would be simpler, but aborts XLA's TPU compiler on some shapes.
    pairs = [n for axis, size in zip(geometry, pixels, strict=True) for n in (size, axis.stride)]
    split = padded.reshape(batch, *pairs, -1)
    last = split.ndim - 1
    by_phase = split.transpose(*range(2, last, 2), 0, *range(1, last, 2), last)
    wanted = by_phase[tuple(slice(phases(axis)) for axis in geometry)]
    return lax.collapse(wanted, 0, len(geometry))


def block_spec(
    geometry: Geometry, box: Box, channels: int, index: Callable[..., Sequence[Any]]
) -> pl.BlockSpec:
    """Blocks of an arranged image. `index` maps the grid to a box and a block of channels."""
    shape = (*source_block(geometry, box), channels)
    if not geometry:
        return pl.BlockSpec(shape, lambda *grid: (0, *index(*grid)))
    # Mosaic must prove that offsets along the last two axes are aligned, so an only block is at 0.
    steps = [*box[:-1], box[-1] if box[-1] < geometry[-1].out else 0, channels]

    def first_element(*grid: jax.Array) -> tuple[Any, ...]:
        return (0, *(i * step if step else 0 for i, step in zip(index(*grid), steps, strict=True)))

    # Neighbouring blocks overlap by the filter's halo, so they are placed by element.
    return pl.BlockSpec(tuple(map(pl.Element, shape)), first_element)


def read(
    x_vmem: Any, geometry: Geometry, box: Box, tap: Sequence[int], channels: slice = slice(None)
) -> jax.Array:
    """(*box, channels): the pixel that each output of a box reads through one tap."""
    phase, pixels = 0, []
    for axis, at, side in zip(geometry, tap, box[1:], strict=True):
        shift, remainder = divmod(at * axis.dilation, axis.stride)
        phase = phase * phases(axis) + remainder
        pixels.append(slice(shift, shift + side))
    return x_vmem[(phase, slice(None), *pixels, channels)]
