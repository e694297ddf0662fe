"""Quantizes a pretrained ResNet to int8 and classifies photographs with it.

    pip install ".[examples]"
    python examples/resnet.py [--model timm/resnet50.a1_in1k] [PHOTO ...]

With no photographs it uses scikit-image's cat, coffee and rocket.
"""

import dataclasses
import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import skimage.data
from absl import app, flags, logging
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import jaxblock as jb

MODEL = flags.DEFINE_string(
    "model",
    "timm/resnet18.a1_in1k",
    "A timm ResNet: its name on Hugging Face, or a .safetensors file.",
)
LABELS = flags.DEFINE_string(
    "labels",
    None,
    "A config.json with id2label. By default a named model gets ImageNet's; a file, numbers.",
)
BATCH = flags.DEFINE_integer("batch", None, "Images a call when timing: 256 on a GPU, else 8.", 1)
EXPLAIN = flags.DEFINE_bool("explain", False, "Print the backend that each layer takes.")

SIDE, CROP = 224, 0.95
MEAN, STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation of the network: "conv", "add", "max_pool", "mean" or "dense"."""

    name: str
    op: str
    inputs: tuple[str, ...]
    stride: int = 1
    relu: bool = False


Weights = dict[str, tuple[np.ndarray, np.ndarray]]  # A step's filter, as HWIO, and its bias.
Quantization = dict[str, tuple[float, int]]  # The scale and zero point of a step's result.


def read_network(state: dict[str, np.ndarray]) -> tuple[list[Step], Weights]:
    """The steps of a ResNet v1.5 with timm's or torchvision's names, with batch norm folded in."""
    if not {"conv1.weight", "layer1.0.conv1.weight", "fc.weight"} <= state.keys():
        raise app.UsageError("--model is not a ResNet: it lacks conv1, layer1 or fc")
    steps: list[Step] = []
    weights = {"fc": (state["fc.weight"].T, state["fc.bias"])}

    def add(name: str, op: str, *inputs: str, stride: int = 1, relu: bool = False) -> str:
        steps.append(Step(name, op, inputs, stride, relu))
        return name

    def conv(name: str, norm: str, x: str, stride: int, relu: bool) -> str:
        gain = state[f"{norm}.weight"] / np.sqrt(state[f"{norm}.running_var"] + 1e-5)
        bias = state[f"{norm}.bias"] - state[f"{norm}.running_mean"] * gain
        weights[name] = state[f"{name}.weight"].transpose(2, 3, 1, 0) * gain, bias
        return add(name, "conv", x, stride=stride, relu=relu)

    x = add("pool", "max_pool", conv("conv1", "bn1", "image", 2, True))
    blocks = {key.removesuffix(".conv1.weight") for key in state if key.endswith(".conv1.weight")}
    for block in sorted(blocks, key=lambda name: [int(n) for n in name[len("layer") :].split(".")]):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        shortcut = x
        if f"{block}.downsample.0.weight" in state:
            shortcut = conv(f"{block}.downsample.0", f"{block}.downsample.1", x, stride, False)
        depth = 3 if f"{block}.conv3.weight" in state else 2
        for i in range(1, depth + 1):
            x = conv(
                f"{block}.conv{i}", f"{block}.bn{i}", x, stride if i == depth - 1 else 1, i < depth
            )
        x = add(block, "add", x, shortcut, relu=True)
    add("fc", "dense", add("features", "mean", x))
    return steps, weights


def run_float(steps: list[Step], weights: Weights, image: Any) -> dict[str, jax.Array]:
    """Every step's result in float32."""
    values = {"image": image}
    for step in steps:
        x, *rest = (values[name] for name in step.inputs)
        if step.op == "conv":
            w, bias = weights[step.name]
            edges, axes = [(len(w) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
            x = jax.lax.conv_general_dilated(
                x, jnp.asarray(w), (step.stride,) * 2, edges, dimension_numbers=axes
            )
            x += bias[None, None, None]
        elif step.op == "add":
            x += rest[0]
        elif step.op == "max_pool":
            edges = [(0, 0), (1, 1), (1, 1), (0, 0)]
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
        elif step.op == "mean":
            x = x.mean((1, 2))
        else:
            x = x @ weights[step.name][0] + weights[step.name][1][None]
        values[step.name] = jax.nn.relu(x) if step.relu else x
    return values


def calibrate(steps: list[Step], weights: Weights, images: np.ndarray) -> Quantization:
    """Spreads the range that each step reaches on these images over int8."""

    @jax.jit
    def ranges(weights: Weights, images: jax.Array) -> dict[str, tuple[jax.Array, jax.Array]]:
        return {name: (x.min(), x.max()) for name, x in run_float(steps, weights, images).items()}

    chosen = {name: jb.choose_quantization(*ends) for name, ends in ranges(weights, images).items()}
    chosen["pool"] = chosen["conv1"]  # Pooling picks among its input's integers.
    return {name: (float(scale), int(zero_point)) for name, (scale, zero_point) in chosen.items()}


def quantize_weights(steps: list[Step], weights: Weights, quantization: Quantization) -> Any:
    """For each step with weights: those as int8, an int32 bias, and an output stage."""
    parameters = {}
    for step in steps:
        if step.name not in weights:
            continue
        w, bias = weights[step.name]
        x_scale, columns = quantization[step.inputs[0]][0], w.reshape(-1, w.shape[-1])
        # Batch norm leaves some channels next to no weights; their bias must still fit int32.
        reach = np.maximum(np.abs(columns).max(0), np.abs(bias) * 127 / x_scale / 2**30)
        w_scale, _ = jb.choose_quantization(-reach, reach, symmetric=True)
        stage: jb.OutputStage = jb.Dequantize(w_scale, x_scale)
        if step.op == "conv":
            activation = "relu" if step.relu else None
            stage = jb.output_stage(
                x_scale, w_scale, *quantization[step.name], activation=activation
            )
        parameters[step.name] = (
            jb.quantize(w, w_scale),
            jb.quantize(bias, x_scale * w_scale, dtype=jnp.int32),
            stage,
        )
    return jax.device_get(parameters)


@jax.jit
def prepacked(parameters: Any) -> Any:
    """The parameters on the device, with the weights as its backend likes them."""
    return {name: (jb.prepack(w), *rest) for name, (w, *rest) in parameters.items()}


def run_int8(
    steps: list[Step], quantization: Quantization, parameters: Any, image: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The int8 features and the logits of float or int8 images."""
    by_name = {step.name: step for step in steps}
    # The last convolution of a block runs together with the block's sum.
    fused = {step.inputs[0] for step in steps if step.op == "add"}
    is_float = image.dtype != jnp.int8
    values = {"image": jb.quantize(image, *quantization["image"]) if is_float else image}

    def conv(step: Step, residual: jb.Residual | None = None) -> jax.Array:
        w, bias, stage = parameters[step.name]
        return jb.qconv(
            values[step.inputs[0]],
            w,
            strides=step.stride,
            padding=w.shape[0] // 2,
            x_zero_point=quantization[step.inputs[0]][1],
            bias=bias,
            output=stage,
            residual=residual,
        )

    for step in (step for step in steps if step.name not in fused):
        source = step.inputs[0]
        (x_scale, x_zero), (y_scale, y_zero) = quantization[source], quantization[step.name]
        if step.op == "conv":
            y = conv(step)
        elif step.op == "add":
            other_scale, other_zero = quantization[step.inputs[1]]
            shortcut = jb.Residual(
                values[step.inputs[1]],
                a_scale=x_scale,
                b_scale=other_scale,
                y_scale=y_scale,
                a_zero_point=x_zero,
                b_zero_point=other_zero,
                y_zero_point=y_zero,
                activation="relu",
                rounding="single",
            )
            y = conv(by_name[source], shortcut)
        elif step.op == "max_pool":
            y = jb.qmax_pool(values[source], 3, strides=2, padding=1)
        elif step.op == "mean":
            x = values[source]
            stage = jb.output_stage(x_scale, 1 / (x.shape[1] * x.shape[2]), y_scale, y_zero)
            y = stage((x.astype(jnp.int32) - x_zero).sum((1, 2), dtype=jnp.int32))
        else:
            w, bias, stage = parameters[step.name]
            y = jb.qmatmul(values[source], w, a_zero_point=x_zero, bias=bias, output=stage)
        values[step.name] = y
    return values["features"], values["fc"]


def int8_network(
    steps: list[Step], quantization: Quantization, quantized: Any
) -> Callable[..., Any]:
    """One jitted function of images. As constants, the parameters compile and run fastest."""
    return jax.jit(functools.partial(run_int8, steps, quantization, prepacked(quantized)))


def preprocess(photos: list[Image.Image]) -> np.ndarray:
    """The centre of each photograph, upright, as the network was trained to see it."""
    squares = []
    for photo in photos:
        upright = ImageOps.exif_transpose(photo).convert("RGB")
        square = ImageOps.fit(upright, (round(SIDE / CROP),) * 2, Image.Resampling.BICUBIC)
        squares.append(ImageOps.crop(square, (square.width - SIDE) // 2))
    return (np.array(squares, np.float32) / 255 - MEAN) / STD


def sample_photos() -> dict[str, Image.Image]:
    return {
        name: Image.fromarray(getattr(skimage.data, name)()) for name in ("cat", "coffee", "rocket")
    }


def calibration_photos() -> list[Image.Image]:
    """Other photographs that ship with scikit-image, whole and as close-ups."""
    names = ("astronaut", "camera", "clock", "coins", "grass", "immunohistochemistry")
    arrays = [getattr(skimage.data, name)() for name in names] + [
        skimage.data.stereo_motorcycle()[0]
    ]
    photos = [Image.fromarray(array) for array in arrays]
    return photos + [ImageOps.crop(photo, min(photo.size) // 4) for photo in photos]


def load_model(model: str, labels: str | None) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The weights by name, and the class names by number."""
    if not model.endswith(".safetensors"):
        model = hf_hub_download(model, "model.safetensors")
        # timm's repositories do not name the classes.
        labels = labels or hf_hub_download("microsoft/resnet-50", "config.json")
    state = {name: value.astype(np.float32) for name, value in load_file(model).items()}
    return state, json.loads(Path(labels).read_bytes())["id2label"] if labels else {}


def top_five(logits: np.ndarray, labels: dict[str, str]) -> list[str]:
    shares = np.exp(logits - logits.max())
    shares /= shares.sum()
    names = {i: labels.get(str(i), f"class {i}") for i in np.argsort(-shares)[:5]}
    return [f"{shares[i]:6.1%} {name.split(',')[0]}" for i, name in names.items()]


def images_per_second(network: Callable[..., Any], images: jax.Array) -> float:
    jax.block_until_ready(network(images))
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < 1:
        jax.block_until_ready([network(images) for _ in range(4)])
        calls += 4
    return calls * len(images) / (time.perf_counter() - start)


def main(argv: list[str]) -> None:
    try:
        photos: dict[str, Image.Image] = {path: Image.open(path) for path in argv[1:]}
        photos = photos or sample_photos()
        images = preprocess(list(photos.values()))
        state, labels = load_model(MODEL.value, LABELS.value)
    except OSError as error:
        raise app.UsageError(str(error)) from None
    steps, weights = read_network(state)
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    # Float results vary a little between devices; on the CPU, every device gets the same integers.
    with jax.default_device(cpu):
        quantization = calibrate(steps, weights, preprocess(calibration_photos()))
        quantized = quantize_weights(steps, weights, quantization)
        float_logits = jax.jit(lambda *args: run_float(steps, *args)["fc"])(weights, images)
    network = int8_network(steps, quantization, quantized)

    # The photographs repeat to fill a batch, so that one compiled program also serves for timing.
    count = max(len(images), BATCH.value or (256 if device.platform == "gpu" else 8))
    batch = jnp.asarray(np.resize(images, (count, SIDE, SIDE, 3)))
    features, logits = (np.asarray(y)[: len(images)] for y in network(batch))
    for name, *both in zip(photos, logits, np.asarray(float_logits), strict=True):
        print(f"\n{name}\n  {'int8':36}float32")
        for ours, theirs in zip(*(top_five(row, labels) for row in both), strict=True):
            print(f"  {ours:36}{theirs}")

    if EXPLAIN.value:
        print(f"\n{jb.explain(network, batch)}")
    if device != cpu:
        with jax.default_device(cpu):
            on_cpu = int8_network(steps, quantization, quantized)(images)
        jax.tree.map(np.testing.assert_array_equal, on_cpu, (features, logits))
        print("\nThe CPU gives the same int8 features and the same logits.")
    rate = images_per_second(network, batch)
    print(f"\n{rate:,.0f} images/s in int8, at batch {count} on {device.device_kind}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
