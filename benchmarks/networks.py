"""Whole .tflite models on a GPU, through `Model`, beside the same networks in bfloat16.

The folder JAXBLOCK_MODELS holds NAME.tflite and NAME.npz for each model. The .npz has samples as
`input`, and LiteRT's reference kernels' results as `output_ref`. scripts/make_keras_models.py makes
such files. `python -m benchmarks.networks NAME[:BATCH[:HOW]] ...` runs only some.
"""

import collections
import functools
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxblock as jb
from benchmarks import float_twin, waves
from jaxblock.backends import choice
from jaxblock.model import profiling

# The ways in which a user may call a model.
CALLS: dict[str, Callable[[jb.Model], Callable[..., Any]]] = {
    "call": lambda model: model,
    "jit": jax.jit,
    "argument": lambda model: functools.partial(jax.jit(jb.Model.__call__), model),
    "unfused": lambda model: choice.unfused()(lambda x: model(x)),
}
# A plain call on a backend that this card would not choose.
BACKENDS = ("mosaic_mma", "xla")
PEER = "bfloat16"


class Job(NamedTuple):
    """`how` is one of `CALLS` or `BACKENDS`, or `PEER`."""

    name: str
    batch: int = 256
    how: str = "call"


def prepare(job: Job) -> Callable[[], str]:
    """Loads, compiles and checks a model. Gives the function that times it."""
    path = Path(os.environ["JAXBLOCK_MODELS"], f"{job.name}.tflite")
    with np.load(path.with_suffix(".npz")) as known:
        arrays = known["input"], known["output_ref"]
    samples, expected = (np.resize(a, (job.batch, *a.shape[1:])) for a in arrays)
    x = jax.block_until_ready(jax.device_put(samples))

    backend = job.how if job.how in BACKENDS else "auto"
    start = time.perf_counter()
    model = jb.use_backend(backend)(jb.tflite.load)(path)
    loading = time.perf_counter() - start
    if job.how == PEER:
        network = float_twin.twin(path.read_bytes())
        x = model.inputs[0].dequantize(x).astype(jnp.bfloat16)
    elif job.how in BACKENDS:
        network = jb.use_backend(backend)(lambda x: model(x))
    else:
        network = CALLS[job.how](model)
    start = time.perf_counter()
    y = jax.block_until_ready(network(x))
    note = f"load {loading:.0f} s, first call {time.perf_counter() - start:.0f} s"

    if job.how == PEER:  # It cannot be equal, so say how near it is.
        a, b = (np.float64(v[:4]).ravel() for v in (y, model.outputs[0].dequantize(expected)))
        note += f"; cosine to int8 {a @ b / np.linalg.norm(a) / np.linalg.norm(b):.3f}"
    else:
        np.testing.assert_array_equal(y, expected, strict=True)

    def timed() -> str:
        queued = max(30, 300 // job.batch)  # So that the last wait counts for little.
        rate = job.batch / profiling.wall_seconds(network, [x], queued=queued)
        kernels = "" if job.how == PEER else breakdown(profiling.kernel_seconds(network, [x]))
        return f"{rate:,.0f} images/s; {note}{kernels}"

    return timed


def breakdown(kernels: list[tuple[str, float]]) -> str:
    times: collections.Counter[str] = collections.Counter()
    counts: collections.Counter[str] = collections.Counter()
    for name, seconds in kernels:
        kind = re.sub(r"(_\d+|_mosaic_gpu_kernel)+$", "", name) if "mosaic" in name else "XLA"
        times[kind] += round(seconds * 1e9)
        counts[kind] += 1
    parts = [f"{kind} {ns / 1e3:,.0f} ({counts[kind]})" for kind, ns in times.most_common()]
    share = times["XLA"] / times.total()
    return f"\n    µs (launches): {', '.join(parts)}; {share:.1%} outside our kernels"


def main(*wanted: str) -> None:
    if jax.default_backend() != "gpu" or "JAXBLOCK_MODELS" not in os.environ:
        print("These need a GPU, and models in the folder JAXBLOCK_MODELS.")
        return
    names = sorted(path.stem for path in Path(os.environ["JAXBLOCK_MODELS"]).glob("*.tflite"))
    jobs = [_parse(*text.split(":")) for text in wanted]
    jobs = jobs or [Job(name, how=how) for name in names for how in ("call", PEER)]
    for job, result in waves.measure(prepare, jobs):
        print(f"{job.name}, batch {job.batch}, {job.how}: {result}", flush=True)


def _parse(name: str, batch: str = "256", how: str = "call") -> Job:
    return Job(name, int(batch), how)


if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Several processes share the card.
    main(*sys.argv[1:])
