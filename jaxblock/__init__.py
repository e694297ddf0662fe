"""Exact int8 inference and blocked memory layouts for JAX."""

from jaxblock.backends.choice import Plan, explain, use_backend
from jaxblock.backends.weights import PackedWeights
from jaxblock.layout import BlockedArray, Layout, MemoryDesc, pack, reorder, reshape, unpack
from jaxblock.ops.conv import qconv
from jaxblock.ops.matmul import qmatmul
from jaxblock.ops.patches import im2col
from jaxblock.ops.prepack import prepack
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
    "PackedWeights",
    "Plan",
    "Window",
    "arm_output_stage",
    "choose_quantization",
    "dequantize",
    "explain",
    "im2col",
    "output_stage",
    "pack",
    "prepack",
    "qconv",
    "qmatmul",
    "quantize",
    "quantize_multiplier",
    "reorder",
    "reshape",
    "unpack",
    "use_backend",
]
