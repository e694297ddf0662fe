"""Exact int8 inference and blocked memory layouts for JAX."""

from jaxblock.layout import BlockedArray, Layout, MemoryDesc, pack, reorder, reshape, unpack
from jaxblock.quantization import (
    Dequantize,
    FixedPoint,
    Float64Scale,
    FloatScale,
    IntegerScale,
    OutputStage,
    arm_output_stage,
    choose_quantization,
    dequantize,
    output_stage,
    quantize,
    quantize_multiplier,
)
from jaxblock.window import Dimension, Window

__all__ = [
    "BlockedArray",
    "Dequantize",
    "Dimension",
    "FixedPoint",
    "Float64Scale",
    "FloatScale",
    "IntegerScale",
    "Layout",
    "MemoryDesc",
    "OutputStage",
    "Window",
    "arm_output_stage",
    "choose_quantization",
    "dequantize",
    "output_stage",
    "pack",
    "quantize",
    "quantize_multiplier",
    "reorder",
    "reshape",
    "unpack",
]
