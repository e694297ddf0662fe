"""A chain of matmuls, as a call of Hopper's kernel for one."""

import dataclasses
from typing import Any

import numpy as np

from jaxblock.backends import adapters, weights
from jaxblock.backends.gpu import dense, device, epilogues
from jaxblock.backends.problems import Chain, Contraction, ContractionArrays
from jaxblock.backends.target import Target
from jaxblock.quantization.linear_sum import LinearSum
from pallas_kernels.gpu.hopper import chain_tiles
from pallas_kernels.gpu.hopper.chain_tiles import Sizes
from pallas_kernels.gpu.hopper.resident_tiles import Tiles


@dataclasses.dataclass(frozen=True)
class Config:
    """How a chain runs, and the cycles that this should save over a launch for each layer."""

    tiles: Tiles
    saving: float


def why_not(problem: Chain, target: Target, interpret: bool) -> str | None:
    reasons = (_why_not_layer(layer) for layer in problem.layers if layer)
    return next(filter(None, reasons), None) or chain_tiles.why_not(_sizes(problem))


def configure(problem: Chain, target: Target, interpret: bool) -> Config:
    cores = device.cores(target, interpret)
    return Config(*chain_tiles.choose(_sizes(problem), cores, problem.main.tiles))


def operands(arrays: Any, problem: Chain, interpret: bool) -> tuple[Any, ...]:
    """The kernel's first arguments: x, b and the three layers."""
    shortcut, main, following = arrays
    # A sum that takes the offset at no cost gets the shortcut's bytes as they come from a clamp.
    if is_raised := problem.shortcut is not None and isinstance(main.residual[1], LinearSum):
        addition = epilogues.of_raised(main.residual[1], b=np.iinfo(np.int8).min)
        main = main._replace(residual=(None, addition))
    each = zip((shortcut, main, following), problem.layers, (is_raised, False, False), strict=True)
    layers = (layer and _layer(own, layer, raises, interpret) for own, layer, raises in each)
    return main.x, shortcut.x if problem.shortcut else main.residual[0], *layers


def _why_not_layer(layer: Contraction) -> str | None:
    if layer.dtype != np.int8 or layer.has_w_zero_point or layer.has_table or layer.is_per_row:
        return "it chains layers that give int8, with no table, weights' zero point or row scales"
    if not layer.facts.knows_stage:
        return "it chains layers whose output stages are known"
    return adapters.why_not_int8(layer)


def _sizes(problem: Chain) -> Sizes:
    shortcut, main, following = problem.shortcut, problem.main, problem.following
    others = shortcut.channels if shortcut else 0, following.features if following else 0
    return Sizes(main.batch, main.channels, main.features, *others)


def _layer(arrays: ContractionArrays, problem: Contraction, raises: bool, interpret: bool) -> Any:
    from pallas_kernels.gpu.hopper.resident import Layer

    roundings = epilogues.shortcuts(problem.stage, problem.facts)
    addition = arrays.residual[1] if arrays.residual else None
    bias = arrays.bias
    epilogue = epilogues.epilogue(arrays.stage, None, addition, roundings, interpret, raises)
    if epilogues.can_fold(problem, roundings):
        epilogue, bias = epilogues.folded(epilogue, bias, problem.features, roundings), None
    w = weights.stored_as(arrays.w, dense.weight_layout(0))
    return Layer(w.reshape(problem.features, problem.channels), bias, epilogue)
