"""From a node and a runtime's rule to a step. All of it runs once, on the host.

Each file holds one family's steps, beside the functions that make them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxblock.graph import BYTES, QUANTIZED, Node
from jaxblock.graph import operations as ops
from jaxblock.model.lowering import (
    arithmetic,
    arm,
    contractions,
    conversions,
    detection,
    float_layers,
    functions,
    indexing,
    int16,
    lstm,
    matrices,
    movement,
    normalizations,
    pairs,
    plain,
    rearranging,
    reductions,
    resizing,
    svdf,
    tables,
)
from jaxblock.model.program import Step
from jaxblock.runtimes import Rule

Dtypes = tuple[str, ...]

_INT8, _FLOAT, _BOOL, _INDICES = ("int8",), ("float32",), ("bool",), ("int32", "int64")
_INT16, _NUMBERS = ("int16",), (*_INDICES, "float32")
_SIGNED = (*_INT8, *_INT16)
_MOVABLE = (*QUANTIZED, *_INDICES, "float32", "bool")


class Lowering(NamedTuple):
    """How one operation is run, for some dtypes.

    Attributes:
        lower: Makes the step, given the node's operation, the node and its rule.
        sources: The dtypes that the operands may have. They and any weights have the same one.
        targets: The dtypes that the outputs may have. None means the operands'.
        apart: By their places, the inputs that have dtypes of their own.
    """

    lower: Callable[[Any, Node, Rule], Step]
    sources: Dtypes = BYTES
    targets: Dtypes | None = None
    apart: Mapping[int, Dtypes] = {}

    def takes(self, sources: Sequence[str], targets: Sequence[str]) -> bool:
        """`sources` are the dtypes of the operands and weights."""
        alike = {dtype for place, dtype in enumerate(sources) if place not in self.apart}
        return (
            len(alike) <= 1
            and alike <= set(self.sources)
            and set(targets) <= set(self.targets or alike)
            and all(sources[place] in dtypes for place, dtypes in self.apart.items())
        )


# For quantized bytes, and for what treats all dtypes alike.
LOWERINGS: dict[type[ops.Operation], Lowering] = {
    ops.Conv: Lowering(contractions.conv),
    ops.TransposedConv: Lowering(contractions.transposed_conv),
    ops.Dense: Lowering(contractions.dense),
    ops.BatchMatMul: Lowering(matrices.batch_matmul, (*_SIGNED, *_FLOAT)),
    ops.ComputedDense: Lowering(matrices.computed_dense, (*BYTES, *_FLOAT)),
    ops.Add: Lowering(arithmetic.add),
    ops.Subtract: Lowering(arithmetic.add),
    ops.Multiply: Lowering(arithmetic.multiply),
    ops.Divide: Lowering(pairs.divide),
    ops.SquaredDifference: Lowering(pairs.squared_difference, _INT8),
    ops.Prelu: Lowering(pairs.prelu),
    ops.Compare: Lowering(pairs.compare, targets=_BOOL),
    ops.Maximum: Lowering(plain.elementwise, (*QUANTIZED, *_NUMBERS)),
    ops.Minimum: Lowering(plain.elementwise, (*QUANTIZED, *_NUMBERS)),
    ops.Select: Lowering(plain.elementwise, _MOVABLE, apart={0: _BOOL}),
    ops.AveragePool: Lowering(reductions.pool),
    ops.MaxPool: Lowering(reductions.pool),
    ops.Mean: Lowering(reductions.mean, QUANTIZED),
    ops.Sum: Lowering(reductions.total, QUANTIZED),
    ops.ReduceProduct: Lowering(reductions.product, _SIGNED),
    ops.ReduceMax: Lowering(reductions.reduce, _MOVABLE),
    ops.ReduceMin: Lowering(reductions.reduce, _MOVABLE),
    ops.Softmax: Lowering(reductions.softmax),
    ops.LogSoftmax: Lowering(normalizations.log_softmax),
    ops.L2Normalize: Lowering(normalizations.l2_normalize),
    ops.ArgMax: Lowering(reductions.arg_max, (*BYTES, *_NUMBERS), _INDICES),
    ops.ArgMin: Lowering(reductions.arg_max, (*BYTES, *_NUMBERS), _INDICES),
    ops.TopK: Lowering(reductions.top_k, (*QUANTIZED, *_NUMBERS), _MOVABLE),
    ops.OneHot: Lowering(indexing.one_hot, _INDICES, _MOVABLE),
    ops.Quantize: Lowering(conversions.quantize, (*QUANTIZED, *_FLOAT), QUANTIZED),
    ops.Dequantize: Lowering(conversions.dequantize, QUANTIZED, _FLOAT),
    ops.Cast: Lowering(plain.cast, (*QUANTIZED, *_INDICES, *_BOOL), _MOVABLE),
    ops.Logistic: Lowering(tables.logistic),
    ops.Tanh: Lowering(tables.tanh),
    ops.HardSwish: Lowering(tables.hard_swish),
    ops.Clamp: Lowering(tables.clamp, QUANTIZED),
    ops.LeakyRelu: Lowering(tables.leaky_relu, QUANTIZED),
    ops.Gelu: Lowering(tables.curve, QUANTIZED),
    ops.Elu: Lowering(tables.curve, _INT8),
    ops.Exp: Lowering(tables.curve, _SIGNED),
    ops.Log: Lowering(tables.curve, _SIGNED),
    ops.Sqrt: Lowering(tables.square_root, _SIGNED),
    ops.Rsqrt: Lowering(tables.inverse_root, _SIGNED),
    ops.Abs: Lowering(tables.absolute, _SIGNED),
    ops.Negate: Lowering(plain.elementwise, (*_SIGNED, *_NUMBERS)),
    ops.Lstm: Lowering(lstm.in_int8, _INT8, apart={2: _INT16}),
    ops.Svdf: Lowering(svdf.svdf, _INT8, apart={1: ("int8", "int16")}),
    ops.Detect: Lowering(detection.detect, (*BYTES, *_FLOAT), _FLOAT, {1: (*BYTES, *_FLOAT)}),
    ops.Store: Lowering(movement.store, _MOVABLE),
    ops.Reshape: Lowering(movement.reshape, _MOVABLE),
    ops.Transpose: Lowering(movement.transpose, _MOVABLE),
    ops.Pad: Lowering(movement.pad, _MOVABLE),
    ops.Slice: Lowering(movement.take_slice, _MOVABLE),
    ops.Concatenate: Lowering(movement.concatenate, _MOVABLE),
    ops.Stack: Lowering(movement.stack, _MOVABLE),
    ops.Split: Lowering(rearranging.split, _MOVABLE),
    ops.Unstack: Lowering(rearranging.split, _MOVABLE),
    ops.Tile: Lowering(rearranging.tile, _MOVABLE),
    ops.Broadcast: Lowering(rearranging.broadcast, _MOVABLE),
    ops.MirrorPad: Lowering(rearranging.mirror_pad, _MOVABLE),
    ops.SpaceToDepth: Lowering(rearranging.space_to_depth, _MOVABLE),
    ops.DepthToSpace: Lowering(rearranging.depth_to_space, _MOVABLE),
    ops.SpaceToBatch: Lowering(rearranging.space_to_batch, _MOVABLE),
    ops.BatchToSpace: Lowering(rearranging.batch_to_space, _MOVABLE),
    ops.Gather: Lowering(indexing.gather, _MOVABLE, apart={1: (*_INDICES, *_INT16)}),
    ops.GatherNd: Lowering(indexing.gather_nd, _MOVABLE, apart={1: _INDICES}),
    ops.ResizeNearest: Lowering(resizing.nearest, (*QUANTIZED, *_FLOAT)),
    ops.ResizeBilinear: Lowering(resizing.bilinear, (*QUANTIZED, *_FLOAT)),
}


def _each(lowering: Lowering, *operations: Any) -> dict[type[ops.Operation], Lowering]:
    return dict.fromkeys(operations, lowering)


_ON_FLOATS = Lowering(plain.elementwise, _FLOAT)
# For numbers that are not quantized.
_PLAIN = {
    **_each(Lowering(plain.elementwise, _NUMBERS), ops.Add, ops.Subtract, ops.Multiply, ops.Abs),
    **_each(Lowering(plain.elementwise, _NUMBERS), ops.Divide, ops.SquaredDifference),
    **_each(Lowering(plain.elementwise, _NUMBERS), ops.FloorDivide, ops.FloorModulo),
    **_each(Lowering(plain.elementwise, _NUMBERS), ops.AddAll, ops.Sign),
    **_each(Lowering(plain.elementwise, _BOOL), ops.And, ops.Or, ops.Not),
    **_each(_ON_FLOATS, ops.Power, ops.Prelu, ops.Clamp, ops.LeakyRelu, ops.HardSwish, ops.Gelu),
    **_each(_ON_FLOATS, ops.Logistic, ops.Tanh, ops.Elu, ops.Exp, ops.Log, ops.Sin, ops.Cos),
    **_each(_ON_FLOATS, ops.Sqrt, ops.Rsqrt, ops.Square, ops.Floor, ops.Ceil, ops.Round),
    **_each(Lowering(reductions.reduce, _NUMBERS), ops.Sum, ops.ReduceProduct),
    **_each(Lowering(float_layers.weighted, _FLOAT), ops.Conv, ops.TransposedConv, ops.Dense),
    **_each(Lowering(float_layers.pool, _FLOAT), ops.AveragePool, ops.MaxPool),
    **_each(Lowering(float_layers.normalize, _FLOAT), ops.Softmax, ops.LogSoftmax, ops.L2Normalize),
    ops.VolumeConv: Lowering(float_layers.volume_conv, _FLOAT),
    ops.CumulativeSum: Lowering(reductions.cumulative_sum, _NUMBERS),
    ops.Lstm: Lowering(lstm.in_floats, _FLOAT),
    ops.Mean: Lowering(reductions.reduce, _FLOAT),
    ops.Compare: Lowering(plain.elementwise, (*_NUMBERS, *_BOOL), _BOOL),
    # Without jax_enable_x64, a float could be too large for what stands in for int64.
    ops.Cast: Lowering(plain.cast, _FLOAT, (*QUANTIZED, "int32", *_FLOAT, *_BOOL)),
    ops.Dequantize: Lowering(plain.cast, ("float16",), _FLOAT),
}
# For int16, where bytes have other steps.
_WIDE = {
    **_each(
        Lowering(int16.contract, _INT16, apart={1: _INT8}), ops.Conv, ops.TransposedConv, ops.Dense
    ),
    **_each(Lowering(int16.add, _INT16), ops.Add, ops.Subtract),
    **_each(Lowering(int16.pool, _INT16), ops.AveragePool, ops.MaxPool),
    **_each(Lowering(int16.curve, _INT16), ops.Logistic, ops.Tanh),
    ops.Multiply: Lowering(int16.multiply, _INT16),
    ops.Divide: Lowering(int16.divide, _INT16),
    ops.BatchMatMul: Lowering(matrices.batch_matmul, _INT16, apart={1: _INT8}),
    ops.Prelu: Lowering(int16.prelu, _INT16, apart={1: _INT8}),
    ops.SquaredDifference: Lowering(int16.squared_difference, _INT16),
    ops.Compare: Lowering(int16.compare, _INT16, _BOOL),
    ops.Softmax: Lowering(int16.softmax, _INT16),
}
# For results that are wider than their operands.
_WIDENING = {
    ops.Softmax: Lowering(normalizations.wide_softmax, _INT8, _INT16),
    ops.Quantize: Lowering(conversions.quantize, _INT16, ("int32",)),
}
# For floats with int8 weights.
_DYNAMIC_RANGE = {
    **_each(
        Lowering(float_layers.dynamic_range, _FLOAT, apart={1: _INT8}),
        ops.Conv,
        ops.TransposedConv,
        ops.Dense,
    ),
    ops.DynamicRangeMatMul: Lowering(matrices.dynamic_range_matmul, _FLOAT),
    ops.Gather: Lowering(indexing.gather_reals, _INT8, _FLOAT, apart={1: _INDICES}),
}
# Roundings that need steps of their own.
_BY_ROUNDING: dict[str | None, Callable[[Any, Node, Rule], Step]] = {
    "overshifted": pairs.overshifted,
    "shifted_out": pairs.overshifted,
    "narrow16": arm.narrowed_product,
    "fused": arm.fused_sum,
    "table16": arm.softmax_by_table,
}


def find(
    operation: type[ops.Operation], sources: Sequence[str], targets: Sequence[str]
) -> Lowering | None:
    """The lowering for these dtypes of the operands and weights, and of the outputs."""
    families = LOWERINGS, _PLAIN, _WIDE, _WIDENING, _DYNAMIC_RANGE
    candidates = (table.get(operation) for table in families)
    return next((each for each in candidates if each and each.takes(sources, targets)), None)


def described(sources: Sequence[str], targets: Sequence[str]) -> str:
    """Such as "float32 and int8", or "int16 to int8"."""
    source, target = (" and ".join(dict.fromkeys(dtypes)) for dtypes in (sources, targets))
    return source if target in sources[:1] else f"{source} to {target}"


def lower(node: Node, rule: Rule) -> Step:
    if type(op := node.operation) in functions.LOWERINGS:
        return functions.LOWERINGS[type(op)](op, node, rule)
    sources = [
        x.dtype for x in (node.inputs[:2] if isinstance(op, ops.Weighted) else node.operands)
    ]
    targets = [y.dtype for y in node.results]
    if (lowering := find(type(op), sources, targets)) is None:
        raise ValueError(f"it is not supported on {described(sources, targets)}")
    return _BY_ROUNDING.get(rule.rounding, lowering.lower)(op, node, rule)
