"""Twenty large matmuls that the tiles' cost model is not fitted to, beside XLA's bare int8 dot."""

import functools
import statistics
from collections.abc import Callable

import jax

import jaxblock as jb
from benchmarks import layers, timing, waves
from benchmarks.layers import Layer
from benchmarks.tiles import cases

COUNT, SEED = 20, 1


def prepare(layer: Layer) -> Callable[[], dict[str, float]]:
    x, (w, bias, stage) = layers.random_bytes(layer.x_shape), layer.parameters()
    packed = jb.prepack(w)
    sums = jax.device_get(packed.sums)

    @jax.jit
    def ours(x: jax.Array, blocks: jb.BlockedArray) -> jax.Array:
        return layer.apply(x, jb.PackedWeights(blocks, sums, w.dtype), bias, stage)

    layer.check(ours(x, packed.blocks), x, w, bias, stage)
    # While other processes use the card, XLA's autotuner can take a slow kernel over cuBLAS's.
    by_cublas = jax.jit(layers.int8_dot, compiler_options={"xla_gpu_enable_triton_gemm": False})
    operands = x, jax.device_put(w.T.copy())
    calls: dict[str, timing.Call] = {
        "jaxblock": (ours, (x, packed.blocks)),
        "dot": (jax.jit(layers.int8_dot), operands),
        "cuBLAS": (by_cublas, operands),
    }
    jax.block_until_ready([function(*args) for function, args in calls.values()])
    return functools.partial(timing.median_seconds, calls)


def main() -> None:
    if jax.default_backend() != "gpu":
        print("These need a GPU.")
        return
    ratios = []
    for layer, seconds in waves.measure(prepare, cases.large_matmuls(COUNT, SEED)):
        ratios.append(min(seconds["dot"], seconds["cuBLAS"]) / seconds["jaxblock"])
        cells = ", ".join(f"{name} {time * 1e6:.1f} µs" for name, time in seconds.items())
        print(f"{layer}: {cells}; {ratios[-1]:.2f} times as fast as the faster", flush=True)
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
