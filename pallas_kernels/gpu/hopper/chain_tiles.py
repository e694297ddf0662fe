"""The tiles of Hopper's chain of pointwise layers, and a model of whether a chain pays."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from pallas_kernels.gpu.forms import Choice, Form, first_with
from pallas_kernels.gpu.hopper import tiles as single
from pallas_kernels.gpu.hopper.rates import FUSED_RATES, RATES, FusedRates, Rates
from pallas_kernels.gpu.tiles import ALIGNMENT, THREADS, Gemm, slowest

# The following layer's sums stay in registers, and its results leave in one copy.
_FOLLOWING_WIDTHS = (32, 64, 128)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """A chain of matmuls with this many rows. A layer that it lacks has size 0.

    Attributes:
        channels: Those that the main layer reads.
        features: Those that it gives.
        shortcut: The channels that the shortcut's layer reads.
        following: The features of the layer that reads the sum.
    """

    rows: int
    channels: int
    features: int
    shortcut: int = 0
    following: int = 0

    @property
    def following_width(self) -> int:
        return self.following and next(n for n in _FOLLOWING_WIDTHS if n >= self.following)

    @property
    def layers(self) -> list[Gemm]:
        """The same work as a launch for each layer."""
        every = [
            Gemm(self.rows, (), self.shortcut, self.features),
            Gemm(self.rows, (), self.channels, self.features, residual=True),
            Gemm(self.rows, (), self.features, self.following),
        ]
        return [gemm for gemm in every if gemm.channels and gemm.features]

    def columns(self, n: int) -> int:
        return -(-self.features // n)

    def steps(self, k: int) -> tuple[int, int]:
        """For one column of tiles: the shortcut's, and the main layer's."""
        return -(-self.shortcut // k), -(-self.channels // k)


@dataclasses.dataclass(frozen=True)
class Tiles(single.Tiles):
    """A consumer takes all the features of its rows, `n` at a time, through a ring of `buffers`."""

    buffers: int = 2

    @property
    def settings(self) -> dict[str, int]:
        return super().settings | {"buffers": self.buffers}

    def weight_bytes(self, sizes: Sizes) -> int:
        depth = sum(sizes.steps(self.k)) * self.k + sizes.following_width
        return sizes.columns(self.n) * self.n * depth

    def result_bytes(self, sizes: Sizes) -> int:
        return self.consumers * self.rows * (self.buffers * self.n + sizes.following_width)


def why_not(sizes: Sizes) -> str | None:
    if any(n % ALIGNMENT for n in dataclasses.astuple(sizes)[1:]):
        return f"it chains layers whose channels are multiples of {ALIGNMENT}"
    if sizes.following > _FOLLOWING_WIDTHS[-1]:
        return f"the last layer of a chain has at most {_FOLLOWING_WIDTHS[-1]} features"
    return None if any(candidates(sizes, 1)) else "the weights do not all fit shared memory"


def candidates(sizes: Sizes, cores: int) -> Iterator[Tiles]:
    """Every tile shape that fits registers, each with as many stages as fit shared memory."""
    # A third buffer lets a residual that is loaded set out earlier.
    counts = (2,) if sizes.shortcut else (3, 2)
    shapes = itertools.product((128, 64), (128, 64), (128, 64, 32))
    for (rows, n, k), buffers, consumers in itertools.product(shapes, counts, (2, 3)):
        held = n // 4 if sizes.shortcut else 0  # The shortcut's bytes, four to a register.
        if rows * (n + held + sizes.following_width) > single.most_accumulators(consumers):
            continue
        tiles = Tiles((rows,), n, k, 0, consumers, 1, True, cores, backwards=True, buffers=buffers)
        free = single.SMEM_BYTES - tiles.weight_bytes(sizes) - tiles.result_bytes(sizes)
        # With fewer stages than a turn has steps, one consumer would wait for the other.
        least = max(3, sizes.columns(n) * sum(sizes.steps(k)))
        if (stages := min(free // tiles.stage_bytes, tiles.most_stages)) >= least:
            yield dataclasses.replace(tiles, stages=stages)


@functools.cache
def ranked(sizes: Sizes, cores: int) -> dict[Choice, float]:
    """Every choice with its cycles, the most promising first."""
    costs = {Choice(Form(), tiles): cycles(tiles, sizes) for tiles in candidates(sizes, cores)}
    return dict(sorted(costs.items(), key=lambda pair: pair[1]))


def choose(sizes: Sizes, cores: int, wanted: Sequence[tuple[str, int]] = ()) -> tuple[Tiles, float]:
    """The best tiles, and how much sooner they should end than the layers would one by one."""
    costs = ranked(sizes, cores)
    choice = first_with(wanted, list(costs))
    return choice.tiles, cycles_apart(sizes, cores) - costs[choice]


def cycles_apart(sizes: Sizes, cores: int) -> float:
    return sum(min(single.Card(cores).costs(gemm).values()) for gemm in sizes.layers)


def cycles(
    tiles: Tiles, sizes: Sizes, rates: Rates = RATES, fused: FusedRates = FUSED_RATES
) -> float:
    """A model of a launch's time, from the parts of a single layer's."""
    columns, steps = sizes.columns(tiles.n), sum(sizes.steps(tiles.k))
    multiply = tiles.rows * tiles.weight_bytes(sizes) / 4096
    stage = functools.partial(single.output_cycles, tiles.rows, rates=rates)
    output = columns * (stage(tiles.n, True) + bool(sizes.shortcut) * stage(tiles.n, False))
    output += bool(sizes.following) * stage(sizes.following_width, False)
    output = fused.chained_output * output + fused.chained_wait * columns * len(sizes.layers)
    features = columns * tiles.n * (1 + bool(sizes.shortcut)) + sizes.following_width
    output += fused.chained_result * tiles.rows * features / THREADS
    rows = rates.image_row * steps + rates.result_row * (1 + (not sizes.shortcut))
    copies = columns * (tiles.rows * rows + steps * (rates.copy + rates.step))
    item = slowest(copies, single.arithmetic_cycles(tiles, multiply, output, rates))
    waves = -(-sizes.rows // (tiles.rows * tiles.blocks))

    residual = sizes.shortcut or sizes.features
    moved = sizes.rows * (sizes.channels + residual + sizes.features + sizes.following) / 1024
    moved *= rates.memory
    start = rates.launch + tiles.weight_bytes(sizes) / 1024 * rates.preload
    return start + slowest(multiply + rates.last_output * output + (waves - 1) * item, moved)
