"""Whole networks on a GPU, by the wall clock: ResNet-50 beside XLA's bfloat16, and MobileNet v2.

MobileNet v2 is tf2_mobilenet_v2_1.0_224_ptq.tflite, with its .npz, in the folder JAXBLOCK_MODELS.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import layers, waves
from examples import resnet

BATCHES = (256, 32, 1)
MOBILENET = "tf2_mobilenet_v2_1.0_224_ptq"

# A function whose result has been checked, its arguments, and the seconds of its first call.
Network = tuple[Callable[..., Any], tuple[Any, ...], float]


def random_resnet50() -> dict[str, np.ndarray]:
    """A state with timm's names, whose activations keep their size through the layers."""
    rng = np.random.default_rng(0)
    state = {"fc.weight": rng.normal(0, 0.02, (1000, 2048)), "fc.bias": np.zeros(1000)}

    def conv(name: str, norm: str, inputs: int, outputs: int, side: int, gain: float) -> None:
        w = rng.standard_normal((outputs, inputs, side, side), np.float32)
        state[f"{name}.weight"] = w * gain / np.sqrt(inputs * side**2)
        for field, middle in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
            state[f"{norm}.{field}"] = rng.uniform(middle - 0.2, middle + 0.2, outputs)

    conv("conv1", "bn1", 3, 64, 7, 1.4)
    channels = 64
    for stage, (width, count) in enumerate(((64, 3), (128, 4), (256, 6), (512, 3)), 1):
        for name in (f"layer{stage}.{i}" for i in range(count)):
            if channels != 4 * width:
                conv(f"{name}.downsample.0", f"{name}.downsample.1", channels, 4 * width, 1, 1)
            conv(f"{name}.conv1", f"{name}.bn1", channels, width, 1, 1.4)
            conv(f"{name}.conv2", f"{name}.bn2", width, width, 3, 1.4)
            conv(f"{name}.conv3", f"{name}.bn3", width, channels := 4 * width, 1, 0.4)
    return {name: value.astype(np.float32) for name, value in state.items()}


def numpy_features(steps: Any, quantization: Any, parameters: Any, image: np.ndarray) -> np.ndarray:
    """The int8 features that the classifier reads, without jaxblock's arithmetic."""
    values = {"image": image.astype(np.int64)}
    for step in steps[:-1]:
        terms = [values[name] - quantization[name][1] for name in step.inputs]
        scales = np.array([quantization[name][0] for name in step.inputs], np.float32)
        y_scale, y_zero = quantization[step.name]
        if step.op == "conv":
            w, bias, stage = parameters[step.name]
            y = layers.numpy_stage(layers.numpy_sums(terms[0], w, 0, step.stride) + bias, stage)
        elif step.op == "add":
            ratios = scales / np.float32(y_scale)
            shift = 21 - int(np.frexp(ratios.max())[1])
            total = sum(x * round(float(r) * 2**shift) for x, r in zip(terms, ratios, strict=True))
            y = np.clip(((total + 2 ** (shift - 1)) >> shift) + y_zero, y_zero, 127)
        elif step.op == "max_pool":
            y = layers.numpy_windows(values[step.inputs[0]], 3, 2, -128).max((3, 4))
        else:
            stage = jb.output_stage(scales[0], 1 / 49, y_scale, y_zero)
            y = layers.numpy_stage(terms[0].sum((1, 2)), stage)
        values[step.name] = y
    return y


def quantized_resnet50() -> tuple[Any, ...]:
    steps, weights = resnet.read_network(random_resnet50())
    images = np.random.default_rng(1).normal(0.3, 1, (1, 224, 224, 3)).astype(np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        quantization = resnet.calibrate(steps, weights, images)
        return steps, weights, quantization, resnet.quantize_weights(steps, weights, quantization)


def resnet50(batch: int, traced: bool = False) -> Network:
    """`traced` makes the parameters arguments of the jitted function."""
    steps, _, quantization, quantized = quantized_resnet50()
    arguments: tuple[Any, ...] = (layers.random_bytes((batch, 224, 224, 3)),)
    network = resnet.int8_network(steps, quantization, quantized)
    if traced:
        network = jax.jit(functools.partial(resnet.run_int8, steps, quantization))
        arguments = resnet.prepacked(quantized), *arguments
    (features, _), first = _first_call(network, *arguments)
    expected = numpy_features(steps, quantization, quantized, np.asarray(arguments[-1][-1:]))
    np.testing.assert_array_equal(features[-1:], expected)
    return network, arguments, first


def resnet50_in_bfloat16(batch: int) -> Network:
    steps, weights, *_ = quantized_resnet50()
    # Filters are stored as cuDNN reads them, so that no call has to transpose them.
    stored = {name: (np.moveaxis(w, -1, 0), bias) for name, (w, bias) in weights.items()}

    @jax.jit
    def network(stored: Any, images: jax.Array) -> jax.Array:
        weights: Any = {name: (jnp.moveaxis(w, 0, -1), bias) for name, (w, bias) in stored.items()}
        return resnet.run_float(steps, weights, images)["fc"]

    arguments = stored, np.asarray(layers.random_bytes((batch, 224, 224, 3))) / np.float32(64)
    arguments = jax.device_put(jax.tree.map(lambda x: x.astype(jnp.bfloat16), arguments))
    return network, arguments, _first_call(network, *arguments)[1]


def mobilenet(batch: int) -> Network:
    folder = Path(os.environ["JAXBLOCK_MODELS"])
    model = jb.tflite.load(folder / f"{MOBILENET}.tflite")
    with np.load(folder / f"{MOBILENET}.npz") as known:
        x, y = (np.resize(a, (batch, *a.shape[1:])) for a in (known["input"], known["output_ref"]))
    network, arguments = jax.jit(model), (jnp.asarray(x),)
    result, first = _first_call(network, *arguments)
    np.testing.assert_array_equal(result, y)
    return network, arguments, first


def images_per_second(network: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    """The median of five runs of 40 calls, which are queued without waiting."""
    rates = []
    for _ in range(5):
        jax.block_until_ready(network(*arguments))
        start = time.perf_counter()
        jax.block_until_ready([network(*arguments) for _ in range(40)])
        rates.append(40 * len(arguments[-1]) / (time.perf_counter() - start))
    return float(np.median(rates))


def _first_call(network: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    jax.block_until_ready(arguments)
    start = time.perf_counter()
    return jax.block_until_ready(network(*arguments)), time.perf_counter() - start


NETWORKS: dict[str, Callable[[int], Network]] = {
    "ResNet-50": resnet50,
    "ResNet-50, traced parameters": functools.partial(resnet50, traced=True),
    "ResNet-50, XLA bfloat16": resnet50_in_bfloat16,
    "MobileNet v2": mobilenet,
}


def prepare(job: tuple[str, int]) -> Callable[[], tuple[float, float]]:
    network, arguments, first = NETWORKS[job[0]](job[1])
    return lambda: (images_per_second(network, arguments), first)


def main() -> None:
    if jax.default_backend() != "gpu":
        print("These need a GPU.")
        return
    names = [name for name in NETWORKS if "Mobile" not in name or "JAXBLOCK_MODELS" in os.environ]
    jobs = [(name, n) for name in names for n in (BATCHES[:1] if "traced" in name else BATCHES)]
    for (name, batch), (rate, first) in waves.measure(prepare, jobs):
        print(f"{name}, batch {batch}: {rate:,.0f} images/s; first call {first:.0f} s", flush=True)
