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


def scaled(x, scale):
    fraction, exponent = np.frexp(scale)
    return reference.fixed_point(x, round(fraction * 2**31), -exponent, dtype=np.int32)


def summed(a, b, rounding, a_scale, b_scale, y_scale):
    """In steps of y_scale, for values less their zero points."""
    if rounding == "single":  # The larger ratio here is in [1/2, 1), which takes 21 bits.
        first, second = (round(float(s / y_scale) * 2**21) for s in (a_scale, b_scale))
        return (a * first + b * second + 2**20) >> 21
    common = 2 * float(max(a_scale, b_scale))
    total = scaled(a << 20, float(a_scale) / common) + scaled(b << 20, float(b_scale) / common)
    return scaled(total, common / 2**20 / float(y_scale))


@pytest.mark.parametrize(
    ("dtype", "rounding", "subtract"),
    [(np.int8, "double", False), (np.uint8, "double", True), (np.uint8, "single", False)],
)
def test_add_on_every_pair_with_traced_zero_points(dtype, rounding, subtract):
    a, b = every_pair(dtype)

    def add(a_zero_point, b_zero_point):
        points = {"a_zero_point": a_zero_point, "b_zero_point": b_zero_point, "y_zero_point": 40}
        return jb.qadd(
            a, b, **points, **SCALES, rounding=rounding, subtract=subtract, activation="relu6"
        )

    second = (reference.wide(b) - 90) * (-1 if subtract else 1)
    steps = summed(reference.wide(a) - 7, second, rounding, **SCALES)
    assert_same(jax.jit(add)(7, 90), reference.finish(steps, 40, min=40, max=100, dtype=dtype))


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
