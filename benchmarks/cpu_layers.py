"""Both CPU backends beside oneDNN and ONNX Runtime, on matmuls and convolutions with int8 results.

    python -m benchmarks.cpu_layers [BACKEND ...]

It needs the onnx and onnxruntime packages, and oneDNN's libdnnl.so.3 on LD_LIBRARY_PATH.
"""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jaxblock as jb
from benchmarks import onnx_runtime, turns
from benchmarks.layers import ZERO_POINT, Layer
from benchmarks.onednn import OneDNN, Session


def cases() -> list[Layer]:
    matmuls = [(1024,) * 3, (2048,) * 3, (3136, 576, 64), (196, 2304, 256)]
    convolutions = [
        Layer(1, 3, 64, 224, 7, 2),
        Layer(1, 64, 64, 56, 3),
        Layer(1, 256, 256, 14, 3),
        Layer(1, 64, 256, 56),
        Layer(1, 1024, 256, 14),
        Layer(1, 32, 32, 112, 3, depthwise=True),
        Layer(1, 512, 512, 14, 3, depthwise=True),
    ]
    return [
        *(Layer(*sizes) for sizes in (*matmuls, (1, 4096, 4096), (16, 4096, 4096))),
        *(dataclasses.replace(layer, batch=batch) for layer in convolutions for batch in (1, 16)),
    ]


def calls(layer: Layer, backends: Sequence[str], onednn: Session) -> dict[str, Callable[[], Any]]:
    """Ours, checked for equality, and the peers, which scale in float32, to within 1.

    For all of them the input is an argument, and the rest is packed and constant.
    """
    x, w, bias, stage = layer.draw()
    # Without VNNI the peers saturate pairs of products to 16 bits, and so need 7-bit weights.
    w, bias = w >> 1, bias >> 1
    found: dict[str, Callable[[], Any]] = {}
    for name in backends:
        constants = {"w": jb.prepack(w, backend=name), "bias": bias, "stage": stage}
        ours = jax.jit(functools.partial(layer.apply, backend=name, **constants))
        found[name] = functools.partial(ours, x)
        layer.check(y := ours(x), x, w, bias, stage)

    unsigned, offset = (np.asarray(x, np.int16) - ZERO_POINT).astype(np.uint8), int(stage.offset)
    scale = np.ldexp(np.asarray(stage.multiplier, np.float32), -31 - np.asarray(stage.shift))
    common, sums = (unsigned, np.asarray(w), scale), np.asarray(bias)
    found["oneDNN"] = onednn.layer(*common, sums.astype(np.float32) * scale + offset, layer.stride)
    found["ONNX Runtime"] = onnx_runtime.layer(*common, sums, offset + 128, layer.stride)
    for name, shift in (("oneDNN", 0), ("ONNX Runtime", 128)):
        theirs = found[name]().astype(np.int16).reshape(y.shape) - shift
        np.testing.assert_allclose(theirs, y, rtol=0, atol=1, err_msg=name)
    return found


def main(backends: Sequence[str] = ("native", "xla")) -> None:
    """Prints a Markdown table."""
    onednn = OneDNN()
    print(f"JAX {jax.__version__}, oneDNN {onednn.version}, ONNX Runtime {onnx_runtime.VERSION}")
    print("Times in µs; in brackets, each over the faster peer's.\n")
    names = [*backends, "oneDNN", "ONNX Runtime"]
    print(
        f"| M x N x K, or convolution | {' | '.join(names)} |\n" + "|---" * (len(names) + 1) + "|"
    )
    ratios: dict[str, list[float]] = {name: [] for name in names}
    for layer in cases():
        with onednn.session() as session:
            checked = calls(layer, backends, session)
            # On a shared host, a few turns can all be disturbed.
            seconds = turns.best_seconds(checked, {"oneDNN": onednn.turn}, rounds=20)
        for name in names:
            ratios[name].append(seconds[name] / min(seconds["oneDNN"], seconds["ONNX Runtime"]))
        cells = [f"{seconds[name] * 1e6:.0f} ({ratios[name][-1]:.2f})" for name in names]
        print(f"| {layer} | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(ratios[name]):.2f}" for name in names]
    print(f"| Geometric mean | {' | '.join(means)} |")


if __name__ == "__main__":
    main(sys.argv[1:] or ("native", "xla"))
