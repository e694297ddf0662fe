"""Resizing. Which pixels each output reads, and with what weight, is worked out per axis."""

import dataclasses
import warnings

import numpy as np

from jaxblock.tflite import kernels
from jaxblock.tflite.graph import Operator
from jaxblock.tflite.kernels import Kernel, bind
from jaxblock.tflite.lowering.activations import round_ties_away

_MAX_SIDE = 2**20
_HALF = np.float32(0.5)

Taps = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True)
class _Axis:
    size: int
    out: int
    align_corners: bool
    half_pixel: bool

    @property
    def spans(self) -> tuple[int, int]:
        """The lengths of input and output that correspond."""
        ends = int(self.align_corners and self.out > 1)
        return self.size - ends, self.out - ends

    @property
    def step(self) -> np.float32:
        return np.float32(self.spans[0]) / np.float32(self.spans[1])

    @property
    def outputs(self) -> np.ndarray:
        return np.arange(self.out, dtype=np.float32)

    def inside(self, positions: np.ndarray) -> np.ndarray:
        return np.clip(positions, 0, self.size - 1).astype(np.int32)


def nearest(op: Operator, rounding: str) -> Kernel:
    def positions(axis: _Axis) -> np.ndarray:
        if rounding == "fixed16" and not axis.align_corners and not axis.half_pixel:
            return axis.inside(np.arange(axis.out) * ((axis.size << 16) // axis.out + 1) >> 16)
        centres = (axis.outputs + _HALF * axis.half_pixel) * axis.step
        return axis.inside(round_ties_away(centres) if axis.align_corners else np.floor(centres))

    rows, columns = map(positions, _axes(op))
    return bind(kernels.resize_nearest).with_arrays(rows=rows, columns=columns)


def bilinear(op: Operator, rounding: str) -> Kernel:
    if op.option("AlignCorners") and op.option("HalfPixelCenters"):
        raise ValueError("it sets both align_corners and half_pixel_centers")
    taps, kernel = {
        "fixed10": (_taps_fixed10, bind(kernels.resize_bilinear, bits=10, ties="away")),
        "fixed11": (_taps_fixed11, bind(kernels.resize_bilinear, bits=11, ties="up")),
        "float32": (_taps_float32, bind(kernels.resize_bilinear_in_float32)),
    }[rounding]
    rows, columns = map(taps, _axes(op))
    return kernel.with_arrays(rows=rows, columns=columns)


def _axes(op: Operator) -> list[_Axis]:
    have, wanted = op.input(rank=4).shape[1:3], op.input(1).integers("sizes", 2)
    if not all(1 <= side <= _MAX_SIDE for side in (*have, *wanted)):
        raise ValueError(f"it resizes {have} to {wanted}, but sides must lie in [1, {_MAX_SIDE}]")
    modes = bool(op.option("AlignCorners")), bool(op.option("HalfPixelCenters"))
    return [_Axis(size, out, *modes) for size, out in zip(have, wanted, strict=True)]


def _taps_fixed10(axis: _Axis) -> Taps:
    size, out = axis.spans
    step = (1024 * size + out // 2) // out
    positions = np.arange(axis.out) * step + (step // 2 - 512) * axis.half_pixel
    if beyond := np.count_nonzero(positions >> 10 >= axis.size):
        warnings.warn(
            f"RESIZE_BILINEAR from {axis.size} to {axis.out} pixels will not match the runtime in "
            f"the last {beyond}, for which the runtime reads beyond the image's edge",
            stacklevel=1,
        )
    first, second = axis.inside(positions >> 10), axis.inside((positions + 1023) >> 10)
    return first, second, (positions & 1023).astype(np.int32)


def _taps_fixed11(axis: _Axis) -> Taps:
    positions = axis.outputs * axis.step
    if axis.half_pixel:
        positions = np.clip(positions + (_HALF * axis.step - _HALF), 0, axis.size - 1)
    weights, whole = np.modf(positions)
    return axis.inside(whole), axis.inside(whole + 1), np.rint(weights * 2048).astype(np.int32)


def _taps_float32(axis: _Axis) -> Taps:
    offset = _HALF * axis.half_pixel
    positions = (axis.outputs + offset) * axis.step - offset
    first = axis.inside(np.floor(positions))
    return first, axis.inside(np.ceil(positions)), positions - first.astype(np.float32)
