import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import assert_same, random_integers, random_residual, stage_and_oracle
from tests.targets import BACKENDS, on_backends, run

# The image, the filter, the dtype, the sum's rounding and the stage's shift.
CASES = {
    "pointwise": ((2, 6, 8, 24), (1, 1, 24, 24), np.int8, "double", 8),
    "ragged": ((3, 9, 7, 16), (3, 3, 16, 37), np.uint8, "single", 10),
    "left shift": ((1, 70, 64), (2, 64, 16), np.int8, "single", -1),
    "stem": ((1, 16, 16, 3), (3, 3, 3, 32), np.uint8, "double", 8),
    "depthwise": ((1, 5, 5, 8), (3, 3, 1, 8), np.int8, "double", 7),
}


def drawn(case):
    x_shape, w_shape, dtype, rounding, shift = CASES[case]
    rng = np.random.default_rng(len(case))
    x, w = random_integers(rng, x_shape), random_integers(rng, w_shape)
    options = {"padding": "SAME", "x_zero_point": -9, "groups": x_shape[-1] // w_shape[-2]}
    multiplier = rng.integers(2**30, 2**31, w_shape[-1]) >> (11 if shift < 0 else 0)
    middle = np.iinfo(dtype).min + 130
    stage, oracle = stage_and_oracle("FixedPoint", multiplier, shift, middle, dtype=dtype)
    residual, expected = random_residual(rng, oracle(reference.conv(x, w, **options)), rounding)
    return lambda x, r: jb.qconv(x, w, output=stage, residual=r, **options), x, residual, expected


@on_backends(CASES, interpreted=2, kernel_takes=lambda case: case != "depthwise")
def test_a_fused_sum_equals_the_layer_and_then_the_sum(backend, case):
    layer, x, residual, expected = drawn(case)
    assert_same(run(backend, layer, x, residual), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_vmap_over_images_and_their_residuals(backend):
    layer, x, residual, expected = drawn("ragged")
    residual = jax.tree.map(lambda leaf: leaf[:, None] if leaf.ndim else leaf, residual)
    axes = jax.tree.map(lambda leaf: 0 if leaf.ndim else None, residual)
    assert_same(run(backend, jax.vmap(layer, (0, axes)), x[:, None], residual), expected[:, None])


def test_a_residual_that_does_not_fit_is_named():
    x, w = np.ones((1, 4, 8), np.int8), np.ones((1, 8, 8), np.int8)
    stage, scales = jb.FixedPoint(2**30, 4), {"a_scale": 1, "b_scale": 1, "y_scale": 2}
    with pytest.raises(TypeError, match=r"must be a jb\.Residual .* needs its scales"):
        jb.qconv(x, w, output=stage, residual=x)
    with pytest.raises(ValueError, match=r"residual is int8\[1, 3, 8\], but .* int8\[1, 4, 8\]"):
        jb.qconv(x, w, output=stage, residual=jb.Residual(x[:, :3], **scales))
    with pytest.raises(ValueError, match="the output stage gives int32"):
        jb.qconv(x, w, residual=jb.Residual(x, **scales))
    with pytest.raises(TypeError, match="b must be int8 or uint8"):
        jb.Residual(np.float32(x), **scales)
