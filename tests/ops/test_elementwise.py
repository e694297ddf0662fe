import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import assert_same, random_integers

SCALES = {"a_scale": np.float32(0.05), "b_scale": np.float32(0.0731), "y_scale": np.float32(0.1)}


def every_pair(dtype):
    values = np.arange(256).astype(dtype)
    return values[:, None], values


@pytest.mark.parametrize(
    ("dtype", "rounding", "subtract"),
    [(np.int8, "double", False), (np.uint8, "double", True), (np.uint8, "single", False)],
)
def test_add_on_every_pair_with_traced_zero_points(dtype, rounding, subtract):
    a, b = every_pair(dtype)

    def add(**points):
        return jb.qadd(
            a, b, **points, **SCALES, rounding=rounding, subtract=subtract, activation="relu6"
        )

    centred = reference.wide(a) - 7, reference.wide(b) - 90
    steps = reference.add(*centred, **SCALES, rounding=rounding, sign=-1 if subtract else 1)
    total = jax.jit(add)(a_zero_point=7, b_zero_point=90, y_zero_point=40)
    assert_same(total, reference.finish(steps, 40, min=40, max=100, dtype=dtype))


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_add_with_scales_that_tie_or_lie_far_apart(rounding):
    a, b = every_pair(np.int8)
    ratios = [(1, 1, 2), (1, 0.5, 4), (1e-9, 1, 1), (3e-10, 1, 2), (1, 1e-3, 4e3), (1, 1, 2e-6)]
    for scales in np.float32(ratios):
        named = dict(zip(SCALES, scales, strict=True))
        total = jb.qadd(a, b, **named, a_zero_point=127, b_zero_point=-128, rounding=rounding)
        steps = reference.add(reference.wide(a) - 127, reference.wide(b) + 128, *scales, rounding)
        assert_same(total, reference.finish(steps))


def test_multiply_gives_int32_or_applies_a_per_channel_stage_under_vmap():
    rng = np.random.default_rng(0)
    a, b = random_integers(rng, (6, 9, 3)), random_integers(rng, (3,), np.uint8)
    products = (reference.wide(a) + 5) * (reference.wide(b) - 130)
    points = {"a_zero_point": -5, "b_zero_point": 130}
    assert_same(jb.qmul(a, b, **points), products.astype(np.int32))
    stage = jb.FixedPoint(2**30, [5, 6, 7], 3)
    result = jax.vmap(lambda row: jb.qmul(row, b, **points, output=stage))(a)
    assert_same(result, reference.fixed_point(products, 2**30, [5, 6, 7], 3))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": np.ones(3, np.float32)}, TypeError, "quantize it first"),
        ({"b": np.ones(2, np.int8)}, ValueError, r"\(3,\) and \(2,\) do not broadcast"),
        ({"a_scale": 0.0}, ValueError, "a_scale must be finite and positive"),
        ({"b_scale": [1.0, 2.0]}, ValueError, "b_scale must be one value"),
        ({"y_scale": 1e-9}, ValueError, "check the scales"),
        ({"y_scale": 1e9, "rounding": "single"}, ValueError, "check the scales"),
        ({"b_zero_point": 128}, ValueError, "outside int8"),
        ({"rounding": "even"}, ValueError, "'double', 'single'"),
    ],
)
def test_add_refuses(change, error, message):
    with pytest.raises(error, match=message):
        jb.qadd(**{"a": np.ones(3, np.int8), "b": np.ones(3, np.int8), **SCALES, **change})


def test_a_traced_scale_is_refused():
    with pytest.raises(TypeError, match="a_scale must be concrete"):
        jax.jit(lambda s: jb.qadd([1], [2], **SCALES | {"a_scale": s}))(0.5)
