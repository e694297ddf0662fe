"""What a file says, as plain values. Their accessors raise ValueError where it makes no sense."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxblock.quantization import checks

BYTES = ("int8", "uint8")
MAX_RANK = 8
MAX_ELEMENTS = 2**31 - 1


@dataclasses.dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor of the file.

    Attributes:
        index: Its place in the file's list.
        name: Its name, with nothing unprintable.
        shape: Its shape.
        dtype: The schema's name for its type, in lower case. NumPy lacks some of them.
        scales: float32: none, one, or one for each index along `axis`.
        zero_points: As many, or none for zeros.
        axis: The quantized dimension.
        data: A constant's values.
    """

    index: int
    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: np.ndarray
    zero_points: np.ndarray
    axis: int
    data: np.ndarray | None

    def __str__(self) -> str:
        return f"tensor {self.index} ({self.name!r})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    @property
    def scale(self) -> np.float32:
        if self.scales.size != 1:
            raise ValueError(f"{self} must have one scale, but has {self.scales.size}")
        return np.float32(checks.scales(f"the scale of {self}", self.scales)[0])

    @property
    def zero_point(self) -> int:
        points = np.unique(self.zero_points)
        if points.size > 1:
            raise ValueError(f"{self} must have one zero point, but has {points.size}")
        return int(checks.integers(f"the zero point of {self}", points, *self.limits).sum())

    def constant(self, role: str) -> np.ndarray:
        if self.data is None:
            raise ValueError(
                f"only constant {role} are supported, but {self} depends on the model's input"
            )
        return self.data

    def integers(self, role: str, count: int | None = None) -> tuple[int, ...]:
        """The values of a constant that holds sizes, axes or indices."""
        values = self.constant(role).ravel()
        fits = values.size <= 2 * MAX_RANK if count is None else values.size == count
        if self.dtype not in ("int32", "int64") or not fits:
            raise ValueError(
                f"its {role} must be {'a few' if count is None else count} integers, but {self} "
                f"is {self.dtype}{list(self.shape)}"
            )
        return tuple(values.tolist())


@dataclasses.dataclass(frozen=True, eq=False)
class Operator:
    """One operator. An input that is left out is None; options go by the schema's names."""

    index: int
    kind: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: Mapping[str, Any]

    def __str__(self) -> str:
        return f"operator {self.index} ({self.kind})"

    @property
    def output(self) -> FileTensor:
        if len(self.outputs) != 1:
            raise ValueError(f"it must have one output, but has {len(self.outputs)}")
        return self.outputs[0]

    def optional(self, position: int) -> FileTensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int = 0, rank: int | None = None) -> FileTensor:
        if (tensor := self.optional(position)) is None:
            raise ValueError(f"its input {position} is missing")
        if rank not in (None, len(tensor.shape)):
            raise ValueError(f"{tensor} must have {rank} axes, but has shape {tensor.shape}")
        return tensor

    def option(self, name: str, default: Any = 0) -> Any:
        return self.options.get(name, default)

    @property
    def strides(self) -> tuple[int, int]:
        return self.option("StrideH"), self.option("StrideW")

    @property
    def padding(self) -> str:
        if (code := self.option("Padding")) not in (0, 1):
            raise ValueError(f"its padding has the unknown code {code}")
        return "VALID" if code else "SAME"


@dataclasses.dataclass(frozen=True)
class Graph:
    """The main subgraph. Operators are in the order in which they run."""

    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]


def checked_shape(what: object, shape: tuple[int, ...]) -> tuple[int, ...]:
    if min(shape, default=0) < 0 or math.prod(max(1, size) for size in shape) > MAX_ELEMENTS:
        raise ValueError(
            f"{what} has the shape {shape}, but sizes must not be negative, nor hold 2**31 "
            "elements or more"
        )
    return shape
