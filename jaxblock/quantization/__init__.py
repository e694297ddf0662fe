"""Quantized values and their arithmetic: output stages, and conversion from and to reals."""

from jaxblock.quantization.affine import choose_quantization, dequantize, quantize
from jaxblock.quantization.arm import arm_output_stage
from jaxblock.quantization.multipliers import output_stage, quantize_multiplier
from jaxblock.quantization.stages import (
    Dequantize,
    FixedPoint,
    Float64Scale,
    FloatScale,
    IntegerScale,
    OutputStage,
)

__all__ = [
    "Dequantize",
    "FixedPoint",
    "Float64Scale",
    "FloatScale",
    "IntegerScale",
    "OutputStage",
    "arm_output_stage",
    "choose_quantization",
    "dequantize",
    "output_stage",
    "quantize",
    "quantize_multiplier",
]
