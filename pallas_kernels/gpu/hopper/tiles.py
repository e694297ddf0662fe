"""The tiles of Hopper's implicit GEMM, and a model of what each costs."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from pallas_kernels.gpu.hopper import sliding_tiles
from pallas_kernels.gpu.hopper.rates import RATES, Rates
from pallas_kernels.gpu.tiles import ALIGNMENT, THREADS, Gemm, slowest

LEAST_N = 8  # The fewest columns of a wgmma.

_MAX_COPY_RANK = 5
SMEM_BYTES = 225 * 1024  # Of 227 KiB; Pallas keeps the rest for barriers.
_MAX_STAGES = 12
_MAX_BARRIERS = 32  # Of one kind, in Pallas.
_MAX_CLUSTER = 8
_CLUSTERED_SHARE = 0.85  # A cluster keeps to one group of multiprocessors, so some stay idle.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One consumer computes `box` output pixels by `n` features, `k` channels of one tap a step.

    Attributes:
        box: (batch, *spatial), all powers of two, of 64, 128 or 256 pixels.
        n: 32, 64, 128, 192 or 256.
        k: 32, 64 or 128.
        stages: How many steps' operands shared memory holds.
        consumers: The warpgroups that multiply: several, which one more feeds, or one that feeds
            itself.
        team: So many consumers work in step on neighbouring boxes and share the weights, which
            saves bandwidth. Teams take turns, so that one's output stage hides behind another's
            multiplies.
        resident: Whether a block keeps to one tile of features, and loads its weights only once.
        blocks: The most thread blocks to launch: one per multiprocessor. Each loops over tiles.
        x_bytes: 2 if the image is of int16, whose two bytes each have their own boxes and sums.
        backwards: Whether to start at the end, which is what L2 still holds of a large operand
            that the kernel before this one wrote forwards.
        splits: So many blocks share each tile's steps. Every block then has a single item.
        thins: Whether each consumer of the last, partial wave of items gets a block to itself. That
            wave then ends sooner.
    """

    box: tuple[int, ...]
    n: int
    k: int
    stages: int
    consumers: int
    team: int
    resident: bool
    blocks: int
    x_bytes: int = 1
    backwards: bool = False
    splits: int = 1
    thins: bool = False

    @property
    def rows(self) -> int:
        return math.prod(self.box)

    @property
    def settings(self) -> dict[str, int]:
        """Those from which the rest follow."""
        crew = {"consumers": self.consumers, "team": self.team, "resident": self.resident}
        spread = {"splits": self.splits, "thins": self.thins}
        return {"m": self.rows, "n": self.n, "k": self.k, **crew, **spread}

    @property
    def cluster(self) -> int:
        """The blocks that are launched together."""
        return min(self.splits, self.blocks)

    @property
    def teams(self) -> int:
        return self.consumers // self.team

    @property
    def boxes(self) -> int:
        """Those of the image in one stage."""
        return self.team * self.x_bytes

    @property
    def most_stages(self) -> int:
        return min(_MAX_STAGES, _MAX_BARRIERS // self.teams)

    @property
    def stage_bytes(self) -> int:
        return (self.boxes * self.rows + (0 if self.resident else self.n)) * self.k

    def for_one_turn(self, steps: int) -> "Tiles":
        """The same for blocks that have a single item, where a launch is mostly its overheads.

        Each stage has barriers to set up, and a power of two of them is quick to count through.
        """
        return dataclasses.replace(self, stages=min(self.stages, 8, 1 << (steps - 1).bit_length()))

    def store_columns(self, itemsize: int) -> int:
        """Results leave in chunks this wide, because a swizzled row has at most 128 bytes."""
        return math.gcd(self.n, 128 // itemsize)

    def holds_operands(self, itemsize: int) -> bool:
        """Whether registers have room for the four words of each feature, from tile to tile."""
        words = (self.rows * self.x_bytes + THREADS) * self.n
        fits = words <= most_accumulators(max(self.consumers, 2))
        return self.resident and fits and self.n == self.store_columns(itemsize)

    def store_buffers(self, itemsize: int, residual: bool) -> int:
        """A consumer fills a second buffer while the first is copied out."""
        return 2 if residual else min(2, self.n // self.store_columns(itemsize))

    def fixed_bytes(self, gemm: Gemm) -> int:
        """The shared memory that is no part of the stages."""
        chunk = self.rows * self.store_columns(gemm.itemsize) * gemm.itemsize
        weights = gemm.steps(self.k) * self.n * self.k if self.resident else 0
        weights += gemm.sums_patches * 2 * LEAST_N * 128
        results = self.consumers * self.store_buffers(gemm.itemsize, gemm.residual) * chunk
        return results + weights + self.exchanged_bytes

    @property
    def exchanged_bytes(self) -> int:
        """The sums that the last block of a split tile gets from the others."""
        return (self.splits - 1) * self.rows * self.n * 4


@dataclasses.dataclass(frozen=True)
class Card:
    """A Hopper with this many multiprocessors."""

    cores: int

    def takes(self, gemm: Gemm) -> bool:
        if gemm.unfolding:
            return sliding_tiles.takes(sliding_tiles.Sizes(gemm))
        # To the copy engine, each stride but the last is one more axis of the image.
        strided = sum(axis.stride > 1 for axis in gemm.geometry[:-1])
        return len(gemm.geometry) + 2 + strided <= _MAX_COPY_RANK

    def pads_image(self, gemm: Gemm) -> bool:
        return any([gemm.channels % ALIGNMENT, *(a.size % a.stride for a in gemm.geometry)])

    def costs(self, gemm: Gemm) -> dict[Any, float]:
        if gemm.unfolding:
            return sliding_tiles.costs(sliding_tiles.Sizes(gemm), self.cores)
        return {tiles: cycles(tiles, gemm) for tiles in candidates(gemm, self.cores)}


def most_accumulators(consumers: int) -> int:
    """Those of one consumer. The more there are, the fewer registers each has."""
    return THREADS * {2: 128, 3: 96, 4: 64}[consumers]


def box_counts(pixels: tuple[int, ...], box: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(pixels, box, strict=True))


def candidates(gemm: Gemm, cores: int) -> Iterator[Tiles]:
    """Every tile shape that fits registers, each with as many stages as fit shared memory."""
    shapes = itertools.product((128, 64, 256), (128, 64, 256, 32, 192), (128, 64, 32))
    crews = (2, 1), (2, 2), (3, 1), (3, 3)
    for (rows, n, k), (consumers, team), resident in itertools.product(
        shapes, crews, (False, True)
    ):
        columns = -(-gemm.features // n)
        # A residual tile is one copy, of rows of at most 128 bytes.
        if (
            rows * n * gemm.x_bytes > most_accumulators(consumers)
            or (gemm.residual and n > 128)
            or (resident and columns > cores)
        ):
            continue
        blocks = cores - cores % columns if resident else cores
        box = best_box(gemm.pixels, rows)
        whole = Tiles(box, n, k, 0, consumers, team, resident, blocks, gemm.x_bytes, gemm.narrows)
        for tiles in (whole, *_split(whole, gemm), *_thinned(whole, gemm)):
            fitting = (SMEM_BYTES - tiles.fixed_bytes(gemm)) // tiles.stage_bytes
            if (stages := min(fitting, tiles.most_stages)) >= 3:
                yield dataclasses.replace(tiles, stages=stages)


def _split(tiles: Tiles, gemm: Gemm) -> Iterator[Tiles]:
    """The same with its steps shared out evenly, among blocks that would be idle."""
    has_one_sum = not gemm.sums_patches and gemm.x_bytes == 1
    if has_one_sum and (tiles.consumers, tiles.team, tiles.resident) == (2, 1, False):
        most = min(_MAX_CLUSTER, int(_CLUSTERED_SHARE * tiles.blocks) // _items(tiles, gemm))
        for splits in range(2, most + 1):
            if gemm.steps(tiles.k) % splits == 0:
                yield dataclasses.replace(tiles, splits=splits)


def _thinned(tiles: Tiles, gemm: Gemm) -> Iterator[Tiles]:
    """The same with a thin last wave, if that leaves enough blocks idle.

    The pipeline gives a block's last item to all its consumers, so they must be one team.
    """
    if tiles.teams == 1 and tiles.team > 1 and not (tiles.resident or gemm.residual):
        waves, rest = divmod(_items(tiles, gemm), tiles.blocks)
        if waves and 0 < rest * tiles.team <= tiles.blocks:
            yield dataclasses.replace(tiles, thins=True)


def _items(tiles: Tiles, gemm: Gemm) -> int:
    """Before they are split or thinned."""
    groups = -(-math.prod(box_counts(gemm.pixels, tiles.box)) // tiles.team)
    return groups * -(-gemm.features // tiles.n)


@functools.cache
def best_box(pixels: tuple[int, ...], rows: int) -> tuple[int, ...]:
    """The box of `rows` pixels that overhangs least; then the one with the longest inner sides."""
    sides = [1 << bit for bit in range(rows.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=len(pixels)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (math.prod(box_counts(pixels, box)), box))


def cycles(tiles: Tiles, gemm: Gemm, rates: Rates = RATES) -> float:
    """A model of a launch's time, which is that of its busiest multiprocessor."""
    steps, main = gemm.steps(tiles.k) // tiles.splits, _steps_cycles(tiles, gemm, rates)
    output = (
        tiles.rows * tiles.x_bytes**2 / THREADS * (rates.result + gemm.residual * rates.residual)
    )
    held = tiles.holds_operands(gemm.itemsize) * (
        rates.held_in_sum if gemm.residual else rates.held
    )
    output = tiles.n * (output + rates.feature - held) + rates.tile
    columns = tiles.store_columns(gemm.itemsize)
    stores = tiles.team * tiles.rows * tiles.n / columns * (1 + gemm.residual) * rates.result_row
    stores *= 1 + rates.unaligned * bool(gemm.features * gemm.itemsize % 64)
    stores += (tiles.team > 1) * rates.stalled * output
    multiply = steps * _multiply_cycles(tiles, gemm)
    item = slowest(main + stores, _arithmetic_cycles(tiles, multiply, output, rates))

    waves: float = -(-_items(tiles, gemm) // tiles.blocks)
    if tiles.thins:
        alone = _steps_cycles(dataclasses.replace(tiles, team=1), gemm, rates)
        waves -= 1 - rates.thinned * alone / main
    moved = gemm.moved_bytes / 1024 * rates.memory
    start = rates.launch + tiles.resident * steps * tiles.n * tiles.k / 1024 * rates.preload
    start += (tiles.splits > 1) * rates.cluster + tiles.exchanged_bytes / 1024 * rates.exchanged
    # Device memory and the multiprocessors hold each other up more than other units do.
    return start + math.hypot(main + rates.last_output * output + (waves - 1) * item, moved)


def _steps_cycles(tiles: Tiles, gemm: Gemm, rates: Rates) -> float:
    """What an item's steps take, with no output stage beside them."""
    rows = tiles.boxes * tiles.rows
    # Each instruction reads 64 rows of the image and all of the weights from shared memory.
    shared = rows // 64 * (64 + _columns(tiles, gemm)) * tiles.k + tiles.stage_bytes
    # A short row takes the copy engine as long as one of 128 bytes.
    fetch = rows * rates.image_row + (not tiles.resident) * tiles.n * rates.weight_row
    fetch *= 1 + rates.straddling * bool(gemm.channels % min(tiles.k, 64))
    # Large weights strain L2.
    strain = min(gemm.steps(1) * gemm.features / 2**20 / rates.large, 1)
    step = max(
        rates.tensor * _multiply_cycles(tiles, gemm),
        shared / 1024 * rates.shared,
        fetch,
        tiles.stage_bytes / 1024 * (rates.fetched + strain * rates.large_weights),
        rates.copy * (tiles.boxes + (not tiles.resident)) + rates.step,
        rates.latency / (tiles.stages - 1),
    )
    # Copies that overhang their rows are slow.
    overhangs = bool(gemm.channels % tiles.k) and not tiles.resident
    slow = overhangs * rates.overhang * gemm.steps(gemm.channels) * tiles.n
    return (gemm.steps(tiles.k) * step + slow) / tiles.splits


def _columns(tiles: Tiles, gemm: Gemm) -> int:
    """Patch sums take an instruction of their own, whose time goes to reading the image again."""
    return tiles.n + 32 * gemm.sums_patches


def _multiply_cycles(tiles: Tiles, gemm: Gemm) -> float:
    """A step's rated time on the tensor cores."""
    return tiles.boxes * tiles.rows * _columns(tiles, gemm) * tiles.k / 4096


def _arithmetic_cycles(tiles: Tiles, multiply: float, output: float, rates: Rates) -> float:
    """What a multiprocessor's consumers spend on an item, given what overlaps."""
    if tiles.team > 1:
        shown = rates.two_in_step if tiles.team == 2 else rates.three_in_step
        return rates.tensor * multiply + shown * output
    shown = rates.output_of_two if tiles.consumers <= 2 else rates.output_of_three
    return rates.multiply_in_turns * multiply + shown * output
