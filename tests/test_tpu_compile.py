"""The real TPU compiler accepts the kernels. `.ci/tpu` runs these; elsewhere they skip."""

import functools
import re

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.cli.job import DIGITS_MODEL
from pallas_kernels.tpu.tiles import VMEM_BYTES
from tests.support import STAGE_KINDS, random_stage
from tests.tflite import test_models
from tests.tpu_compiler import compile_for, needs_compiler

pytestmark = needs_compiler
on_chips = pytest.mark.parametrize("chip", ["v5e", "v6e"])


def resnet50():
    """Each different convolution, as (side, channels, features, kernel, stride)."""
    layers, side, channels = [(224, 3, 64, 7, 2)], 56, 64
    for width, stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        out = side // stride
        layers += [(side, channels, width, 1, 1), (side, width, width, 3, stride)]
        layers += [(out, width, 4 * width, 1, 1), (side, channels, 4 * width, 1, stride)]
        layers += [(out, 4 * width, width, 1, 1), (out, width, width, 3, 1)]
        side, channels = out, 4 * width
    return list(dict.fromkeys(layers))


def shaped(*shape, dtype=np.int8):
    return jax.ShapeDtypeStruct(shape, dtype)


def count_kernels(program):
    return program.count('custom_call_target="tpu_custom_call"')


def assert_is_one_kernel(chip, function, *args):
    """Under `auto`, and within the VMEM that the choice of tiles allows itself."""
    program = compile_for(chip, function, *args)
    assert count_kernels(program) == 1
    (call,) = (line for line in program.splitlines() if '"tpu_custom_call"' in line)
    used = re.search(r'"used_scoped_memory_configs":\[(.*?)\]', call)[1]
    assert sum(map(int, re.findall(r'"size":"(\d+)"', used))) <= VMEM_BYTES


def layer(op, features, kind="double", **options):
    stage, _ = random_stage(np.random.default_rng(0), kind, (features,), 64)
    return functools.partial(op, bias=np.arange(features), output=stage, **options)


@on_chips
@pytest.mark.parametrize("sizes", resnet50(), ids=str)
def test_resnet50_convolutions(chip, sizes):
    side, channels, features, kernel, stride = sizes
    conv = layer(jb.qconv, features, strides=stride, padding=kernel // 2, x_zero_point=-128)
    x, w = shaped(32, side, side, channels), shaped(kernel, kernel, channels, features)
    assert_is_one_kernel(chip, conv, x, w)


@on_chips
@pytest.mark.parametrize("sizes", sorted({(s, c, k, t) for s, c, _, k, t in resnet50()}), ids=str)
def test_resnet50_patches(chip, sizes):
    side, channels, kernel, stride = sizes
    options = {"strides": stride, "padding": kernel // 2, "pad_value": -128}
    x = shaped(32, side, side, channels)
    assert_is_one_kernel(chip, lambda x: jb.im2col(x, kernel, **options), x)


@on_chips
@pytest.mark.parametrize(
    "sizes",
    [(32, 2048, 1000), (1, 2048, 1000), (1, 1, 1), (1001, 4609, 513), (70001, 3, 5)],
    ids=str,
)
def test_matmuls(chip, sizes):
    m, k, n = sizes
    matmul = layer(jb.qmatmul, n, a_zero_point=3, b_zero_point=-2)
    assert_is_one_kernel(chip, matmul, shaped(m, k), shaped(k, n))


RAGGED = [
    ((3, 37, 41, 259), (3, 3), {"strides": 2, "padding": "SAME"}),
    ((1, 5, 2999, 7), (2, 5), {"dilation": (1, 3), "padding": 1}),
    ((2, 9001, 33), (7,), {"strides": 3}),
    ((1, 9, 11, 13, 17), (3, 2, 3), {"strides": (2, 1, 2), "padding": 1}),
    ((11, 5, 3, 3, 29), (1, 3, 1), {"strides": (2, 3, 1), "padding": "SAME"}),
    ((5, 7, 7, 2100), (3, 3), {"padding": 1}),
]


@on_chips
@pytest.mark.parametrize(("shape", "kernel", "options"), RAGGED, ids=str)
def test_ragged_convolutions(chip, shape, kernel, options):
    conv = layer(jb.qconv, 131, x_zero_point=3, w_zero_point=-2, **options)
    assert_is_one_kernel(chip, conv, shaped(*shape), shaped(*kernel, shape[-1], 131))


@on_chips
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize(("shape", "kernel", "options"), RAGGED, ids=str)
def test_ragged_patches(chip, shape, kernel, options, dtype):
    x = shaped(*shape, dtype=dtype)
    assert_is_one_kernel(chip, lambda x: jb.im2col(x, kernel, **options), x)


@pytest.mark.parametrize("kind", STAGE_KINDS)
def test_every_stage_fits_beside_the_largest_tiles(kind):
    """On the chip with the least VMEM."""
    matmul = layer(jb.qmatmul, 1024, kind, b_zero_point=1)
    assert_is_one_kernel("v5e", matmul, shaped(1024, 4096), shaped(4096, 1024))


def small_network(x, w):
    y = jb.qconv(x, w, strides=2, padding=1, x_zero_point=3, output=jb.FixedPoint(2**30, 9))
    return jb.qmatmul(jb.im2col(y, 3), w.reshape(-1, 64))


X, W = shaped(8, 28, 28, 64), shaped(3, 3, 64, 64)


@pytest.mark.parametrize(("chip", "kernels"), [("v4", 0), ("v5p", 3), ("7x", 3)])
def test_other_chips(chip, kernels):
    assert count_kernels(compile_for(chip, small_network, X, W)) == kernels


def test_x64_changes_nothing():
    with jax.enable_x64():
        assert count_kernels(compile_for("v5e", small_network, X, W)) == 3


@on_chips
def test_four_chips_take_kernels_inside_shard_map_and_gather_nothing(chip):
    specs = jax.P("x"), jax.P()
    mapped = jax.shard_map(small_network, in_specs=specs, out_specs=jax.P("x"))
    for function, kernels in [(mapped, 3), (small_network, 0)]:
        program = compile_for(chip, function, X, W, count=4, specs=specs)
        assert count_kernels(program) == kernels
        assert "all-gather" not in program


def assert_model_compiles(chip, model):
    """With a kernel for each layer that has weights, but for the depthwise ones."""
    x = shaped(8, *model.inputs[0].shape[1:], dtype=model.inputs[0].dtype)
    expected = sum(layer.kind in ("CONV_2D", "FULLY_CONNECTED") for layer in model.layers)
    assert count_kernels(compile_for(chip, model, x)) == expected


@on_chips
def test_the_digits_model(chip):
    assert_model_compiles(chip, jb.tflite.load(DIGITS_MODEL))


@test_models.pytestmark[0]
@pytest.mark.parametrize(
    ("chip", "name"), [("v5e", "pretrainedResnet_quant"), ("v6e", "tf2_mobilenet_v2_1.0_224_ptq")]
)
def test_real_models(chip, name):
    assert_model_compiles(chip, test_models.load(name, "reference")[0])
