"""The pointwise layers around a residual sum, as one kernel.

    y = sum(main(x), shortcut(b) or b)        z = following(y)

Every result is still rounded to bytes, but the shortcut's never leaves the registers, and y is not
read back: the following layer multiplies each tile of y in the registers that it is stored from.
For that, one warpgroup takes all the features of its rows.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gpu.hopper import fragments, memory, resident
from pallas_kernels.gpu.hopper.chain_tiles import Sizes
from pallas_kernels.gpu.hopper.fragments import Product
from pallas_kernels.gpu.hopper.resident import Layer, Parameters
from pallas_kernels.gpu.hopper.resident_tiles import DEPTH, ROWS, Tiles
from pallas_kernels.gpu.indices import divide
from pallas_kernels.gpu.tiles import ALIGNMENT


def chain(
    x: jax.Array,
    b: jax.Array,
    shortcut: Layer | None,
    main: Layer,
    following: Layer | None,
    tiles: Tiles,
    interpret: bool = False,
) -> tuple[jax.Array, ...]:
    """y, and z if there is a following layer. The sum is part of the main layer's epilogue.

    Each epilogue has one formula.
    """
    if x.dtype != jnp.int8 or b.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {x.dtype} and {b.dtype}")
    others = b.shape[1] if shortcut else 0, len(following.w) if following else 0
    sizes, layers = Sizes(len(x), x.shape[1], len(main.w), *others), (shortcut, main, following)
    formulas = _Layers(*(layer and layer.epilogue.formulas[0] for layer in layers))
    pairs = zip(layers, (DEPTH, DEPTH, sizes.following_width), strict=True)
    parameters = [layer and resident.arranged(layer, n, ALIGNMENT) for layer, n in pairs]
    types = [jax.ShapeDtypeStruct((len(x) * n,), jnp.int8) for n in (len(main.w), others[1]) if n]
    work = functools.partial(_work, _Plan(sizes, formulas, interpret))
    how = sizes.items, tiles, "int8_chain", interpret
    results = resident.launch(work, (x.ravel(), b.ravel()), parameters, types, *how)
    return tuple(y.reshape(len(x), -1) for y in results)


class _Layers(NamedTuple):
    shortcut: Any
    main: Any
    following: Any


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that is static about a launch. An item is a tile of rows, with all their features."""

    sizes: Sizes
    formulas: _Layers
    interpret: bool

    def rows(self, item: jax.Array) -> jax.Array:
        """Items start at the end, which is what L2 still holds of the layer before."""
        return jnp.maximum(self.sizes.items - 1 - item, 0) * ROWS + resident.row_numbers()

    def load(self, matrix_gmem: Any, item: jax.Array, column: Any = None) -> jax.Array:
        """An item's rows: one column of tiles, or all. The last row stands in for later ones."""
        rows = jnp.minimum(self.rows(item), self.sizes.rows - 1)
        width, tile = matrix_gmem.shape[0] // (self.sizes.rows * ALIGNMENT), DEPTH // ALIGNMENT
        first, length = (0, width + -width % tile) if column is None else (column * tile, tile)
        ends = fragments.Ends(0 * rows + first, [width], 0) if width % tile else None
        where = rows * width + first, [0], length, ALIGNMENT
        return fragments.load(matrix_gmem, *where, ends, self.interpret)

    def store(self, y: jax.Array, matrix_gmem: Any, item: jax.Array, at: Any) -> None:
        rows, width = self.rows(item), matrix_gmem.shape[0] // self.sizes.rows
        run = resident.run_of(y.shape[1])
        room = jnp.where(rows < self.sizes.rows, width - at, np.int32(0))
        where = rows * (width // run) + divide(at, run)[0], room, width % y.shape[1] > 0
        memory.store_runs(y, run, matrix_gmem, *where, self.interpret)

    def product(self, layer: Parameters, rows: jax.Array, column: jax.Array) -> Product:
        bias = resident.load(layer.bias, column * DEPTH, DEPTH, self.interpret)
        return Product([rows], layer.w, column * (rows.shape[1] // DEPTH), bias)

    def finish(self, formula: Any, layer: Parameters, at: Any, sums: Any, b: Any = None) -> Any:
        loaded = resident.load(layer.operands, at, sums.shape[1], self.interpret)
        return formula(sums, loaded, b, None)


def _work(plan: _Plan, turns: resident.Turns, images: Any, parameters: Any, results: Any) -> None:
    sizes, layers, zero = plan.sizes, _Layers(*parameters), jnp.int32(0)

    def load_rows(number: jax.Array) -> list[jax.Array]:
        multiplied = images if sizes.shortcut else images[:1]
        return [plan.load(image, turns.item(number)) for image in multiplied]

    def load_residual(count: jax.Array) -> jax.Array:
        """The one for the warpgroup's tile that follows this many."""
        number, column = divide(count, sizes.columns)
        return plan.load(images[1], turns.item(number), column)

    def take_turn(number: jax.Array, carried: Any) -> Any:
        (rows, residual), item = carried, turns.item(number)
        ahead = load_rows(number + 1) if sizes.loads_ahead else None
        rows = rows or load_rows(number)

        def take_column(column: jax.Array, carried: Any) -> Any:
            residual, sums = carried
            y = _sum(plan, layers, rows, residual, column)
            plan.store(y, results[0], item, column * DEPTH)
            if not sizes.shortcut:  # The next tile's, into the registers that this one's has left.
                residual = load_residual(number * sizes.columns + column + 1)
            if sizes.following:
                blocks = [fragments.of_results(y, plan.interpret)]
                product = Product(blocks, layers.following.w, column, sums)
                (sums,) = fragments.sums([product], plan.interpret)
            return residual, sums

        carried = residual, _first_sums(plan, layers.following) if sizes.following else None
        residual, sums = lax.fori_loop(zero, jnp.int32(sizes.columns), take_column, carried)
        if sizes.following:
            z = plan.finish(plan.formulas.following, layers.following, zero, sums)
            plan.store(z, results[1], item, zero)
        return ahead, residual

    rows = load_rows(zero) if sizes.loads_ahead else None
    residual = None if sizes.shortcut else load_residual(zero)
    lax.fori_loop(zero, turns.length, take_turn, (rows, residual))


def _sum(plan: _Plan, layers: _Layers, rows: Any, residual: Any, column: jax.Array) -> jax.Array:
    """One tile of y. `rows` are those of x, and of b if there is a shortcut."""
    pairs, at = zip((layers.main, layers.shortcut), rows, strict=False), column * DEPTH
    sums = fragments.sums([plan.product(*pair, column) for pair in pairs], plan.interpret)
    if plan.sizes.shortcut:
        residual = plan.finish(plan.formulas.shortcut, layers.shortcut, at, sums[1])
    else:
        residual = fragments.as_results(residual, plan.interpret)
    return plan.finish(plan.formulas.main, layers.main, at, sums[0], residual)


def _first_sums(plan: _Plan, layer: Parameters) -> jax.Array:
    bias = jnp.int32(0) if layer.bias is None else layer.bias
    return resident.load(bias, jnp.int32(0), plan.sizes.following_width, plan.interpret)
