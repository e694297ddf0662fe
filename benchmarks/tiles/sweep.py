"""python -m benchmarks.tiles.sweep OUT.jsonl: times each case's likeliest tiles on an H100.

Processes compile side by side, and take turns on the card. A line of the result has a case, and
the nanoseconds of each kernel under each choice. For fused layers, it also has them one by one.
"""

import argparse
import collections
import dataclasses
import functools
import json
import multiprocessing
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxblock as jb
from benchmarks import layers, timing
from benchmarks.layers import Layer
from benchmarks.tiles import cases, choices
from benchmarks.tiles.cases import Case
from jaxblock.ops import fused
from jaxblock.quantization.linear_sum import LinearSum
from pallas_kernels.gpu.forms import Choice

_CONTENDERS = {"gemm": 11, "chain": 3, "conv_stencil": 11}
_LIKENESS = (
    ("sliding", "consumers", "team", "splits", "thins"),
    ("sliding", "widened", "unfolded", "m", "n"),
    ("resident", "strip"),
)
# A sum as models have it. b counts for nothing, so it can be checked as any other result.
_SUM = LinearSum(
    np.int32(2**22), np.int32(1), np.int32(2**21), np.int32(22), None, None, np.dtype(np.int8)
)
_GPU = "mosaic_gpu"

_card: Any = None


def contenders(case: Case) -> list[Choice]:
    """The model's best choices, but with few alike."""
    seen: collections.Counter[Any] = collections.Counter()
    found, count = [], _CONTENDERS[case.kernel]
    for choice in choices.ranked(case):
        crew, shape, rest = (tuple(map(choice.settings.get, names)) for names in _LIKENESS)
        variant = crew, shape, rest
        if seen[crew] < 3 and seen[shape] < 4 and not seen[variant]:
            seen.update([crew, shape, variant])
            found.append(choice)
    return found[:count]


def _parameters(layer: Layer, has_relu: bool) -> tuple[np.ndarray, fused.Layer]:
    """The weights, and a layer whose parameters are all on the host, as a model's constants."""
    w, bias, stage = layer.parameters(has_relu)
    with jax.default_device(jax.devices("cpu")[0]):
        packed = jax.device_get(jb.prepack(w, groups=layer.groups, backend=_GPU))
    return w, fused.Layer(packed, None, layers.ZERO_POINT, 0, bias, stage, None)


def _applied(layer: Layer, own: fused.Layer, x: Any, b: Any = None, **options: Any) -> jax.Array:
    options |= {} if b is None else {"residual": jb.Residual._of(b, _SUM)}
    return layer.apply(x, own.w, own.bias, own.output, backend=_GPU, **options)


def _with_tiles(described: fused.Described, field: str, tiles: Any) -> fused.Described:
    layer = dataclasses.replace(getattr(described.problem, field), tiles=tuple(tiles.items()))
    return described._replace(problem=dataclasses.replace(described.problem, **{field: layer}))


def _chain(case: Case, main: fused.Layer) -> Callable[..., Any]:
    first = dataclasses.replace(case.layer, channels=case.shortcut)
    last = dataclasses.replace(case.layer, channels=case.layer.features, features=case.following)
    shortcut = _parameters(first, False)[1] if case.shortcut else None
    following = _parameters(last, True)[1] if case.following else None

    def function(tiles: Any, x: jax.Array, b: jax.Array) -> Any:
        if tiles is None:
            y = _applied(case.layer, main, x, _applied(first, shortcut, b) if shortcut else b)
            return (y, _applied(last, following, y)) if following else (y,)
        described = fused.as_chain(case.layer.pixels, (shortcut, main, following), _SUM)
        return fused.chain(x, b, _with_tiles(described, "main", tiles), _SUM)

    return function


def _pair(case: Case, dense: fused.Layer) -> Callable[..., Any]:
    layer, (taps, stride) = case.layer, case.window
    second = Layer(
        layer.batch, layer.features, layer.features, layer.y_shape[1], taps, stride, True
    )
    depthwise = None if case.pools else _parameters(second, True)[1]
    axes: Any = [choices.geometry(n.side or 0, n.kernel, n.stride) for n in (layer, second)]

    def function(tiles: Any, x: jax.Array, _: None) -> Any:
        if tiles is not None:
            described = fused.as_conv_stencil(layer.batch, dense, depthwise, axes)
            return fused.conv_stencil(x, _with_tiles(described, "conv", tiles))
        y = _applied(layer, dense, x)
        if depthwise:
            return _applied(second, depthwise, y)
        return jb.qmax_pool(y, taps, strides=stride, padding=(taps - 1) // 2, backend=_GPU)

    return function


def _run(case: Case, main: fused.Layer, tiles: Any, blocks: Any, x: jax.Array, b: Any) -> Any:
    main = main._replace(w=jb.PackedWeights(blocks, main.w.sums, main.w.dtype))
    if case.kernel == "gemm":
        return _applied(case.layer, main, x, b, tiles=tiles)
    return (_chain if case.kernel == "chain" else _pair)(case, main)(tiles, x, b)


def measure(case: Case) -> dict[str, Any]:
    layer, every = case.layer, [choice.settings for choice in contenders(case)]
    w, main = _parameters(layer, has_relu=bool(layer.side) and not case.adds)
    b_shape = (*layer.y_shape[:-1], case.shortcut or layer.features)
    x, b = layers.random_bytes(layer.x_shape), layers.random_bytes(b_shape) if case.adds else None
    arguments, expected, times = (jax.device_put(main.w.blocks), x, b), None, []
    for tiles in [None] * (case.kernel != "gemm") + every:  # type: ignore[operator]
        compiled = jax.jit(functools.partial(_run, case, main, tiles)).lower(*arguments).compile()
        if expected is None:
            are_equal = jax.jit(_are_equal).lower(*[compiled.out_info] * 2).compile()
        with _card:
            y = compiled(*arguments)
            expected = y if expected is None else expected
            if not are_equal(y, expected):
                raise AssertionError(f"{case} changes its values under {tiles}")
            kernels = timing.kernel_seconds(compiled, arguments, 5)
        times.append([tiles, [[_kind(name), round(1e9 * seconds)] for name, seconds in kernels]])
    if case.kernel == "gemm":
        layer.check(np.asarray(expected), np.asarray(x), w, main.bias, main.output)  # type: ignore[arg-type]
    return {"case": [dataclasses.astuple(layer), *case[1:]], "times": times}


def _are_equal(a: Any, b: Any) -> jax.Array:
    return jax.numpy.stack(jax.tree.leaves(jax.tree.map(jax.numpy.array_equal, a, b))).all()


def _kind(name: str) -> str:
    return name.removeprefix("int8_").split("_mosaic")[0] if "mosaic" in name else "xla"


def _start(card: Any) -> None:
    global _card
    _card = card


def main(path: str) -> None:
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", OMP_NUM_THREADS="1")
    every = sorted(filter(contenders, cases.fitted() + cases.held_out()), key=lambda c: c.kernel)
    context = multiprocessing.get_context("spawn")
    with context.Pool(None, _start, (context.Lock(),)) as pool, open(path, "w") as out:
        for row in pool.imap_unordered(measure, every):
            print(json.dumps(row, separators=(",", ":")), file=out, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    main(parser.parse_args().out)
