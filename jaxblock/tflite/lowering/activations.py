"""Fused activations, which are bounds on an operator's result."""

import jax.numpy as jnp
import numpy as np

from jaxblock._pytree import assign
from jaxblock.quantization import OutputStage, floats, output_stage
from jaxblock.tflite.graph import FileTensor, Operator

# By the schema's codes: NONE, RELU, RELU_N1_TO_1 and RELU6.
_RANGES = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}


def round_ties_away(x: np.ndarray) -> np.ndarray:
    """For float32, as a float64 array to which integers add exactly."""
    return np.asarray(floats.round_ties_away(jnp.asarray(x)), np.float64)


def quantized_range(
    y: FileTensor, low: float, high: float, *, xnnpack: bool = False
) -> tuple[int, int]:
    """Real bounds as values of y. XNNPACK adds the zero point first, and sends ties to even."""
    steps = np.array([low, high], np.float32) / y.scale
    bounds = np.rint(steps + y.zero_point) if xnnpack else round_ties_away(steps) + y.zero_point
    least, greatest = np.clip(bounds, *y.limits)
    return int(least), int(greatest)


def fused_bounds(op: Operator, rounding: str) -> tuple[int, int]:
    if (code := op.option("FusedActivationFunction")) not in _RANGES:
        raise ValueError(
            f"its fused activation has the code {code}; only RELU, RELU6 and RELU_N1_TO_1 are "
            "supported"
        )
    by_xnnpack = rounding in ("float32", "single", "even")
    return quantized_range(op.output, *_RANGES[code], xnnpack=by_xnnpack)


def fused_stage(
    op: Operator, x_scale: np.float32, w_scale: np.ndarray | np.float32, rounding: str
) -> OutputStage:
    """The stage that takes a product of two tensors to the operator's output."""
    y = op.output
    stage = output_stage(x_scale, w_scale, y.scale, y.zero_point, dtype=y.dtype, rounding=rounding)
    low, high = fused_bounds(op, rounding)
    if (low, high) != y.limits:
        assign(stage, min=np.asarray(low, np.int32), max=np.asarray(high, np.int32))
    return stage
