"""int8 convolution as an implicit GEMM. A matmul is the case with no spatial axes.

A tile's rows are a box of output pixels. For each filter tap, the copy engine fetches that box of
the image, shifted, and fills what lies outside with zeros. No patch matrix is ever stored.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import borders
from pallas_kernels.geometry import Geometry, kernel_shape, out_shape, tap_count
from pallas_kernels.gpu import tables
from pallas_kernels.gpu.epilogue import WORDS, Epilogue, Formula, whole_tiles
from pallas_kernels.gpu.hopper import memory, operands, pipeline, splits
from pallas_kernels.gpu.hopper.tiles import LEAST_N, Tiles, box_counts
from pallas_kernels.gpu.indices import divide, repeat, unravel
from pallas_kernels.gpu.tiles import ALIGNMENT, BAND_FEATURES


def implicit_gemm(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    geometry: Geometry,
    epilogue: Epilogue,
    tiles: Tiles,
    interpret: bool = False,
    w_zero_point: jax.Array | None = None,
    x_upper: jax.Array | None = None,
) -> jax.Array:
    """`epilogue(conv(x, w - w_zero_point) + bias, residual)`, padded with zeros.

    The result is (batch, *out, features).

    Args:
        x: int8, (batch, *image, channels).
        w: int8, (features, planes * taps, channels rounded up to 16 with zeros). The filter is the
            sum of its planes. 8-bit wgmma cannot transpose an operand, so channels come last.
        bias: int32: (features,), or one such row for each class of `borders`.
        residual: Bytes with the shape and dtype of the result.
        geometry: The spatial axes, which `tiles.Card` takes.
        epilogue: What to make of the sums.
        tiles: Any of `tiles.candidates`. They never change the result.
        interpret: Whether to run in the interpreter.
        w_zero_point: int32, () or (features,). It multiplies the sum of each patch, which a second,
            narrow wgmma takes against ones.
        x_upper: A second image, if `tiles.x_bytes` is 2. The formulas then get a pair of sums, of
            which only x's has the bias.
    """
    if x.dtype != jnp.int8 or w.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {w.dtype}")
    features, depth, channels = w.shape
    pixels = (x.shape[0], *out_shape(geometry))
    itemsize = jnp.dtype(epilogue.dtype).itemsize
    filler = [*[(0, 0)] * len(pixels), (0, -features % (ALIGNMENT // itemsize))]
    counts = box_counts(pixels, tiles.box)
    grid = pl.cdiv(math.prod(counts), tiles.team), pl.cdiv(features, tiles.n)
    taps = depth // tap_count(geometry), *kernel_shape(geometry), pl.cdiv(channels, tiles.k)
    steps = math.prod(taps) // tiles.splits
    if math.prod(grid) <= tiles.blocks:
        tiles = tiles.for_one_turn(steps)
    plan = _Plan(
        geometry,
        tiles,
        channels,
        counts,
        grid,
        steps=taps,
        holds=tiles.holds_operands(itemsize),
        bias_is_table=bias is not None and bias.ndim == 2,
        interpret=interpret,
    )
    inputs = _Inputs(
        [_strided_view(image, geometry, channels) for image in (x, x_upper) if image is not None],
        w,
        None if bias is None else whole_tiles(bias, tiles.n).ravel(),
        None if residual is None else jnp.pad(residual, filler),
        jax.tree.map(lambda operand: operands.arrange(operand, tiles), epilogue.operands),
        None if epilogue.choice is None else epilogue.choice.reshape(1),
        epilogue.table,
        None if w_zero_point is None else operands.arrange(w_zero_point, tiles),
        None if w_zero_point is None else jnp.ones((LEAST_N, channels), jnp.int8),
    )
    arrays, structure = jax.tree.flatten(inputs)

    def kernel(*refs: Any) -> None:
        gmem = jax.tree.unflatten(structure, refs[: len(arrays)])
        out_gmem, *scratch = refs[len(arrays) :]
        smem = _Scratch(*scratch)

        def compute(turn: pipeline.Turn) -> None:
            # Branching any later lets the compiler merge the epilogues' starts, and spill.
            tile = functools.partial(_compute_tile, plan, gmem, smem, out_gmem, turn)
            epilogue.branch(gmem.choice, tile)

        roles = [functools.partial(role, plan, gmem, smem) for role in (_preload, _fetch, _prepare)]
        work = pipeline.Work(*roles, compute, plan.has_share)  # type: ignore[call-arg, arg-type]
        pipeline.run(smem.ring, tiles, plan.items, steps, work)

    buffers = functools.partial(memory.box_buffers, interpret=interpret)
    results = tiles.consumers * tiles.store_buffers(itemsize, residual is not None)
    preloads = steps * tiles.resident + 2 * (w_zero_point is not None)
    out = pipeline.launch(
        kernel,
        tiles,
        plan.items,
        interpret,
        out_type=jax.ShapeDtypeStruct((*pixels, features + filler[-1][1]), epilogue.dtype),
        scratch_types=list(
            _Scratch(
                x=buffers(tiles.stages * tiles.boxes, tiles.box, tiles.k, jnp.int8),
                w=buffers(steps if tiles.resident else tiles.stages, (tiles.n,), tiles.k, jnp.int8),
                out=buffers(results, tiles.box, tiles.store_columns(itemsize), epilogue.dtype),
                ones=None if w_zero_point is None else buffers(2, (LEAST_N,), tiles.k, jnp.int8),
                table=tables.scratch(epilogue.table),
                ring=pipeline.ring(tiles),
                preloaded=plgpu.Barrier(num_arrivals=preloads) if preloads else None,
                residual_loaded=None if residual is None else plgpu.Barrier(num_barriers=results),
                inbox=splits.scratch(tiles),
            )
        ),
        kernel_name="int8_conv" if geometry else "int8_matmul",
    )(*arrays)
    return out[..., :features]


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that is static about a launch.

    Attributes:
        counts: The boxes along the batch and each spatial axis.
        grid: (teams' worth of boxes, tiles of features). Each is an item for each of its parts.
        steps: The steps of all those parts: (planes, *taps, blocks of channels).
        holds: See `Tiles.holds_operands`.
    """

    geometry: Geometry
    tiles: Tiles
    channels: int
    counts: tuple[int, ...]
    grid: tuple[int, int]
    steps: tuple[int, ...]
    holds: bool
    bias_is_table: bool
    interpret: bool

    @property
    def first_thin(self) -> int:
        """From this item on, each is for one member of a team."""
        count = math.prod(self.grid) * self.tiles.splits
        return count - self.tiles.thins * (count % self.tiles.blocks)

    @property
    def items(self) -> int:
        thinned = math.prod(self.grid) * self.tiles.splits - self.first_thin
        return self.first_thin + thinned * self.tiles.team

    def has_share(self, item: jax.Array, member: Any) -> jax.Array:
        beyond = item - self.first_thin
        return (beyond < 0) | (divide(jnp.maximum(beyond, 0), self.tiles.team)[1] == member)

    def locate(self, item: jax.Array, member: Any) -> tuple[jax.Array, list[jax.Array], jax.Array]:
        """A consumer's box, which may be one past the last; its first pixel; its first feature."""
        tiles, band = self.tiles, BAND_FEATURES // self.tiles.n
        if tiles.thins:
            beyond = jnp.maximum(item - self.first_thin, 0)
            item += divide(beyond, tiles.team)[0] - beyond
        item = divide(item, tiles.splits)[0]
        item = math.prod(self.grid) - 1 - item if tiles.backwards else item
        if tiles.resident or self.grid[1] <= band:
            group, column = divide(item, self.grid[1])
        else:
            group, column = plgpu.planar_snake(item, self.grid, 1, band)
        box = group * tiles.team + member
        index = unravel(jnp.minimum(box, math.prod(self.counts) - 1), self.counts)
        return box, [i * side for i, side in zip(index, tiles.box, strict=True)], column * tiles.n

    def region(self, corner: list[jax.Array], column: jax.Array, width: int) -> list[Any]:
        """The index of a box of the result."""
        sides = zip(corner, self.tiles.box, strict=True)
        return [*(pl.ds(at, side) for at, side in sides), pl.ds(column, width)]


class _Inputs(NamedTuple):
    x: Any
    w: Any
    bias: Any
    residual: Any
    operands: Any
    choice: Any
    table: Any
    w_zero_point: Any
    ones: Any


class _Scratch(NamedTuple):
    """Shared memory. A residual arrives in the `out` buffer from which its sum then leaves."""

    x: Any
    w: Any
    out: Any
    ones: Any
    table: Any
    ring: pipeline.Ring
    preloaded: Any
    residual_loaded: Any
    inbox: splits.Inbox | None


def _preload(plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array) -> None:
    if plan.tiles.resident:
        column = plan.locate(item, 0)[2]
        repeat(math.prod(plan.steps))(
            lambda step: _load_weights(plan, gmem, smem, column, step, step, smem.preloaded)
        )
    if gmem.ones is not None:
        k = plan.tiles.k

        # The last block of channels has its own, with zeros where it runs into the next pixel.
        @repeat(2)
        def _(slot: jax.Array) -> None:
            index = [pl.ds(0, LEAST_N), pl.ds(slot * (plan.steps[-1] - 1) * k, k)]
            memory.load_box(gmem.ones, index, smem.ones, slot, smem.preloaded, plan.interpret)


def _fetch(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array
) -> Callable[[jax.Array, jax.Array, Any], None]:
    tiles = plan.tiles
    places = [plan.locate(item, member) for member in range(tiles.team)]
    shares = [plan.has_share(item, member) if tiles.thins else None for member in range(tiles.team)]
    first = divide(item, tiles.splits)[1] * (math.prod(plan.steps) // tiles.splits)

    def start_copies(step: jax.Array, slot: jax.Array, barrier: Any) -> None:
        step += first
        _, *tap, block = unravel(step, plan.steps)
        for box, (x_gmem, (_, corner, _)) in enumerate(itertools.product(gmem.x, places)):
            index = _box_index(plan.geometry, tiles, corner, tap, block * tiles.k, plan.channels)
            at, wanted = slot * tiles.boxes + box, shares[box % tiles.team]
            memory.load_box(x_gmem, index, smem.x, at, barrier, plan.interpret, wanted)
        if not tiles.resident:
            _load_weights(plan, gmem, smem, places[0][2], step, slot, barrier)

    return start_copies


def _load_weights(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, column: Any, step: Any, slot: Any, barrier: Any
) -> None:
    tap, block = divide(step, plan.steps[-1])
    index = [pl.ds(column, plan.tiles.n), tap, pl.ds(block * plan.tiles.k, plan.tiles.k)]
    memory.load_box(gmem.w, index, smem.w, slot, barrier, plan.interpret)


def _prepare(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array, consumer: Any, member: Any
) -> Any:
    """Gives the operands that the consumer keeps for all its tiles, with None for the others."""

    def held(ref: Any) -> Any:
        if not (plan.holds and ref.shape[1:] == (WORDS,)):
            return None
        # A consumer that has no item loads them too, and must stay within the array.
        column = plan.locate(jnp.minimum(item, plan.items - 1), member)[2]
        return operands.load(ref, None, column, (plan.tiles.rows, plan.tiles.n), plan.interpret)

    kept = jax.tree.map(held, gmem.operands)
    if gmem.residual is not None:
        _load_residual(plan, gmem, smem, item, member, 2 * consumer)
    if gmem.table is not None:  # Each consumer writes all of it, so neither waits for the other.
        tables.copy(gmem.table, smem.table, 1, plan.interpret)
    if smem.preloaded is not None:
        plgpu.barrier_wait(smem.preloaded)
    return kept


def _load_residual(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, item: jax.Array, member: Any, slot: jax.Array
) -> None:
    @pl.when(item < plan.items)
    def _() -> None:
        index = plan.region(*plan.locate(item, member)[1:], plan.tiles.n)
        barrier = smem.residual_loaded.at[slot]
        memory.load_box(gmem.residual, index, smem.out, slot, barrier, plan.interpret)


def _caching_operands(plan: _Plan, gmem: _Inputs, column: jax.Array) -> contextlib.ExitStack:
    """Nothing hides a team's waits for L2, so it fills the L1 cache while it multiplies."""
    stack, tiles = contextlib.ExitStack(), plan.tiles
    if tiles.team > 1 and not (tiles.resident or plan.interpret):
        for ref in filter(operands.is_per_feature, jax.tree.leaves(gmem.operands)):
            stack.enter_context(memory.caching(ref, column, tiles.n))
    return stack


def _compute_tile(
    plan: _Plan, gmem: _Inputs, smem: _Scratch, out_gmem: Any, turn: pipeline.Turn, formula: Formula
) -> None:
    tiles, itemsize = plan.tiles, out_gmem.dtype.itemsize
    box, corner, column = plan.locate(turn.item, turn.member)
    shape = (tiles.rows, tiles.n)
    start = None
    if plan.bias_is_table:
        first = _table_index(plan.geometry, tiles, corner, plan.grid[1] * tiles.n) + column
        start = memory.gather_rows(gmem.bias, first, tiles.n, plan.interpret)
    elif gmem.bias is not None:
        start = operands.load(gmem.bias, box, column, shape, plan.interpret)

    def multiply(accs: Any, step: jax.Array, slot: jax.Array) -> None:
        at = slot * tiles.boxes + turn.member
        x_smem, w_smem = smem.x[1].at[at], smem.w[1].at[step if tiles.resident else slot].T
        if smem.ones is not None:  # First, since only the last wgmma stays in flight.
            is_last = divide(step, plan.steps[-1])[1] == plan.steps[-1] - 1
            plgpu.wgmma(accs[1], x_smem, smem.ones[1].at[is_last.astype(jnp.int32)].T)
        if tiles.x_bytes > 1:
            plgpu.wgmma(accs[1], smem.x[1].at[at + tiles.team], w_smem)
        plgpu.wgmma(accs[0], x_smem, w_smem)

    with _caching_operands(plan, gmem, column):
        acc, *others = memory.accumulate(
            [shape] * tiles.x_bytes if smem.ones is None else [shape, (tiles.rows, LEAST_N)],
            None if smem.inbox else start,
            lambda *accs: turn.each_step(functools.partial(multiply, accs)),
            plan.interpret,
        )
    width = tiles.store_columns(itemsize)
    buffers = tiles.store_buffers(itemsize, gmem.residual is not None)
    first_slot = turn.consumer * buffers
    if gmem.residual is not None:
        # The buffers alternate, so the next residual has a whole turn to arrive in.
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        _load_residual(
            plan, gmem, smem, turn.following, turn.member, first_slot + (~turn.number & 1)
        )
        first_slot += turn.number & 1
        plgpu.barrier_wait(smem.residual_loaded.at[first_slot])

    stores = box < math.prod(plan.counts)
    if smem.inbox:
        part = divide(turn.item, tiles.splits)[1]
        stores = part == tiles.splits - 1
        pl.when(~stores)(functools.partial(splits.send, acc, smem.inbox, part, plan.interpret))

    @pl.when(stores)
    def _store() -> None:
        sums = (
            splits.total(acc if start is None else acc + start, smem.inbox) if smem.inbox else acc
        )
        for chunk, at in enumerate(range(0, tiles.n, width)):
            slot = first_slot + chunk % buffers
            where = box, column + at, (tiles.rows, width), plan.interpret
            if gmem.residual is None:
                # Waiting here, and not just before the stores, lets those mix with the arithmetic.
                is_newest = chunk == 0 == (tiles.n // width - 1) % buffers  # The last tile's slot.
                plgpu.wait_smem_to_gmem(0 if is_newest else buffers - 1, wait_read_only=True)
            residual = None if gmem.residual is None else smem.out[1][slot]

            def load(ref: Any, held: Any, where: Any = where) -> Any:
                return held or operands.load(ref, *where)

            loaded = jax.tree.map(load, gmem.operands, turn.held)
            total: Any = sums[:, at : at + width]
            if tiles.x_bytes > 1:
                total = total, others[0][:, at : at + width]
            elif others:
                zero_point = operands.load(gmem.w_zero_point, *where)
                total -= memory.repeat_columns(others[0], width, plan.interpret) * zero_point
            value = formula(total, loaded, residual, smem.table)
            target = out_gmem.at[tuple(plan.region(corner, column + at, width))]
            memory.store_box(value, smem.out, slot, target, plan.interpret)


def _strided_view(x: jax.Array, geometry: Geometry, channels: int) -> jax.Array:
    """The image with each strided axis split as (position, phase), since copies have no stride.

    The last axis's phase joins the channels. This is free unless a size has to be rounded up.
    """
    # Pallas leaves an axis of one position out of a copy, and its bounds check with it.
    positions = [max(pl.cdiv(a.size, a.stride), 1 + (a.padded > a.size)) for a in geometry]
    pairs = list(zip(positions, geometry, strict=True))
    missing = [0, *(n * a.stride - a.size for n, a in pairs), channels - x.shape[-1]]
    x = jnp.pad(x, [(0, n) for n in missing])
    shape = [x.shape[0]]
    for n, axis in pairs[:-1]:
        shape += [n, axis.stride] if axis.stride > 1 else [n]
    return x.reshape(*shape, *positions[-1:], -1)


def _box_index(
    geometry: Geometry,
    tiles: Tiles,
    corner: list[jax.Array],
    tap: list[jax.Array],
    channel: jax.Array,
    channels: int,
) -> list[Any]:
    """Where in the strided view a box of outputs reads through one tap."""
    index: list[Any] = [pl.ds(corner[0], tiles.box[0])]
    for dim, (axis, t) in enumerate(zip(geometry, tap, strict=True), 1):
        back = pl.cdiv(axis.before, axis.stride)
        ahead, phase = divide(t * axis.dilation + back * axis.stride - axis.before, axis.stride)
        index.append(pl.ds(corner[dim] + ahead - back, tiles.box[dim]))
        if dim == len(geometry):
            # A last block of channels may run into the next pixel, where it meets zero weights.
            channel += phase * channels
        elif axis.stride > 1:
            index.append(phase)
    return [*index, pl.ds(channel, tiles.k)]


def _table_index(
    geometry: Geometry, tiles: Tiles, corner: list[jax.Array], row_length: int
) -> jax.Array:
    """(rows, 8): where each pixel of a box finds its first eight biases in the flat table."""
    row, lane = (
        plgpu.broadcasted_iota(jnp.int32, (tiles.rows, 8), axis, layout=memory.WGMMA)
        for axis in range(2)
    )
    position: list[jax.Array] = []
    for at, side in zip(corner[:0:-1], tiles.box[:0:-1], strict=True):
        position.insert(0, at + (row & (side - 1)))
        row >>= side.bit_length() - 1
    return borders.class_of(geometry, position) * row_length + lane
