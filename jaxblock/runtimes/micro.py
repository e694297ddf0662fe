"""TFLite Micro with its reference kernels, which use no floats where LiteRT's do."""

import dataclasses

from jaxblock.graph import BYTES, Node, Quirk
from jaxblock.graph import operations as ops
from jaxblock.runtimes import int16, plain
from jaxblock.runtimes.reference import REFERENCE
from jaxblock.runtimes.runtime import Declined, is_overshifted

_BASIC_LSTMS = "TFLite Micro runs an LSTM only with four plain gates. LiteRT's result is given"


def _is_basic(op: ops.Lstm) -> bool:
    return len(op.parts) == 12 and {role for role, _ in op.parts} == {
        "of_input",
        "of_output",
        "bias",
    }


def _declines(node: Node) -> Declined | None:
    if isinstance(node.operation, ops.Lstm) and not _is_basic(node.operation):
        return Declined(REFERENCE, _BASIC_LSTMS)
    is_unsigned = node.outputs[0].dtype == "uint8" and node.inputs[0].dtype != "int8"
    if is_unsigned and REFERENCE.rule(node).rounding:
        return Declined(REFERENCE, "TFLite Micro has no uint8 kernel, so the reference's is used")
    return None


def _doubts(node: Node) -> str | None:
    """TFLite Micro believes the file where LiteRT works things out, and has fewer kernels."""
    if Quirk.WRONG_MULTIPLIER in node.quirks:
        return (
            "the depth_multiplier does not fit the shapes. TFLite Micro follows it and computes "
            "something else, where jaxblock and LiteRT go by the shapes"
        )
    if Quirk.SHORTHAND_SLICE in node.quirks:
        return f"TFLite Micro misreads a slice if {Quirk.SHORTHAND_SLICE.value}. LiteRT's is given"
    if Quirk.APPENDED_CONSTANTS in node.quirks:
        return f"{Quirk.APPENDED_CONSTANTS.value}, where TFLite Micro does not look for them"
    if any(y.placeholder is not None for y in node.outputs):
        return "the file misstates the shape of the result, and TFLite Micro follows the file"
    match node.operation:
        case ops.SpaceToBatch(margins=margins) if any(map(any, margins)) and _has_zero_point(node):
            return "TFLite Micro pads with memory that it never sets. LiteRT's result is given"
        case ops.TransposedConv() if [x.dtype for x in node.inputs[::2]] == ["int16", "int32"]:
            return "TFLite Micro misreads an int32 bias of an int16 TRANSPOSE_CONV"
    if obstacle := _obstacle(node):
        return f"TFLite Micro cannot run it, since {obstacle}"
    return None if isinstance(node.operation, ops.Svdf) else REFERENCE.doubts(node)


def _plain_doubts(node: Node) -> str | None:
    match node.operation:
        case ops.Add(bounds) if node.output.dtype == "int32" and bounds != ops.UNBOUNDED:
            return "TFLite Micro ignores the activation of an int32 sum. LiteRT's result is given"
        case ops.Lstm() as op if not _is_basic(op):
            return _BASIC_LSTMS
        case ops.VolumeConv() | ops.Sign():
            return "TFLite Micro has no kernel for it. LiteRT's result is given"
        case _ if plain.has_int8_weights(node):
            return "TFLite Micro cannot run floats with int8 weights. LiteRT's result is given"
    return None


def _has_zero_point(node: Node) -> bool:
    return node.output.dtype in BYTES and bool(node.output.zero_point)


def _obstacle(node: Node) -> str | None:
    x, y = node.inputs[0], node.outputs[0]
    match node.operation:
        case ops.Pad() | ops.Slice() | ops.Transpose() | ops.Resize():
            if Quirk.COMPUTED_PARAMETERS in node.quirks:
                return "other operators compute its sizes or axes"
        case ops.Gelu() | ops.Exp() | ops.Log() | ops.Sqrt() | ops.ReduceProduct():
            return "it has no quantized kernel for the operator"
        case ops.Compare() | ops.Negate() if x.dtype == "int16":
            return "it has no working int16 kernel for the operator"
        case ops.Subtract() if is_overshifted(node):
            return "its inputs' scales are too large for its output's"
        case ops.TopK() | ops.OneHot():
            return "it has no kernel for the operator"
        case ops.Clamp(bounds) if bounds.high == 1:
            return "it has no kernel for the operator"
        case ops.Softmax() if y.dtype in BYTES and y.scale != 1 / 256:
            return "its output's scale is not exactly 1/256"
        case ops.Logistic() if x.dtype in BYTES and y.zero_point != y.limits[0]:
            return "its output's zero point is not the least value"
        case ops.Pool() if x.dtype in BYTES:
            is_near = x.scales.size == 1 and abs(x.scales[0] - y.scale) <= 1e-6
            if not is_near or x.zero_point != y.zero_point:
                return "its input and output are quantized differently"
    return None


MICRO = dataclasses.replace(
    REFERENCE,
    name="micro",
    dense="double",
    curves="double",
    relu6="clamp",
    lstm="samples",
    int16_softmax="samples32",
    rsqrt="double64",
    int16_rsqrt="double64",
    int16_weighted=int16.by_micro,
    cast="nan_zero",
    declines=_declines,
    doubts=_doubts,
    refuses=lambda node: None,
    plain_doubts=_plain_doubts,
)
