"""Matmul and convolution: which kernel takes them, and what becomes of a `vmap`."""

import dataclasses
from typing import Any

import jax

from jaxblock.backends import adapters, xla
from jaxblock.backends.mosaic_gpu import dense, device, epilogues, stencils
from jaxblock.backends.problem import Problem, Sizes
from jaxblock.backends.target import Target
from jaxblock.quantization import OutputStage
from jaxblock.quantization.checks import Array

weight_layout = dense.weight_layout


@dataclasses.dataclass(frozen=True)
class Config:
    """How a problem runs.

    Attributes:
        cut: The implicit GEMM's form and tiles, or the rows of a depthwise strip.
        roundings: The epilogues that are compiled; see `epilogues.shortcuts`.
        folds_bias: Whether the bias is part of the rounding; see `epilogues.can_fold`.
        cores: The multiprocessors that it is cut for.
    """

    cut: Any
    roundings: tuple[str | None, ...]
    folds_bias: bool
    cores: int


def why_not(sizes: Sizes, target: Target, interpret: bool) -> str | None:
    if reason := device.why_not(target, interpret):
        return reason
    if sizes.groups == 1:
        return dense.why_not(sizes)
    if sizes.groups == sizes.channels:
        return stencils.why_not(sizes)
    return "it has no grouped convolution but the depthwise one"


def configure(
    sizes: Sizes, stage: OutputStage | None, bias: Array | None, target: Target, interpret: bool
) -> Config:
    cores = device.cores(target, interpret)
    roundings = epilogues.shortcuts(stage)
    # A stencil's sums start from the bias at no cost.
    folds_bias = sizes.groups == 1 and epilogues.can_fold(stage, bias, roundings, sizes)
    return Config(_cut(sizes, stage, cores), roundings, folds_bias, cores)


def run(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    if sizes.is_empty:
        y = xla.run(problem._replace(residual=None), sizes, xla.Config(), False)
        return problem.plus_residual(y)
    launch = jax.custom_batching.custom_vmap(lambda p: _launch(p, sizes, config, interpret))
    launch.def_vmap(
        lambda count, mapped, p: (_run_mapped(p, mapped[0], count, sizes, config, interpret), True)
    )
    return adapters.varying_like(problem, launch(problem))


def _cut(sizes: Sizes, stage: OutputStage | None, cores: int) -> Any:
    if sizes.is_empty:
        return None
    return dense.choose(sizes, stage, cores) if sizes.groups == 1 else stencils.rows(sizes, cores)


def _launch(problem: Problem, sizes: Sizes, config: Config, interpret: bool) -> jax.Array:
    if sizes.groups == 1:
        return dense.run(problem, sizes, config.cut, config.roundings, config.folds_bias, interpret)
    return stencils.depthwise(problem, sizes, config.cut, config.roundings, interpret)


def _run_mapped(
    problem: Problem, mapped: Any, count: int, sizes: Sizes, config: Config, interpret: bool
) -> jax.Array:
    """`run` for `count` problems. `mapped` says which of the leaves have that leading axis."""

    def recut(sizes: Sizes, cores: int) -> Config:
        return dataclasses.replace(config, cut=_cut(sizes, problem.stage, cores), cores=cores)

    def merged(problem: Problem, sizes: Sizes) -> jax.Array:
        return run(problem, sizes, recut(sizes, config.cores), interpret)

    if (y := adapters.as_one_batch(problem, mapped, count, sizes, merged)) is not None:
        return y
    if sizes.geometry:  # A convolution's copies have no axis to spare.
        return adapters.one_by_one(lambda p: _launch(p, sizes, config, interpret), mapped, problem)
    each = recut(sizes, max(1, config.cores // count))
    axes = jax.tree.map(lambda has: 0 if has else None, mapped)
    return jax.vmap(lambda p: _launch(p, sizes, each, interpret), (axes,))(problem)
