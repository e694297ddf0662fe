"""The tiles of the mma.sync implicit GEMM, and a model of what each costs."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_kernels.geometry import reads_padding
from pallas_kernels.gpu.tiles import ALIGNMENT, BYTES_PER_CYCLE, QUAD, THREADS, WARPS, Gemm, slowest

# (m, n, warps_across). A warp's share of the columns is 16, 32 or 64.
_SHAPES = (
    (128, 128, 2),
    (256, 64, 1),
    (128, 64, 1),
    (64, 128, 2),
    (64, 128, 4),
    (64, 64, 1),
    (128, 32, 1),
    (64, 32, 1),
    (32, 32, 2),
    (16, 64, 4),
)
_BLOCK_OVERHEAD = 2048  # Shared memory: the driver's 1 KiB, a table, and alignment.
_LATENCY = 1000  # Cycles from starting a copy to reading its bytes.


@dataclasses.dataclass(frozen=True)
class Tiles:
    """A warpgroup of four warps computes `m` pixels by `n` features, `k` products of each a step.

    Attributes:
        m: A multiple of 16 for each warp.
        n: 16, 32 or 64 for each warp.
        k: 32, 64 or 128. A step runs on from one tap's channels into the next tap's.
        stages: How many steps' operands shared memory holds: two or more, or all of them.
        warps_across: How many warps share out the features. The rest share out the pixels.
        warpgroups: How many a block has, each with its own tiles and stages. They divide the
            registers between them, which is the only limit on those that the assembler heeds.
        blocks: The most thread blocks to launch: one per multiprocessor. Each loops over tiles.
    """

    m: int
    n: int
    k: int
    stages: int
    warps_across: int
    warpgroups: int
    blocks: int

    @property
    def settings(self) -> dict[str, int]:
        """Those from which the rest follow."""
        return {name: getattr(self, name) for name in ("m", "n", "k", "stages", "warps_across")}

    @property
    def warp_m(self) -> int:
        return self.m * self.warps_across // WARPS

    @property
    def warp_n(self) -> int:
        return self.n // self.warps_across

    @property
    def rows(self) -> int:
        """The pixels of which a thread holds results."""
        return self.warp_m // 8

    @property
    def quads(self) -> int:
        """Of each it holds this many quads of neighbouring features."""
        return self.warp_n // (4 * QUAD)

    @property
    def chunks(self) -> int:
        """The 16-byte copies that make up a row of a stage."""
        return self.k // ALIGNMENT

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * self.k

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes


@dataclasses.dataclass(frozen=True)
class Card:
    """A GPU with this many multiprocessors, each with this much shared memory."""

    cores: int
    shared_bytes: int

    def takes(self, gemm: Gemm) -> bool:
        # The kernel counts 16-byte chunks in 31 bits.
        channels = -(-gemm.channels // ALIGNMENT)
        pixels = gemm.batch * math.prod(axis.padded for axis in gemm.geometry)
        chunks = max(pixels * channels, gemm.features * gemm.steps(ALIGNMENT))
        return chunks < 2**31 and gemm.x_bytes == 1 and not gemm.unfolding

    def pads_image(self, gemm: Gemm) -> bool:
        return gemm.channels % ALIGNMENT > 0

    def costs(self, gemm: Gemm) -> dict[Tiles, float]:
        return {tiles: cycles(tiles, gemm) for tiles in candidates(gemm, self)}


def steps(gemm: Gemm, k: int) -> int:
    return -(-gemm.steps(ALIGNMENT) * ALIGNMENT // k)


def candidates(gemm: Gemm, card: Card) -> Iterator[Tiles]:
    """The tiles that fit registers and shared memory, and give each thread whole copies."""
    for (m, n, across), k, stages in itertools.product(_SHAPES, (128, 64, 32), (2, 3, 4, 6)):
        tiles = Tiles(m, n, k, min(stages, steps(gemm, k)), across, 1, card.cores)
        fitting = (card.shared_bytes - _BLOCK_OVERHEAD) // tiles.ring_bytes
        warpgroups = min(_most_warpgroups(tiles, gemm), fitting, _each(tiles, gemm))
        if warpgroups and min(m, n) * tiles.chunks >= THREADS:
            yield dataclasses.replace(tiles, warpgroups=warpgroups)


def cycles(tiles: Tiles, gemm: Gemm) -> float:
    """A model of the busiest multiprocessor's time, good only for ranking.

    It counts instructions and bytes at an H100's rates, and is not fitted to timings.
    """
    count, area = steps(gemm, tiles.k), tiles.m * tiles.n
    multiply = (area + 8 * tiles.m * gemm.sums_patches) * tiles.k / 2400
    # Each warp reads its own rows of both operands, which the copies have written once.
    shared_memory = (WARPS * (tiles.warp_m + tiles.warp_n) * tiles.k + tiles.stage_bytes) / 128
    step = slowest(multiply, shared_memory, tiles.stage_bytes / 36) + 20
    # Integer instructions take two cycles, and the four warps issue theirs side by side.
    addresses = (12 + 14 * len(gemm.geometry)) * tiles.m * tiles.chunks / THREADS + 150
    output = area / THREADS * (6 + 6 * gemm.residual) * 2
    stores = area * gemm.itemsize * (1 + gemm.residual) / min(32, 0.75 * tiles.warp_n)
    busy = slowest(count * step + stores, addresses + output)

    # Alone, a warpgroup mostly waits. Only the others on its multiprocessor fill those gaps.
    waits = _LATENCY / (tiles.stages - 1) if tiles.stages < count else 0
    alone = addresses + 1.5 * _LATENCY + count * slowest(step + 100, waits) + output
    each = _each(tiles, gemm)
    turns = -(-each // tiles.warpgroups)
    return slowest(each * busy, turns * alone, gemm.moved_bytes / BYTES_PER_CYCLE)


def _each(tiles: Tiles, gemm: Gemm) -> int:
    """The tiles of the busiest multiprocessor."""
    count = -(-math.prod(gemm.pixels) // tiles.m) * -(-gemm.features // tiles.n)
    return -(-count // tiles.blocks)


def _most_warpgroups(tiles: Tiles, gemm: Gemm) -> int:
    """How many leave a thread enough registers: 255 with two, 168 with three, 128 with four."""
    results = tiles.m * tiles.n // THREADS
    if gemm.long_stage:
        return 2 if results <= (32 if gemm.residual or tiles.quads > 2 else 64) else 0
    # During the multiplies, registers also hold a residual, patch sums, and each row's position.
    if results > 64:
        has_many_positions = tiles.m * tiles.chunks > 4 * THREADS and reads_padding(gemm.geometry)
        return 0 if gemm.residual or gemm.sums_patches or has_many_positions else 2
    return 4 if results <= 32 else 2 if gemm.residual and tiles.quads > 2 else 3
