"""What the adapters to the kernels share."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxblock.backends.problem import Problem, Sizes, is_per_row

MAY_BE_SHARDED = (
    "the operands may be on several devices, and XLA cannot split a kernel; call the op inside "
    "jax.shard_map"
)


def varying_like(operands: Any, x: jax.Array) -> jax.Array:
    """Inside shard_map, marks x as varying wherever an operand does. A kernel call does not."""
    done, *axes = (jax.typeof(a).manual_axis_type.varying for a in jax.tree.leaves((x, operands)))
    return lax.pcast(x, tuple(frozenset().union(*axes) - done), to="varying")


def as_one_batch(
    problem: Problem, mapped: Any, count: int, sizes: Sizes, run: Callable[[Problem, Sizes], Any]
) -> jax.Array | None:
    """Runs `count` problems as one with a longer batch, or gives None if more than images differ.

    `mapped` says which of the problem's leaves have a leading axis of `count`.
    """
    b, addition = mapped.residual or (True, None)
    only_images = mapped.x and b and not any(jax.tree.leaves((mapped[1:-1], addition)))
    if not only_images or any(map(is_per_row, jax.tree.leaves(problem.stage))):
        return None
    merged = dataclasses.replace(sizes, batch=count * sizes.batch)
    residual = problem.residual and (lax.collapse(problem.residual[0], 0, 2), problem.residual[1])
    problem = problem._replace(x=lax.collapse(problem.x, 0, 2), residual=residual)
    return run(problem, merged).reshape(count, *sizes.out_shape)


def map_as_batch(run: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """`run(x)`, such that a `vmap` lengthens the batch of x."""

    def run_mapped(count: int, _: Any, x: jax.Array) -> tuple[jax.Array, bool]:
        y = map_as_batch(run, lax.collapse(x, 0, 2))
        return y.reshape(*x.shape[:2], *y.shape[1:]), True

    mappable = jax.custom_batching.custom_vmap(run)
    mappable.def_vmap(run_mapped)
    return mappable(x)


def one_by_one(run: Callable[..., jax.Array], mapped: Any, *arguments: Any) -> jax.Array:
    """`vmap(run)` as a loop. `mapped` has a bool for each leaf of `arguments`."""
    leaves, tree = jax.tree.flatten(arguments)
    flags = jax.tree.leaves(mapped)

    def one(parts: list[Any]) -> jax.Array:
        pairs = zip(leaves, parts, strict=True)
        return run(*jax.tree.unflatten(tree, (a if part is None else part for a, part in pairs)))

    return lax.map(one, [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)])
