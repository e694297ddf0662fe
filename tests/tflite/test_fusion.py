"""A convolution does the ADD after it, and the runtimes' values stay."""

import numpy as np
import pytest

import jaxblock as jb
from jaxblock.tflite.fusion import fuse_adds
from tests.support import assert_same, random_integers
from tests.targets import needs_gpu_kernels, run
from tests.tflite import live
from tests.tflite.builder import ACTIVATIONS, SAME, Builder

X = random_integers(np.random.default_rng(0), (3, 4, 4, 16))


def residual_blocks():
    """Sums with the convolution first, with it second, and with one that is an output too."""
    b, rng = Builder(), np.random.default_rng(1)

    def tensor(scale):
        return b.tensor((1, 4, 4, 16), np.int8, scale, int(rng.integers(-30, 30)))

    def conv(x):
        w = b.constant(np.maximum(random_integers(rng, (16, 1, 1, 16)), -127), 2.0**-8)
        bias = b.constant(rng.integers(-999, 999, 16, np.int32), b.tensors[x]["scale"] * 2.0**-8)
        return b.op("CONV_2D", [x, w, bias], tensor(0.11), Padding=SAME, StrideH=1, StrideW=1)

    def add(first, second, activation=None):
        options = {"FusedActivationFunction": ACTIVATIONS[activation]}
        return b.op("ADD", [first, second], tensor(0.125), **options)

    x = b.input((1, 4, 4, 16), np.int8, 0.05, 3)
    y = add(conv(x), x)
    y = add(y, conv(y), "relu6")
    kept = conv(y)
    return b.build([add(kept, y), kept])


@pytest.mark.parametrize("runtime", live.RUNTIMES)
def test_fused_sums_equal_the_runtime(runtime):
    content = residual_blocks()
    model = jb.tflite.load(content, runtime)
    kernels = [layer._kernel.name for layer in fuse_adds(model.layers, model.inputs, model.outputs)]
    assert kernels == ["convolve_and_add", "convolve_and_add", "convolve", "add"]
    for actual, expected in zip(model(X), live.run(runtime, content, X), strict=True):
        assert_same(actual, expected)


@needs_gpu_kernels
def test_the_hopper_kernel_fuses_them_too():
    content = residual_blocks()
    total, _ = run("mosaic_gpu", jb.tflite.load(content), X)
    assert_same(total, live.run("reference", content, X)[0])
