"""The tiles of Hopper's chain of pointwise layers, and a model of whether a chain pays."""

import dataclasses
import functools
from collections.abc import Sequence

from pallas_kernels.gpu.forms import Choice, Form, first_with
from pallas_kernels.gpu.hopper import resident_tiles
from pallas_kernels.gpu.hopper import tiles as single
from pallas_kernels.gpu.hopper.rates import RESIDENT_RATES, ResidentRates
from pallas_kernels.gpu.hopper.resident_tiles import DEPTH, ROWS, Tiles
from pallas_kernels.gpu.tiles import ALIGNMENT, Gemm

_FOLLOWING_WIDTHS = (32, 64, 128)  # The following layer's sums stay in registers.
_OPERAND_BYTES = 28  # The most for each feature: a bias, a multiplier, a shift and four words.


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

    @property
    def items(self) -> int:
        return -(-self.rows // ROWS)

    @property
    def columns(self) -> int:
        """The tiles of the main layer's features. Each is as wide as the next layer's are deep."""
        return -(-self.features // DEPTH)

    @property
    def depth(self) -> int:
        """The bytes that the main layer and the shortcut multiply, for each row."""
        return sum(n + -n % DEPTH for n in (self.channels, self.shortcut))

    @property
    def loads_ahead(self) -> bool:
        """Whether those are few enough to load the next item's too."""
        return self.depth <= 2 * DEPTH

    @property
    def weight_bytes(self) -> int:
        return self.columns * DEPTH * (self.depth + self.following_width)


def why_not(sizes: Sizes) -> str | None:
    widths = dataclasses.astuple(sizes)[1:]
    if any(n % ALIGNMENT for n in widths):
        return f"it chains layers whose channels are multiples of {ALIGNMENT}"
    if sizes.following > _FOLLOWING_WIDTHS[-1]:
        return f"the last layer of a chain has at most {_FOLLOWING_WIDTHS[-1]} features"
    if sizes.rows * max(widths) >= 2**33:
        return "it counts words in 31 bits"
    features = sizes.columns * DEPTH * (1 + bool(sizes.shortcut)) + sizes.following_width
    if sizes.weight_bytes + features * _OPERAND_BYTES > single.SMEM_BYTES:
        return "the weights do not all fit shared memory"
    return None if candidates(sizes, 1) else "its rows do not fit registers"


def candidates(sizes: Sizes, cores: int) -> list[Tiles]:
    # The sums; the shortcut's, or this residual and the next; and the rows that are multiplied.
    words = DEPTH + sizes.following_width + (DEPTH if sizes.shortcut else DEPTH / 2)
    words += sizes.depth * (1 + sizes.loads_ahead) / 4
    return [Tiles(DEPTH, consumers, cores) for consumers in resident_tiles.crews(words)]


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


def cycles(tiles: Tiles, sizes: Sizes, rates: ResidentRates = RESIDENT_RATES) -> float:
    """A model of a launch's time."""
    multiply = functools.partial(resident_tiles.multiply_cycles, rates=rates)
    output = rates.result + rates.summed + bool(sizes.shortcut) * rates.shortcut
    column = multiply(sizes.depth, DEPTH) + DEPTH * output
    column += bool(sizes.following) * multiply(DEPTH, sizes.following_width)
    work = sizes.columns * column + sizes.following_width * rates.result + sizes.depth * rates.byte
    waits = sizes.columns * (1 + bool(sizes.following)) * rates.product_wait
    waits += (not sizes.loads_ahead) * rates.item_wait
    row = sizes.channels + (sizes.shortcut or sizes.features) + sizes.features + sizes.following
    traffic = sizes.weight_bytes, sizes.rows * row
    return resident_tiles.cycles(tiles, sizes.items, work, waits, *traffic, rates)
