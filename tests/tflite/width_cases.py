"""Graphs with int4 weights and with int16 activations, in the manner of `cases`."""

import numpy as np
import tflite

from tests.support import random_integers
from tests.tflite.builder import SAME, VALID
from tests.tflite.more_cases import COMPARISONS

STEPS = {"StrideH": 2, "StrideW": 1}


def nibbles(c, shape, scales, axis=0):
    index = c.constant(random_integers(c.rng, shape) >> 4, scales, axis=axis)
    flat = c.tensors[index]["data"].ravel().view(np.uint8) & 15
    flat = np.pad(flat, (0, flat.size % 2))
    c.tensors[index]["data"] = flat[::2] | flat[1::2] << 4
    c.fields["Tensor", index]["Type"] = tflite.TensorType.INT4
    return index


def int4_weights(c, runtime="reference"):
    def parameters(shape, axis=0, per_channel=True):
        scales = 2.0 ** -c.rng.integers(4, 6, shape[axis] if per_channel else None)
        bias = c.constant(c.rng.integers(-99, 99, shape[axis], np.int32), scales / 4)
        return nibbles(c, shape, scales, axis * per_channel), bias

    image, y = c.random((7, 8, 3), (0.25, -3)), (0.25, 5)
    c.op("CONV_2D", [image, *parameters((5, 3, 1, 3))], c.result((4, 8, 5), y), **STEPS)
    inputs = [image, *parameters((1, 3, 3, 9), 3)]
    c.op("DEPTHWISE_CONV_2D", inputs, c.result((4, 8, 9), y), **STEPS, DepthMultiplier=3)
    for depth, per_channel in ((6, False), (7, False), (6, runtime != "micro")):
        inputs = [c.random((30, depth), (0.25, -3)), *parameters((9, depth), 0, per_channel)]
        c.op("FULLY_CONNECTED", inputs, c.result((30, 9), y), KeepNumDims=True)


def _scale(c):
    return np.float32(c.rng.choice([2**-12, 2**-11, 3e-4, c.rng.uniform(1e-4, 1e-3)]))


def _random(c, shape, scale=None):
    return c.feed(random_integers(c.rng, (c.batch, *shape), np.int16), scale or _scale(c))


def _every_value(c, scale=None):
    values = np.arange(2**16 + 7).astype(np.int16)
    return c.feed(np.broadcast_to(values, (c.batch, values.size)), scale or _scale(c))


def _result(c, shape, scale=None):
    return c.tensor((1, *shape), np.int16, scale or _scale(c))


def int16_weighted(c, runtime="reference"):
    def parameters(shape, dtype, axis=0):
        scales = 2.0**-9 * c.rng.choice([1, 0.5, 0.77], shape[axis])
        w = c.constant(random_integers(c.rng, shape), scales, axis=axis)
        bias = c.rng.integers(-(2**21), 2**21, shape[axis]).astype(dtype or np.int32)
        return w, c.constant(bias, scales / 1024) if dtype else -1

    x, image = _random(c, (30, 5), 2**-10), _random(c, (7, 8, 4), 2**-10)
    for dtype in (np.int64, np.int32, None):
        y = _result(c, (30, 9), 2**-11)
        c.op("FULLY_CONNECTED", [x, *parameters((9, 5), dtype)], y, KeepNumDims=True)
    inputs = [_random(c, (300, 5), 2**-10), *parameters((9, 5), None)]
    stated = {"KeepNumDims": True, "QuantizedBiasType": tflite.TensorType.INT64}
    c.op("FULLY_CONNECTED", inputs, _result(c, (300, 9), 2**-9), **stated)
    for dtype in (np.int64, np.int32):
        y = _result(c, (4, 8, 5), 2**-10)
        c.op("CONV_2D", [image, *parameters((5, 3, 2, 4), dtype)], y, **STEPS, **c.activation())
    inputs = [image, *parameters((1, 2, 3, 8), np.int64, 3)]
    c.op("DEPTHWISE_CONV_2D", inputs, _result(c, (4, 8, 8), 2**-10), **STEPS, DepthMultiplier=2)
    c.op("BATCH_MATMUL", [x, x], _result(c, (30, 30), 0.077), AdjY=True)
    for dtype in (np.int64, np.int32)[: 1 + (runtime != "micro")]:
        w, bias = parameters((11, 3, 2, 4), dtype)
        inputs = [c.constant([1, 14, 8, 11]), w, image, bias]
        c.op("TRANSPOSE_CONV", inputs, _result(c, (14, 8, 11), 2**-10), **STEPS)


def int16_others(c, runtime="reference"):
    a, b = _random(c, (200, 9)), _random(c, (9,))
    for kind in ("ADD", "SUB"):
        for other in (b, _random(c, (200, 9))):
            c.op(kind, [a, other], _result(c, (200, 9)), PotScaleInt16=False, **c.activation())
    for other in (a, b):
        c.op("MUL", [a, other], _result(c, (200, 9), 2**-8), **c.activation())
    c.op("MAXIMUM", [a, b], c.like(a))
    image = _random(c, (7, 8, 25))
    for kind, padding in (("AVERAGE_POOL_2D", SAME), ("MAX_POOL_2D", VALID)):
        y = c.like(image, (1, 4, 8, 25) if padding == SAME else (1, 3, 7, 25))
        c.op(kind, [image], y, FilterHeight=3, FilterWidth=2, Padding=padding, **STEPS)
    c.op("MEAN", [image, c.constant([1, 2])], _result(c, (1, 1, 25)), KeepDims=True)
    c.op("SUM", [image, c.constant([1])], _result(c, (8, 25), 2**-9))
    c.op("PAD", [a, c.constant([[0, 0], [1, 2], [0, 1]])], c.like(a, (1, 203, 10)))
    c.op("CONCATENATION", [a, a], c.like(a, (1, 200, 18)), Axis=2)
    c.op("RESIZE_NEAREST_NEIGHBOR", [image, c.constant([9, 5])], c.like(image, (1, 9, 5, 25)))
    for size in ((14, 16), (9, 5)) * (runtime != "micro"):
        y = c.like(image, (1, *size, 25))
        c.op("RESIZE_BILINEAR", [image, c.constant(size)], y, HalfPixelCenters=True)
    for classes in (3, 40):
        c.op("SOFTMAX", [_random(c, (300, classes))], _result(c, (300, classes), 2**-15), Beta=1.0)

    size = (2**16 + 7,)
    for kind in ("LOGISTIC", "TANH"):
        for scale in (2**-12, 2**-11, c.rng.uniform(1e-5, 1e-3)):
            c.op(kind, [_every_value(c, scale)], _result(c, size, 2**-15))
    for kind in ("RELU", "RELU6", "ABS", "QUANTIZE"):
        c.op(kind, [_every_value(c)], _result(c, size))
    c.op("LEAKY_RELU", [_every_value(c)], _result(c, size), Alpha=0.2)
    c.op("QUANTIZE", [_every_value(c)], c.tensor((1, *size), np.int8, 2**-4, 5))
    c.op("QUANTIZE", [c.feed(random_integers(c.rng, (c.batch, 999)), 0.1, 3)], _result(c, (999,)))
    c.op("DEQUANTIZE", [_every_value(c)], c.tensor((1, *size), np.float32))
    scale = _scale(c)
    ties = np.float32(c.rng.integers(-33000, 33000, (c.batch, 999)) + 0.5) * scale
    c.op("QUANTIZE", [c.feed(ties)], _result(c, (999,), scale))


def int16_functions(c, runtime="reference"):
    """Those of a transformer. Its masks give a softmax huge scales."""
    size, sizes = (2**16 + 7,), np.broadcast_to(np.arange(2**15, dtype=np.int16), (c.batch, 2**15))
    # At the last scales, a factor that is worked out in float32 gives some other values.
    scales = (_scale(c), _scale(c)), (_scale(c), 3e-3), (0.0001, 0.0001)
    # A layer norm's variances are far from zero, which makes the factor more than 2**20.
    for scale, y_scale in ((1e-4, 2.7e-5), *scales):
        c.op("RSQRT", [c.feed(sizes, scale)], _result(c, (2**15,), y_scale))
    a, b = _random(c, (300, 9)), _random(c, (9,))
    slopes = c.constant(random_integers(c.rng, (9,)), 7e-3, 3)
    c.op("PRELU", [a, slopes], _result(c, (300, 9)))
    for scale in (3.0, 3.05e4, 3e5, 7e33):
        logits = c.feed(random_integers(c.rng, (c.batch, 200, 4), np.int16) >> 13, scale)
        c.op("SOFTMAX", [logits], _result(c, (200, 4), 2**-15), Beta=1.0)
    if runtime == "micro":
        c.op("SQUARED_DIFFERENCE", [a, b], _result(c, (300, 9), 0.02))
        return
    c.op("SQRT", [c.feed(sizes, _scale(c))], _result(c, (2**15,), 2e-4))
    for kind, scale in (("EXP", None), ("EXP", 0.01), ("LOG", None), ("LOG", 0.01), ("NEG", None)):
        c.op(kind, [_every_value(c, scale)], _result(c, size))
    a, b = (
        c.feed(random_integers(c.rng, (c.batch, 999)).astype(np.int16), s) for s in (3e-4, 7e-4)
    )
    for kind in COMPARISONS:
        c.op(kind, [a, b], c.tensor((1, 999), bool))


def int16_gelu(c):
    for approximate in (False, True):
        c.op("GELU", [_every_value(c)], _result(c, (2**16 + 7,)), Approximate=approximate)


FAMILIES = (int4_weights, int16_weighted, int16_others, int16_functions)
