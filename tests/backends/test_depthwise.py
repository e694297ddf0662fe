"""The GPU kernel for depthwise convolution."""

import jax
import numpy as np
import pytest

import jaxblock as jb
from pallas_kernels.gpu import tiles as tiling
from tests import reference
from tests.ops.test_conv import check
from tests.ops.test_residual import drawn
from tests.support import STAGE_KINDS, assert_same, random_integers
from tests.targets import (
    GPU,
    IS_REAL,
    ON_HOPPER,
    lower_for_gpu,
    needs_gpu_kernels,
    run,
    sample,
    sampled,
)

pytestmark = needs_gpu_kernels

SEEDS = list(range(2 * len(STAGE_KINDS)))


@pytest.mark.parametrize("seed", SEEDS if ON_HOPPER else sample(SEEDS, 4))
def test_drawn_layers_in_strips_of_any_height(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(tiling, "strip_rows", lambda *_: seed % 8 + 1)
    rank, channels = 1 + (seed % 4 > 0), rng.choice([2, 5, 8, 32])
    kernel, strides, dilation = (rng.integers(1, high, rank) for high in (5, 4, 3))
    padding = rng.integers(0, 4, (rank, 2))
    image = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1) + rng.integers(0, 14, rank)
    check(
        "mosaic_gpu",
        rng,
        (rng.integers(1, 4), *image, channels),
        (*kernel, 1, channels * rng.choice([1, 1, 3])),
        STAGE_KINDS[seed // 2],
        strides=strides.tolist(),
        dilation=dilation.tolist(),
        padding=padding.tolist(),
        groups=channels,
    )


# The filter, the image's height, the rows of a strip, the stride, and the weights' zero point.
# Between them, an instruction takes each number of taps from one to four.
LARGE = [
    ((5, 5), 17, 14, 1, 0),
    ((3, 3), 14, 14, 1, 0),
    ((2, 7), 12, 11, 1, 0),
    ((5, 5), 13, 7, 1, 127),
    ((7, 7), 15, 6, 1, 0),
    ((7, 7), 9, 2, 2, -128),
    ((11, 1), 30, 13, 1, 0),
    ((1, 6), 9, 9, 1, 0),
    ((3, 3), 10, 8, 1, -128),
]


@pytest.mark.parametrize("case", LARGE if IS_REAL[GPU] else sampled(LARGE, 3), ids=str)
def test_large_filters_and_tall_strips(case, monkeypatch):
    kernel, height, rows, stride, w_zero_point = case
    rng, asked = np.random.default_rng(height), []
    monkeypatch.setattr(tiling, "strip_rows", lambda *_: asked.append(1) or rows)
    x, w = random_integers(rng, (2, height, 6, 12)), random_integers(rng, (*kernel, 1, 12))
    w[..., 0], w[..., 5] = -128, 127
    options = {"strides": stride, "padding": "SAME", "groups": 12}
    options |= {"x_zero_point": -77, "w_zero_point": w_zero_point}
    y = run(GPU, lambda x, w: jb.qconv(x, w, **options), x, w)
    assert asked
    assert_same(y, reference.conv(x, w, **options))


def test_a_residual_is_added_afterwards():
    layer, x, residual, expected = drawn("depthwise")
    assert_same(run(GPU, layer, x, residual), expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "reason"),
    [
        ((1, 3, 3, 3, 4), (2, 2, 2, 1, 4), "one or two spatial axes"),
        ((1, 9, 9, 4), (8, 8, 1, 4), "at most 49 taps, and the window has 64"),
        ((1, 3, 3, 4), (2, 2, 2, 4), "no grouped convolution but the depthwise one"),
    ],
)
def test_what_it_declines_is_named(x_shape, w_shape, reason):
    x, w = np.ones(x_shape, np.int8), np.ones(w_shape, np.int8)
    with pytest.raises(ValueError, match=reason):
        jb.qconv(x, w, groups=4 // w_shape[-2], backend="mosaic_gpu", interpret=True)


def test_a_vmap_beyond_its_indices_is_left_to_xla():
    for count, has_kernel in [(63, True), (64, False)]:
        x = jax.ShapeDtypeStruct((count, 64, 128, 128, 64), np.int8)
        program = lower_for_gpu(jax.vmap(lambda x: jb.qmax_pool(x, 2)), x)
        assert ("@mosaic_gpu" in program) == has_kernel
