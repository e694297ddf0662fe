"""im2col and col2im beside JAX's patch extraction and, where it is installed, PyTorch's unfold."""

import functools
import importlib.util
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import timing

# The image's shape, the filter's side and the stride. All are padded by half the filter.
CASES = [
    ((128, 56, 56, 64), 3, 1),
    ((256, 56, 56, 128), 3, 2),
    ((128, 224, 224, 3), 7, 2),
    ((8, 16, 56, 56, 32), 3, 1),
]


def last_patches(x: jax.Array, side: int, stride: int) -> np.ndarray:
    """The patches of the last image, by NumPy."""
    rank = x.ndim - 2
    padded = np.pad(np.asarray(x[-1]), [(side // 2,) * 2] * rank + [(0, 0)])
    taps = np.lib.stride_tricks.sliding_window_view(padded, (side,) * rank, tuple(range(rank)))
    taps = np.moveaxis(taps[(slice(None, None, stride),) * rank], rank, -1)
    return taps.reshape(*taps.shape[:rank], -1)


def unfold_seconds(x: jax.Array, side: int, stride: int) -> float:
    """PyTorch's time on the GPU, in its own NCHW layout."""
    import torch

    image = torch.from_dlpack(jnp.moveaxis(x, -1, 1))
    times = []
    for _ in range(10):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.nn.functional.unfold(image, side, padding=side // 2, stride=stride)
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def row(
    shape: tuple[int, ...], side: int, stride: int, dtype: Any, on_gpu: bool
) -> dict[str, float]:
    """Bytes a second, counting the image and the patches once each."""
    x = jax.random.bits(jax.random.key(0), shape, jnp.uint8).view(jnp.int8).astype(dtype)
    options: Any = {"kernel_shape": side, "strides": stride, "padding": side // 2}
    calls: dict[str, timing.Call] = {
        name: (jax.jit(functools.partial(jb.im2col, backend=backend, **options)), (x,))
        for name, backend in (("auto", "auto"), ("XLA slices", "xla"))
    }
    patches = calls["auto"][0](x)
    np.testing.assert_array_equal(patches[-1], last_patches(x, side, stride))
    np.testing.assert_(jnp.array_equal(patches, calls["XLA slices"][0](x)))

    rank = len(shape) - 2
    spatial = "DHW"[-rank:]
    by_convolution = functools.partial(
        jax.lax.conv_general_dilated_patches,
        filter_shape=(side,) * rank,
        window_strides=(stride,) * rank,
        padding=[(side // 2,) * 2] * rank,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
    )
    calls["JAX's patches"] = jax.jit(by_convolution), (x,)
    if dtype == jnp.float32:
        col2im = jax.jit(functools.partial(jb.col2im, input_shape=shape, **options))
        # These sums of small integers are exact, and a pixel comes back once per patch it is in.
        counts = col2im(jnp.ones_like(patches))
        np.testing.assert_(jnp.array_equal(col2im(patches), counts * x) & (counts.min() >= 1))
        calls["col2im"] = col2im, (patches,)
    seconds = timing.median_seconds(calls, rounds=2, repeats=4)
    if on_gpu and rank == 2 and dtype == jnp.float32 and importlib.util.find_spec("torch"):
        seconds["torch unfold"] = unfold_seconds(x, side, stride)
    return {name: (x.nbytes + patches.nbytes) / t for name, t in seconds.items()}


def main() -> None:
    on_gpu = jax.default_backend() == "gpu"
    unit, scale = ("TB/s", 1e12) if on_gpu else ("GB/s", 1e9)
    names = ("auto", "XLA slices", "JAX's patches", "torch unfold", "col2im")
    print(f"{unit:44}" + "".join(f"{name:>15}" for name in names))
    for (batch, *rest), side, stride in CASES:
        shape = (batch if on_gpu else max(1, batch // 64), *rest)
        for dtype in (jnp.int8, jnp.float32):
            rates = row(shape, side, stride, dtype, on_gpu)
            cells = (f"{rates[name] / scale:.2f}" if name in rates else "-" for name in names)
            label = f"{dtype.dtype} {shape}, {side}/{stride}"
            print(f"{label:44}" + "".join(f"{cell:>15}" for cell in cells), flush=True)

    image = jax.ShapeDtypeStruct((1, 64, 64, 8), jnp.float32)
    for backend in ("auto", "xla"):
        start = time.perf_counter()
        jax.jit(functools.partial(jb.im2col, kernel_shape=31, backend=backend)).lower(
            image
        ).compile()
        print(f"A 31x31 filter compiles in {time.perf_counter() - start:.2f} s with {backend}.")
