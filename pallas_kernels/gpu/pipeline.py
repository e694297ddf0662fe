"""A persistent, warp-specialised pipeline: one warpgroup copies, and two multiply.

The producer runs through a block's items of work and their steps, filling a ring of stages. It
does not pause between items, so the next item's operands arrive during this one's output stage.
Items go to teams of consumers in turn: one team of two, or two teams of one (see `Tiles.together`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.indices import divide, repeat
from pallas_kernels.gpu.tiles import CONSUMERS, Tiles

BLOCK_AXIS, WARPGROUP_AXIS = "block", "warpgroup"

# Three warpgroups share 512 registers a lane.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class Ring(NamedTuple):
    """The barriers that pass stages between the producer and the consumers.

    Each team has its own `full` barriers. A waiter must see every phase of a barrier, and a team
    does not see the stages that were filled for the other.
    """

    full: Any
    empty: Any


# fetch(item) gives a function (step, slot, barrier) that starts one copy per consumer of the team
# and one of the weights.
Fetch = Callable[[jax.Array], Callable[[jax.Array, jax.Array, Any], None]]
# compute(item, consumer, member of its team, each_step) finishes one tile. It calls
# each_step(multiply) once, where multiply(slot) issues the wgmma of one step.
Compute = Callable[[jax.Array, jax.Array, jax.Array, Callable[[Callable[..., None]], None]], None]


def ring(tiles: Tiles) -> Ring:
    teams = CONSUMERS // tiles.team
    return Ring(
        full=plgpu.Barrier(num_arrivals=tiles.team + 1, num_barriers=teams * tiles.stages),
        empty=plgpu.Barrier(num_arrivals=tiles.team, num_barriers=tiles.stages),
    )


def run(ring: Ring, tiles: Tiles, items: int, steps: int, fetch: Fetch, compute: Compute) -> None:
    """The body of a kernel of `min(items, tiles.blocks)` blocks, which share out the items."""
    block, warpgroup = lax.axis_index(BLOCK_AXIS), lax.axis_index(WARPGROUP_AXIS)
    blocks, teams = min(items, tiles.blocks), CONSUMERS // tiles.team
    turns = divide(items - block + blocks - 1, blocks)[0]

    def slot_of(turn: jax.Array, step: jax.Array | int) -> jax.Array:
        return divide(turn * steps + step, tiles.stages)[1]

    def produce(turn: jax.Array) -> None:
        start_copies = fetch(block + turn * blocks)
        first_barrier = divide(turn, teams)[1] * tiles.stages

        @repeat(steps)
        def _(step: jax.Array) -> None:
            slot = slot_of(turn, step)
            pl.when(turn * steps + step >= tiles.stages)(
                lambda: plgpu.barrier_wait(ring.empty.at[slot])
            )
            start_copies(step, slot, ring.full.at[first_barrier + slot])

    team, member = divide(warpgroup, tiles.team)

    def consume(own_turn: jax.Array) -> None:
        turn = own_turn * teams + team

        def each_step(multiply: Callable[[jax.Array], None]) -> None:
            @repeat(steps)
            def _(step: jax.Array) -> None:
                slot = slot_of(turn, step)
                plgpu.barrier_wait(ring.full.at[team * tiles.stages + slot])
                multiply(slot)
                # One multiply stays in flight, so it is the stage before that is free.
                plgpu.wgmma_wait(1)
                plgpu.barrier_arrive(ring.empty.at[slot_of(turn, step - 1)], predicate=step > 0)

            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(ring.empty.at[slot_of(turn, steps - 1)])

        compute(block + turn * blocks, warpgroup, member, each_step)

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        repeat(turns)(produce)
        # Barriers must end with no phase unseen.
        used = jnp.minimum(turns * steps, tiles.stages)
        repeat(used)(lambda slot: plgpu.barrier_wait(ring.empty.at[slot]))

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        repeat(divide(turns - team + teams - 1, teams)[0])(consume)
        plgpu.wait_smem_to_gmem(0)
