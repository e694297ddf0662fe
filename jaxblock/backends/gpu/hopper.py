"""The backend for Hopper GPUs."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxblock.backends.gpu import chain, conv_stencil, dense, device, shared
from jaxblock.backends.interface import Operation
from jaxblock.backends.problems import Chain, ConvStencil
from jaxblock.backends.target import Target
from pallas_kernels import borders
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu.hopper.sliding_tiles import Sizes
from pallas_kernels.gpu.hopper.tiles import Card, Tiles


def why_not(target: Target, interpret: bool) -> str | None:
    if not interpret and device.capability(target) != device.HOPPER:
        return f"it needs a Hopper GPU, but the target is {target.kind}"
    return device.why_not(target)


def interpreted(tiles: Any) -> Any:
    """The same tiles for one warpgroup, which unlike several cannot starve the interpreter."""
    if not isinstance(tiles, Tiles):
        return dataclasses.replace(tiles, consumers=1)
    blocks = 1 if tiles.splits > 1 else tiles.blocks
    return dataclasses.replace(tiles, consumers=1, team=1, blocks=blocks, thins=False)


def _card(target: Target, interpret: bool) -> Card:
    return Card(device.cores(target, interpret))


def _launch(call: dense.Call, tiles: Any, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu.hopper.gemm import implicit_gemm

    if call.gemm.unfolding:
        return _slide(call, (), tiles, interpret)
    bias, geometry = call.bias, call.gemm.geometry
    if call.pad_value is not None:  # The copy engine pads with zeros, and the bias makes up for it.
        table = borders.corrections(geometry, call.tap_sums(), call.pad_value)
        bias = table if bias is None else table + bias[None]
    how = geometry, call.epilogue, interpreted(tiles) if interpret else tiles, interpret
    return implicit_gemm(call.x, call.w, bias, call.residual, *how, call.w_zero_point, call.x_upper)


def _slide(call: dense.Call, window: Geometry, tiles: Any, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu.hopper.sliding import sliding_conv

    tiles = interpreted(tiles) if interpret else tiles
    arrays, sizes = (call.x, call.w, call.bias, call.pad_value), Sizes(call.gemm, window)
    return sliding_conv(*arrays, call.epilogue, sizes, tiles, interpret)


def _launch_chain(arrays: Any, problem: Chain, config: chain.Config, interpret: bool) -> Any:
    from pallas_kernels.gpu.hopper import chain as kernel

    tiles = interpreted(config.tiles) if interpret else config.tiles
    x, b, shortcut, main, following = chain.operands(arrays, problem, interpret)
    return kernel.chain(x, b, shortcut, main, following, tiles, interpret)


def _launch_conv_stencil(
    arrays: Any, problem: ConvStencil, config: conv_stencil.Config, interpret: bool
) -> jax.Array:
    from pallas_kernels.gpu.hopper import conv_stencil as kernel

    form, tiles = config.cut
    call = conv_stencil.convolution(arrays[0], problem, form, interpret)
    if form.slides:
        return _slide(call, problem.stencil.geometry, tiles, interpret)
    applied, sizes = conv_stencil.stencil(arrays[1], problem, form, interpret)
    how = call.epilogue, applied, sizes, interpreted(tiles) if interpret else tiles, interpret
    return kernel.conv_stencil(call.x, call.w, call.bias, *how)


def _fused(adapter: Any, run: Callable[..., Any]) -> Operation:
    saving = operator.attrgetter("saving")
    return Operation(why_not=adapter.why_not, configure=adapter.configure, run=run, saving=saving)


_GEMM = dense.Kernel(
    _card, _launch, "its copies have too few axes for a 3-D convolution with these strides"
)
_FUSED = {
    Chain: _fused(chain, _launch_chain),
    ConvStencil: _fused(conv_stencil, _launch_conv_stencil),
}

BACKEND = shared.backend(
    _GEMM, in_halves=True, operations=_FUSED, name="mosaic_gpu", why_not=why_not
)
