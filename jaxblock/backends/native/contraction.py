"""The backend's functions, and the primitive that puts off its last choice until lowering."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxblock.backends import adapters, xla
from jaxblock.backends.native import library, operands
from jaxblock.backends.problem import Problem, Sizes
from jaxblock.backends.target import Target
from jaxblock.quantization import OutputStage
from jaxblock.quantization.checks import Array
from pallas_kernels.patches import Patches


@dataclasses.dataclass(frozen=True)
class Config:
    """The kernel, and whether XLA takes its place in a program that may run on another machine."""

    library: library.Library
    is_optional: bool = False


def why_not(sizes: Sizes, target: Target, interpret: bool) -> str | None:
    if target.kind != "cpu":
        return f"it needs a CPU, but the target is {target.kind}"
    if target.may_be_sharded:
        return adapters.MAY_BE_SHARDED
    return reason if isinstance(reason := library.load(), str) else None


def why_not_im2col(patches: Patches, dtype: np.dtype, target: Target, interpret: bool) -> str:
    return "it has only matmul and convolution"


def configure(
    sizes: Sizes, stage: OutputStage | None, bias: Array | None, target: Target, interpret: bool
) -> Config:
    loaded = library.load()
    assert isinstance(loaded, library.Library), "why_not comes first"
    return Config(loaded)


def weight_layout(rank: int) -> str:
    loaded = library.load()
    instructions = library.AVX2 if isinstance(loaded, str) else loaded.instructions
    return operands.weight_layout(rank, instructions)


def run(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    if sizes.is_empty:
        return xla.run(problem, sizes, xla.Config(), False)
    leaves, tree = jax.tree.flatten(problem._replace(x=adapters.varying_like(problem, problem.x)))
    return _solve_p.bind(*leaves, tree=tree, sizes=sizes, config=config)


def _by_kernel(*leaves: jax.Array, tree: Any, sizes: Sizes, config: Config) -> jax.Array:
    return operands.call(jax.tree.unflatten(tree, leaves), sizes, config.library)


def _by_xla(*leaves: jax.Array, tree: Any, sizes: Sizes, config: Config) -> jax.Array:
    return xla.run(jax.tree.unflatten(tree, leaves), sizes, xla.Config(), False)


def _result_type(*leaves: Any, tree: Any, sizes: Sizes, config: Config) -> Any:
    problem = jax.tree.unflatten(tree, leaves)
    dtype = np.dtype(np.int32) if problem.stage is None else problem.stage.dtype
    return problem.x.update(shape=sizes.out_shape, dtype=dtype)


def _lower(context: Any, *leaves: Any, config: Config, **parameters: Any) -> Any:
    """`jax.export` reuses the trace of an earlier call, so only now is it known who will run it."""
    module = context.module_context
    is_for_here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    solve = _by_xla if config.is_optional and not is_for_here else _by_kernel
    return mlir.lower_fun(solve, False)(context, *leaves, config=config, **parameters)


def _batched(
    leaves: Sequence[jax.Array], axes: Sequence[int | None], tree: Any, sizes: Sizes, config: Config
) -> tuple[jax.Array, int]:
    pairs = list(zip(leaves, axes, strict=True))
    count = next(leaf.shape[axis] for leaf, axis in pairs if axis is not None)
    problem = tree.unflatten(x if a is None else jnp.moveaxis(x, a, 0) for x, a in pairs)
    mapped = tree.unflatten(axis is not None for axis in axes)
    solve = functools.partial(run, config=config, interpret=False)
    merged = adapters.as_one_batch(problem, mapped, count, sizes, solve)
    if merged is not None:
        return merged, 0
    return adapters.one_by_one(lambda one: solve(one, sizes), mapped, problem), 0


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], **parameters: Any) -> Any:
    """`Dequantize` is differentiable in its scales."""
    solve = functools.partial(_by_xla, **parameters)
    return jax.jvp(solve, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _eagerly(*leaves: jax.Array, **parameters: Any) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_solve_p.bind, **parameters))(*leaves)


_solve_p = Primitive("jaxblock_native")
_solve_p.def_impl(_eagerly)
_solve_p.def_abstract_eval(_result_type)
mlir.register_lowering(_solve_p, _lower)
batching.primitive_batchers[_solve_p] = _batched
ad.primitive_jvps[_solve_p] = _jvp
