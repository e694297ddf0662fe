"""Output stages from the fields of Arm Compute Library's `GEMMLowpOutputStageInfo`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxblock.quantization import checks
from jaxblock.quantization.checks import Numbers
from jaxblock.quantization.stages import FixedPoint, FloatScale, IntegerScale, OutputStage

_TYPES = ("NONE", "QUANTIZE_DOWN", "QUANTIZE_DOWN_FIXEDPOINT", "QUANTIZE_DOWN_FLOAT")
_DATA_TYPES = {"QASYMM8": "uint8", "QASYMM8_SIGNED": "int8", "QSYMM16": "int16", "S32": "int32"}


def arm_output_stage(
    type: str = "NONE",
    *,
    gemmlowp_offset: int = 0,
    gemmlowp_multiplier: Numbers = 0,
    gemmlowp_shift: Numbers = 0,
    gemmlowp_min_bound: int | None = None,
    gemmlowp_max_bound: int | None = None,
    gemmlowp_multipliers: Numbers = (),
    gemmlowp_shifts: Numbers = (),
    gemmlowp_real_multiplier: Numbers | None = None,
    is_quantized_per_channel: bool | None = None,
    output_data_type: str | DTypeLike = "QASYMM8",
) -> OutputStage:
    """The stage that Arm's library runs for a `GEMMLowpOutputStageInfo` with these fields.

    Bounds of 0 and 0 mean no clamp, as they do where they are the struct's defaults. As in Arm's
    library, the fixed-point stage to int16 ignores the offset.

    Args:
        type: "NONE", "QUANTIZE_DOWN", "QUANTIZE_DOWN_FIXEDPOINT" or "QUANTIZE_DOWN_FLOAT".
        is_quantized_per_channel: Whether `gemmlowp_multipliers` and `gemmlowp_shifts` apply. By
            default they do when they are given.
        output_data_type: "QASYMM8", "QASYMM8_SIGNED", "QSYMM16", "S32", or a dtype.
    """
    checks.choice("type", type, _TYPES)
    if type == "NONE":
        return IntegerScale(1, 0, dtype=jnp.int32)

    if isinstance(output_data_type, str):
        checks.choice("output_data_type", output_data_type, (*_DATA_TYPES, *_DATA_TYPES.values()))
        output_data_type = _DATA_TYPES.get(output_data_type, output_data_type)
    ending: dict[str, Any] = {"dtype": output_data_type}
    if (gemmlowp_min_bound, gemmlowp_max_bound) != (0, 0):
        ending |= {"min": gemmlowp_min_bound, "max": gemmlowp_max_bound}

    if type == "QUANTIZE_DOWN_FLOAT":
        if gemmlowp_real_multiplier is None:
            raise ValueError("QUANTIZE_DOWN_FLOAT needs gemmlowp_real_multiplier")
        return FloatScale(gemmlowp_real_multiplier, gemmlowp_offset, rounding="away", **ending)

    multiplier, shift = gemmlowp_multiplier, gemmlowp_shift
    lists = checks.as_array(gemmlowp_multipliers), checks.as_array(gemmlowp_shifts)
    if is_quantized_per_channel is None:
        is_quantized_per_channel = any(values.size for values in lists)
    if is_quantized_per_channel:
        multiplier, shift = lists
        if not multiplier.size or multiplier.shape != shift.shape:
            raise ValueError(
                "a per-channel stage needs as many gemmlowp_shifts as gemmlowp_multipliers, and "
                f"at least one, but got {shift.size} and {multiplier.size}"
            )
    if type == "QUANTIZE_DOWN":
        return IntegerScale(multiplier, shift, gemmlowp_offset, **ending)
    offset = 0 if np.dtype(output_data_type) == np.int16 else gemmlowp_offset
    return FixedPoint(multiplier, shift, offset, **ending)
