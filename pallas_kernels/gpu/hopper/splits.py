"""Split K: several blocks each take some of a tile's steps, and the last adds up their sums.

The blocks form a cluster, so the sums go straight from registers to that block's shared memory.
Integer sums are the same in any order. In the interpreter, one block takes the parts in turn.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.hopper.pipeline import SPLIT_AXIS
from pallas_kernels.gpu.hopper.tiles import Tiles


class Inbox(NamedTuple):
    """The other blocks' sums, and the barrier that counts them in."""

    sums: Any
    arrived: Any


def scratch(tiles: Tiles) -> Inbox | None:
    if not (others := tiles.splits - 1):
        return None
    transforms = plgpu.TilingTransform((8, 32)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    sums = plgpu.SMEM((others, tiles.rows, tiles.n), jnp.int32, transforms=transforms)
    return Inbox(sums, plgpu.Barrier(num_arrivals=others))


def send(sums: jax.Array, inbox: Inbox, part: jax.Array, interpret: bool) -> None:
    if interpret:
        inbox.sums[part] = sums
        plgpu.barrier_arrive(inbox.arrived)
    else:
        last = {"cluster_idx": jnp.int32(inbox.sums.shape[0]), "cluster_dim": SPLIT_AXIS}
        plgpu.async_store_smem(sums, inbox.sums.at[part], inbox.arrived, **last)  # type: ignore[arg-type]


def total(sums: jax.Array, inbox: Inbox) -> jax.Array:
    plgpu.barrier_wait(inbox.arrived)
    return sum((inbox.sums[part] for part in range(inbox.sums.shape[0])), sums)
