"""The problems that backends solve.

A problem is all that is static about a call, and is hashable. Its arrays travel beside it.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np

from jaxblock.backends.facts import Facts
from jaxblock.backends.weights import PackedWeights
from jaxblock.quantization import FixedPoint, FloatScale, IntegerScale, OutputStage
from jaxblock.quantization.addition import Addition
from jaxblock.quantization.float_sum import FloatSum
from jaxblock.quantization.linear_sum import LinearSum
from jaxblock.quantization.product import Product
from jaxblock.quantization.ramp import Ramp
from jaxblock.quantization.wide import WideStage
from pallas_kernels.geometry import Geometry, out_shape, tap_count
from pallas_kernels.patches import Im2colProblem, Patches

Sum = Addition | LinearSum | FloatSum
Shape = tuple[int, ...]

_INT8, _INT32 = np.dtype(np.int8), np.dtype(np.int32)


@dataclasses.dataclass(frozen=True)
class Formula:
    """What is static about a fitted output stage, a sum or a product.

    Attributes:
        kind: Its class, such as `FixedPoint` or `LinearSum`.
        dtype: Its result's.
        rounding: The name of its rounding, if its class has one.
        is_per_row: Whether some parameter is (*rows, 1).
    """

    kind: type
    dtype: np.dtype
    rounding: str | None = None
    is_per_row: bool = False

    @classmethod
    def of(cls, formula: OutputStage | Sum | Product) -> Formula:
        named = (FixedPoint, IntegerScale, FloatScale, Addition)
        rounding = formula.rounding if isinstance(formula, named) else None
        if isinstance(formula, WideStage):
            rounding = cls.of(formula.stage).rounding
        rounding = "float32" if isinstance(formula, FloatSum) else rounding
        per_row = any(map(is_per_row, jax.tree.leaves(formula)))
        return cls(type(formula), np.dtype(formula.dtype), rounding, per_row)


class Problem:
    """What dispatch knows of every problem. The first axis of the result is its batch."""

    # What a backend lacks, in words, if it has no operation for this class.
    kernel: ClassVar[str]
    # Whether it does little beside moving memory, so that XLA may stand in for any backend.
    is_light: ClassVar[bool] = True

    @property
    def out_shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        """The result's."""
        raise NotImplementedError

    @property
    def is_empty(self) -> bool:
        """Whether a kernel would have nothing to read or to write."""
        return 0 in self.out_shape

    def has_batch(self, arrays: Any) -> Any:
        """Which arrays have the batch as their first axis: a prefix of their pytree, of bools."""
        return True

    def with_batch(self, batch: int) -> Self:
        return dataclasses.replace(self, batch=batch)  # type: ignore[type-var]


@dataclasses.dataclass(frozen=True)
class Contraction(Problem):
    """A convolution, whose arrays are `ContractionArrays`. A matmul has no spatial axes.

    For a matmul, the first three fields are M, K and N. A backend that declines a problem with a
    residual is asked again without it, and then without the table. What it leaves runs afterwards.

    Attributes:
        stage: None for int32 sums.
        has_table: Whether a table follows the stage.
        residual: The sum that follows the table, if any.
        x_dtype: x's, as the backend gets it. Ops turn uint8 into int8. See `WideStage` for int16.
        w_dtype: Likewise the weights'.
        tiles: Settings that the caller wants, for a backend that `has_tiles`.
    """

    batch: int
    channels: int
    features: int
    groups: int = 1
    geometry: Geometry = ()
    has_w_zero_point: bool = False
    stage: Formula | None = None
    has_table: bool = False
    residual: Formula | None = None
    facts: Facts = Facts()  # noqa: RUF009
    x_dtype: np.dtype = _INT8
    w_dtype: np.dtype = _INT8
    tiles: tuple[tuple[str, int], ...] = ()

    kernel = "matmul or convolution"
    is_light = False

    @property
    def out_shape(self) -> Shape:
        return (self.batch, *out_shape(self.geometry), self.features)

    @property
    def dtype(self) -> np.dtype:
        return _INT32 if self.stage is None else self.stage.dtype

    @property
    def is_empty(self) -> bool:
        return 0 in (self.channels, *self.out_shape, *(axis.size for axis in self.geometry))

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels > 1

    @property
    def is_per_row(self) -> bool:
        """Whether the stage has a parameter for each row."""
        return self.stage is not None and self.stage.is_per_row

    @property
    def depth(self) -> int:
        """The products in each sum."""
        return tap_count(self.geometry) * self.channels // self.groups

    @property
    def largest_sum(self) -> int:
        """A bound on the size of what the stage is given, whatever the operands and zero points."""
        x, w = np.iinfo(self.x_dtype), np.iinfo(self.w_dtype)
        weight = w.max - w.min if self.has_w_zero_point else -w.min
        return (x.max - x.min) * weight * self.depth + 2**self.facts.bias_bits

    def has_batch(self, arrays: ContractionArrays) -> Any:
        stage = jax.tree.map(is_per_row, arrays.stage)
        residual = arrays.residual and (True, False)
        return ContractionArrays(True, False, False, False, False, stage, False, residual)  # type: ignore[arg-type]


class ContractionArrays(NamedTuple):
    """`sum(table[stage(sum(pad(x) * (w - w_zero_point)) + bias) - dtype.min], b)`.

    Sums wrap in int32. None stands for zero, or for a step that is left out. If x is int16, the
    stage takes the sums for both its bytes, and `pad_value` and `bias` are those of the lower.

    Attributes:
        x: (batch, *image, channels).
        w: Weights in any layout, of which only the signed values count.
        pad_value: An int32 scalar. What x's zero point adds to the sum is in `bias` already.
        w_zero_point: int32, () or (features,).
        bias: int32, (features,).
        stage: Fitted to the output.
        table: (256,), of the result's dtype.
        residual: b, an array like the result, and the sum to take of the two.
    """

    x: jax.Array
    w: PackedWeights
    pad_value: jax.Array | None
    w_zero_point: jax.Array | None
    bias: jax.Array | None
    stage: OutputStage | None
    table: jax.Array | None = None
    residual: tuple[jax.Array, Sum] | None = None


@dataclasses.dataclass(frozen=True)
class Im2col(Problem):
    """A patch matrix. Its arrays are the image and a scalar to pad with, both of `x_dtype`."""

    patches: Patches
    x_dtype: np.dtype
    tiles: Im2colProblem

    kernel = "im2col"
    is_light = False

    @property
    def out_shape(self) -> Shape:
        return self.patches.shape

    @property
    def dtype(self) -> np.dtype:
        return self.x_dtype

    def has_batch(self, arrays: Any) -> Any:
        return True, False

    def with_batch(self, batch: int) -> Self:
        return dataclasses.replace(self, patches=dataclasses.replace(self.patches, batch=batch))


@dataclasses.dataclass(frozen=True)
class Pool(Problem):
    """Its one array is bytes, (batch, *image, channels). Padding takes no part in a window."""

    batch: int
    channels: int
    geometry: Geometry
    x_dtype: np.dtype

    kernel = "pooling"

    @property
    def out_shape(self) -> Shape:
        return (self.batch, *out_shape(self.geometry), self.channels)

    @property
    def dtype(self) -> np.dtype:
        return self.x_dtype


class MaxPool(Pool):
    """The largest value of each window."""


@dataclasses.dataclass(frozen=True)
class AveragePool(Pool):
    """The mean of each window. Ties go away from the integer 0, or else up."""

    ties_up: bool = False


@dataclasses.dataclass(frozen=True)
class SumPixels(Problem):
    """int32 sums over the middle axis of its one array: bytes, (batch, pixels, channels)."""

    batch: int
    pixels: int
    channels: int
    x_dtype: np.dtype

    kernel = "summing"

    @property
    def out_shape(self) -> Shape:
        return self.batch, self.channels

    @property
    def dtype(self) -> np.dtype:
        return _INT32

    @property
    def is_empty(self) -> bool:
        return 0 in (self.pixels, *self.out_shape)


@dataclasses.dataclass(frozen=True)
class MapBytes(Problem):
    """Joins byte arrays along their last axis, and looks each byte up at `x - x_dtype.min`.

    Its arrays are a tuple of pieces, each (*rows, width), and the table or None.

    Attributes:
        rows: The leading axes, of which there is at least one.
        widths: The last axis of each piece. None is 0, unless all are.
        table_shape: (256,), (256, channels), or None for no table.
        ramp: What the table does, if it is known to be that simple.
    """

    rows: Shape
    widths: Shape
    x_dtype: np.dtype
    y_dtype: np.dtype
    table_shape: Shape | None
    ramp: Ramp | None = None

    kernel = "table"

    @property
    def out_shape(self) -> Shape:
        return (*self.rows, sum(self.widths))

    @property
    def dtype(self) -> np.dtype:
        return self.y_dtype

    def has_batch(self, arrays: Any) -> Any:
        return True, False

    def with_batch(self, batch: int) -> Self:
        return dataclasses.replace(self, rows=(batch, *self.rows[1:]))


@dataclasses.dataclass(frozen=True)
class Binary(Problem):
    """`formula(a, b)` of two byte arrays that broadcast. Its arrays are a, b and the formula.

    The two shapes have one rank, which is at least 2.

    Attributes:
        formula: A `Sum` or a `Product`.
        stage: A product's stage, if it has one.
        facts: Those of that stage.
    """

    a_shape: Shape
    b_shape: Shape
    a_dtype: np.dtype
    b_dtype: np.dtype
    formula: Formula
    stage: Formula | None = None
    facts: Facts = Facts()  # noqa: RUF009

    kernel = "elementwise"

    @property
    def out_shape(self) -> Shape:
        return np.broadcast_shapes(self.a_shape, self.b_shape)

    @property
    def dtype(self) -> np.dtype:
        return self.formula.dtype

    @property
    def as_images(self) -> tuple[Shape, Shape] | None:
        """The shapes with axes merged, if one is then (N, P, C) and the other that or (N, 1, C).

        C is the last axis. Equal shapes give N = 1.
        """
        *outer, channels = shape = self.out_shape
        small = self.a_shape if self.b_shape == shape else self.b_shape
        if shape not in (self.a_shape, self.b_shape):
            return None
        if small == shape:
            return ((1, math.prod(outer), channels),) * 2
        for split in range(len(outer)):
            if small == (*outer[:split], *[1] * (len(outer) - split), channels):
                images = math.prod(outer[:split])
                a, b = ((images, math.prod(s[split:-1]), channels) for s in self._shapes)
                return a, b
        return None

    def has_batch(self, arrays: Any) -> Any:
        a, b = (shape[0] == self.out_shape[0] for shape in self._shapes)
        return a, b, jax.tree.map(is_per_row, arrays[2])

    def with_batch(self, batch: int) -> Self:
        a, b = ((batch, *s[1:]) if s[0] == self.out_shape[0] else s for s in self._shapes)
        return dataclasses.replace(self, a_shape=a, b_shape=b)

    @property
    def _shapes(self) -> tuple[Shape, Shape]:
        return self.a_shape, self.b_shape


class Fused(Problem):
    """Several layers, which are its fields. The second gives its result.

    Its arrays are those of each layer, with None for the operands that it makes itself.
    """

    is_light = False

    @property
    def layers(self) -> tuple[Any, ...]:
        return tuple(getattr(self, field.name) for field in dataclasses.fields(self))  # type: ignore[arg-type]

    @property
    def dtype(self) -> np.dtype:
        return self.layers[1].dtype

    @property
    def out_shape(self) -> Shape:
        return self.layers[1].out_shape

    @property
    def is_empty(self) -> bool:
        return any(layer.is_empty for layer in self.layers if layer)

    def has_batch(self, arrays: tuple[Any, ...]) -> Any:
        pairs = zip(self.layers, arrays, strict=True)
        return tuple(own and layer.has_batch(own) for layer, own in pairs)

    def with_batch(self, batch: int) -> Self:
        return type(self)(*(layer and layer.with_batch(batch) for layer in self.layers))


@dataclasses.dataclass(frozen=True)
class Chain(Fused):
    """A matmul that adds a residual, with the matmul that makes it or the one that reads the sum.

    Its result is a tuple: the sum, and any following layer's result.
    """

    shortcut: Contraction | None
    main: Contraction
    following: Contraction | None

    kernel = "chain"


@dataclasses.dataclass(frozen=True)
class ConvStencil(Fused):
    """A dense 2-D convolution, and the depthwise one or the max pool that alone reads it."""

    conv: Contraction
    stencil: Contraction | MaxPool

    kernel = "fused stencil"


def is_per_row(parameter: jax.Array) -> bool:
    """Whether a fitted stage's parameter is (*rows, 1), and not () or (features,)."""
    return np.ndim(parameter) > 1
