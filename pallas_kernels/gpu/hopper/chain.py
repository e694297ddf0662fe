"""The pointwise layers around a residual sum, as one kernel.

    y = sum(main(x), shortcut(b) or b)        z = following(y)

Every result is still rounded to bytes, but the shortcut's never leaves the registers, and y is not
read back: the following layer multiplies each tile of y where it waits to be copied out. For that,
one consumer takes all the features of its rows, and all the weights stay in shared memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu.epilogue import Epilogue, Formula
from pallas_kernels.gpu.hopper import memory, operands, pipeline
from pallas_kernels.gpu.hopper.chain_tiles import Sizes, Tiles
from pallas_kernels.gpu.indices import divide, repeat


class Layer(NamedTuple):
    """`epilogue(x @ w.T + bias)`, all of int8 but the bias.

    The epilogue has one formula, no table, and no operand that varies by row.
    """

    w: jax.Array
    bias: jax.Array | None
    epilogue: Epilogue


def chain(
    x: jax.Array,
    b: jax.Array,
    shortcut: Layer | None,
    main: Layer,
    following: Layer | None,
    tiles: Tiles,
    interpret: bool = False,
) -> tuple[jax.Array, ...]:
    """y, and z if there is a following layer. The sum is part of the main layer's epilogue."""
    if x.dtype != jnp.int8 or b.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {b.dtype}")
    sizes = Sizes(
        len(x),
        x.shape[1],
        len(main.w),
        b.shape[1] if shortcut else 0,
        len(following.w) if following else 0,
    )
    layers = shortcut, main, following
    formulas = _Layers(*(layer and layer.epilogue.formulas[0] for layer in layers))
    plan = _Plan(sizes, tiles, formulas, interpret)
    widths = tiles.n, tiles.n, sizes.following_width
    parameters = _Layers(*map(functools.partial(_arranged, tiles), layers, widths))
    arrays, structure = jax.tree.flatten((x, b, parameters))
    features = [n for n in (sizes.features, sizes.following) if n]

    def kernel(*refs: Any) -> None:
        inputs, refs = jax.tree.unflatten(structure, refs[: len(arrays)]), refs[len(arrays) :]
        gmem = _Global._make((*inputs, refs[: len(features)]))
        smem = _Scratch(*refs[len(features) :])
        roles: Any = _preload, _fetch, _prepare, _compute
        work = pipeline.Work(*(functools.partial(role, plan, gmem, smem) for role in roles))
        pipeline.run(smem.ring, tiles, plan.items, plan.steps, work)

    buffers = functools.partial(memory.box_buffers, dtype=jnp.int8, interpret=interpret)
    results, width = tiles.consumers * tiles.buffers, sizes.following_width
    scratch = _Scratch(
        x=buffers(tiles.stages, tiles.box, tiles.k),
        w=buffers(plan.steps, (tiles.n,), tiles.k),
        y=buffers(results, tiles.box, tiles.n),
        following_w=following and buffers(plan.columns, (width,), tiles.n),
        z=following and buffers(tiles.consumers, tiles.box, width),
        ring=pipeline.ring(tiles),
        preloaded=plgpu.Barrier(num_arrivals=plan.steps + plan.columns * bool(following)),
        residual_loaded=None if shortcut else plgpu.Barrier(num_barriers=results),
    )
    types = tuple(jax.ShapeDtypeStruct((len(x), n), jnp.int8) for n in features)
    options = {"out_type": types, "scratch_types": list(scratch), "kernel_name": "int8_chain"}
    return tuple(pipeline.launch(kernel, tiles, plan.items, interpret, **options)(*arrays))


class _Layers(NamedTuple):
    shortcut: Any
    main: Any
    following: Any


class _Parameters(NamedTuple):
    w: Any
    bias: Any
    operands: Any


class _Global(NamedTuple):
    x: Any
    b: Any
    parameters: _Layers
    results: Any


class _Scratch(NamedTuple):
    """Shared memory. A residual arrives in the `y` buffer from which its sum then leaves."""

    x: Any
    w: Any
    y: Any
    following_w: Any
    z: Any
    ring: pipeline.Ring
    preloaded: Any
    residual_loaded: Any


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that is static about a launch.

    An item is a block of rows. Its steps go through the columns of tiles: in each, through the
    shortcut's channels and then the main layer's. So x comes again for each column, from L2.
    """

    sizes: Sizes
    tiles: Tiles
    formulas: _Layers
    interpret: bool

    @property
    def items(self) -> int:
        return pl.cdiv(self.sizes.rows, self.tiles.rows)

    @property
    def columns(self) -> int:
        return self.sizes.columns(self.tiles.n)

    @property
    def steps(self) -> int:
        return self.columns * sum(self.sizes.steps(self.tiles.k))

    def rows(self, item: jax.Array) -> Any:
        item = self.items - 1 - item if self.tiles.backwards else item
        return pl.ds(item * self.tiles.rows, self.tiles.rows)

    def features(self, column: jax.Array) -> Any:
        return pl.ds(column * self.tiles.n, self.tiles.n)

    def following_features(self, traced: jax.Array) -> Any:
        # These may overhang the array, which Pallas refuses of a slice whose start is static.
        return pl.ds(0 * traced, self.sizes.following_width)

    def for_step(self, step: jax.Array, of: tuple[Any, Any], act: Callable[..., None]) -> None:
        """Calls `act(array, column, channels)` with the shortcut's or the main layer's array."""
        k = self.tiles.k
        first, second = self.sizes.steps(k)
        column, block = divide(step, first + second)
        if first:
            pl.when(block < first)(lambda: act(of[0], column, pl.ds(block * k, k)))
        pl.when(block >= first)(lambda: act(of[1], column, pl.ds((block - first) * k, k)))


def _arranged(tiles: Tiles, layer: Layer | None, width: int) -> _Parameters | None:
    def arrange(operand: jax.Array) -> jax.Array:
        return operands.arrange(operand, dataclasses.replace(tiles, n=width))

    return layer and _Parameters(
        layer.w, *jax.tree.map(arrange, (layer.bias, layer.epilogue.operands))
    )


def _preload(plan: _Plan, gmem: _Global, smem: _Scratch, block: jax.Array) -> None:
    shortcut_w, main_w, following_w = (layer and layer.w for layer in gmem.parameters)
    load = functools.partial(memory.load_box, barrier=smem.preloaded, interpret=plan.interpret)

    @repeat(plan.steps)
    def _(step: jax.Array) -> None:
        def load_tile(w: Any, column: jax.Array, channels: Any) -> None:
            load(w, [plan.features(column), channels], smem.w, step)

        plan.for_step(step, (shortcut_w, main_w), load_tile)

    if following_w is not None:
        # Past y's last feature these are zeros, so it does not matter what a tile holds there.
        @repeat(plan.columns)
        def _(column: jax.Array) -> None:
            index = [plan.following_features(column), plan.features(column)]
            load(following_w, index, smem.following_w, column)


def _fetch(
    plan: _Plan, gmem: _Global, smem: _Scratch, item: jax.Array
) -> Callable[[jax.Array, jax.Array, Any], None]:
    def start_copy(step: jax.Array, slot: jax.Array, barrier: Any) -> None:
        def load(image: Any, _: jax.Array, channels: Any) -> None:
            index = [plan.rows(item), channels]
            memory.load_box(image, index, smem.x, slot, barrier, plan.interpret)

        plan.for_step(step, (gmem.b, gmem.x), load)

    return start_copy


def _prepare(
    plan: _Plan, gmem: _Global, smem: _Scratch, item: jax.Array, consumer: Any, _: Any
) -> None:
    if smem.residual_loaded is not None:
        repeat(plan.tiles.buffers - 1)(
            lambda tile: _load_residual(plan, gmem, smem, item, tile, consumer, tile)
        )
    plgpu.barrier_wait(smem.preloaded)


def _slot(plan: _Plan, consumer: jax.Array, count: jax.Array) -> jax.Array:
    """The buffer for a consumer's tile, after `count` earlier ones."""
    return consumer * plan.tiles.buffers + divide(count, plan.tiles.buffers)[1]


def _load_residual(
    plan: _Plan, gmem: _Global, smem: _Scratch, item: Any, tile: Any, consumer: Any, count: Any
) -> None:
    """`tile` counts the consumer's tiles from the start of `item`, and may lie in a later item."""
    turns, column = divide(tile, plan.columns)
    item += turns * plan.tiles.teams * min(plan.items, plan.tiles.blocks)

    @pl.when(item < plan.items)
    def _() -> None:
        slot, index = _slot(plan, consumer, count), [plan.rows(item), plan.features(column)]
        memory.load_box(gmem.b, index, smem.y, slot, smem.residual_loaded.at[slot], plan.interpret)


def _compute(plan: _Plan, gmem: _Global, smem: _Scratch, turn: pipeline.Turn) -> None:
    each_column = functools.partial(_compute_tile, plan, gmem, smem, turn)
    if smem.z is None:
        return repeat(plan.columns)(each_column)

    def add_products(acc: Any) -> None:
        repeat(plan.columns)(functools.partial(each_column, following=acc))

    layer, width, zero = gmem.parameters.following, plan.sizes.following_width, jnp.int32(0)
    sums = _sums(plan, layer, zero, width, add_products)
    z = _finish(plan, plan.formulas.following, layer, zero, sums)
    # Its buffer is free: every tile of y has since waited for the copies before it.
    target = gmem.results[1].at[plan.rows(turn.item), plan.following_features(turn.item)]
    memory.store_box(z, smem.z, turn.consumer, target, plan.interpret)


def _compute_tile(
    plan: _Plan,
    gmem: _Global,
    smem: _Scratch,
    turn: pipeline.Turn,
    column: jax.Array,
    following: Any = None,
) -> None:
    """Stores one tile of y, and adds its products to the `following` layer's accumulator."""
    tiles, (shortcut, main, _), formulas = plan.tiles, gmem.parameters, plan.formulas
    counts, at = plan.sizes.steps(tiles.k), column * tiles.n

    def sums(layer: _Parameters, first: jax.Array, count: int) -> jax.Array:
        def multiply(acc: Any, step: jax.Array, slot: jax.Array) -> None:
            plgpu.wgmma(acc, smem.x[1].at[slot], smem.w[1].at[first + step].T)

        def add_products(acc: Any) -> None:
            turn.each_step(functools.partial(multiply, acc), first, count)

        return _sums(plan, layer, at, tiles.n, add_products)

    first, count = column * sum(counts), turn.number * plan.columns + column
    slot = _slot(plan, turn.consumer, count)
    if shortcut is not None:
        residual = _finish(plan, formulas.shortcut, shortcut, at, sums(shortcut, first, counts[0]))
    total = sums(main, first + counts[0], counts[1])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    if shortcut is None:
        ahead = tiles.buffers - 1  # That tile gets the buffer which the last one has just left.
        _load_residual(plan, gmem, smem, turn.item, column + ahead, turn.consumer, count + ahead)
        plgpu.barrier_wait(smem.residual_loaded.at[slot])
        residual = smem.y[1][slot]
    y = _finish(plan, formulas.main, main, at, total, residual)
    target = gmem.results[0].at[plan.rows(turn.item), plan.features(column)]
    memory.store_box(y, smem.y, slot, target, plan.interpret)
    if following is not None:
        plgpu.wgmma(following, smem.y[1].at[slot], smem.following_w[1].at[column].T)
        plgpu.wgmma_wait(0)


def _sums(
    plan: _Plan, layer: _Parameters, at: jax.Array, width: int, add_products: Callable[[Any], None]
) -> jax.Array:
    shape = plan.tiles.rows, width
    start = (
        None if layer.bias is None else operands.load(layer.bias, None, at, shape, plan.interpret)
    )
    return memory.accumulate([shape], start, add_products, plan.interpret)[0]


def _finish(
    plan: _Plan,
    formula: Formula,
    layer: _Parameters,
    at: jax.Array,
    sums: Any,
    residual: jax.Array | None = None,
) -> jax.Array:
    load = functools.partial(operands.load, box=None, column=at, shape=sums.shape)
    loaded = jax.tree.map(lambda ref: load(ref, interpret=plan.interpret), layer.operands)
    return formula(sums, loaded, residual, None)
