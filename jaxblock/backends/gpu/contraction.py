"""Matmul and convolution: which kernel takes them."""

import dataclasses
import functools
import math
from typing import Any

import jax

from jaxblock.backends import adapters
from jaxblock.backends.gpu import dense, device, epilogues, stencils
from jaxblock.backends.interface import Operation
from jaxblock.backends.problems import Contraction, ContractionArrays
from jaxblock.backends.target import Target
from jaxblock.quantization.wide import WideStage
from pallas_kernels.gpu import forms


@dataclasses.dataclass(frozen=True)
class Config:
    """How a problem runs.

    Attributes:
        cut: The implicit GEMM's form and tiles, or the rows of a depthwise strip.
        roundings: The epilogues that are compiled; see `epilogues.shortcuts`.
        folds_bias: Whether the bias is part of the rounding; see `epilogues.can_fold`.
    """

    cut: Any
    roundings: tuple[str | None, ...]
    folds_bias: bool

    @property
    def settings(self) -> dict[str, int] | None:
        """What `tiles=` would take to make this choice, if the layer is dense."""
        if not isinstance(self.cut, forms.Choice):
            return None
        return {name: int(value) for name, value in self.cut.settings.items()}


def operation(gemm: dense.Kernel) -> Operation:
    return Operation(
        why_not=functools.partial(why_not, gemm),
        configure=functools.partial(configure, gemm),
        run=functools.partial(run, gemm),
        most_mapped=most_mapped,
    )


def why_not(
    gemm: dense.Kernel, problem: Contraction, target: Target, interpret: bool
) -> str | None:
    if problem.stage is not None and problem.stage.kind is WideStage:
        if not _is_plain(problem):
            return "it takes int16 only with a FixedPoint, and no groups or weights' zero point"
    elif reason := adapters.why_not_int8(problem):
        return reason
    if problem.batch * math.prod(axis.padded for axis in problem.geometry) >= 2**31:
        return "it counts pixels and rows in 31 bits; split the batch"
    if problem.groups == 1:
        return None if dense.takes(problem, gemm.card(target, interpret)) else gemm.refusal
    if problem.groups != problem.channels:
        return "it has no grouped convolution but the depthwise one"
    if problem.residual:
        return "its depthwise kernel fuses no residual sum"
    if problem.has_table and problem.is_per_row:
        return "its depthwise kernel fuses no table after a stage with a parameter for each row"
    return stencils.why_not(problem.batch, problem.geometry, problem.features)


def configure(gemm: dense.Kernel, problem: Contraction, target: Target, interpret: bool) -> Config:
    roundings = epilogues.shortcuts(problem.stage, problem.facts)
    if problem.groups == 1:
        folds_bias = epilogues.can_fold(problem, roundings)
        # The interpreter's card is small, but must take whatever tiles a real one does.
        card = gemm.card(target, interpret and not forms.needs_cores(problem.tiles))
        return Config(dense.choose(problem, card), roundings, folds_bias)
    # A stencil's sums start from the bias at no cost.
    cores = device.cores(target, interpret)
    in_bytes = not problem.has_w_zero_point
    rows = stencils.rows(problem.batch, problem.geometry, problem.features, cores, in_bytes)
    return Config(rows, roundings, False)


def run(
    gemm: dense.Kernel,
    arrays: ContractionArrays,
    problem: Contraction,
    config: Config,
    interpret: bool,
) -> jax.Array:
    if problem.groups > 1:
        return stencils.depthwise(arrays, problem, config.cut, config.roundings, interpret)
    form, tiles = config.cut
    call = dense.call(arrays, problem, form, config.roundings, config.folds_bias, interpret)
    return gemm.launch(call, tiles, interpret).reshape(problem.out_shape)


def _is_plain(problem: Contraction) -> bool:
    is_fixed_point = problem.stage is not None and problem.stage.rounding == "double"
    return is_fixed_point and problem.groups == 1 and not problem.has_w_zero_point


def most_mapped(problem: Contraction) -> int | None:
    """A `vmap` adds an axis to the grid and to each copy. A convolution's have none to spare."""
    return None if problem.geometry else device.MOST_BLOCKS_ACROSS
