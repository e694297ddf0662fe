"""Fused layers, one by one. They stand in for a kernel whose program runs elsewhere."""

from typing import Any

import jax

from jaxblock.backends.problems import Chain, Contraction, ConvStencil, Fused
from jaxblock.backends.target import Target
from jaxblock.backends.xla import contraction, pooling


def configure(problem: Fused, target: Target, interpret: bool) -> tuple[Any, ...]:
    return tuple(
        contraction.configure(each, target, interpret) if isinstance(each, Contraction) else None
        for each in problem.layers
    )


def chain(arrays: Any, problem: Chain, configs: Any, interpret: bool) -> tuple[jax.Array, ...]:
    shortcut, main, following = arrays
    if problem.shortcut:
        b = contraction.run(shortcut, problem.shortcut, configs[0], interpret)
        main = main._replace(residual=(b, main.residual[1]))
    y = contraction.run(main, problem.main, configs[1], interpret)
    if not problem.following:
        return (y,)
    return y, contraction.run(following._replace(x=y), problem.following, configs[2], interpret)


def conv_stencil(arrays: Any, problem: ConvStencil, configs: Any, interpret: bool) -> jax.Array:
    y = contraction.run(arrays[0], problem.conv, configs[0], interpret)
    if isinstance(problem.stencil, Contraction):
        return contraction.run(arrays[1]._replace(x=y), problem.stencil, configs[1], interpret)
    return pooling.max_pool(y, problem.stencil, None, interpret)
