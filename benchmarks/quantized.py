"""Unedited Flax models on a GPU, quantized by the public calls, beside their own bfloat16.

python -m benchmarks.quantized [ResNet-50] [BERT-base]
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import flax_networks, networks, waves
from jaxblock.model import profiling
from jaxblock.nnx import quantize_model

IMAGES, SEQUENCES, TOKENS = 256, 64, 128
# How many samples are checked, and how far from float32 their results may be.
CHECKED, MOST_ERROR = 4, 0.1


class Job(NamedTuple):
    network: str
    how: str


JOBS = (
    Job("ResNet-50", "quantize_function"),
    Job("ResNet-50", "int8_edges"),
    Job("ResNet-50", "bfloat16"),
    Job("BERT-base", "quantize_function"),
    Job("BERT-base", "nnx.quantize_model"),
    Job("BERT-base", "bfloat16"),
)


def inputs(network: str) -> np.ndarray:
    """Float32 images, each of its own contrast and colour, or tokens."""
    rng = np.random.default_rng(0)
    if network == "BERT-base":
        return rng.integers(0, 30522, (SEQUENCES, TOKENS), np.int32)
    gain, offset = (
        rng.uniform([0.2, -1], 1, (IMAGES, 1, 1, 3, 2)).astype("f4").transpose(4, 0, 1, 2, 3)
    )
    return rng.standard_normal((IMAGES, 224, 224, 3), np.float32) * gain + offset


def subject(job: Job, x: np.ndarray) -> Any:
    """What is timed. With dynamic scales, what is not int8 is bfloat16."""
    if job.how in ("quantize_function", "int8_edges"):
        with _on_cpu():  # A GPU takes longer to compile the float model than a CPU to run it.
            if job.network == "ResNet-50":
                model = jb.quantize_function(_model(job.network, np.float32), x[:8])
            else:
                fn = _model(job.network, jnp.bfloat16)
                model = jb.quantize_function(fn, x[:2], activations="dynamic")
        if job.how == "int8_edges":
            with tempfile.NamedTemporaryFile(suffix=".tflite") as file:
                jb.tflite.save(model, file.name, int8_edges=True)
                return jb.tflite.load(file.name)
        return jax.device_put(jax.device_get(model))
    module = _model(job.network, jnp.bfloat16)
    if job.how == "nnx.quantize_model":
        module = quantize_model(module, activations="dynamic")
    return jax.jit(lambda x: module(x))


def prepare(job: Job) -> Callable[[], str]:
    """Quantizes, compiles and checks a model. Gives the function that times it."""
    floats, start = inputs(job.network), time.perf_counter()
    network = subject(job, floats)
    takes_bytes = job.how == "int8_edges"
    on_host = np.asarray(network.inputs[0].quantize(floats)) if takes_bytes else floats
    x, made = jax.block_until_ready(jax.device_put(on_host)), time.perf_counter()
    y = np.asarray(network(x))[:CHECKED]
    note = f"made in {made - start:.0f} s, first call {time.perf_counter() - made:.0f} s"
    with _on_cpu(), jb.use_backend("xla"):
        if job.network == "ResNet-50" and job.how != "bfloat16":
            on_cpu = jax.device_put(jax.device_get(network))
            np.testing.assert_array_equal(y, on_cpu(on_host[:CHECKED]))
        y = np.asarray(network.outputs[0].dequantize(y) if takes_bytes else y, np.float32)
        in_float = jax.jit(lambda model, x: model(x))
        wanted = np.asarray(in_float(_model(job.network, np.float32), floats[:CHECKED]))
    error = np.linalg.norm(y - wanted) / np.linalg.norm(wanted)
    if not error < MOST_ERROR:
        raise AssertionError(f"the result errs by {error:.1%} against float32")

    def timed() -> str:
        seconds = profiling.wall_seconds(network, [x], queued=20)
        kernels = ""
        if job.how != "bfloat16":
            kernels = networks.breakdown(profiling.kernel_seconds(network, [x]))
        rate = f"{len(x) / seconds:,.0f} samples/s, {seconds * 1e3:.2f} ms at batch {len(x)}"
        return f"{rate}; errs by {error:.1%} against float32; {note}{kernels}"

    return timed


def _model(network: str, dtype: Any) -> Any:
    kind = flax_networks.Bert if network == "BERT-base" else flax_networks.ResNet50
    return flax_networks.made(kind, dtype)


def _on_cpu() -> Any:
    return jax.default_device(jax.devices("cpu")[0])


def main(*wanted: str) -> None:
    if unknown := set(wanted) - {job.network for job in JOBS}:
        sys.exit(f"no network is named {unknown.pop()}; there are ResNet-50 and BERT-base")
    if jax.default_backend() != "gpu":
        print("These need a GPU.")
        return
    jobs = [job for job in JOBS if job.network in wanted or not wanted]
    for job, result in waves.measure(prepare, jobs):
        print(f"{job.network}, {job.how}: {result}", flush=True)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the card.
    main(*sys.argv[1:])
