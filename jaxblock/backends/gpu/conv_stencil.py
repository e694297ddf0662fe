"""A convolution with the stencil after it, as a call of Hopper's kernel for the two."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxblock.backends import adapters, weights
from jaxblock.backends.gpu import dense, device, epilogues, stencils
from jaxblock.backends.problems import Contraction, ConvStencil
from jaxblock.backends.target import Target
from pallas_kernels.geometry import is_pointwise
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.forms import Choice
from pallas_kernels.gpu.hopper import conv_stencil_tiles as tiling
from pallas_kernels.gpu.tiles import QUAD


@dataclasses.dataclass(frozen=True)
class Config:
    """How the two run, and the cycles that this should save over a launch for each."""

    cut: Choice
    saving: float


def why_not(problem: ConvStencil, target: Target, interpret: bool) -> str | None:
    conv, stencil = problem.conv, problem.stencil
    for layer in (each for each in problem.layers if isinstance(each, Contraction)):
        if conv.dtype != np.int8 or layer.is_per_row or not layer.facts.knows_stage:
            return "it fuses layers with int8 between them, whose stages are known and not by row"
        if reason := adapters.why_not_int8(layer):
            return reason
    if conv.features % QUAD or stencil.out_shape[-1] != conv.features:
        return f"it fuses a stencil that keeps its channels, which are a multiple of {QUAD}"
    if conv.batch * math.prod(axis.padded for axis in conv.geometry) >= 2**31:
        return "it counts pixels in 31 bits"
    if reason := stencils.why_not(conv.batch, stencil.geometry, conv.features):
        return reason
    if not tiling.ranked(_layers(problem), device.cores(target, interpret)):
        return "it fuses a 1x1 layer or a stem, whose weights and a band of rows fit shared memory"
    return None


def configure(problem: ConvStencil, target: Target, interpret: bool) -> Config:
    cores = device.cores(target, interpret)
    return Config(*tiling.choose(_layers(problem), cores, problem.conv.tiles))


def operands(arrays: Any, problem: ConvStencil, form: forms.Form, interpret: bool) -> Any:
    """The kernel's arguments, up to its tiles."""
    from pallas_kernels.gpu import filters

    (first, second), conv, stencil = arrays, _dense(problem), problem.stencil
    first = first if conv.geometry else first._replace(w=weights.as_matrix(first.w))
    roundings = epilogues.shortcuts(conv.stage, conv.facts)
    call = dense.call(first, conv, form, roundings, epilogues.can_fold(conv, roundings), interpret)
    if isinstance(stencil, Contraction):
        roundings = epilogues.shortcuts(stencil.stage, stencil.facts)
        applied = stencils.depthwise_filter(second, stencil, roundings, interpret)
    else:
        applied = filters.maximum(stencil.dtype, True, interpret)
    return call.x, call.w, call.bias, call.epilogue, applied, _layers(problem).sizes(form)


def _dense(problem: ConvStencil) -> Contraction:
    """The convolution, as a matmul if it is pointwise."""
    conv = problem.conv
    if not is_pointwise(conv.geometry):
        return conv
    return dataclasses.replace(conv, batch=math.prod(conv.out_shape[:-1]), geometry=())


def _layers(problem: ConvStencil) -> tiling.Layers:
    conv, stencil = _dense(problem), problem.stencil
    weight_bytes = 1 + stencil.has_w_zero_point if isinstance(stencil, Contraction) else 0
    return tiling.Layers(dense.layer_of(conv), dense.planes(conv), stencil.geometry, weight_bytes)
