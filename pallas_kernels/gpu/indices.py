"""Index arithmetic that stays 32 bits wide, whether or not x64 is on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl


def divide(index: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` of an index that is not negative, which spares the corrections for a sign."""
    divisor = index.dtype.type(by)
    return lax.div(index, divisor), lax.rem(index, divisor)


def unravel(index: jax.Array, shape: tuple[int, ...]) -> list[jax.Array]:
    """The row-major coordinates of an index that is not negative."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divide(index, size)
        coordinates.append(coordinate)
    return [index, *reversed(coordinates)]


def repeat(count: jax.Array | int) -> Callable[[Callable[[jax.Array], None]], None]:
    """A decorator that calls its function with each index below `count`."""
    return pl.loop(jnp.int32(0), jnp.int32(count))
