"""A case as the cost model sees it."""

import dataclasses

from benchmarks.layers import Layer
from benchmarks.tiles.cases import Case
from pallas_kernels.geometry import Axis, Geometry
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.forms import Choice
from pallas_kernels.gpu.hopper import chain_tiles, conv_stencil_tiles, tiles
from pallas_kernels.gpu.tiles import Gemm

CORES = 132  # An H100 SXM's.


def geometry(side: int, kernel: int, stride: int) -> Geometry:
    return (Axis(side, kernel, stride, 1, *[(kernel - 1) // 2] * 2),) * 2


def gemm_of(layer: Layer, adds: bool = False) -> Gemm:
    gemm = Gemm(layer.pixels, (), layer.channels, layer.features, residual=adds)
    if not layer.side or (layer.kernel, layer.stride) == (1, 1):
        return gemm
    axes = geometry(layer.side, layer.kernel, layer.stride)
    return dataclasses.replace(gemm, batch=layer.batch, geometry=axes)


def chain_of(case: Case) -> chain_tiles.Sizes:
    layer = case.layer
    return chain_tiles.Sizes(layer.pixels, layer.channels, layer.features, *case[2:4])


def pair_of(case: Case) -> conv_stencil_tiles.Layers:
    window = geometry(case.layer.y_shape[1], *case.window)
    return conv_stencil_tiles.Layers(gemm_of(case.layer), 1, window, int(not case.pools), True)


def ranked(case: Case) -> list[Choice]:
    """Every choice, the most promising first."""
    if case.kernel == "gemm":
        return forms.ranked(gemm_of(case.layer, case.adds), 1, True, tiles.Card(CORES))
    if case.kernel == "chain":
        return list(chain_tiles.ranked(chain_of(case), CORES))
    return list(conv_stencil_tiles.ranked(pair_of(case), CORES))
