"""How the implicit GEMM cuts a problem into tiles, and a pure function that chooses them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.geometry import Geometry, out_shape, tap_count

CONSUMERS = 2  # Warpgroups that multiply; one more feeds them.
ALIGNMENT = 16  # The copy engine moves rows that start on multiples of this many bytes.
MAX_COPY_RANK = 5
LEAST_FAST_SHIFT = 2  # See `rounding.scale_down`.

_SMEM_BYTES = 225 * 1024  # Of 227 KiB; Pallas keeps the rest for barriers.
_MAX_ACCUMULATORS = 128 * 128  # 128 registers in each of a warpgroup's threads.
_MAX_STAGES = 12


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One consumer computes `box` output pixels by `n` features, `k` channels of one tap a step.

    Attributes:
        box: (batch, *spatial), all powers of two, of 64, 128 or 256 pixels.
        n: 32, 64, 128 or 256.
        k: 32, 64 or 128.
        stages: How many steps' operands shared memory holds.
        together: If true, the consumers work in step on neighbouring boxes and share the weights,
            which saves bandwidth. Otherwise they take turns, so that one's output stage hides
            behind the other's multiplies.
        blocks: The most thread blocks to launch: one per multiprocessor. Each loops over tiles.
    """

    box: tuple[int, ...]
    n: int
    k: int
    stages: int
    together: bool
    blocks: int

    @property
    def rows(self) -> int:
        return math.prod(self.box)

    @property
    def team(self) -> int:
        """How many consumers read each stage."""
        return CONSUMERS if self.together else 1

    @property
    def stage_bytes(self) -> int:
        return (self.team * self.rows + self.n) * self.k

    def store_columns(self, itemsize: int) -> int:
        """Results leave in chunks this wide, because a swizzled row has at most 128 bytes."""
        return min(self.n, 128 // itemsize)

    def store_buffers(self, itemsize: int) -> int:
        """A second buffer is filled while the first is copied out."""
        return min(2, self.n // self.store_columns(itemsize))


def box_counts(pixels: tuple[int, ...], box: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(pixels, box, strict=True))


def copy_rank(geometry: Geometry) -> int:
    """The rank of the image as the copy engine sees it; each outer stride adds an axis."""
    return len(geometry) + 2 + sum(axis.stride > 1 for axis in geometry[:-1])


@functools.cache
def choose_tiles(
    batch: int, geometry: Geometry, channels: int, features: int, itemsize: int, cores: int
) -> Tiles:
    """The candidate with the fewest modelled cycles. `itemsize` is the result's."""
    return ranked(batch, geometry, channels, features, itemsize, cores)[0]


def ranked(
    batch: int, geometry: Geometry, channels: int, features: int, itemsize: int, cores: int
) -> list[Tiles]:
    """Every candidate, the most promising first."""
    pixels = (batch, *out_shape(geometry))
    return sorted(
        candidates(pixels, itemsize, cores),
        key=lambda tiles: cycles(tiles, pixels, tap_count(geometry), channels, features),
    )


def candidates(pixels: tuple[int, ...], itemsize: int, cores: int) -> Iterator[Tiles]:
    """Every tile shape that fits registers, each with as many stages as fit shared memory."""
    for rows in (128, 64, 256):
        box = best_box(pixels, rows)
        for n, k, together in itertools.product((128, 64, 256, 32), (128, 64, 32), (False, True)):
            if rows * n <= _MAX_ACCUMULATORS:
                tiles = Tiles(box, n, k, 0, together, cores)
                chunk = rows * tiles.store_columns(itemsize) * itemsize
                free = _SMEM_BYTES - CONSUMERS * tiles.store_buffers(itemsize) * chunk
                if (stages := min(free // tiles.stage_bytes, _MAX_STAGES)) >= 3:
                    yield dataclasses.replace(tiles, stages=stages)


def best_box(pixels: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels that overhangs least; then the one with the longest inner sides."""
    sides = [1 << bit for bit in range(rows.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=len(pixels)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (math.prod(box_counts(pixels, box)), box))


def cycles(tiles: Tiles, pixels: tuple[int, ...], taps: int, channels: int, features: int) -> float:
    """A model of the busiest multiprocessor's time, good only for ranking tiles.

    Its constants are fitted to `benchmarks/sweep_tiles.py` on an H100.
    """
    rows = tiles.team * tiles.rows
    multiply = rows * tiles.n * tiles.k / 4096
    # Each instruction reads 64 rows of the image and all of the weights from shared memory.
    shared_memory = (rows // 64 * (64 + tiles.n) * tiles.k + tiles.stage_bytes) / 128
    # The copy engine takes nearly as long over a short row as over one of 128 bytes.
    fetch = (rows + tiles.n) * max(min(tiles.k, channels), 100) / 62
    issue = 140 + 75 * tiles.team
    main = taps * -(-channels // tiles.k) * (max(multiply, 0.9 * shared_memory, fetch, issue) + 120)
    output = rows * tiles.n / 12 + 4 * tiles.team * tiles.n + 260
    item = main + output if tiles.together else max(main, (main + output) / 2)

    groups = -(-math.prod(box_counts(pixels, tiles.box)) // tiles.team)
    waves = -(-groups * -(-features // tiles.n) // tiles.blocks)
    return waves * item + (0 if tiles.together else min(main, output))
