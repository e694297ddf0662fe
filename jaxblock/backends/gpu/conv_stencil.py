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


def convolution(arrays: Any, problem: ConvStencil, form: forms.Form, interpret: bool) -> dense.Call:
    conv = _dense(problem)
    arrays = arrays if conv.geometry else arrays._replace(w=weights.as_matrix(arrays.w))
    roundings = epilogues.shortcuts(conv.stage, conv.facts)
    return dense.call(arrays, conv, form, roundings, epilogues.can_fold(conv, roundings), interpret)


def stencil(arrays: Any, problem: ConvStencil, form: forms.Form, interpret: bool) -> Any:
    """The filter and the sizes, for the kernel that keeps a band of rows."""
    from pallas_kernels.gpu import filters

    if isinstance(second := problem.stencil, Contraction):
        roundings = epilogues.shortcuts(second.stage, second.facts)
        applied = stencils.depthwise_filter(arrays, second, roundings, interpret)
    else:
        applied = filters.maximum(second.dtype, True, interpret)
    return applied, _layers(problem).sizes(form)


def _dense(problem: ConvStencil) -> Contraction:
    """The convolution, as a matmul if it is pointwise."""
    conv = problem.conv
    if not is_pointwise(conv.geometry):
        return conv
    return dataclasses.replace(conv, batch=math.prod(conv.out_shape[:-1]), geometry=())


def _layers(problem: ConvStencil) -> tiling.Layers:
    conv, stencil = _dense(problem), problem.stencil
    weight_bytes = 1 + stencil.has_w_zero_point if isinstance(stencil, Contraction) else 0
    # A bias that can be folded belongs to a fixed-point stage whose sums do not wrap.
    rises = epilogues.can_fold(conv, epilogues.shortcuts(conv.stage, conv.facts))
    layer, planes = dense.layer_of(conv), dense.planes(conv)
    return tiling.Layers(
        layer, planes, stencil.geometry, weight_bytes, rises and not conv.has_table
    )
