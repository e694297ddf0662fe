"""qmatmul and qconv beside XLA's dot and cuDNN's convolutions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import timing
from benchmarks.layers import Layer, int8_dot


def matmuls(on_gpu: bool) -> list[Layer]:
    if not on_gpu:
        return [Layer(1024, 1024, 1024), Layer(3136, 576, 64), Layer(1, 4096, 4096)]
    squares = [Layer(n, n, n) for n in (4096, 8192)]
    return [*squares, Layer(50176, 256, 1024), Layer(200704, 512, 128)]


def convolutions(on_gpu: bool) -> list[Layer]:
    batch = 256 if on_gpu else 4
    stages = [(56, 64), (28, 128), (14, 256), (7, 512)]
    return [
        *(Layer(batch, channels, channels, side, 3) for side, channels in stages),
        Layer(batch, 128, 128, 56, 3, 2),
        Layer(batch, 3, 64, 224, 7, 2),
        Layer(1, 64, 64, 56, 3),
        Layer(1, 512, 512, 7, 3),
    ]


def calls(layer: Layer, on_gpu: bool) -> dict[str, timing.Call]:
    """Ours, checked, and then the peers. Every parameter is an argument, so none is folded."""
    x, w, *terms = layer.draw()
    ours = jax.jit(layer.apply, static_argnames="backend")
    found: dict[str, timing.Call] = {"jaxblock": (ours, (x, jb.prepack(w), *terms))}
    found["unpacked"] = ours, (x, w, *terms)
    if on_gpu:
        by_xla = jax.jit(functools.partial(layer.apply, backend="xla"))
        found["our xla"] = by_xla, (x, jb.prepack(w, backend="xla"), *terms)
    first, *others = (function(*args) for function, args in found.values())
    layer.check(first, x, w, *terms)
    for other in others:
        np.testing.assert_array_equal(first, other)

    w_first = jnp.moveaxis(w, -1, 0)
    if layer.side is None:
        return found | {"bare dot": (jax.jit(int8_dot), (x, w_first))}
    real = jnp.bfloat16 if on_gpu else jnp.float32
    name = "cuDNN bf16" if on_gpu else "XLA f32"
    found[name] = jax.jit(layer.lax_conv), (x.astype(real), w_first.astype(real))

    def float_scaled(x: jax.Array, w: jax.Array) -> jax.Array:
        """The one int8 convolution that XLA hands to cuDNN. It is not exact."""
        acc = layer.lax_conv(x, w, preferred_element_type=jnp.int32).astype(jnp.float32)
        return jax.lax.clamp(-128.0, acc * 1e-4, 127.0).astype(jnp.int8)

    return found | ({"cuDNN int8": (jax.jit(float_scaled), (x, w_first))} if on_gpu else {})


def main() -> None:
    device = jax.devices()[0]
    on_gpu = device.platform == "gpu"
    print(
        "Times in µs; in brackets, each over jaxblock's, so above 1 means that jaxblock is faster."
    )
    for title, layers in (("M x N x K", matmuls(on_gpu)), ("convolution", convolutions(on_gpu))):
        for index, layer in enumerate(layers):
            seconds = timing.median_seconds(calls(layer, on_gpu))
            ours = seconds.pop("jaxblock")
            cells = {"jaxblock": f"{ours * 1e6:.1f}"}
            cells |= {name: f"{t * 1e6:.1f} ({t / ours:.2f})" for name, t in seconds.items()}
            if "H100" in device.device_kind:
                cells["of floor"] = (
                    f"{timing.floor_seconds(layer.ops, layer.moved_bytes) / ours:.0%}"
                )
            if index == 0:
                print(f"\n{title:34}" + "".join(f"{name:>17}" for name in cells))
            print(f"{layer!s:34}" + "".join(f"{cell:>17}" for cell in cells.values()), flush=True)
