"""What the tiles of the sliding convolution and of the chain have in common."""

import dataclasses

from pallas_kernels.gpu.forms import SLIDING_DEPTH
from pallas_kernels.gpu.hopper.rates import RATES, ResidentRates
from pallas_kernels.gpu.tiles import THREADS, WARPS, slowest

ROWS, DEPTH = 64, SLIDING_DEPTH  # Of a tile, and of the part of it that is multiplied at once.
WARP_ROWS = ROWS // WARPS

# For each count of warpgroups, a thread's registers, less those for addresses and operands.
_REGISTERS = {2: 208, 3: 144, 4: 96}


@dataclasses.dataclass(frozen=True)
class Tiles:
    """Up to so many blocks, each of whose `consumers` warpgroups takes `n` features at a time."""

    n: int
    consumers: int
    blocks: int

    @property
    def settings(self) -> dict[str, int]:
        return {"m": ROWS, "n": self.n, "consumers": self.consumers}


def crews(words: float) -> list[int]:
    """The counts of warpgroups whose registers hold this many words for each row of a tile."""
    return [count for count, most in _REGISTERS.items() if words * ROWS / THREADS <= most]


def multiply_cycles(depth: int, n: int, rates: ResidentRates) -> float:
    return depth / 32 * (rates.multiply * n / 2 + rates.instruction)


def cycles(
    tiles: Tiles,
    items: int,
    work: float,
    waits: float,
    weight_bytes: int,
    moved_bytes: int,
    rates: ResidentRates,
) -> float:
    """A launch's, from an item's. Warpgroups hide each other's waits, but not each other's work."""
    items = -(-items // tiles.blocks)
    alone = -(-items // tiles.consumers) * (rates.alone * work + waits)
    busy = slowest(items * work, alone, moved_bytes / 1024 * RATES.memory)
    return rates.launch + weight_bytes / 1024 * rates.preload + busy
