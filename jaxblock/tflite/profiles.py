"""How each runtime rounds each operator. docs/tflite.md gives the formulas."""

from typing import NamedTuple

import numpy as np

from jaxblock.tflite.graph import BYTES, Operator

RUNTIMES = ("reference", "micro", "xnnpack")

# One column per runtime. A row for an operator and its dtypes comes before the operator's own.
# Operators with no row round nothing.
ROUNDINGS = {
    "CONV_2D": ("double", "double", "float32"),
    "DEPTHWISE_CONV_2D": ("double", "double", "float32"),
    "TRANSPOSE_CONV": ("double", "double", "float32"),
    "FULLY_CONNECTED": ("float64", "double", "float32"),
    "ADD": ("double", "double", "single"),
    "SUB": ("double", "double", "single"),
    "MUL": ("double", "double", "float32"),
    "MEAN": ("double", "double", "float32"),
    "AVERAGE_POOL_2D": ("away", "away", "away"),
    "MAX_POOL_2D": ("away", "away", "even"),  # Only the bounds of its activation are rounded.
    "SOFTMAX": ("double", "double", "float32"),
    "LOGISTIC": ("away", "double", "even"),
    "TANH": ("away", "double", "even"),
    "HARD_SWISH": ("double16", "double16", "double16"),
    "RELU": ("double", "double", "double"),
    "RELU6": ("double", "clamp", "double"),
    "LEAKY_RELU": ("double", "double", "fixed8"),
    "QUANTIZE": ("double", "double", "fixed8"),
    "QUANTIZE float32 int8": ("away", "away", "even"),
    "QUANTIZE float32 uint8": ("away", "away", "even"),
    "QUANTIZE int8 uint8": ("double", "double", "double_up"),
    "QUANTIZE uint8 int8": ("double", "double", "double_up"),
    "RESIZE_BILINEAR": ("fixed10", "fixed10", "fixed11"),
    "RESIZE_BILINEAR uint8 uint8": ("float32", "float32", "fixed11"),
    "RESIZE_NEAREST_NEIGHBOR": ("float32", "float32", "float32"),
    "RESIZE_NEAREST_NEIGHBOR uint8 uint8": ("float32", "float32", "fixed16"),
}


class Rule(NamedTuple):
    """A rounding, and why it may not give the runtime's integers, if there is a reason."""

    rounding: str | None
    doubt: str | None = None


def rule(runtime: str, op: Operator, source: str) -> Rule:
    """The rule for an operator whose first operand has the dtype `source`."""
    row = ROUNDINGS.get(f"{op.kind} {source} {op.output.dtype}", ROUNDINGS.get(op.kind))
    if row is None:
        return Rule(None)
    column = dict(zip(RUNTIMES, row, strict=True))
    if runtime == "micro" and op.output.dtype == "uint8" and source != "int8":
        return Rule(
            column["reference"], "TFLite Micro has no uint8 kernel, so the reference's is used"
        )
    if runtime == "xnnpack" and source in BYTES and (fallback := _outside_xnnpack(op)):
        return fallback
    return Rule(column[runtime])


def _outside_xnnpack(op: Operator) -> Rule | None:
    """XNNPACK leaves unusual quantizations to LiteRT's own optimized kernels."""
    if op.kind in ("ADD", "SUB", "MUL"):
        scales = [op.input(0).scale, op.input(1).scale]
        terms, least = (
            ([scales[0] * scales[1]], 2.0**-16) if op.kind == "MUL" else (scales, 2.0**-10)
        )
        if max(terms) / op.output.scale >= 256:
            return Rule("double", "XNNPACK declines these scales, and LiteRT's kernel can overflow")
        return None if min(terms) / op.output.scale >= least else Rule("double")
    if op.kind == "QUANTIZE":
        ratio = op.input().scale / op.output.scale
        return None if 2.0**-8 <= ratio <= 128 else Rule("double_up")
    if op.kind == "LEAKY_RELU":
        ratio = op.input().scale / op.output.scale
        negative = ratio * np.float32(op.option("Alpha"))
        taken = all(2.0**-8 <= abs(r) <= 128 for r in (ratio, negative)) and negative > -128 + 2**-9
        return None if taken else Rule("double")
    if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"):
        w = op.input(1)
        if w.axis if w.dtype == "uint8" else w.zero_point:
            return Rule(
                "double_up" if op.kind != "DEPTHWISE_CONV_2D" else "double",
                "XNNPACK declines these weights, and LiteRT's own kernel may differ by 1",
            )
    return None
