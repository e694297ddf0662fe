"""One axis of a window."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator

import numpy as np


@dataclasses.dataclass(frozen=True, repr=False)
class Dimension:
    """The elements from `start` up to `end`, exclusive, taken `step` at a time.

    It is *ragged* if the last step is short. `Dimension(0, 0, 0)` *broadcasts*: it stays on
    element 0 however far other windows advance.
    """

    start: int = 0
    end: int = 1
    step: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not hasattr(value, "__index__"):
                raise TypeError(f"a dimension's {name} must be an integer, not {value!r}")
            object.__setattr__(self, name, operator.index(value))
        if self.step < 0:
            raise ValueError(f"{self} steps backwards; use a positive step, or 0 to broadcast")

    def __iter__(self) -> Iterator[int]:
        return iter((self.start, self.end, self.step))

    def __repr__(self) -> str:
        return f"Dimension{tuple(self)}"

    def set_end(self, end: int) -> Dimension:
        """A copy with another end."""
        return Dimension(self.start, end, self.step)

    def set_step(self, step: int) -> Dimension:
        """A copy with another step. The end stays, so the copy may be ragged."""
        return Dimension(self.start, self.end, step)

    def scale(self, factor: float) -> Dimension:
        """Start, length and step times `factor`, with the length rounded up to whole steps."""
        # Arm multiplies in float32; float64 would truncate some products to the integer below.
        start, length, step = (
            int(np.float32(value) * np.float32(factor))
            for value in (self.start, self.end - self.start, self.step)
        )
        if step <= 0:
            raise ValueError(
                f"scaling {self} by {factor} leaves a step of {step}; use a larger step or factor"
            )
        return Dimension(start, start + length + -length % step, step)

    def _part(self, part: int, total: int) -> Dimension:
        """One of `total` runs of steps. Earlier parts are longer, by one step at most."""
        if not 0 <= part < total:
            raise ValueError(f"there is no part {part} of {total}; use 0 <= part < total")
        if self.step == 0:
            raise ValueError(f"{self} has no steps to share out; split first, then broadcast")
        each, extra = divmod(len(self._coordinates()), total)
        start, end = (
            min(self.end, self.start + self.step * (n * each + min(n, extra)))
            for n in (part, part + 1)
        )
        return Dimension(start, end, self.step)

    def _coordinates(self) -> range:
        """Where each step starts, a short last one included."""
        return range(*self._moving())

    def _moving(self) -> Dimension:
        """This dimension or, if it broadcasts, the single element that it stays on."""
        if self.end < self.start:
            raise ValueError(f"{self} ends before it starts; an empty one has end == start")
        return self if self.step else Dimension(self.start, self.start + 1)
