"""A call of each kernel, and what NumPy makes of it. The answers use nothing else of jaxblock."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxblock.cli.job import DIGITS, DIGITS_MODEL
from jaxblock.ops import conv, elementwise, fused, matmul, operands, patches, pooling, tables
from jaxblock.ops.prepack import prepack
from jaxblock.quantization import Dequantize, FixedPoint
from jaxblock.quantization.addition import Term, addition
from jaxblock.tflite import load

# The output's scale is twice each operand's, so a sum is a mean, and half of all sums are ties.
_MEAN: Any = {"a_scale": 0.25, "b_scale": 0.25, "y_scale": 0.5}
_HOPPER = "mosaic_gpu"
_Layer = tuple[np.ndarray, dict[str, Any]]  # The weights, and the rest of `qconv`'s arguments.


class Case(NamedTuple):
    """`function(*arrays)` must equal `expected`: on every backend, or on the one that is named."""

    name: str
    function: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    expected: Any
    backend: str | None = None


def cases(rng: np.random.Generator) -> Iterator[Case]:
    yield from _matmuls(rng)
    yield _conv(rng, "3x3 convolution, table, sum", (5, 19, 17, 64), (3, 3, 64, 80), fuses=True)
    yield _conv(rng, "strided, weights' zero point", (3, 14, 15, 144), (3, 3, 144, 40), 2, 5)
    yield _conv(rng, "7x7 on three channels", (4, 64, 64, 3), (7, 7, 3, 32), 2)
    yield _conv(rng, "3x3 on 2x2 pixels", (3, 2, 2, 32), (3, 3, 32, 48))
    yield _conv(rng, "depthwise", (3, 21, 18, 40), (3, 3, 1, 40))
    yield _conv(rng, "5x5 depthwise", (2, 13, 9, 24), (5, 5, 1, 24))
    yield _conv(rng, "depthwise, weights' zero point", (2, 15, 12, 20), (3, 3, 1, 20), 2, -7)
    yield _conv(rng, "grouped", (4, 12, 11, 64), (3, 3, 8, 64))
    yield from _windows_alone(rng)
    yield from _elementwise(rng)
    yield _chain(rng)
    yield from _conv_stencils(rng)
    with np.load(DIGITS) as digits:  # Its answers are those of LiteRT's reference kernels.
        answers = np.load(DIGITS.with_name("answers.npy"))
        yield Case("the digits model", load(DIGITS_MODEL), (digits["input"],), answers)


def _matmuls(rng: np.random.Generator) -> Iterator[Case]:
    def case(name: str, a: np.ndarray, b: np.ndarray, stage: Any, finish: Any) -> Case:
        sums = (a.astype(float) @ b.astype(float)).astype(np.int64)  # Exact below 2**53.
        return Case(name, functools.partial(matmul.qmatmul, output=stage), (a, b), finish(sums))

    stage, finish = _stage(rng, 300, 1000)
    yield case("matmul", _bytes(rng, 777, 1000), _bytes(rng, 1000, 300), stage, finish)
    # Hardware that sums in float32 loses the last bits of these.
    a, b = (rng.choice(np.array([127, 125], np.int8), shape) for shape in ((40, 4096), (4096, 48)))
    yield case("matmul, sums beyond 2**24", a, b, None, np.int32)
    # On a GPU this is cuDNN's, and its sums are the largest that it is ever given.
    a, b = (rng.choice(np.array([-128, -127], np.int8), (1024, n)) for n in (1024, 16))
    a[0], b[:, 0] = -128, -128
    yield case("matmul, sums up to 2**24", a, b, None, np.int32)._replace(backend="xla")
    # A compiler that multiplies in float16 loses the last bits of these.
    yield case("matmul, tiny", _bytes(rng, 2, 4), _bytes(rng, 4, 3), None, np.int32)
    scales = np.float32(rng.uniform(0.5, 1, 200))
    a, b = _bytes(rng, 1, 512), _bytes(rng, 512, 200)
    yield case("one row, to floats", a, b, Dequantize(scales), lambda y: np.float32(y) * scales)
    # An int16 operand's stage keeps 15 bits of the multiplier, and rounds once.
    short, a = rng.integers(2**14, 2**15, 48), rng.integers(-(2**15), 2**15, (70, 300), np.int16)
    stage = FixedPoint(short << 16, 12, dtype=np.int16)

    def to_int16(sums: np.ndarray) -> Any:
        return np.int16(np.clip((sums * short + 2**26) >> 27, -(2**15), 2**15 - 1))

    yield case("matmul of int16", a, _bytes(rng, 300, 48), stage, to_int16)


def _conv(
    rng: np.random.Generator,
    name: str,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    stride: int = 1,
    w_zero_point: int = 0,
    fuses: bool = False,
) -> Case:
    x = _bytes(rng, *x_shape)
    (w, options), y = _layer(rng, x, w_shape, stride, w_zero_point)
    if not fuses:
        return Case(name, functools.partial(conv.qconv, **options), (x, w), y)
    table, b = _bytes(rng, 256), _bytes(rng, *y.shape)

    def layer(x: Any, w: Any, b: Any) -> Any:
        return conv.qconv(x, w, table=table, residual=elementwise.Residual(b, **_MEAN), **options)

    return Case(
        name, layer, (x, w, b), np.int8(_divided(table[np.int64(y) + 128] + np.int64(b), 2))
    )


def _layer(
    rng: np.random.Generator,
    x: np.ndarray,
    w_shape: tuple[int, ...],
    stride: int = 1,
    w_zero_point: int = 0,
) -> tuple[_Layer, np.ndarray]:
    """A convolution of x, and its result."""
    w, groups = _bytes(rng, *w_shape), x.shape[-1] // w_shape[-2]
    bias, x_zero_point = np.int32(rng.integers(-9999, 9999, w_shape[-1])), int(rng.integers(1, 30))
    windows = _windows(np.int64(x) - x_zero_point, len(w), stride, 0)
    windows = windows.reshape(*windows.shape[:-1], groups, -1)
    filters = (np.int64(w) - w_zero_point).reshape(*w_shape[:-1], groups, -1)
    sums = np.einsum("nhwijgc,ijcgo->nhwgo", windows, filters, optimize=True)
    stage, finish = _stage(rng, w_shape[-1], w[..., 0].size)
    options: Any = {"strides": stride, "padding": len(w) // 2, "groups": groups, "bias": bias}
    options |= {"x_zero_point": x_zero_point, "w_zero_point": w_zero_point, "output": stage}
    return (w, options), finish(sums.reshape(*sums.shape[:3], -1) + bias)


def _chain(rng: np.random.Generator) -> Case:
    """A model fuses layers only where that pays, so these cases ask for the kernels themselves."""
    x, b = _bytes(rng, 2, 9, 11, 48), _bytes(rng, 2, 9, 11, 32)
    shortcut, projected = _layer(rng, b, (1, 1, 32, 48))
    main, expanded = _layer(rng, x, (1, 1, 48, 48))
    y = np.int8(_divided(np.int64(expanded) + projected, 2))
    following, z = _layer(rng, y, (1, 1, 48, 32))

    def layers(x: Any, b: Any) -> Any:
        a_term, b_term, y_term = (Term(scale, 0) for scale in _MEAN.values())
        mean = addition((a_term, b_term, y_term), (x.dtype, b.dtype), None, "double")
        each = tuple(_fusable(*layer) for layer in (shortcut, main, following))
        described = fused.as_chain(math.prod(x.shape[:-1]), each, mean)
        return jnp.concatenate(fused.chain(x, b, described, mean), -1)

    return Case("fused: 1x1s around a sum", layers, (x, b), np.concatenate([y, z], -1), _HOPPER)


def _conv_stencils(rng: np.random.Generator) -> Iterator[Case]:
    def layers(x: Any, first: Any, second: Any, strides: tuple[int, int]) -> Any:
        kernel = first[0].shape[:2]
        dense = operands.geometry(x.shape, kernel, strides[0], kernel[0] // 2, 1)
        window = operands.geometry((1, *(axis.out for axis in dense), 1), (3, 3), strides[1], 1, 1)
        both = _fusable(*first), second and _fusable(*second)
        return fused.conv_stencil(x, fused.as_conv_stencil(len(x), *both, (dense, window)))

    x = _bytes(rng, 2, 9, 10, 32)
    first, between = _layer(rng, x, (1, 1, 32, 48))
    second, y = _layer(rng, between, (3, 3, 1, 48))
    function = functools.partial(layers, first=first, second=second, strides=(1, 1))
    yield Case("fused: 1x1, depthwise", function, (x,), y, _HOPPER)
    x = _bytes(rng, 2, 18, 16, 3)
    first, between = _layer(rng, x, (7, 7, 3, 32), 2)
    y = _windows(between, 3, 2, -128).max((3, 4))
    function = functools.partial(layers, first=first, second=None, strides=(2, 2))
    yield Case("fused: 7x7, max pool", function, (x,), y, _HOPPER)


def _fusable(w: np.ndarray, options: dict[str, Any]) -> fused.Layer:
    terms = {name: options[name] for name in ("x_zero_point", "w_zero_point", "bias", "output")}
    packed = prepack(w, groups=options["groups"], backend=_HOPPER)
    return fused.Layer(packed, facts=None, table=None, **terms)


def _windows_alone(rng: np.random.Generator) -> Iterator[Case]:
    x, geometry = _bytes(rng, 3, 23, 20, 24), {"strides": 2, "padding": 1}

    def case(name: str, op: Callable[..., Any], x: np.ndarray, y: np.ndarray) -> Case:
        return Case(name, lambda x: op(x, 3, **geometry), (x,), y.astype(np.int8))

    yield case("max pool", pooling.qmax_pool, x, _windows(x, 3, 2, -128).max((3, 4)))
    totals, counts = (_windows(each, 3, 2, 0).sum((3, 4)) for each in (x, np.ones_like(x)))
    yield case("average pool", pooling.qavg_pool, x, _divided(totals, counts))
    for image in (x, _bytes(rng, 2, 32, 64, 3)):
        y = _windows(image, 3, 2, 0)
        name = f"im2col of {image.shape[-1]} channels"
        yield case(name, patches.im2col, image, y.reshape(*y.shape[:3], -1))
    pixels = x.reshape(len(x), -1, x.shape[-1])
    yield Case("sums of pixels", pooling.sum_pixels, (pixels,), pixels.sum(1, np.int32))


def _elementwise(rng: np.random.Generator) -> Iterator[Case]:
    a, b = _bytes(rng, 2, 3, 9, 10, 32)
    add = functools.partial(elementwise.qadd, **_MEAN)
    yield Case("sum", add, (a, b), np.int8(_divided(np.int64(a) + b, 2)))
    stage, finish = _stage(rng, 32, 1)
    multiply = functools.partial(elementwise.qmul, output=stage)
    yield Case("product", multiply, (a, b), finish(np.int64(a) * b))
    table = _bytes(rng, 256, 64)
    y = table[np.int64(np.concatenate([a, b], -1)) + 128, np.arange(64)]
    yield Case("join through tables", lambda *x: tables.map_bytes(x, table), (a, b), y)


def _stage(rng: np.random.Generator, features: int, depth: int) -> tuple[FixedPoint, Any]:
    """A stage that spreads sums of `depth` products over a byte, and gemmlowp's formula for it."""
    multiplier, shift = rng.integers(2**30, 2**31, features), 7 + int(np.log2(depth) / 2)

    def finish(sums: np.ndarray) -> np.ndarray:
        high = (sums * multiplier + 2**30) >> 31
        return np.clip(_divided(high, 2**shift) + 3, -128, 127).astype(np.int8)

    return FixedPoint(multiplier, shift, 3), finish


def _windows(x: Any, size: int, stride: int, fill: int) -> np.ndarray:
    """(N, H, W, size, size, C), of the image with `size // 2` pixels of `fill` around it."""
    padded = np.pad(x, [(0, 0), *[(size // 2,) * 2] * 2, (0, 0)], constant_values=fill)
    return np.moveaxis(sliding_window_view(padded, (size, size), (1, 2)), 3, 5)[
        :, ::stride, ::stride
    ]


def _divided(x: np.ndarray, by: Any) -> Any:
    """To the nearest integer, with ties away from zero."""
    return np.sign(x) * ((abs(x) + by // 2) // by)


def _bytes(rng: np.random.Generator, *shape: int) -> Any:
    return rng.integers(-128, 128, shape, np.int8)
