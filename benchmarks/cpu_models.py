"""Whole .tflite models on both CPU backends, beside LiteRT's reference interpreter and XNNPACK.

    python -m benchmarks.cpu_models MODEL.tflite ...

It needs the ai-edge-litert package. All get the same number of threads.
"""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import jaxblock as jb
from benchmarks import turns

BATCH = 32
THREADS = len(os.sched_getaffinity(0))


def litert(path: str, x: np.ndarray, resolver: str, batch: int) -> Callable[[], np.ndarray]:
    """Runs x through LiteRT, `batch` samples at a time."""
    interpreter = Interpreter(
        path, experimental_op_resolver_type=OpResolverType[resolver], num_threads=THREADS
    )
    (given,), (wanted,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.resize_tensor_input(given["index"], (batch, *x.shape[1:]))
    interpreter.allocate_tensors()

    def invoke(samples: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(given["index"], samples)
        interpreter.invoke()
        return interpreter.get_tensor(wanted["index"])

    return lambda: np.concatenate([invoke(part) for part in np.split(x, len(x) // batch)])


def ours(path: str, x: np.ndarray, backend: str, runtime: str) -> Callable[[], jax.Array]:
    with jb.use_backend(backend):
        model = jb.tflite.load(path, runtime=runtime)
        return functools.partial(jax.jit(model).lower(x).compile(), jax.device_put(x))


def measure(path: str) -> dict[str, float]:
    """Seconds for a batch. XNNPACK gets it whole or sample by sample, whichever is faster."""
    (given,) = jb.tflite.load(path).inputs
    limits, shape = np.iinfo(given.dtype), (BATCH, *given.shape[1:])
    x = np.random.default_rng(0).integers(limits.min, limits.max, shape, given.dtype, endpoint=True)
    reference = litert(path, x, "BUILTIN_REF", 1)
    expected = reference()
    calls: dict[str, Callable[[], object]] = {}
    for backend in ("native", "xla"):
        calls[backend] = run = ours(path, x, backend, "reference")
        np.testing.assert_array_equal(run(), expected)
    as_xnnpack = ours(path, x, "native", "xnnpack")()
    for name, batch in (("whole", BATCH), ("by sample", 1)):
        with contextlib.suppress(RuntimeError):  # Some files fix their batch size.
            calls[name] = peer = litert(path, x, "AUTO", batch)
            np.testing.assert_array_equal(peer(), as_xnnpack)
    seconds = turns.best_seconds(calls, rounds=20)
    seconds["XNNPACK"] = min(seconds.pop("whole", math.inf), seconds.pop("by sample"))
    return seconds | turns.best_seconds({"reference": reference}, rounds=1)


def main(paths: Sequence[str]) -> None:
    """Prints a Markdown table."""
    print(f"JAX {jax.__version__}, batch {BATCH}, {THREADS} threads\n")
    print("| Model | Runs on | ms | Speed over the reference's | Time over XNNPACK's |")
    print("|---" * 5 + "|")
    for path in paths:
        seconds = measure(path)
        for name, time in seconds.items():
            ratios = f"{seconds['reference'] / time:.1f} | {time / seconds['XNNPACK']:.2f}"
            print(f"| {Path(path).stem} | {name} | {time * 1e3:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
