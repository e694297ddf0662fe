"""A box of tensor elements, and the steps in which a kernel works through it."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import jax

from jaxblock.window.dimension import Dimension

if TYPE_CHECKING:
    from jax.experimental.pallas import BlockSpec

ARM_RANK = 6

DimensionLike = Dimension | Sequence[int]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Window:
    """`arm_compute::Window` as an immutable value: one `Dimension` per axis, outermost first.

    Each iteration handles one *tile*, of `step` elements along each axis. Methods that change a
    window in Arm's library return a new one here.

    Arm's dimension d is axis -1 - d, so X, Y and Z are the axes -1, -2 and -3. As in Arm's
    library, the last six axes always exist: those beyond the rank read as `Dimension(0, 1, 1)`,
    and changing one adds it.
    """

    X: ClassVar[int] = -1
    Y: ClassVar[int] = -2
    Z: ClassVar[int] = -3

    dimensions: tuple[Dimension, ...]

    def __init__(self, dimensions: Iterable[DimensionLike] = ()) -> None:
        """Takes one `Dimension` or (start, end, step) per axis."""
        object.__setattr__(self, "dimensions", tuple(map(_dimension, dimensions)))

    @classmethod
    def over(cls, shape: Sequence[int], steps: int | Sequence[int] = 1) -> Window:
        """All of an array, in tiles of `steps`: one for every axis, or one per axis."""
        steps = tuple(steps) if isinstance(steps, Iterable) else (steps,) * len(shape)
        if len(steps) != len(shape) or min(steps, default=1) < 1 or min(shape, default=0) < 0:
            raise ValueError(
                f"cannot tile shape {tuple(shape)} by {steps}; give one size and one positive "
                "step per axis"
            )
        return cls((0, size, step) for size, step in zip(shape, steps, strict=True))

    @classmethod
    def from_arm(cls, dimensions: Iterable[DimensionLike], ndim: int | None = None) -> Window:
        """From dimensions in Arm's order, X first. `ndim` drops or adds unused outer axes."""
        window = cls(reversed(list(dimensions)))
        return window if ndim is None else window._with_rank(ndim)

    def to_arm(self) -> tuple[tuple[int, ...], ...]:
        """Arm's six (start, end, step), X first."""
        return tuple(map(tuple, reversed(self._with_rank(ARM_RANK).dimensions)))

    def __repr__(self) -> str:
        return f"Window({list(map(tuple, self.dimensions))})"

    def __getitem__(self, axis: int) -> Dimension:
        axis = self._from_end(axis)
        return self.dimensions[axis] if -axis <= self.ndim else Dimension()

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        """The index at which each tile starts, with the last axis fastest."""
        return itertools.product(*(d._coordinates() for d in self.dimensions))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.dimensions)

    @property
    def x(self) -> Dimension:
        """The last axis."""
        return self[self.X]

    @property
    def y(self) -> Dimension:
        """The last axis but one."""
        return self[self.Y]

    @property
    def z(self) -> Dimension:
        """The last axis but two."""
        return self[self.Z]

    # Changing a window.

    def set(self, axis: int, dimension: DimensionLike) -> Window:
        """Replaces one axis."""
        axis = self._from_end(axis)
        dimensions: list[DimensionLike] = [*self._with_rank(max(self.ndim, -axis)).dimensions]
        dimensions[axis] = dimension
        return Window(dimensions)

    def set_dimension_step(self, axis: int, step: int) -> Window:
        """Changes one step. The end stays, so the axis may become ragged."""
        return self.set(axis, self[axis].set_step(step))

    def use_tensor_dimensions(self, shape: Sequence[int], first: int = X) -> Window:
        """Makes the axis `first`, and those outside it, cover `shape` in steps of 1.

        Arm's shapes have no leading 1s, so the axes that those stand for are left as they are,
        and a size of 0 counts as 1. `Window.over` takes a shape literally.
        """
        window = self._with_rank(max(self.ndim, len(shape)))
        rank = 1 + len(list(itertools.dropwhile(lambda size: size == 1, shape[:-1])))
        for axis in range(-min(rank, len(shape)), window._from_end(first) + 1):
            window = window.set(axis, (0, max(shape[axis], 1), 1))
        return window

    def shift(self, axis: int, by: int) -> Window:
        """Moves the start and the end of one axis."""
        start, end, step = self[axis]
        return self.set(axis, (start + by, end + by, step))

    def shift_dimensions(self, by: int) -> Window:
        """Drops the last `by` axes. The others move inwards, and the rank stays."""
        if by < 0:
            raise ValueError(f"dimensions shift only inwards; use a count of 0 or more, not {by}")
        return Window(self.dimensions[: max(0, self.ndim - by)])._with_rank(self.ndim)

    def adjust(self, axis: int, by: int, at_start: bool) -> Window:
        """Adds `by` to the start or to the end of one axis."""
        start, end, step = self[axis]
        return self.set(axis, (start + by, end, step) if at_start else (start, end + by, step))

    def scale(self, axis: int, factor: float) -> Window:
        """Multiplies the start, length and step of one axis; see `Dimension.scale`."""
        return self.set(axis, self[axis].scale(factor))

    def broadcast_if_dimension_le_one(self, shape: Sequence[int]) -> Window:
        """The window of an operand of this shape: (0, 0, 0) where its size is 1 or missing."""
        return Window(
            self[axis] if -axis <= len(shape) and shape[axis] > 1 else (0, 0, 0)
            for axis in range(-max(self.ndim, len(shape)), 0)
        )

    def collapse_if_possible(
        self, full: Window, first: int, last: int | None = None
    ) -> tuple[Window, bool]:
        """`collapse`, or this window where that is impossible; and which of the two it is."""
        if self._obstacle_to_collapse(full, first, last):
            return self, False
        return self.collapse(full, first, last), True

    def collapse(self, full: Window, first: int, last: int | None = None) -> Window:
        """Folds outer axes into the axis `first`, as a reshape of the tensor would.

        Args:
            full: The window over the whole tensor. The axes that are folded must span it, in
                steps of 1. So must `first`, in any step; Arm's library omits that check.
            first: The innermost axis. Its end becomes the product of the ends, and the axes
                folded into it become (0, 1, 1).
            last: The first axis outwards that is left alone; by default none is.
        """
        if obstacle := self._obstacle_to_collapse(full, first, last):
            raise ValueError(f"cannot collapse {self}: {obstacle}; see collapse_if_possible")
        first, folded = self._from_end(first), self._folded_axes(first, last)
        end = self[first].end * math.prod(self[axis].end for axis in folded)
        window = self.set(first, self[first].set_end(end))
        for axis in folded:
            window = window.set(axis, Dimension())
        return window

    # Counting.

    def validate(self) -> Window:
        """This window, if Arm's loop would accept it: no axis is backwards or ragged."""
        for axis, dimension in enumerate(self.dimensions):
            start, end, step = dimension._moving()
            if short := (end - start) % step:
                raise ValueError(
                    f"axis {axis} of {self} is not a whole number of steps; "
                    f"end it at {end - short} or {end - short + step}"
                )
        return self

    def num_iterations(self, axis: int) -> int:
        """The number of *whole* steps along an axis, as Arm counts. `grid` counts a short one."""
        start, end, step = self[axis]._moving()
        return (end - start) // step

    def num_iterations_total(self) -> int:
        """The product of `shape`."""
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """`num_iterations` of each axis."""
        return tuple(map(self.num_iterations, range(self.ndim)))

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of tiles along each axis, ragged ones included: a Pallas grid."""
        return tuple(len(d._coordinates()) for d in self.dimensions)

    # Sharing out the work.

    def split_window(self, axis: int, part: int, total: int) -> Window:
        """One of `total` near-equal parts along an axis. Unlike Arm's, it keeps a ragged tail."""
        return self.set(axis, self[axis]._part(part, total))

    def split(self, axis: int, total: int) -> tuple[Window, ...]:
        """Every part that `split_window` gives. Some are empty if there are too few steps."""
        if total < 1:
            raise ValueError(f"cannot split a window into {total} parts; use at least 1")
        return tuple(self.split_window(axis, part, total) for part in range(total))

    def slice_windows(self, rank: int) -> Iterator[Window]:
        """Arm's `rank`-D slices: the last `rank` axes whole, and one element of each other axis.

        The outer axes advance by 1 whatever their step, so the slices cover every element.
        """
        if rank < 0:
            raise ValueError(f"a slice cannot have {rank} axes; use 0 or more")
        cut = max(0, self.ndim - rank)
        outer = Window(d._moving().set_step(1) for d in self.dimensions[:cut])
        inner = self.dimensions[cut:]
        return (Window([*(Dimension(i, i + 1) for i in index), *inner]) for index in outer)

    # NumPy.

    def region(self) -> tuple[slice, ...]:
        """The index of every element that the tiles cover: `x[start:end]` along each axis."""
        return tuple(slice(d.start, d.end) for d in self._in_array())

    def to_slices(self) -> tuple[slice, ...]:
        """The index of each tile's first element: `x[start:end:step]` along each axis."""
        return tuple(slice(*d) for d in self._in_array())

    def tiles(self) -> Iterator[tuple[slice, ...]]:
        """The index of each tile in turn. A ragged one stops at the window's end."""
        axes = (
            [slice(at, min(at + d.step, d.end)) for at in d._coordinates()]
            for d in self._in_array()
        )
        return itertools.product(*axes)

    # Pallas. It is slow to import, so that waits until a kernel needs it.

    def block_spec(self, shape: Sequence[int] | None = None) -> BlockSpec:
        """The `BlockSpec` that hands a kernel one tile at each point of `grid`.

        Args:
            shape: The operand's shape, which is checked to hold the window. As in NumPy, the
                operand broadcasts along its axes of size 1 and the leading axes that it lacks.
        """
        from jaxblock.window import pallas

        if shape is None:
            shape = [d.end for d in self._in_array()]
        pairs = list(zip(self._in_array()[::-1], shape[::-1], strict=False))[::-1]
        if len(shape) > self.ndim or any(size != 1 and size < d.end for d, size in pairs):
            raise ValueError(
                f"an operand of shape {tuple(shape)} does not fit {self}; it may have no more "
                "axes than the window, and each size must be 1 or reach the window's end"
            )
        return pallas.block_spec([d if size >= d.end else Dimension() for d, size in pairs], shape)

    def mask(self) -> jax.Array:
        """Inside a kernel over `grid`: which elements of the current tile are in the window."""
        from jaxblock.window import pallas

        return pallas.mask([d._moving() for d in self.dimensions])

    def _from_end(self, axis: int) -> int:
        lowest = -max(self.ndim, ARM_RANK)
        if not lowest <= axis < self.ndim:
            raise ValueError(f"{self} has no axis {axis}; use {lowest} <= axis < {self.ndim}")
        return axis if axis < 0 else axis - self.ndim

    def _with_rank(self, ndim: int) -> Window:
        dropped = max(0, self.ndim - ndim)
        if any(d != Dimension() for d in self.dimensions[:dropped]):
            raise ValueError(
                f"{self} does not fit in {ndim} axes; only outer axes of (0, 1, 1) can be "
                "dropped, so collapse the others first"
            )
        return Window((Dimension(),) * (ndim - self.ndim) + self.dimensions[dropped:])

    def _in_array(self) -> list[Dimension]:
        """The dimensions as they index an array."""
        if any(d.start < 0 for d in self.dimensions):
            raise ValueError(
                f"{self} starts before the array does, where an index would wrap around; "
                "pad the array, and shift the window by as much"
            )
        return [d._moving() for d in self.dimensions]

    def _folded_axes(self, first: int, last: int | None) -> range:
        if last is not None and last >= 0:
            last = self._from_end(last)
        outermost = -self.ndim if last is None else max(-self.ndim, last + 1)
        return range(outermost, self._from_end(first))

    def _obstacle_to_collapse(self, full: Window, first: int, last: int | None) -> str | None:
        folded = self._folded_axes(first, last)
        for axis in folded:
            if self[axis].step != 1:
                return f"axis {axis} has a step of {self[axis].step}, not 1"
        # Folding in axes of one element changes nothing, whatever part of `first` is covered.
        grows = any(self[axis].end != 1 for axis in folded)
        for axis in (*folded, first) if grows else folded:
            if self[axis].start or full[axis].start or self[axis].end != full[axis].end:
                return f"axis {axis} must start at 0 and span the full window's {full[axis]}"
        return None


def _dimension(value: DimensionLike) -> Dimension:
    if not isinstance(value, Iterable) or len(fields := tuple(value)) not in (2, 3):
        raise TypeError(
            f"an axis of a window is a Dimension or (start, end, step), not {value!r}; "
            "Window.over takes a shape"
        )
    return Dimension(*fields)
