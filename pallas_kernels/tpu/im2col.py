"""im2col as copies within VMEM: a box of pixels is fetched once, and stored once for each tap."""

import functools
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_kernels.geometry import Geometry, out_shape, tap_count, taps
from pallas_kernels.tpu import source
from pallas_kernels.tpu.tiles import PatchTiles, counts


def im2col(
    x: jax.Array, pad_value: jax.Array, geometry: Geometry, tiles: PatchTiles, interpret: bool
) -> jax.Array:
    """(batch, *out, taps * channels), with channels fastest. x is int8, int16 or int32."""
    box, channels = tiles.box, x.shape[-1]
    shape = (len(x), *out_shape(geometry), tap_count(geometry) * channels)
    grid = counts(shape, (*box, tiles.columns))
    image = source.arrange(x, pad_value, geometry, box, channels)
    out = jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=jax.typeof(image).manual_axis_type)

    def kernel(x_vmem: Any, out_vmem: Any) -> None:
        # Lanes cannot be sliced at a computed offset, so each block of columns has its own code.
        for block in range(grid[-1]):
            copy = functools.partial(_copy_columns, x_vmem, out_vmem, geometry, block)
            pl.when(pl.program_id(len(box)) == block)(copy)

    return pl.pallas_call(
        kernel,
        out_shape=out,
        grid=grid,
        # Columns run fastest, and the pipeline does not fetch a block that it holds already.
        in_specs=[source.block_spec(geometry, box, channels, lambda *grid: (*grid[:-1], 0))],
        out_specs=pl.BlockSpec((*box, tiles.columns), lambda *grid: grid),
        compiler_params=pltpu.CompilerParams(dimension_semantics=(pltpu.PARALLEL,) * len(grid)),
        cost_estimate=pl.CostEstimate(
            flops=0, transcendentals=0, bytes_accessed=(image.size + out.size) * x.dtype.itemsize
        ),
        name="im2col",
        interpret=interpret,
    )(image)


def _copy_columns(x_vmem: Any, out_vmem: Any, geometry: Geometry, block: int) -> None:
    *box, columns = out_vmem.shape
    channels = x_vmem.shape[-1]
    for index, tap in enumerate(taps(geometry)):
        origin = index * channels - block * columns  # Of the tap's first channel, in this block.
        start, stop = max(origin, 0), min(origin + channels, columns)
        if start < stop:
            wanted = slice(start - origin, stop - origin)
            out_vmem[..., start:stop] = source.read(x_vmem, geometry, tuple(box), tap, wanted)
