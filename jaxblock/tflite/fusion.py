"""Lets a convolution do the ADD that follows it. The formula is the same, so no value changes."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxblock.tflite.kernels import Kernel

if TYPE_CHECKING:
    from jaxblock.tflite.model import Layer, Tensor


def fuse_adds(
    layers: Sequence[Layer], given: Sequence[Tensor], wanted: Sequence[Tensor]
) -> list[Layer]:
    """The layers, less each convolution whose result only an ADD needs; that ADD becomes both."""
    uses = collections.Counter([*wanted, *(x for layer in layers for x in layer.inputs)])
    varying = set(given)  # Constants have no batch to match the convolution's.
    fused: dict[Tensor, Layer] = {}
    for layer in layers:
        if layer.kind == "ADD" and all(
            x in varying and x.shape == layer.output.shape for x in layer.inputs
        ):
            convolutions = [
                other
                for other in fused.values()
                if other.kind == "CONV_2D" and other.output in layer.inputs
                if uses[other.output] == 1
            ]
            if convolutions:
                layer = _joined(fused.pop(convolutions[-1].output), layer)
        if varying.intersection(layer.inputs):
            varying.add(layer.output)
        fused[layer.output] = layer
    return list(fused.values())


def _joined(conv: Layer, add: Layer) -> Layer:
    settings = dict(add._kernel.settings)
    del settings["subtract"]
    first, second = add.inputs
    if second == conv.output:  # The sum is symmetric, and a convolution's result is always `a`.
        for name in ("scale", "zero_point"):
            a, b = f"a_{name}", f"b_{name}"
            settings[a], settings[b] = settings[b], settings[a]
    both = (*conv._kernel.settings, ("add", tuple(settings.items())))
    return dataclasses.replace(
        add,
        inputs=(*conv.inputs, first if second == conv.output else second),
        _kernel=Kernel("convolve_and_add", both, conv._kernel.arrays),
    )
