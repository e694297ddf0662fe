"""How an epilogue's operands reach the registers of wgmma's accumulators."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import epilogue
from pallas_kernels.gpu.epilogue import WORDS
from pallas_kernels.gpu.hopper import memory
from pallas_kernels.gpu.hopper.tiles import Tiles, box_counts


def arrange(operand: jax.Array, tiles: Tiles) -> jax.Array:
    """An operand as `load` reads it: (1,), (boxes, rows), or whole tiles of features."""
    return epilogue.arrange(operand, tiles.n, lambda rows: _by_box(rows, tiles))


def _by_box(operand: jax.Array, tiles: Tiles) -> jax.Array:
    counts = box_counts(operand.shape[:-1], tiles.box)
    pairs = list(zip(counts, tiles.box, strict=True))
    overhang = [(0, n * side - size) for (n, side), size in zip(pairs, operand.shape, strict=False)]
    split = jnp.pad(operand[..., 0], overhang).reshape([n for pair in pairs for n in pair])
    split = split.transpose(*range(0, split.ndim, 2), *range(1, split.ndim, 2))
    return split.reshape(math.prod(counts), tiles.rows)


def is_per_feature(operand_gmem: Any) -> bool:
    return operand_gmem.shape != (1,) and operand_gmem.shape[1:] in ((), (WORDS,))


def load(
    operand_gmem: Any,
    box: jax.Array | None,
    column: jax.Array,
    shape: tuple[int, int],
    interpret: bool,
) -> Any:
    """An arranged operand's values for one box, from one column on, broadcast to `shape`.

    Only an operand that varies by row needs the box.
    """
    if operand_gmem.shape == (1,):
        return jnp.broadcast_to(operand_gmem[0], shape)
    first = plgpu.broadcasted_iota(jnp.int32, (shape[0], 8), 1, layout=memory.WGMMA) + column
    if operand_gmem.shape[1:] == (WORDS,):
        return memory.gather_words(operand_gmem, first, shape[1], interpret)
    if len(operand_gmem.shape) == 1:
        # Unlike `plgpu.load`, this tells the compiler that no store to shared memory interferes.
        return memory.gather_rows(operand_gmem, first, shape[1], interpret)
    values = plgpu.load(operand_gmem.at[box], layout=memory.WGMMA.reduce(1), optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(values, shape, (0,)), memory.WGMMA)
