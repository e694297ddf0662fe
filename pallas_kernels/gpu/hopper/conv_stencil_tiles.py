"""The tiles of Hopper's convolution with a stencil, and a model of whether that kernel pays."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from pallas_kernels.geometry import Axis, Geometry, out_shape, tap_count
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.forms import Choice
from pallas_kernels.gpu.hopper import sliding_tiles
from pallas_kernels.gpu.hopper import tiles as single
from pallas_kernels.gpu.hopper.rates import FUSED_RATES, RATES, FusedRates, Rates
from pallas_kernels.gpu.tiles import (
    ALIGNMENT,
    LAUNCH_CYCLES,
    QUAD,
    TALLEST_STRIP,
    THREADS,
    Gemm,
    slowest,
    strip_rows,
    tap_groups,
)

_TABLE_BYTES = 1024
_MOST_LOADS = 72  # Those of one thread's strip, which all wait in registers.


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A convolution in one of its `forms`, and the windows that a stencil takes of its result.

    Attributes:
        gemm: What the form makes of the convolution.
        window: The stencil's axes.
        channels: The stencil's, which are the convolution's features before it is widened.
        weight_bytes: Those of each of the stencil's weights: 1 or 2, or 0 for a max pool.
    """

    gemm: Gemm
    window: Geometry
    channels: int
    weight_bytes: int

    @functools.cached_property
    def width(self) -> int:
        """The rows of the product that make one row of the image."""
        return self.window[1].size * self.channels // self.gemm.features

    @functools.cached_property
    def batch(self) -> int:
        return math.prod(self.gemm.pixels) // (self.window[0].size * self.width)

    @functools.cached_property
    def taps(self) -> Axis:
        """The only axis along which the product's filter may have several."""
        return self.gemm.geometry[0] if self.gemm.geometry else Axis(1, 1)

    @property
    def is_flat(self) -> bool:
        """Whether a band reads one stretch of memory through each tap, in whole aligned rows."""
        gemm = self.gemm
        is_plain = all(a.stride == 1 and a.padded == a.size for a in gemm.geometry)
        is_whole = self.window[1].size * self.channels % gemm.features == 0
        is_aligned = gemm.channels % ALIGNMENT == gemm.features % 8 == 0
        return is_plain and is_whole and is_aligned and tap_count(gemm.geometry) == self.taps.taps

    @functools.cached_property
    def passes(self) -> int:
        """How many warpgroups' worth of threads a strip takes."""
        return -(-self.window[1].out * self.channels // (QUAD * THREADS))

    @functools.cached_property
    def products(self) -> int:
        """The instructions that multiply for one result of a depthwise filter."""
        return len(tap_groups(self.window, self.weight_bytes == 1))

    def strips(self, strip: int) -> int:
        return -(-self.window[0].out // strip)

    def band_rows(self, strip: int) -> int:
        """The rows of the product that a strip this high reads."""
        return self.window[0].span(strip) * self.width

    def band_bytes(self, strip: int) -> int:
        return self.band_rows(strip) * self.gemm.features

    def steps(self, tiles: "Tiles") -> tuple[int, ...]:
        gemm = self.gemm
        groups = -(-self.band_rows(tiles.strip) // (tiles.rows * tiles.team))
        columns, blocks = -(-gemm.features // tiles.n), -(-gemm.channels // tiles.k)
        return groups, columns, gemm.planes, self.taps.taps, blocks


@dataclasses.dataclass(frozen=True)
class Layers:
    """The two as they are given, before a form is chosen.

    If the convolution's result `rises` with its sums, a max pool may take the largest of those.
    """

    conv: Gemm
    planes: int
    window: Geometry
    weight_bytes: int
    rises: bool

    def sizes(self, form: forms.Form) -> Sizes:
        return Sizes(
            forms.problem(self.conv, form), self.window, self.conv.features, self.weight_bytes
        )


@dataclasses.dataclass(frozen=True)
class Tiles(single.Tiles):
    """An item is `strip` rows of the stencil's result. `n` may be any multiple of 32."""

    strip: int = 1

    @property
    def settings(self) -> dict[str, int]:
        return super().settings | {"strip": self.strip}


def candidates(sizes: Sizes, cores: int) -> Iterator[Tiles]:
    """Every tile shape that fits registers, each with as many stages as fit shared memory."""
    down, across = sizes.window
    heights = range(1, min(down.out, TALLEST_STRIP) + 1)
    even = {-(-down.out // sizes.strips(n)) for n in heights}
    strips = [n for n in sorted(even) if n == 1 or down.span(n) * across.taps <= _MOST_LOADS]
    shapes = itertools.product((128, 256, 64), (128, 96, 64, 32), (128, 64, 32))
    crews = (2, 1), (2, 2), (3, 1), (4, 2), (4, 4)
    bands = {strip: sizes.band_bytes(strip) for strip in strips}
    for (rows, n, k), (consumers, team) in itertools.product(shapes, crews):
        if rows * n > single.most_accumulators(consumers):
            continue
        bare = Tiles((rows,), n, k, 0, consumers, team, True, cores)
        free = single.SMEM_BYTES - _TABLE_BYTES - math.prod(sizes.steps(bare)[1:]) * n * k
        for strip, band in bands.items():
            stages = min((free - bare.teams * band) // bare.stage_bytes, bare.most_stages)
            if stages >= 2:
                yield Tiles((rows,), n, k, stages, consumers, team, True, cores, strip=strip)


@functools.cache
def ranked(layers: Layers, cores: int) -> dict[Choice, float]:
    """Every choice with its cycles, the most promising first. There may be none."""
    costs, card = {}, single.Card(cores)
    for form in forms.forms(layers.conv, layers.planes, True, card):
        around = forms.cycles_around(layers.conv, form, card)
        for tiles, own in _costs(layers, form, cores).items():
            costs[Choice(form, tiles)] = around + own
    return dict(sorted(costs.items(), key=lambda pair: pair[1]))


def _costs(layers: Layers, form: forms.Form, cores: int) -> dict[Any, float]:
    sizes = layers.sizes(form)
    if form.slides:
        pooled = sliding_tiles.Sizes(sizes.gemm, layers.window)
        fits = layers.rises and not layers.weight_bytes and sliding_tiles.takes(pooled)
        return sliding_tiles.costs(pooled, cores) if fits else {}
    fits = form.planes == layers.planes and sizes.is_flat
    return {tiles: cycles(tiles, sizes) for tiles in candidates(sizes, cores)} if fits else {}


def choose(
    layers: Layers, cores: int, wanted: Sequence[tuple[str, int]] = ()
) -> tuple[Choice, float]:
    """The best choice, and how much sooner it should end than the layers would one by one."""
    costs = ranked(layers, cores)
    choice = forms.first_with(wanted, list(costs))
    apart = conv_cycles(layers, cores) + stencil_cycles(layers, cores)
    return choice, apart - costs[choice]


def conv_cycles(layers: Layers, cores: int) -> float:
    """The convolution's, as a launch of its own."""
    return min(forms.costs(layers.conv, layers.planes, True, single.Card(cores)).values())


def stencil_cycles(layers: Layers, cores: int, fused: FusedRates = FUSED_RATES) -> float:
    """The stencil's, as a launch of its own."""
    sizes = layers.sizes(forms.Form())
    images = math.prod(layers.conv.pixels) // math.prod(axis.size for axis in layers.window)
    strip = strip_rows(images, layers.window, sizes.channels, cores, layers.weight_bytes == 1)
    quads = images * sizes.strips(strip) * layers.window[1].out * sizes.channels / QUAD
    work = quads / THREADS / cores * _strip_cycles(sizes, strip, fused)
    moved = layers.conv.result_bytes + images * math.prod(out_shape(layers.window)) * sizes.channels
    return LAUNCH_CYCLES + slowest(fused.stencil * work, RATES.memory * moved / 1024)


def cycles(
    tiles: Tiles, sizes: Sizes, rates: Rates = RATES, fused: FusedRates = FUSED_RATES
) -> float:
    """A model of a launch's time. Teams hide each other's waits, but not each other's work."""
    groups, columns, *depth = sizes.steps(tiles)
    count, steps, passes = groups * columns, math.prod(depth), -(-sizes.passes // tiles.team)
    instructions = count * steps * (tiles.rows // 64) * (tiles.k // 32)
    products = instructions * (fused.band_product + fused.band_multiply * tiles.n / 2)
    output = tiles.n * (tiles.rows / THREADS * fused.band_result + fused.band_feature)
    work = count * output + passes * _strip_cycles(sizes, tiles.strip, fused)
    alone = fused.alone * work + products + count * fused.tile_wait + passes * fused.strip_wait
    work *= fused.work_of_two if tiles.consumers <= 2 else 1
    copy = slowest(tiles.team * tiles.rows * rates.image_row, tiles.team * rates.copy + rates.step)
    copies = count * steps * slowest(fused.band_copies * copy, rates.latency / tiles.stages)
    item = slowest(tiles.team * (work + products), alone / tiles.teams, copies)

    turns = -(-sizes.batch * sizes.strips(tiles.strip) // tiles.blocks)
    weights = columns * steps * tiles.n * tiles.k / 1024 * rates.preload
    return fused.band_launch * rates.launch + weights + max(alone, item) + (turns - 1) * item


def _strip_cycles(sizes: Sizes, strip: int, fused: FusedRates) -> float:
    down, across = sizes.window
    loads = min(down.span(strip), strip * down.taps) * across.taps
    result = fused.maximum * (down.taps * across.taps)
    if sizes.weight_bytes:
        result = fused.filtered + fused.product * sizes.products
    return fused.strip + fused.load * loads + QUAD * strip * result
