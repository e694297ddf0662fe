"""The decisions that make one runtime's integers differ from another's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple

from jaxblock.graph import BYTES, Node
from jaxblock.graph import operations as ops
from jaxblock.runtimes import int16, plain

Ties = Literal["away", "even"]
Requantizing = Literal["double", "double_up", "single", "single32", "float32", "float64"]
Rescaling = Literal["double", "double_up", "fixed8"]


class Tail(NamedTuple):
    """The part of a result that a vector kernel leaves to the reference's arithmetic.

    It is the channels from `start` on, or else the values of one run from that flat position on.
    """

    start: int
    of_channels: bool


class Rule(NamedTuple):
    """How one node is computed.

    Attributes:
        rounding: The name of its arithmetic, or None if it rounds nothing.
        bounds: Where ties go when its activation's bounds are quantized.
        doubt: Why this may not give the runtime's integers, if there is a reason.
        tail: The part of the result to which `rounding` does not apply, if there is one.
    """

    rounding: str | None
    bounds: Ties
    doubt: str | None = None
    tail: Tail | None = None


class Declined(NamedTuple):
    """A node that a runtime leaves to the kernels of another, and any doubt about the result."""

    to: Runtime
    doubt: str | None = None


@dataclasses.dataclass(frozen=True)
class Runtime:
    """A rounding for each kind of arithmetic. docs/tflite.md says what their names mean.

    Attributes:
        name: What users call it.
        conv: From a convolution's sums to its output. Likewise the next three.
        multiply: From the product of two tensors to the output.
        huge_product: A product whose factor is beyond a 32-bit shift.
        square: The product of a tensor and itself. None is as `multiply`.
        add: A sum or a difference of two tensors.
        mean: From a sum along axes to their mean.
        sum: From a sum along axes to the output.
        lone_product: A product along axes of length 1. None copies it, whatever the scales.
        batch_matmul: From the sums of a product of two tensors of matrices to the output.
        bounds: Where ties go when a fused activation's bounds are quantized.
        quantize: From floats.
        dequantize: To floats. None rounds the real number once.
        requantize: From one quantization to another, within a dtype.
        change_sign: The same, between int8 and uint8.
        curves: The logistic function and tanh.
        relu6: A ReLU6 that is a node of its own. "clamp" does not rescale.
        hard_swish: Its last product is truncated, or rounded down.
        lstm: How an LSTM works out its gates.
        elu: ELU's table.
        rsqrt: The inverse square root, whose factor is worked out in float32 or in float64.
        floats: Float sums, products and quotients. "finite" gives the largest float for infinity.
        roots: Float square roots.
        cast: What NaN becomes as an integer: the largest one, or zero.
        int16_softmax: Its tables, which are worked out in float64 or in float32.
        int16_curves: The logistic function and tanh of int16, where the scale is that of Q3.
        int16_rsqrt: The inverse square root of int16.
        int16_weighted: From the sums of a layer with int16 activations to its output.
        uint8_weighted: The same for uint8, where that differs from int8.
        is_symmetric: Whether a node's float input gets no zero point when it is quantized for
            int8 weights.
        declines: Gives the nodes that its own kernels do not take to another runtime.
        doubts: Why a node that it does take may not get its integers, if there is a reason.
        plain_doubts: The same, for arithmetic on numbers that are not quantized.
        tail: The tail of a node's result, if it has one.
        refuses: Why it would not run a file that has this node, if a reason is known.
    """

    name: str
    conv: Requantizing
    depthwise_conv: Requantizing
    transposed_conv: Requantizing
    dense: Requantizing
    multiply: Requantizing
    huge_product: Literal["overshifted", "shifted_out"]
    square: Literal["even"] | None
    add: Literal["double", "single"]
    mean: Literal["double", "offset", "float32", "fused"]
    softmax: Literal["double", "float32", "table16"]
    log_softmax: Literal["double", "float32"]
    sum: Literal["double", "away", "float32", "fused"]
    lone_product: Literal["single16"] | None
    batch_matmul: Requantizing
    bounds: Ties
    quantize: Ties
    dequantize: Literal["float32"] | None
    requantize: Rescaling
    change_sign: Rescaling
    curves: Ties | Literal["double"]
    relu6: Literal["double", "clamp"]
    leaky_relu: Rescaling
    bilinear_int8: Literal["fixed10", "fixed11"]
    bilinear_uint8: Literal["float32", "fixed11"]
    nearest_uint8: Literal["float32", "fixed16"]
    hard_swish: Literal["double16", "floor16"]
    lstm: Literal["series", "samples"]
    elu: Ties
    rsqrt: Literal["double", "double64"]
    floats: Literal["finite", "ieee"]
    roots: Literal["ieee", "close"]
    cast: Literal["nan_high", "nan_zero"]
    int16_softmax: Literal["samples", "samples32"]
    int16_curves: Literal["samples", "series"]
    int16_rsqrt: Literal["samples32", "double64"]
    int16_weighted: Callable[[Node], str]
    uint8_weighted: Callable[[Node], str] | None = None
    is_symmetric: Callable[[Node], bool] = plain.is_symmetric
    declines: Callable[[Node], Declined | None] = lambda node: None
    doubts: Callable[[Node], str | None] = lambda node: None
    plain_doubts: Callable[[Node], str | None] = lambda node: None
    tail: Callable[[Node], Tail | None] = lambda node: None
    refuses: Callable[[Node], str | None] = lambda node: None

    def rule(self, node: Node) -> Rule:
        if isinstance(node.operation, ops.Constant | ops.Float | ops.Table | ops.DynamicDense):
            return Rule(None, self.bounds)
        if isinstance(node.operation, ops.Detect):
            return _detection_rule(node, node.operation)
        if plain.computes(node):
            rounding = self._plain_rounding(node)
            is_close = rounding in ("close", "symmetric", "asymmetric")
            return Rule(
                rounding,
                self.bounds,
                self.plain_doubts(node) or (plain.CLOSE if is_close else plain.width_doubt(node)),
            )
        if (declined := self.declines(node)) is None:
            return Rule(self._rounding(node), self.bounds, self.doubts(node), self.tail(node))
        rule = declined.to.rule(node)
        return rule._replace(doubt=declined.doubt or rule.doubt)

    def _plain_rounding(self, node: Node) -> str | None:
        if node.operands[-1].dtype != "float32":
            return None
        match node.operation:
            case ops.Cast():
                return self.cast if "int" in node.output.dtype else None
            case ops.Lstm(asymmetric=asymmetric) if plain.has_int8_weights(node):
                return "asymmetric" if asymmetric else "symmetric"
            case _ if plain.has_int8_weights(node):
                return "symmetric" if self.is_symmetric(node) else "asymmetric"
            case ops.Binary() | ops.Divide():
                return self.floats
            case ops.Sqrt() | ops.Rsqrt():
                return self.roots
        return "ieee" if plain.is_exact(node) else "close"

    def _rounding(self, node: Node) -> str | None:
        source, target = (tensors[0].dtype for tensors in (node.inputs, node.outputs))
        match node.operation:
            case ops.Weighted() if source == "int16":
                return self.int16_weighted(node)
            case ops.Weighted() if source == "uint8" and self.uint8_weighted:
                return self.uint8_weighted(node)
            case ops.Softmax() if source == "int16":
                return self.int16_softmax
            case ops.Logistic() | ops.Tanh() if source == "int16":
                powers = (-12, -11) if isinstance(node.operation, ops.Tanh) else (-12,)
                is_q3 = any(map(node.inputs[0].is_power_of_two, powers))
                return self.int16_curves if is_q3 else "samples"
            case ops.Gelu() | ops.Exp() | ops.Log() if source == "int16":
                return "samples32"
            case ops.Rsqrt() if source == "int16":
                return self.int16_rsqrt
            case ops.Compare(relation) if source == "int16":
                return "double" if relation in ("equal", "not_equal") else None
            case ops.Quantize() if source != "float32" and int16.is_used(node):
                return "double"
            case ops.Conv(depthwise=depthwise):
                return self.depthwise_conv if depthwise else self.conv
            case ops.TransposedConv():
                return self.transposed_conv
            case ops.Dense() | ops.ComputedDense():
                return self.dense
            case ops.Multiply() if is_overshifted(node):
                return self.huge_product
            case ops.Subtract() if is_overshifted(node):
                return "overshifted"
            case ops.Multiply() if self.square and node.inputs[0].index == node.inputs[1].index:
                return self.square
            case ops.Multiply():
                return self.multiply
            case ops.Add() | ops.Subtract():
                return self.add
            case ops.Mean():
                return self.mean
            case ops.Softmax():
                return self.softmax
            case ops.LogSoftmax():
                return self.log_softmax
            case ops.Sum():
                return self.sum
            case ops.BatchMatMul():
                return "single16" if source == "int16" else self.batch_matmul
            case ops.Divide() | ops.SquaredDifference() | ops.Prelu() | ops.Compare():
                return "double"
            case ops.L2Normalize() | ops.Abs():
                return "double"
            case ops.Rsqrt():
                return self.rsqrt
            case ops.Lstm():
                return self.lstm
            case ops.Svdf():
                return "double"
            case ops.ReduceProduct():
                is_lone = node.inputs[0].size == node.output.size
                return self.lone_product if is_lone else "single16"
            case ops.Elu():
                return self.elu
            case ops.Gelu() | ops.Exp() | ops.Log():
                return "away"
            case ops.Sqrt():
                return "down"
            case ops.AveragePool():
                return "away"
            case ops.MaxPool():  # Only the bounds of its activation are rounded.
                return self.bounds
            case ops.Quantize() if source == "float32":
                return self.quantize
            case ops.Quantize():
                return self.requantize if source == target else self.change_sign
            case ops.Dequantize():
                return self.dequantize if node.inputs[0].scales.size == 1 else None
            case ops.Logistic() | ops.Tanh():
                return self.curves
            case ops.HardSwish():
                return self.hard_swish
            case ops.Clamp(bounds):
                return self.relu6 if bounds == ops.RELU6 else "double"
            case ops.LeakyRelu():
                return self.leaky_relu
            case ops.ResizeBilinear():
                return self.bilinear_uint8 if source == "uint8" else self.bilinear_int8
            case ops.ResizeNearest():
                return self.nearest_uint8 if source == "uint8" else "float32"
        return None


def is_overshifted(node: Node) -> bool:
    """Whether a node is a product or a difference of bytes whose factor is beyond its shift.

    Some published models have such scales, on tensors that their results do not depend on.
    """
    if not isinstance(node.operation, ops.Multiply | ops.Subtract):
        return False
    if node.output.dtype not in BYTES:
        return False
    a, b = node.inputs
    if isinstance(node.operation, ops.Subtract):
        return float(max(a.scale, b.scale)) / float(node.output.scale) >= 2**19
    return float(a.scale) * float(b.scale) / float(node.output.scale) >= 2**30


def _detection_rule(node: Node, op: ops.Detect) -> Rule:
    """All runtimes have the same kernel."""
    if node.inputs[0].dtype == "float32":
        return Rule("close", "away", plain.CLOSE)
    is_open = op.per_class is None and min(op.labels, op.classes) > 1
    doubt = "the runtime leaves the order of a box's classes open, where they have equal scores"
    return Rule("float64", "away", doubt if is_open else None)
