"""A window's tiles as the blocks of a Pallas kernel."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxblock.window.dimension import Dimension


def block_spec(dimensions: Sequence[Dimension], shape: Sequence[int]) -> pl.BlockSpec:
    """The blocks of an operand whose axes follow the last axes of the grid."""
    # Pallas counts in whole blocks unless told otherwise, and a TPU wants one unit for all axes.
    aligned = all(d.start % d.step == 0 for d in dimensions)

    def position(dimension: Dimension, step: jax.Array) -> jax.Array:
        if len(dimension._coordinates()) == 1:  # It may broadcast over a longer axis of the grid.
            step = jnp.zeros_like(step)
        if aligned:
            return dimension.start // dimension.step + step
        return dimension.start + step * dimension.step

    def index_map(*steps: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(map(position, dimensions, steps[len(steps) - len(dimensions) :]))

    if aligned:
        return pl.BlockSpec(tuple(d.step for d in dimensions), index_map)
    # A ragged last tile may overhang the array, which has to be declared as padding.
    block = tuple(
        pl.Element(d.step, (0, max(0, d.start + len(d._coordinates()) * d.step - size)))
        for d, size in zip(dimensions, shape, strict=True)
    )
    return pl.BlockSpec(block, index_map)


def mask(dimensions: Sequence[Dimension]) -> jax.Array:
    """Which elements of the running program's tile lie before the end of every dimension."""
    shape = tuple(d.step for d in dimensions)
    inside = jnp.ones(shape, bool)
    for axis, (start, end, step) in enumerate(dimensions):
        if (end - start) % step:
            left = end - start - pl.program_id(axis) * step
            inside &= lax.broadcasted_iota(jnp.int32, shape, axis) < left
    return inside
