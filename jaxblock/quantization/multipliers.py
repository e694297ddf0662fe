"""From real scales to output stages, in float64 on the host."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxblock.quantization import checks
from jaxblock.quantization.checks import Numbers
from jaxblock.quantization.stages import (
    FIXED_POINT_ROUNDINGS,
    MAX_SHIFT,
    MIN_SHIFT,
    FixedPoint,
    Float64Scale,
    FloatScale,
    OutputStage,
)

ACTIVATIONS = (None, "relu", "relu6")


def quantize_multiplier(scale: Numbers) -> tuple[np.ndarray, np.ndarray]:
    """The int32 `(multiplier, shift)` nearest to `scale = multiplier / 2**31 / 2**shift`.

    The multiplier is in [2**30, 2**31), and a positive shift is a right shift. A scale below
    2**-32 gives (0, 0). This is LiteRT's rule; Arm's library rounds the scale to float32 first,
    so pass `np.float32(scale)` for its multipliers.
    """
    checks.concrete("quantize_multiplier", scale)
    fraction, exponent = np.frexp(checks.scales("scale", scale, zero_ok=True, dtype=np.float64))
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carried = multiplier == 2.0**31
    multiplier, shift = np.where(carried, 2.0**30, multiplier), -exponent - carried
    vanishes = shift > MAX_SHIFT
    return (
        np.where(vanishes, 0, multiplier).astype(np.int32),
        np.where(vanishes, 0, shift).astype(np.int32),
    )


def output_stage(
    x_scale: Numbers,
    w_scale: Numbers,
    y_scale: Numbers,
    zero_point: Numbers = 0,
    *,
    dtype: DTypeLike = jnp.int8,
    rounding: str = "double",
    activation: str | None = None,
) -> OutputStage:
    """The stage that rescales by `x_scale * w_scale / y_scale`, rounding as a runtime does.

    Args:
        x_scale: The input's scale. All three are concrete, and are read as float32, which is how
            models store them.
        w_scale: The weights' scale: one value, or one per output channel.
        y_scale: The output's scale.
        zero_point: The output's zero point.
        dtype: int8, uint8, int16 or int32.
        rounding: "double", "double_up" or "single" for a `FixedPoint`, "float32" for a
            `FloatScale`, or "float64" for a `Float64Scale`.
        activation: None, "relu" or "relu6", which becomes the stage's bounds.
    """
    checks.concrete("output_stage", x_scale, w_scale, y_scale, zero_point)
    checks.choice("rounding", rounding, (*FIXED_POINT_ROUNDINGS, "float32", "float64"))
    checks.choice("activation", activation, ACTIVATIONS)
    dtype = checks.dtype_among("dtype", dtype, checks.INTEGER_DTYPES)
    x = np.asarray(checks.scales("x_scale", x_scale))
    w = np.asarray(checks.scales("w_scale", w_scale, zero_ok=True))
    y = np.asarray(checks.scales("y_scale", y_scale))
    zero_point = checks.zero_point("zero_point", zero_point, dtype)
    checks.same_channels(x_scale=x, w_scale=w, y_scale=y, zero_point=zero_point)

    low = None if activation is None else zero_point
    high = None
    if activation == "relu6":
        high = np.minimum(zero_point + steps_to_six(y), np.iinfo(dtype).max).astype(np.int32)

    if rounding == "float32":
        return FloatScale(x * w / y, zero_point, min=low, max=high, dtype=dtype)
    scale = x.astype(np.float64) * w / y
    if rounding == "float64":
        return Float64Scale(scale, zero_point, min=low, max=high, dtype=dtype)
    multiplier, shift = quantize_multiplier(scale)
    if np.any(shift < MIN_SHIFT):
        raise ValueError(
            f"x_scale * w_scale / y_scale reaches {scale.max():.3g}, but fixed point holds scales "
            f"below 2**{-MIN_SHIFT}; check y_scale"
        )
    return FixedPoint(
        multiplier, shift, zero_point, min=low, max=high, dtype=dtype, rounding=rounding
    )


def steps_to_six(scale: np.ndarray | np.float32) -> np.ndarray:
    """How far ReLU6's upper bound lies above the zero point, as float64. It may be infinite."""
    with np.errstate(over="ignore"):
        return np.floor(np.asarray(np.float32(6) / scale, np.float64) + 0.5)
