import math

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.backends import xla
from jaxblock.backends.xla import contraction, products
from pallas_kernels.geometry import Axis
from tests import reference
from tests.support import assert_same, random_integers, random_stage


@pytest.mark.parametrize(
    ("image", "kernel", "groups"),
    [((9,), (3,), 1), ((12, 11), (9, 8), 2), ((4, 5, 6), (2, 3, 2), 3)],
)
def test_the_form_that_gpus_take_is_exact_here_too(image, kernel, groups):
    rng = np.random.default_rng(0)
    x, w = random_integers(rng, (2, *image, 6)), random_integers(rng, (*kernel, 6 // groups, 12))
    geometry = tuple(Axis(size, taps, 2) for size, taps in zip(image, kernel, strict=True))
    actual = jax.jit(products.conv_by_patches, static_argnums=(2, 3))(x, w, geometry, groups)
    assert_same(actual, reference.conv(x, w, strides=2, groups=groups))


@pytest.mark.parametrize("budget", [1, 300, 1500])
def test_working_in_pieces_changes_no_value(budget, monkeypatch):
    monkeypatch.setattr(xla, "configure", lambda *_: xla.Config(budget, budget))
    rng = np.random.default_rng(budget)
    x, w = random_integers(rng, (5, 13, 9, 4)), random_integers(rng, (3, 2, 4, 5))
    options = {"strides": 2, "padding": 1, "x_zero_point": 7, "w_zero_point": -3}
    acc = reference.conv(x, w, **options)
    stage, oracle = random_stage(rng, "dequantize", acc.shape, 24)
    layer = jax.jit(lambda x: jb.qconv(x, w, output=stage, backend="xla", **options))
    assert "stablehlo.while" in layer.lower(x).as_text()
    assert_same(layer(x), oracle(acc))


@pytest.mark.parametrize("most", [1, 7, 30, 100, 10**6])
def test_tiles_stay_within_their_budget(most):
    window = contraction.tiling((5, 7, 9), most)
    assert most / 2 <= math.prod(d.step for d in window.dimensions) <= most or window.grid == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("x", "w", "options", "convolutions"),
    [
        ((1, 40, 8), (3, 8, 8), {}, ["1x1x40x8xi8"]),
        ((1, 5, 5, 5, 8), (3, 3, 3, 8, 8), {}, ["3x5x5x24xi8"]),
        ((1, 22, 22, 3), (7, 7, 3, 8), {"strides": 2}, ["1x11x11x12xi8"]),
        ((1, 9, 9, 8), (3, 3, 1, 8), {"groups": 8}, []),
    ],
    ids=["1-D", "3-D", "stem", "depthwise"],
)
def test_cpus_get_only_the_convolution_that_is_fast_there(x, w, options, convolutions):
    traced = jax.jit(lambda x, w: jb.qconv(x, w, x_zero_point=3, backend="xla", **options)).trace(
        np.ones(x, np.uint8), np.ones(w, np.uint8)
    )
    lines = traced.lower(lowering_platforms=("cpu",)).as_text().splitlines()
    inputs = [
        line.split(": (tensor<")[1].split(">")[0] for line in lines if ".convolution(" in line
    ]
    assert inputs == convolutions


def test_a_single_row_meets_int8_weights_as_two():
    layer = jax.jit(lambda a, b: jb.qmatmul(a, b, a_zero_point=9, b_zero_point=1, backend="xla"))
    packed = jb.prepack(np.ones((64, 32), np.uint8), backend="xla")
    assert (
        "(tensor<2x64xi8>, tensor<32x64xi8>)"
        in layer.lower(np.ones(64, np.uint8), packed).as_text()
    )
