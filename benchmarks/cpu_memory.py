"""The peak memory of a convolution on each CPU backend, as its batch grows. Linux only.

python -m benchmarks.cpu_memory
"""

import ctypes
import dataclasses
import functools
import re
from pathlib import Path

import jax

import jaxblock as jb
from benchmarks.layers import Layer

LAYERS = Layer(1, 64, 64, 56, 3), Layer(1, 3, 64, 224, 7, 2)
BATCHES = 16, 160
_MMAP_THRESHOLD = -3


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def peak_bytes(layer: Layer, backend: str) -> tuple[int, int]:
    """The input plus the most that a call adds to the process, and the input plus the output."""
    x, w, bias, stage = layer.draw()
    arguments = x, jb.prepack(w, backend=backend), bias, stage
    compiled = jax.jit(functools.partial(layer.apply, backend=backend)).lower(*arguments).compile()
    layer.check(compiled(*arguments), x, w, bias, stage)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the earlier peak.
    before = resident_bytes("VmRSS")
    y = compiled(*arguments).block_until_ready()
    return x.nbytes + resident_bytes("VmHWM") - before, x.nbytes + y.nbytes


def main() -> None:
    """Prints a Markdown table."""
    # Freed memory goes back to the system at once, so that reusing it cannot hide a peak.
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)
    print("| Convolution | Backend | Input and output, MB | Peak, MB |\n" + "|---" * 4 + "|")
    for layer in (dataclasses.replace(each, batch=n) for each in LAYERS for n in BATCHES):
        for backend in ("native", "xla"):
            peak, ends = peak_bytes(layer, backend)
            print(f"| {layer} | {backend} | {ends / 1e6:.1f} | {peak / 1e6:.1f} |", flush=True)


if __name__ == "__main__":
    main()
