"""Products of two tensors of matrices."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.graph import Node
from jaxblock.graph import operations as ops
from jaxblock.model.lowering import float_layers
from jaxblock.model.lowering.activations import product_stage
from jaxblock.model.program import Ints, Step, frozen, same_rank
from jaxblock.ops import int16
from jaxblock.ops.matmul import qmatmul
from jaxblock.quantization import FixedPoint, wide
from jaxblock.runtimes import Rule

_MOST_WIDE_TERMS = 2**15


@frozen("stage")
class BatchMatMul(Step):
    """Floats have no stage, and no zero points."""

    operation: ops.BatchMatMul
    mixed: Ints
    stage: Any = None
    zero_points: Ints = ()

    @property
    def mixes(self) -> Ints:
        return self.mixed

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = same_rank(a, b)
        a = a.swapaxes(-1, -2) if self.operation.transpose_a else a
        b = b.swapaxes(-1, -2) if self.operation.transpose_b else b
        if self.stage is None:
            return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)
        a_zero, b_zero = self.zero_points
        if a.dtype == np.int16:
            return wide.apply(self.stage, _wide_sums(a, b))
        return qmatmul(a, b, a_zero_point=a_zero, b_zero_point=b_zero, output=self.stage)


@frozen("stage", "bias")
class DenseOfTwo(Step):
    """The rows of x meet those of w, and give `shape`. Floats have no stage."""

    shape: Ints
    stage: Any = None
    bias: Any = None
    zero_points: Ints = ()

    @property
    def mixes(self) -> Ints:
        return tuple(range(len(self.shape)))

    def __call__(self, x: jax.Array, w: jax.Array) -> jax.Array:
        rows = x.reshape(len(x), math.prod(self.shape[:-1]), w.shape[-1])
        if self.stage is None:
            y = jnp.matmul(rows, w.mT, precision=lax.Precision.HIGHEST)
        else:
            a, b = self.zero_points
            y = qmatmul(
                rows, w.mT, a_zero_point=a, b_zero_point=b, bias=self.bias, output=self.stage
            )
        return y.reshape(len(y), *self.shape)


@frozen("weights")
class SumsByMatrices(Step):
    weights: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        return qmatmul(x, self.weights)


@frozen("step")
class OnRows(Step):
    """Gives the operand `shape`, and swaps its last two axes if its columns are the step's rows."""

    step: Step
    shape: Ints
    transpose: bool

    @property
    def mixes(self) -> Ints:
        return tuple(range(len(self.shape)))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), *self.shape)
        return self.step(x.mT if self.transpose else x)


def batch_matmul(op: ops.BatchMatMul, node: Node, rule: Rule) -> Step:
    (a, b), y = node.inputs, node.output
    rank = len(y.shape)
    keeps_rows = rank > 2 and all(len(x.shape) == rank or x.data is not None for x in (a, b))
    mixed = tuple(range(rank - 2 if keeps_rows else 0, rank))
    if y.dtype == "float32":
        return BatchMatMul(op, mixed)
    if y.dtype == "int16":
        if a.zero_point or b.zero_point or a.shape[-1 - op.transpose_a] > _MOST_WIDE_TERMS:
            raise ValueError(
                f"int16 needs the zero points 0, and at most {_MOST_WIDE_TERMS:,} terms a sum"
            )
        rule = rule._replace(rounding="double")  # For 64-bit sums, such a stage is "single16".
    stage = product_stage(a.scale, b.scale, y, ops.UNBOUNDED, rule)
    if y.dtype == "int16" and isinstance(stage, FixedPoint):
        wide.check_shift(stage.shift)
    return BatchMatMul(op, mixed, stage, (a.zero_point, b.zero_point))


def dynamic_range_matmul(op: ops.DynamicRangeMatMul, node: Node, rule: Rule) -> Step:
    (x, w), product, rank = node.inputs, op.product, len(node.output.shape)
    features = len(w.shape) - 1 - product.transpose_b
    is_by_feature = (w.scales.size, w.axis) == (w.shape[features], features)
    if w.zero_point or not np.isfinite(w.scales).all() or not (w.scales.size == 1 or is_by_feature):
        raise ValueError(f"{w} must have the zero point 0, and one scale or one for each feature")
    weights = w.constant("weights").mT if product.transpose_b else w.constant("weights")
    shape = (*(1,) * (rank - len(x.shape)), *x.shape)
    rows, depth = (*shape[:-2], shape[-2 + product.transpose_a]), weights.shape[-2]
    is_symmetric = rule.rounding == "symmetric"
    step = float_layers.DynamicRange(SumsByMatrices(weights), w.scales, rows, depth, is_symmetric)
    return OnRows(step, shape, product.transpose_a)


def computed_dense(op: ops.ComputedDense, node: Node, rule: Rule) -> Step:
    (x, w, *bias), y = node.inputs, node.output
    if y.dtype == "float32":
        return float_layers.affine(op.dense, node, DenseOfTwo(y.shape))
    stage = product_stage(x.scale, w.scale, y, op.dense.activation, rule)
    biases = bias[0].constant("biases").ravel() if bias else None
    return DenseOfTwo(y.shape, stage, biases, (x.zero_point, w.zero_point))


def _wide_sums(a: jax.Array, b: jax.Array) -> wide.Wide:
    """Each byte of a meets each byte of b."""

    def with_bytes_of_b(part: jax.Array, zero_point: int) -> wide.Wide:
        return int16.sums(
            lambda x, z: qmatmul(x, part, a_zero_point=z, b_zero_point=zero_point), a, 0
        )

    if b.dtype == np.int8:
        return with_bytes_of_b(b, 0)
    high, low = wide.bytes_of(b)
    upper = wide.multiply(with_bytes_of_b(high, 0), np.int32(256))
    return wide.add(upper, with_bytes_of_b(low, -128))
