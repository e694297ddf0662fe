"""python -m benchmarks.sweep_tiles OUT.jsonl: times the Hopper kernel's tiles, to fit their model.

It prints how far `choose_tiles` is from the best on each layer. Processes compile side by side and
take turns on the card.
"""

import dataclasses
import functools
import json
import multiprocessing
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax

import jaxblock as jb
from benchmarks import contractions, timing
from benchmarks.layers import Layer
from pallas_kernels.gpu import tiles as tiling

LAYERS = [
    *contractions.matmuls(on_gpu=True),
    *contractions.convolutions(on_gpu=True),
    Layer(802816, 64, 256),
    Layer(802816, 256, 64),
    Layer(12544, 2048, 512),
    Layer(802816, 144, 32),
    Layer(1024, 1024, 1024),
    Layer(16, 8192, 8192),
    Layer(32, 256, 256, 14, 3),
]
CONTENDERS = 12  # For each layer, this many of the model's favourites.

_card: Any = None


def contenders(layer: Layer) -> Iterator[tiling.Tiles]:
    """The model's best tiles first."""
    shapes = [jax.ShapeDtypeStruct(shape, "int8") for shape in (layer.x_shape, layer.w_shape)]
    with mock.patch.object(tiling, "choose_tiles", wraps=tiling.choose_tiles) as choose:
        jb.explain(layer.apply, *shapes, None, jb.FixedPoint(1, 2))
    yield from tiling.ranked(*choose.call_args.args)[:CONTENDERS]


@functools.lru_cache(1)
def _arguments(layer: Layer) -> Any:
    x, w, *terms = layer.draw()
    with _card:
        return jax.block_until_ready((x, w, jb.prepack(w), *terms))


def _measure(job: tuple[Layer, tiling.Tiles]) -> float:
    layer, tiles = job
    x, w, packed, bias, stage = _arguments(layer)
    with mock.patch.object(tiling, "choose_tiles", return_value=tiles):
        # With constants for parameters, the kernel is all that runs.
        constants = jax.device_get((packed.sums, bias, stage))

        def function(x: jax.Array, blocks: jb.BlockedArray) -> jax.Array:
            return layer.apply(x, jb.PackedWeights(blocks, constants[0], w.dtype), *constants[1:])

        compiled = jax.jit(function).lower(x, packed.blocks).compile()
    with _card:
        y = jax.block_until_ready(compiled(x, packed.blocks))
        seconds = timing.median_seconds({"": (compiled, (x, packed.blocks))}, rounds=1)[""]
        last = jax.device_get((y[-layer.checked :], x[-layer.checked :]))
    layer.check(*last, w, bias, stage)
    return seconds


def _start(card: Any) -> None:
    global _card
    _card = card


def main(path: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs = [(layer, tiles) for layer in LAYERS for tiles in contenders(layer)]
    context = multiprocessing.get_context("spawn")
    times: dict[Layer, list[float]] = {}
    with context.Pool(None, _start, (context.Lock(),)) as pool, open(path, "w") as out:
        for (layer, tiles), seconds in zip(jobs, pool.imap(_measure, jobs, 4), strict=True):
            row = [dataclasses.asdict(layer), dataclasses.asdict(tiles), seconds]
            print(json.dumps(row), file=out, flush=True)
            times.setdefault(layer, []).append(seconds * 1e6)
    for layer, found in times.items():
        print(f"{layer!s:36} chosen {found[0]:7.1f} µs, best {min(found):7.1f} µs")


if __name__ == "__main__":
    main(sys.argv[1])
