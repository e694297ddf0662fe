"""How the kernels cut a problem into tiles, and a model of what each way costs."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import Any, Protocol

from pallas_kernels.geometry import Geometry, out_shape, tap_count
from pallas_kernels.patches import Patches

ALIGNMENT = 16  # An implicit GEMM copies rows that start on multiples of this many bytes.
THREADS, LANES = 128, 32  # Of a warpgroup, and of a warp.
WARPS = THREADS // LANES
QUAD = 4  # The channels that a thread takes, outside the implicit GEMM.
MAX_STENCIL_TAPS = 49
TALLEST_STRIP = 14  # The most output rows of a stencil's thread.
BYTES_PER_CYCLE = 1830  # To and from device memory.
LAUNCH_CYCLES = 3000  # What the smallest kernel adds to a program.
# Blocks that run at the same time stay within this many features, so that they meet in L2.
BAND_FEATURES = 2048


@dataclasses.dataclass(frozen=True)
class Gemm:
    """The sizes of a launch. `itemsize` is the result's, and `x_bytes` the image's.

    A `long_stage` is an output stage that needs many registers of its own. With an `unfolding`, the
    image does not exist: the kernel is to gather it as those patches of another.
    """

    batch: int
    geometry: Geometry
    channels: int
    features: int
    itemsize: int = 1
    planes: int = 1
    residual: bool = False
    sums_patches: bool = False
    x_bytes: int = 1
    long_stage: bool = False
    unfolding: Patches | None = None

    @property
    def pixels(self) -> tuple[int, ...]:
        return (self.batch, *out_shape(self.geometry))

    @property
    def narrows(self) -> bool:
        """Whether it is a matmul that reads no less than it writes."""
        return not self.geometry and self.features <= self.channels

    @property
    def image_bytes(self) -> int:
        return self.batch * math.prod(axis.size for axis in self.geometry) * self.channels

    @property
    def result_bytes(self) -> int:
        return math.prod(self.pixels) * self.features * self.itemsize

    @property
    def moved_bytes(self) -> int:
        """The least traffic with device memory."""
        read = min(self.image_bytes, math.prod(self.pixels) * self.steps(1))
        return (
            self.x_bytes * read
            + self.steps(1) * self.features
            + self.result_bytes * (1 + self.residual)
        )

    def steps(self, k: int) -> int:
        return self.planes * tap_count(self.geometry) * -(-self.channels // k)


class Card(Hashable, Protocol):
    """A GPU, as one of the two implicit GEMMs sees it."""

    def takes(self, gemm: Gemm) -> bool:
        """Whether the kernel can run it."""

    def pads_image(self, gemm: Gemm) -> bool:
        """Whether XLA must first make a padded copy of the image."""

    def costs(self, gemm: Gemm) -> dict[Any, float]:
        """The kernel's tiles that fit, each with its modelled cycles."""


@dataclasses.dataclass(frozen=True)
class Rows:
    """`pixels` neighbouring pixels count as one row, and a thread loads `rows` rows at once."""

    pixels: int
    rows: int


@dataclasses.dataclass(frozen=True)
class Slabs(Rows):
    """Rows that are cut into slabs of 128 bytes, each with `blocks` blocks of `warpgroups`."""

    blocks: int
    warpgroups: int


def slowest(*times: float) -> float:
    """A smooth maximum: units that work side by side still get in each other's way."""
    return sum(time**4 for time in times) ** 0.25


def tap_groups(geometry: Geometry, in_bytes: bool) -> list[list[int]]:
    """The taps that one instruction of a depthwise filter applies: four if its weights are bytes.

    A group that keeps to a row of the filter shares its rearranged pixels with the rows below it.
    """
    width, every = geometry[-1].taps, list(range(tap_count(geometry)))

    def cut(taps: list[int], size: int) -> list[list[int]]:
        return [taps[at : at + size] for at in range(0, len(taps), size)]

    if not in_bytes:
        return cut(every, 2)
    runs = [run for row in cut(every, width) for run in cut(row, 4)]
    rest = [tap for run in runs if len(run) < 3 for tap in run]
    return [run for run in runs if len(run) >= 3] + cut(rest, 4)


def strip_rows(batch: int, geometry: Geometry, channels: int, cores: int, in_bytes: bool) -> int:
    """How many output rows each thread of a stencil computes: the fewest modelled instructions.

    `in_bytes` is for a depthwise filter whose weights are bytes, which leaves registers to spare.
    """
    down, across = geometry

    def loads(rows: int) -> int:
        return min(down.span(rows), rows * down.taps) * across.taps

    def instructions(rows: int) -> float:
        blocks = batch * -(-down.out // rows) * across.out * -(-channels // QUAD) / THREADS
        per_thread = 100 + 3 * loads(rows) + rows * (3 * tap_count(geometry) + 20)
        # With few blocks, a multiprocessor mostly waits.
        return max(blocks / cores, 4) * per_thread

    # All of a thread's loads are in flight at once, each in a register. Tall strips leave few
    # threads to wait for memory, so they suit only large filters and small images.
    is_tall = (
        in_bytes and down.stride == 1 and (tap_count(geometry) > 9 or down.out <= TALLEST_STRIP)
    )
    tallest, most = (TALLEST_STRIP, 90) if is_tall else (8, 64)
    return min((n for n in range(1, tallest + 1) if n == 1 or loads(n) <= most), key=instructions)


def elementwise_rows(pixels: int, channels: int) -> Rows:
    """Rows that are whole cache lines, unless an image is too small for that."""
    line = LANES * QUAD
    count = min(line // math.gcd(channels, line), -(-pixels // 8))
    return Rows(count, _even_share(-(-pixels // count), 8))


def summed_rows(batch: int, pixels: int, channels: int, cores: int) -> Rows:
    """Rows just long enough to fill the card with threads, since each writes a sum of its own."""
    wanted = min(cores * 512 * QUAD / (batch * channels), pixels / 16)
    count = 1 << round(math.log2(max(wanted, 1)))
    return Rows(count, _even_share(-(-pixels // count), 32))


def slabs(pixels: int, channels: int, cores: int) -> Slabs:
    """The shortest rows that leave few lanes idle, on a few blocks for each multiprocessor."""
    width, warpgroups, rows = LANES * QUAD, 4, 8
    lengths = (channels << bit for bit in itertools.count())
    length = next(n for n in lengths if n % QUAD == 0 and -n % width <= n // 16)
    count = length // channels
    needed = -(-pixels // (count * rows * warpgroups * WARPS))
    # Each block loads its tables first, so only a large array gains from more.
    in_all = cores * (4 if pixels * channels > 2**26 else 2)
    blocks = min(needed, max(1, in_all // -(-length // width)))
    return Slabs(count, rows, blocks, warpgroups)


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `count`."""
    return -(-count // -(-count // most))
