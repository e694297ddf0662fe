"""Operations with weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock._pytree import assign
from jaxblock.backends.facts import Facts
from jaxblock.graph import Node
from jaxblock.graph import operations as ops
from jaxblock.graph.operations import Padding, Pair
from jaxblock.model.lowering.activations import product_stage
from jaxblock.model.packing import prepack_on_host
from jaxblock.model.program import Ints, Step, frozen
from jaxblock.ops import fused, operands
from jaxblock.ops.conv import convolve
from jaxblock.ops.elementwise import Residual
from jaxblock.ops.matmul import multiply
from jaxblock.quantization import OutputStage
from jaxblock.runtimes import Rule
from jaxblock.runtimes.runtime import Tail
from pallas_kernels.geometry import Geometry

# Splitting a filter into phases pads it to a whole stride, so a stride costs memory.
MAX_STRIDE_PER_TAP = 8


@frozen("weights", "bias", "stage", "table")
class Product:
    """`table[stage(sum((x - x_zero_point) * (weights - w_zero_point)) + bias)]`.

    The weights are plain at first, and packed once the whole model has been lowered. Without a
    stage the result is the int32 sums. `facts` let backends choose their fastest kernels even when
    the parameters are traced, and are filled in last. In a `tail`, the stage rounds as "double".
    """

    weights: Any
    bias: Any
    stage: OutputStage | None
    x_zero_point: int
    w_zero_point: int
    groups: int = 1
    table: Any = None
    facts: Facts | None = None
    tail: Tail | None = None


@frozen("product")
class Contraction(Step):
    product: Product
    # The result as if there were no tail.
    compute: ClassVar[Callable[..., jax.Array]]

    @property
    def mixes(self) -> Ints:
        """Where a flat tail starts depends on every axis of the image."""
        return (0, 1, 2, 3) if self.product.tail and not self.product.tail.of_channels else ()

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        y, tail = self.compute(*arrays), self.product.tail
        if tail is None or self.product.stage is None:
            return y
        # Kernels have one rounding, and layers with a tail are rare, so those are computed twice.
        stage = jax.tree.map(lambda leaf: leaf, self.product.stage)
        assign(stage, rounding="double")
        other = self.with_product(stage=stage, facts=None).compute(*arrays)
        shape = y.shape[-1:] if tail.of_channels else y.shape[1:]
        places = lax.iota(np.int32, math.prod(shape)).reshape(shape)
        return jnp.where(jnp.broadcast_to(places < tail.start, y.shape), y, other)

    def with_product(self, **changes: Any) -> Self:
        return dataclasses.replace(self, product=dataclasses.replace(self.product, **changes))


@frozen("product", "addition")
class Convolve(Contraction):
    """With an `addition`, it takes a second operand, and gives the sum of its result and that."""

    strides: Pair
    padding: Padding
    dilation: Pair
    addition: Any = None

    @property
    def layer(self) -> fused.Layer:
        p = self.product
        terms = p.x_zero_point, p.w_zero_point, p.bias, p.stage, p.table
        return fused.Layer(p.weights, p.facts, *terms)

    def geometry(self, shape: Ints) -> Geometry:
        taps = self.product.weights.shape[:2]
        return operands.geometry(shape, taps, self.strides, self.padding, self.dilation)

    def compute(self, x: jax.Array, other: jax.Array | None = None) -> jax.Array:
        residual = None if other is None else Residual._of(lax.collapse(other, 0, 2), self.addition)
        geometry = {"strides": self.strides, "padding": self.padding, "dilation": self.dilation}
        y = _convolved(x, self.product, residual=residual, **geometry)
        return y.reshape(*x.shape[:2], *y.shape[1:])


@frozen("product")
class ConvolveTransposed(Contraction):
    """The weights give each pixel's `phases` block of outputs as channels: no zeros are inserted.

    The result is cut to `shape`, from `start` on. `taps` is the shape of the original filter.
    """

    shape: Ints
    phases: Pair
    start: Ints
    taps: Pair
    padding: tuple[Pair, ...]

    def compute(self, x: jax.Array) -> jax.Array:
        (batch, rows, columns, features), phases, (top, left) = self.shape, self.phases, self.start
        y = _convolved(x, self.product, padding=self.padding)
        images, height, width, _ = y.shape
        y = y.reshape(images, height, width, *phases, features).swapaxes(2, 3)
        y = y.reshape(len(x), batch, height * phases[0], width * phases[1], features)
        return y[:, :, top : top + rows, left : left + columns]


@frozen("product")
class Dense(Contraction):
    """`rows` is the result's shape without its last axis."""

    rows: Ints

    def compute(self, x: jax.Array) -> jax.Array:
        p = self.product
        return multiply(
            x.reshape(len(x), *self.rows, p.weights.shape[0]),
            p.weights,
            p.facts,
            a_zero_point=p.x_zero_point,
            b_zero_point=p.w_zero_point,
            bias=p.bias,
            output=p.stage,
            table=p.table,
        )


def conv(op: ops.Conv, node: Node, rule: Rule | None) -> Step:
    return Convolve(_product(op, node, rule, op.groups), op.strides, op.padding, op.dilation)


def dense(op: ops.Dense, node: Node, rule: Rule | None) -> Step:
    return Dense(_product(op, node, rule), node.output.shape[:-1])


def transposed_conv(op: ops.TransposedConv, node: Node, rule: Rule | None) -> Step:
    x, w = node.inputs[:2]
    forward, taps = op.geometry(w.shape), (w.shape[0], w.shape[1])
    if any(axis.stride > MAX_STRIDE_PER_TAP * axis.taps for axis in forward):
        raise ValueError(f"strides {op.strides} are too large for a filter of {taps}")

    plain = _product(op, node, rule)
    weights = split_phases(plain.weights, op.strides, plain.w_zero_point)
    bias, stage = jax.tree.map(
        lambda p: np.tile(p, math.prod(op.strides)) if p.ndim else p, (plain.bias, plain.stage)
    )
    padding = tuple(
        (count - 1, max(0, -(-(axis.before + axis.size) // axis.stride) - size))
        for axis, count, size in zip(forward, weights.shape, x.shape[1:3], strict=False)
    )
    product = dataclasses.replace(plain, weights=weights, bias=bias, stage=stage)
    start = tuple(axis.before for axis in forward)
    return ConvolveTransposed(product, op.shape, op.strides, start, taps, padding)


def bare(op: ops.Weighted, node: Node, x_zero_point: int = 0) -> Contraction:
    """The step that gives a node's int32 sums without its bias, for bytes with this zero point."""
    lowerings: dict[type, Any] = {
        ops.Conv: conv,
        ops.Dense: dense,
        ops.TransposedConv: transposed_conv,
    }
    step = lowerings[type(op)](op, node, None)
    weights = prepack_on_host(step.product.weights, step.product.groups)
    return step.with_product(weights=weights, x_zero_point=x_zero_point)


def split_phases(w: np.ndarray, strides: Pair, zero_point: int) -> np.ndarray:
    """A transposed convolution's (H, W, C, O) filter as a plain one with strides * O outputs."""
    missing = [(0, -taps % stride) for taps, stride in zip(w.shape, strides, strict=False)]
    w = w.__array_namespace__().pad(w, [*missing, (0, 0), (0, 0)], constant_values=zero_point)
    height, width, channels, features = w.shape
    w = w.reshape(height // strides[0], strides[0], -1, strides[1], channels, features)
    w = w[::-1, :, ::-1].transpose(0, 2, 4, 1, 3, 5)
    return w.reshape(height // strides[0], width // strides[1], channels, -1)


def join_phases(w: np.ndarray, strides: Pair, taps: Pair) -> np.ndarray:
    """Undoes `split_phases`."""
    height, width, channels, _ = w.shape
    w = w.reshape(height, width, channels, *strides, -1)[::-1, ::-1].transpose(0, 3, 1, 4, 2, 5)
    return w.reshape(height * strides[0], width * strides[1], channels, -1)[: taps[0], : taps[1]]


def _product(op: ops.Weighted, node: Node, rule: Rule | None, groups: int = 1) -> Product:
    """The bias's own quantization is not read: the runtimes ignore it."""
    x, w, *bias = node.inputs
    if rule is None:
        return Product(w.constant("weights"), None, None, 0, w.zero_point, groups)
    return Product(
        w.constant("weights"),
        bias[0].constant("biases").ravel() if bias else np.zeros(w.shape[-1], np.int32),
        product_stage(x.scale, w.scales.squeeze(), node.output, op.activation, rule),
        x.zero_point,
        w.zero_point,
        groups,
        tail=rule.tail,
    )


def _convolved(x: jax.Array, p: Product, **arguments: Any) -> jax.Array:
    return convolve(
        lax.collapse(x, 0, 2),
        p.weights,
        p.facts,
        groups=p.groups,
        x_zero_point=p.x_zero_point,
        w_zero_point=p.w_zero_point,
        bias=p.bias,
        output=p.stage,
        table=p.table,
        **arguments,
    )
