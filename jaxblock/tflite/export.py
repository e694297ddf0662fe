"""One layer's parameters and values, as test vectors for hardware."""

import dataclasses
import math
import os
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxblock import _files
from jaxblock.layout import Layout, pack
from jaxblock.quantization import FixedPoint, quantize_multiplier
from jaxblock.tflite.lowering.contractions import join_phases
from jaxblock.tflite.model import Layer, Model, evaluate

# The order in which a file stores each operator's weights.
_WEIGHT_ORDERS = {
    "CONV_2D": "ohwi",
    "DEPTHWISE_CONV_2D": "ihwo",
    "TRANSPOSE_CONV": "ohwi",
    "FULLY_CONNECTED": "oi",
}


def export_layer(
    model: Model,
    layer: int,
    path: str | os.PathLike[str],
    *inputs: ArrayLike,
    layout: str | Layout | None = None,
    weight_layout: str | Layout | None = None,
) -> dict[str, np.ndarray]:
    """Writes one layer's weights, scaling, input, accumulators and output as an .npz.

    Returns the arrays that it wrote, which docs/tflite.md lists.

    Args:
        model: The model.
        layer: The index of a convolution or a dense layer.
        path: The file to write. It is replaced only once it is whole.
        *inputs: The model's inputs.
        layout: A tag for the input, accumulators and output, such as "nChw16c", or "nC16c" for a
            dense layer. By default they are as the model has them.
        weight_layout: A tag for the weights, such as "OIhw4i16o4i", "Goihw16g" or "OI16i16o". By
            default they are as the file has them.
    """
    weighted = [i for i, each in enumerate(model.layers) if "weights" in each._kernel.arrays]
    if layer not in weighted:
        raise ValueError(
            f"layer must be the index of a layer with weights, {weighted}, not {layer}"
        )
    chosen = model.layers[layer]
    weight_layout = Layout(weight_layout or _WEIGHT_ORDERS[chosen.kind])
    arrays = _parameters(chosen, weight_layout)

    # The same model, ending in this layer without its stage.
    bare = dataclasses.replace(chosen, _kernel=chosen._kernel.with_arrays(stage=None))
    shortened = dataclasses.replace(model, layers=(*model.layers[:layer], bare))
    x, accumulators = evaluate(shortened, inputs, (*chosen.inputs, chosen.output))
    stage = _per_feature(chosen, chosen._kernel.arrays["stage"])
    values: dict[str, Any] = {
        "input": x,
        "accumulators": accumulators,
        "output": stage(accumulators),
    }
    if layout is not None:
        dense = chosen.kind == "FULLY_CONNECTED"
        arrays["layout"] = Layout(layout).tag
        for name, value in values.items():
            if dense:
                depth = chosen._kernel.arrays["weights"].shape[name != "input"]
                value = value.reshape(-1, depth)
            packed = pack(value, layout, "nc" if dense else "nhwc")
            values[name], arrays[f"{name}_dims"] = packed.data, packed.shape

    result = {name: np.asarray(value) for name, value in (arrays | values).items()}
    with _files.replacing(path) as draft, draft.open("wb") as file:
        np.savez(file, allow_pickle=False, **result)
    return result


def _parameters(layer: Layer, layout: Layout) -> dict[str, Any]:
    kernel, (x,), y = layer._kernel, layer.inputs, layer.output
    weights = np.asarray(kernel.arrays["weights"].unpack())
    geometry = {name: kernel.setting(name) for name in ("strides", "dilation", "groups", "padding")}
    if (phases := kernel.setting("phases")) is not None:
        weights = join_phases(weights, phases, kernel.setting("taps"))
        geometry = {"strides": phases, "crop": kernel.setting("start")}
    source = "io" if weights.ndim == 2 else "hwio"
    if "g" in layout.letters:
        weights = weights.reshape(*weights.shape[:-1], kernel.setting("groups", 1), -1)
        source = source[:-1] + "go"
    packed = pack(weights, layout, source)

    stage, bias = _per_feature(layer, (kernel.arrays["stage"], kernel.arrays["bias"]))
    scaling: dict[str, Any]
    if isinstance(stage, FixedPoint):
        scaling = {"multiplier": stage.multiplier, "shift": stage.shift}
    else:
        multiplier, shift = quantize_multiplier(stage.scale)
        scaling = {"multiplier": multiplier, "shift": shift, "scale": stage.scale}
    limits = np.iinfo(y.dtype)
    return {
        "operator": layer.kind,
        "rounding": layer.rounding,
        "weights": packed.data,
        "weights_dims": packed.shape,
        "weight_layout": layout.tag,
        "bias": bias,
        **{name: np.broadcast_to(value, bias.shape) for name, value in scaling.items()},
        "input_zero_point": x.zero_point,
        "weight_zero_point": kernel.setting("w_zero_point"),
        "output_zero_point": y.zero_point,
        "output_min": limits.min if stage.min is None else stage.min,
        "output_max": limits.max if stage.max is None else stage.max,
        **{name: value for name, value in geometry.items() if value is not None},
    }


def _per_feature(layer: Layer, parameters: Any) -> Any:
    """A transposed convolution repeats its per-channel parameters for each phase."""
    repeats = math.prod(layer._kernel.setting("phases", ()))
    return jax.tree.map(lambda p: np.asarray(p)[: p.size // repeats] if p.ndim else p, parameters)
