"""A persistent, warp-specialised pipeline: one warpgroup copies, and the others multiply.

The producer runs through a block's items of work and their steps, filling a ring of stages. It
does not pause between items, so the next item's operands arrive during this one's output stage.
Its warps share out the stages, since starting a small step's copies takes longer than they do.
Items go to the teams of consumers in turn (see `Tiles.team`).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.hopper.tiles import Tiles
from pallas_kernels.gpu.indices import divide, repeat
from pallas_kernels.gpu.tiles import WARPS

_BLOCK_AXIS, SPLIT_AXIS, _WARPGROUP_AXIS = "block", "split", "warpgroup"

Multiply = Callable[[jax.Array, jax.Array], None]

# For each count of consumers, the registers of the producer and those of each consumer.
_REGISTERS = {2: (40, 232), 3: (32, 160), 4: (32, 112)}


class Ring(NamedTuple):
    """The barriers that pass stages between the producer and the consumers.

    Each team has its own `full` barriers. A waiter must see every phase of a barrier, and a team
    does not see the stages that were filled for the other.
    """

    full: Any
    empty: Any


class Turn(NamedTuple):
    """One consumer's share of one item.

    Attributes:
        item: The item.
        following: The consumer's next item, which may be past the last.
        number: How many turns it has had before.
        consumer: Its place among the consumers.
        member: Its place in its team.
        each_step: Takes a function (step, slot) that issues one step's wgmma, and runs all the
            steps. Given `(first, count)` too it runs only those, which it numbers from 0. Such
            calls must cover the steps in order.
        held: What `Work.prepare` returned.
    """

    item: jax.Array
    following: jax.Array
    number: jax.Array
    consumer: jax.Array
    member: jax.Array
    each_step: Callable[..., None]
    held: Any


class Work(NamedTuple):
    """What a kernel does in the pipeline.

    Attributes:
        preload: Runs first in the producer, given the block's first item.
        fetch: Given an item, a function (step, slot, barrier) that starts a stage's copies.
        prepare: Runs first in each consumer, given (its first item, its place, its place in its
            team). The item may be past the last. What it returns stays in registers.
        compute: Finishes one tile.
        has_share: If the last wave is thin, whether (an item, a place in a team) has a tile.
    """

    preload: Callable[[jax.Array], None]
    fetch: Callable[[jax.Array], Callable[[jax.Array, jax.Array, Any], None]]
    prepare: Callable[[jax.Array, jax.Array, jax.Array], Any]
    compute: Callable[[Turn], None]
    has_share: Callable[[jax.Array, jax.Array], jax.Array] | None = None


def launch(
    kernel: Callable[..., None], tiles: Tiles, items: int, interpret: bool, **options: Any
) -> Callable[..., Any]:
    """`plgpu.kernel` for a body that calls `run`."""
    if tiles.cluster > 1:
        options |= {"cluster": (tiles.cluster,), "cluster_names": (SPLIT_AXIS,)}
    return plgpu.kernel(
        kernel,
        grid=(min(items, tiles.blocks) // tiles.cluster,),
        grid_names=(_BLOCK_AXIS,),
        num_threads=tiles.consumers + (tiles.consumers > 1),
        thread_name=_WARPGROUP_AXIS,
        # Every buffer changes hands at an explicit barrier, and more would slow each copy down.
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        **options,
    )


def ring(tiles: Tiles) -> Ring:
    copies = tiles.boxes + (not tiles.resident)
    return Ring(
        full=plgpu.Barrier(num_arrivals=copies, num_barriers=tiles.teams * tiles.stages),
        empty=plgpu.Barrier(num_arrivals=tiles.team, num_barriers=tiles.stages),
    )


def run(ring: Ring, tiles: Tiles, items: int, steps: int, work: Work) -> None:
    """The body of a kernel, whose blocks share out the items."""
    block, warpgroup = lax.axis_index(_BLOCK_AXIS), lax.axis_index(_WARPGROUP_AXIS)
    if tiles.cluster > 1:
        block = block * tiles.cluster + lax.axis_index(SPLIT_AXIS)
    blocks, teams = min(items, tiles.blocks), tiles.teams
    turns = divide(items - block + blocks - 1, blocks)[0]
    if tiles.consumers == 1:
        return _run_alone(ring.full.at[0], block, blocks, turns, steps, work)

    def slot_of(turn: jax.Array, step: jax.Array | int) -> jax.Array:
        return divide(turn * steps + step, tiles.stages)[1]

    def produce(warp: jax.Array | None) -> None:
        def if_own(slot: jax.Array) -> Any:
            return pl.when(warp is None or divide(slot, WARPS)[1] == warp)

        @repeat(turns)
        def _(turn: jax.Array) -> None:
            start_copies = work.fetch(block + turn * blocks)
            first_barrier = divide(turn, teams)[1] * tiles.stages

            @repeat(steps)
            def _(step: jax.Array) -> None:
                @if_own(slot := slot_of(turn, step))
                def _() -> None:
                    pl.when(turn * steps + step >= tiles.stages)(
                        lambda: plgpu.barrier_wait(ring.empty.at[slot])
                    )
                    start_copies(step, slot, ring.full.at[first_barrier + slot])

        # Barriers must end with no phase unseen.
        used = jnp.minimum(turns * steps, tiles.stages)
        repeat(used)(lambda slot: if_own(slot)(lambda: plgpu.barrier_wait(ring.empty.at[slot])))

    team, member = divide(warpgroup, tiles.team)

    def consume(compute: Callable[[Turn], None], held: Any, own_turn: jax.Array) -> None:
        turn = own_turn * teams + team

        def each_step(multiply: Multiply, first: Any = 0, count: int = steps) -> None:
            @repeat(count)
            def _(step: jax.Array) -> None:
                slot = slot_of(turn, first + step)
                plgpu.barrier_wait(ring.full.at[team * tiles.stages + slot])
                multiply(step, slot)
                # One multiply stays in flight, so it is the stage before that is free.
                plgpu.wgmma_wait(1)
                free = ring.empty.at[slot_of(turn, first + step - 1)]
                plgpu.barrier_arrive(free, predicate=step > 0)

            plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(ring.empty.at[slot_of(turn, first + count - 1)])

        item = block + turn * blocks
        following = item + teams * blocks
        compute(Turn(item, following, own_turn, warpgroup, member, each_step, held))

    @pl.when(warpgroup == tiles.consumers)
    def _producer() -> None:
        plgpu.set_max_registers(_REGISTERS[tiles.consumers][0], action="decrease")
        work.preload(block)
        if jax.sharding.get_abstract_mesh().manual_axes:  # `warp_map` fails inside `shard_map`.
            produce(None)
        else:
            plgpu.warp_map(produce)

    @pl.when(warpgroup < tiles.consumers)
    def _consumer() -> None:
        plgpu.set_max_registers(_REGISTERS[tiles.consumers][1], action="increase")
        held = work.prepare(block + team * blocks, warpgroup, member)
        own = divide(turns - team + teams - 1, teams)[0]
        idles = None
        if tiles.thins and work.has_share:
            idles = ~work.has_share(block + (turns - 1) * blocks, member)
            own -= idles.astype(jnp.int32)
        repeat(own)(functools.partial(consume, work.compute, held))
        if idles is not None:  # As a branch within the loop, this makes some epilogues spill.
            pl.when(idles)(lambda: consume(_pass_stages_on, held, own))
        # A launch does not end before its copies do, so only shared memory has to outlast them.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _pass_stages_on(turn: Turn) -> None:
    turn.each_step(lambda *_: None)


def _run_alone(
    barrier: Any, block: jax.Array, blocks: int, turns: jax.Array, steps: int, work: Work
) -> None:
    """One warpgroup copies and multiplies by turns.

    This is for the interpreter. Its warpgroups wait for each other on the threads of XLA's pool,
    so with few cores a pipeline can wait forever.
    """
    zero = jnp.int32(0)
    work.preload(block)
    held = work.prepare(block, zero, zero)

    @repeat(turns)
    def _(turn: jax.Array) -> None:
        item = block + turn * blocks
        start_copies = work.fetch(item)

        def each_step(multiply: Multiply, first: Any = 0, count: int = steps) -> None:
            @repeat(count)
            def _(step: jax.Array) -> None:
                start_copies(first + step, zero, barrier)
                plgpu.barrier_wait(barrier)
                multiply(step, zero)
                plgpu.wgmma_wait(0)

        work.compute(Turn(item, item + blocks, turn, zero, zero, each_step, held))

    plgpu.wait_smem_to_gmem(0)
