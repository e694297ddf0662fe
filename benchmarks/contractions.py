"""qmatmul and qconv on a GPU, beside XLA's dot and cuDNN's convolutions."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import layers, timing, waves
from benchmarks.layers import Layer, int8_dot

MATMULS = [Layer(n, n, n) for n in (4096, 8192)] + [
    Layer(50176, 256, 1024),
    Layer(200704, 512, 128),
]
RESNET = layers.resnet50(256)
OTHERS = [
    *(Layer(256, n, n, side, 3, depthwise=True) for side, n in ((112, 32), (14, 512))),
    Layer(256, 240, 240, 28, 5, depthwise=True),
    *(
        layer
        for batch in (32, 1)
        for layer in (
            Layer(batch, 3, 64, 224, 7, 2),
            Layer(batch, 64, 64, 56, 3),
            Layer(batch, 256, 1024, 14),
            Layer(batch, 512, 512, 7, 3),
        )
    ),
]
TRANSFORMER_ROWS, TRANSFORMER_WIDTH = (1, 16, 2048), 8192
MATRICES = 4  # Together five times an H100's L2 cache, so that no call finds its weights there.


def layer_calls(layer: Layer) -> dict[str, timing.Call]:
    """Ours, checked, and then the peers."""
    x, w, bias, stage = layer.draw()
    packed = jb.prepack(w, groups=layer.groups)
    constants = jax.device_get((packed.sums, bias, stage))

    def in_a_model(x: jax.Array, blocks: jb.BlockedArray) -> jax.Array:
        return layer.apply(x, jb.PackedWeights(blocks, constants[0], w.dtype), *constants[1:])

    by_mma = jax.jit(jb.use_backend("mosaic_mma")(in_a_model))
    by_xla = jax.jit(functools.partial(layer.apply, backend="xla"))
    found: dict[str, timing.Call] = {
        "jaxblock": (jax.jit(in_a_model), (x, packed.blocks)),
        "traced": (jax.jit(layer.apply), (x, packed, bias, stage)),
        "mosaic_mma": (by_mma, (x, packed.blocks)),
        "our xla": (by_xla, (x, jb.prepack(w, groups=layer.groups, backend="xla"), bias, stage)),
    }
    first, *others = (function(*args) for function, args in found.values())
    layer.check(first, x, w, bias, stage)
    if not all(jnp.array_equal(first, other) for other in others):
        raise AssertionError("the backends differ")

    w_first = jnp.moveaxis(w, -1, 0)
    if layer.side is None:
        return found | {"bare dot": (jax.jit(int8_dot), (x, w_first))}

    def float_scaled(x: jax.Array, w: jax.Array) -> jax.Array:
        """The one int8 convolution that XLA hands to cuDNN. It is not exact."""
        acc = layer.lax_conv(x, w, preferred_element_type=jnp.int32).astype(jnp.float32)
        return jax.lax.clamp(-128.0, acc * 1e-4, 127.0).astype(jnp.int8)

    if not layer.depthwise:
        found["cuDNN int8"] = jax.jit(float_scaled), (x, w_first)
    reals = x.astype(jnp.bfloat16), w_first.astype(jnp.bfloat16)
    return found | {"cuDNN bf16": (jax.jit(layer.lax_conv), reals)}


def transformer_calls(rows: int) -> dict[str, timing.Call]:
    """int8 in and bfloat16 out, with scales by row and by column, on `MATRICES` weights."""
    x, w = (layers.random_bytes((n, TRANSFORMER_WIDTH)) for n in (rows, TRANSFORMER_WIDTH))
    every = [jnp.roll(w, i, 0) for i in range(MATRICES)]
    rng = np.random.default_rng(0)
    scales = [rng.uniform(0.5, 1, n).astype(np.float32) for n in (TRANSFORMER_WIDTH, rows)]

    def ours(backend: str) -> timing.Call:
        def apply(x: jax.Array, every: Any, scales: Any) -> list[jax.Array]:
            stage = jb.Dequantize(*scales, dtype=jnp.bfloat16)
            return [jb.qmatmul(x, w, output=stage, backend=backend) for w in every]

        args = x, [jb.prepack(w, backend=backend) for w in every], jax.device_put(scales)
        acc = layers.numpy_sums(np.asarray(x[-16:]), np.asarray(w), 0, 1).astype(np.float32)
        expected = (acc * (scales[1][-16:, None] * scales[0])).astype(jnp.bfloat16)
        np.testing.assert_array_equal(jax.jit(apply)(*args)[0][-16:], expected)
        return jax.jit(apply), args

    def peer(product: Callable[..., jax.Array], dtype: Any) -> timing.Call:
        args = x.astype(dtype), [w.T.astype(dtype) for w in every]
        return jax.jit(lambda x, every: [product(x, w) for w in every]), args

    return {
        "jaxblock": ours("auto"),
        "our xla": ours("xla"),
        "bare dot": peer(int8_dot, jnp.int8),
        "bf16 dot": peer(lambda x, w: x @ w.T, jnp.bfloat16),
    }


def prepare(job: Layer | int) -> Callable[[], dict[str, float]]:
    calls = layer_calls(job) if isinstance(job, Layer) else transformer_calls(job)
    jax.block_until_ready([function(*args) for function, args in calls.values()])
    return functools.partial(timing.median_seconds, calls)


def main() -> None:
    if jax.default_backend() != "gpu":
        print("These need a GPU.")
        return
    print("µs of kernel time. 'traced' has the bias and the stage as arguments, not as constants.")
    ratios, by_mma = [], []
    jobs: list[Layer | int] = [*MATMULS, *TRANSFORMER_ROWS, *RESNET, *OTHERS]
    for job, seconds in waves.measure(prepare, jobs):
        if isinstance(job, Layer):
            layer = job
        else:
            layer = Layer(job, TRANSFORMER_WIDTH, TRANSFORMER_WIDTH)
            seconds = {name: time / MATRICES for name, time in seconds.items()}
        ours = seconds["jaxblock"]
        cells = [f"{name} {time * 1e6:.1f}" for name, time in seconds.items()]
        cells += [
            f"{layer.moved_bytes / ours / 1e12:.2f} TB/s",
            f"{timing.floor_seconds(layer.ops, layer.moved_bytes) / ours:.0%} of an H100's floor",
        ]
        print(f"{layer}{'' if layer is job else ' to bfloat16'}: {', '.join(cells)}", flush=True)
        if job in RESNET:
            ratios.append(seconds["cuDNN int8"] / ours)
            by_mma.append(seconds["cuDNN bf16"] / seconds["mosaic_mma"])
    print(
        f"ResNet-50's convolutions are {statistics.geometric_mean(ratios):.2f} times as fast as "
        f"cuDNN's int8 in the geometric mean, and at the least {min(ratios):.2f} times.\n"
        f"On mosaic_mma they are {statistics.geometric_mean(by_mma):.2f} times as fast as its bf16."
    )
