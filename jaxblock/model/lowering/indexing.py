"""Operations that read indices. In a gather, one outside its axis gives the nearest end's value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.graph import Node, Tensor
from jaxblock.graph import operations as ops
from jaxblock.model.program import Ints, Step, frozen
from jaxblock.runtimes import Rule


@frozen()
class Gather(Step):
    """The indices' last axis holds places along `count` axes from `axis` on.

    Without a count they have no such axis, and are places along `axis` alone.
    """

    axis: int
    batch_dims: int
    count: int | None
    mixed: Ints

    @property
    def mixes(self) -> Ints:
        return self.mixed

    def __call__(self, x: jax.Array, indices: jax.Array) -> jax.Array:
        def pick(x: jax.Array, indices: jax.Array) -> jax.Array:
            if indices.dtype == np.int16:  # The axis may be longer than it can count.
                indices = indices.astype(np.int32)
            places = [indices] if self.count is None else list(jnp.moveaxis(indices, -1, 0))
            index = (*(slice(None),) * (self.axis - self.batch_dims), *places)
            return jnp.asarray(x).at[index].get(mode="clip", wrap_negative_indices=False)

        each: Any = pick
        for _ in range(self.batch_dims):
            each = jax.vmap(each)
        # A table that serves every run is not repeated for them.
        if len(x) == 1:
            return jax.vmap(each, (None, 0))(x[0], indices)
        if len(indices) == 1:
            return jax.vmap(each, (0, None))(x, indices[0])
        return jax.vmap(each)(x, indices)


@frozen("scales")
class GatherReals(Step):
    """Rows of an int8 table, each times its scale."""

    gather: Gather
    scales: Any

    @property
    def mixes(self) -> Ints:
        return self.gather.mixes

    def __call__(self, table: jax.Array, indices: jax.Array) -> jax.Array:
        rows = self.gather(table, indices).astype(np.float32)
        return rows * self.gather(self.scales[None], indices)


@frozen("on", "off")
class OneHot(Step):
    """An index outside the new axis gives `off` all along it."""

    operation: ops.OneHot
    on: Any
    off: Any

    @property
    def mixes(self) -> Ints:
        return (self.operation.axis,)

    def __call__(self, indices: jax.Array) -> jax.Array:
        op = self.operation
        is_on = jax.nn.one_hot(indices, op.depth, dtype=bool, axis=op.axis + 1)
        return jnp.where(is_on, self.on, self.off)


def one_hot(op: ops.OneHot, node: Node, rule: Rule) -> Step:
    return OneHot(op, *(x.constant("values").reshape(()) for x in node.inputs[1:]))


def gather(op: ops.Gather, node: Node, rule: Rule) -> Gather:
    x, indices = node.inputs
    _check_indices(indices, x.shape[op.axis])
    keeps_rows = op.batch_dims or (indices if op.axis else x).data is not None
    return Gather(op.axis, op.batch_dims, None, () if keeps_rows else (0,))


def gather_nd(op: ops.GatherNd, node: Node, rule: Rule) -> Step:
    x, indices = node.inputs
    count = indices.shape[-1]
    _check_indices(indices, x.shape[:count])
    keeps_rows = x.data is not None and len(indices.shape) > 1
    return Gather(0, 0, count, () if keeps_rows else (0,))


def gather_reals(op: ops.Gather, node: Node, rule: Rule) -> Step:
    table = node.inputs[0]
    is_by_row = (table.scales.size, table.axis) == (table.shape[0], 0)
    if op.axis or table.zero_point or not (is_by_row or table.scales.size == 1):
        raise ValueError(f"{table} must have the zero point 0, and one scale or one for each row")
    scales = np.broadcast_to(table.scales, table.shape[:1])
    return GatherReals(gather(op, node, rule), scales.reshape(-1, *(1,) * (len(table.shape) - 1)))


def _check_indices(indices: Tensor, sizes: Any) -> None:
    if indices.data is not None and ((indices.data < 0) | (indices.data >= sizes)).any():
        raise ValueError(f"{indices} holds indices that are negative, or not less than {sizes}")
