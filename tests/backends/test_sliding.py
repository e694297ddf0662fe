"""Hopper's convolution that keeps its patches in registers, alone and with a max pool."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.ops import fused, operands
from pallas_kernels.geometry import out_shape
from tests import reference
from tests.bounds import within_bounds
from tests.support import assert_same, random_integers, scaling_stage
from tests.targets import ALL_CASES, ON_HOPPER, needs_gpu_kernels, pretend, run

pytestmark = needs_gpu_kernels

# The image, the filter and its features, the convolution's options, and the kernel's settings.
ALONE = [
    ((3, 5, 23, 64), (3, 3, 64), {"padding": 1}, {"n": 32, "strip": 3}),
    ((2, 9, 8, 3), (3, 3, 16), {"strides": 2, "padding": "SAME"}, {"widened": 2, "strip": 1}),
    ((2, 7, 6, 8), (2, 3, 48), {"strides": (3, 1), "padding": (2, (1, 3))}, {"widened": 1}),
    ((5, 6, 30, 32), (3, 2, 128), {"dilation": (1, 2), "padding": 2}, {"n": 128}),
    ((9, 33, 48, 1), (5, 5, 8), {"padding": 2}, {"widened": 4, "consumers": 4}),
    ((7, 40, 56, 64), (3, 3, 64), {"padding": 1}, {"n": 64, "consumers": 3}),
    ((4, 31, 32, 12), (7, 1, 32), {"strides": (2, 1)}, {"consumers": 2}),
]


def layer_and_sums(seed, image, filter_, options, w_zero_point=0):
    rng = np.random.default_rng(seed)
    x = random_integers(rng, image)
    w = random_integers(rng, (*filter_[:2], image[-1], filter_[2]))
    terms = {"x_zero_point": int(rng.integers(-128, 128)), "w_zero_point": w_zero_point}
    terms["bias"] = rng.integers(-9999, 9999, filter_[2], np.int32)
    acc = reference.conv(x, w, **terms, **options)
    return x, w, terms, acc


def spread(acc, kind="double", dtype=np.int8):
    """A stage and its oracle, under which few of these sums saturate."""
    multiplier = np.random.default_rng(0).integers(2**30, 2**31, acc.shape[-1])
    offset = 3 + 128 * (dtype == np.uint8)
    return scaling_stage(kind, multiplier, int(np.log2(acc.std())) - 5, offset, dtype=dtype)


@pytest.mark.parametrize(
    ("number", "case"), list(enumerate(ALONE if ON_HOPPER or ALL_CASES else ALONE[:3])), ids=str
)
def test_sliding_changes_no_value(number, case, monkeypatch):
    *shapes, options, tiles = case
    x, w, terms, acc = layer_and_sums(number, *shapes, options, (0, -128, 5)[number % 3])
    kind, dtype = ("double", "single", "even")[number % 3], (np.int8, np.uint8)[number % 2]
    stage, oracle = spread(acc, kind, dtype)
    table = np.random.default_rng(1).permutation(256).astype(dtype) if number % 3 == 2 else None
    expected = (
        oracle(acc) if table is None else table[oracle(acc).astype(int) - np.iinfo(dtype).min]
    )
    options = options | {"tiles": {"sliding": 1, **tiles}, "backend": "mosaic_gpu", "table": table}
    layer = functools.partial(jb.qconv, **terms, **options)
    with within_bounds(monkeypatch):
        if number % 3 == 1:  # A traced stage has several formulas.
            assert_same(run("mosaic_gpu", lambda x, s: layer(x, w, output=s), x, stage), expected)
        else:
            assert_same(run("mosaic_gpu", functools.partial(layer, output=stage), x, w), expected)


def conv_and_pool(x, w, terms, stage, options, window, padding, table=None, **tiles):
    first = operands.geometry(x.shape, w.shape[:2], options["strides"], options["padding"], 1)
    second = operands.geometry((len(x), *out_shape(first), 1), window, 2, padding, 1)
    packed = jax.device_get(jb.prepack(w))
    layer = fused.Layer(packed, None, **terms, output=stage, table=table)
    described = fused.as_conv_stencil(len(x), layer, None, (first, second))
    conv = dataclasses.replace(described.problem.conv, tiles=tuple(tiles.items()))
    problem = dataclasses.replace(described.problem, conv=conv)
    return lambda x: fused.conv_stencil(x, described._replace(problem=problem))


STEM, DENSE = {"strides": 2, "padding": 3}, {"strides": 1, "padding": 1}
NONE, AFTER, BOTH = (0, 0), (0, 1), (1, 1)
# The same, with the pool's window and padding.
POOLED = [
    ((3, 18, 92, 3), (7, 7, 32), STEM, (3, 3), (BOTH, BOTH), {"strip": 2, "n": 16}),
    ((2, 14, 40, 3), (7, 7, 64), STEM, (3, 3), (BOTH, AFTER), {"strip": 2}),
    ((2, 9, 20, 4), (3, 3, 16), DENSE, (2, 2), (AFTER, NONE), {}),
    ((5, 36, 48, 3), (3, 3, 64), STEM | {"padding": "SAME"}, (3, 3), (NONE, NONE), {"n": 64}),
    ((4, 21, 64, 2), (5, 5, 32), DENSE | {"padding": 2}, (2, 3), (NONE, BOTH), {"strip": 1}),
    ((3, 20, 32, 16), (3, 3, 48), DENSE, (3, 2), (AFTER, NONE), {"consumers": 2}),
    ((9, 224, 224, 3), (7, 7, 64), STEM, (3, 3), (BOTH, BOTH), {"n": 64}),
]


@pytest.mark.parametrize("case", POOLED if ON_HOPPER or ALL_CASES else POOLED[:3], ids=str)
def test_pooling_the_sums_gives_the_pool_of_the_bytes(case, monkeypatch):
    *shapes, options, window, padding, tiles = case
    x, w, terms, acc = layer_and_sums(7, *shapes, options, w_zero_point=3 * (window[0] == 2))
    stage, oracle = spread(acc)
    layers = conv_and_pool(x, w, terms, stage, options, window, padding, sliding=1, **tiles)
    padded = np.pad(oracle(acc), [NONE, *padding, NONE], constant_values=-128)
    expected = np.lib.stride_tricks.sliding_window_view(padded, window, (1, 2))[:, ::2, ::2]
    with within_bounds(monkeypatch):
        assert_same(run("mosaic_gpu", layers, x), expected.max((-2, -1)))


def test_sums_are_pooled_only_if_their_order_is_that_of_their_bytes():
    x, w, terms, acc = layer_and_sums(8, (64, 32, 32, 3), (7, 7, 64), STEM)
    stage, _ = spread(acc)

    def slides(terms=terms, table=None):
        with pretend("NVIDIA H100 80GB HBM3"):
            (plan,) = jb.explain(conv_and_pool(x, w, terms, stage, STEM, (3, 3), 1, table), x)
        return plan.config.cut.form.slides

    assert slides()
    assert not slides(table=np.arange(256)[::-1].astype(np.int8))
    assert not slides(terms | {"bias": np.full(64, 2**31 - 1, np.int32)})  # Its sums wrap.
