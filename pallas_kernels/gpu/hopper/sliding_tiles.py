"""The tiles of Hopper's sliding convolution, and a model of what each costs."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.geometry import Axis, Geometry, out_shape
from pallas_kernels.gpu.hopper import resident_tiles
from pallas_kernels.gpu.hopper.rates import RESIDENT_RATES, ResidentRates
from pallas_kernels.gpu.hopper.resident_tiles import ROWS
from pallas_kernels.gpu.tiles import WARPS, Gemm
from pallas_kernels.patches import Patches

_MOST_WEIGHT_BYTES = 96 * 1024  # The image's loads need the rest of shared memory as a cache.


@dataclasses.dataclass(frozen=True)
class Tiles(resident_tiles.Tiles):
    """An item is `strip` rows of the result."""

    strip: int

    @property
    def settings(self) -> dict[str, int]:
        return super().settings | {"strip": self.strip}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A convolution in a sliding form, and the axes of any max pool after it."""

    gemm: Gemm
    window: Geometry = ()

    @property
    def unfolding(self) -> Patches:
        assert self.gemm.unfolding
        return self.gemm.unfolding

    @property
    def pixels(self) -> int:
        """Those of a tile's row that make one result."""
        return 2 if self.window else 1

    @property
    def halo(self) -> int:
        """How many rows of each warp only serve the windows of others."""
        return self.window[1].taps - 2 if self.window else 0

    @property
    def taps(self) -> int:
        return self.gemm.geometry[0].taps

    @property
    def depth(self) -> int:
        return self.gemm.steps(1)

    @property
    def out_shape(self) -> tuple[int, ...]:
        image = out_shape(self.window or self.gemm.geometry)
        return self.gemm.batch, *image, self.gemm.features // self.pixels

    def grid(self, tiles: Tiles) -> tuple[int, int, int]:
        """The items: (tiles of pixels, strips, tiles of features)."""
        (batch, _, width), (_, height, _, features) = self.gemm.pixels, self.out_shape
        count = -(-batch * width // (ROWS - WARPS * self.halo))
        return count, -(-height // tiles.strip), features // tiles.n


def takes(sizes: Sizes) -> bool:
    gemm = sizes.gemm
    if gemm.residual or gemm.long_stage or not gemm.itemsize == gemm.x_bytes == 1:
        return False
    if sizes.unfolding.channels < 4 or gemm.result_bytes >= 2**33:  # Words count in 31 bits.
        return False
    # Each row of the product must be the pair of pixels that one window starts from.
    pairs = gemm.pixels[2]
    if sizes.window and not (sizes.window[1].size == 2 * pairs and sizes.window[1].out <= pairs):
        return False
    fits = sizes.depth * gemm.features <= _MOST_WEIGHT_BYTES
    return fits and all(map(_takes_pairs, sizes.window)) and any(candidates(sizes, 1))


def _takes_pairs(axis: Axis) -> bool:
    is_small = max(axis.before + 2, axis.after + 1) <= axis.taps <= 3
    return is_small and (axis.stride, axis.dilation) == (2, 1)


def candidates(sizes: Sizes, cores: int) -> Iterator[Tiles]:
    """Every tile shape that fits registers, with each height that cuts the image evenly."""
    _, height, _, features = sizes.out_shape
    strips = sorted({-(-height // count) for count in range(1, min(height, 32) + 1)} | {1})
    for n in (n for n in (128, 64, 32, 16) if features % n == 0):
        # The sums, a pool's largest so far, the patches, and the part of them that is on its way.
        words = n * (sizes.pixels + bool(sizes.window)) + (sizes.taps + 1) * sizes.gemm.channels / 4
        for consumers, strip in itertools.product(resident_tiles.crews(words), strips):
            yield Tiles(n, consumers, cores, strip)


def costs(sizes: Sizes, cores: int) -> dict[Tiles, float]:
    return {tiles: cycles(tiles, sizes) for tiles in candidates(sizes, cores)}


def cycles(tiles: Tiles, sizes: Sizes, rates: ResidentRates = RESIDENT_RATES) -> float:
    """A model of a launch's time."""
    gemm, unfolding = sizes.gemm, sizes.unfolding
    load = gemm.channels * (rates.word / unfolding.channels + rates.byte)
    row = load + resident_tiles.multiply_cycles(sizes.depth, sizes.pixels * tiles.n, rates)
    row += rates.row + bool(sizes.window) * tiles.n * rates.pooled
    rows = sizes.pixels * tiles.strip + (sizes.window[0].taps - 2 if sizes.window else 0)
    work = rows * row + sizes.taps * load + tiles.strip * tiles.n * rates.result
    waits = rows * rates.product_wait + rates.item_wait
    traffic = sizes.depth * gemm.features, unfolding.image_size + math.prod(sizes.out_shape)
    return resident_tiles.cycles(tiles, math.prod(sizes.grid(tiles)), work, waits, *traffic, rates)
