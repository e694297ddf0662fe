import math

import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import STAGE_KINDS, assert_same, random_integers, random_stage
from tests.targets import BACKENDS, on_backends, run


def check(backend, rng, x_shape, w_shape, kind="double", **options):
    x = random_integers(rng, x_shape, rng.choice([np.int8, np.uint8]))
    w = random_integers(rng, w_shape, rng.choice([np.int8, np.uint8]))
    terms = {
        "x_zero_point": random_integers(rng, (), x.dtype),
        "w_zero_point": random_integers(rng, w_shape[-1:] if rng.random() < 0.5 else (), w.dtype),
        "bias": rng.integers(-5000, 5000, w_shape[-1], np.int32),
    }
    terms = {k: v for k, v in terms.items() if k == "x_zero_point" or rng.random() < 0.6}
    acc = reference.conv(x, w, **terms, **options)
    stage, oracle = random_stage(rng, kind, acc.shape, math.prod(w_shape[:-1]))

    def layer(x, w, terms=terms, stage=stage):
        return jb.qconv(x, w, output=stage, **terms, **options)

    if rng.random() < 0.6:
        w = jb.prepack(
            w, groups=options.get("groups", 1), backend=rng.choice(["xla", "native", "mosaic_gpu"])
        )
    traced = (terms, stage) if rng.random() < 0.5 else ()
    assert_same(run(backend, layer, x, w, *traced), oracle(acc))


@on_backends(range(3 * len(STAGE_KINDS)), interpreted=5)
def test_drawn_geometry_dtypes_zero_points_and_stages(backend, case):
    rng = np.random.default_rng(case)
    rank = case % 3 + 1
    kernel, strides, dilation = (rng.integers(1, high, rank) for high in (5 - rank // 3, 4, 3))
    padding = rng.integers(0, 4, (rank, 2))
    least = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1)
    image = least + rng.integers(0, [40, 14, 5][rank - 1], rank)
    groups, channels, features = rng.choice([1, 1, 2, 3]), *rng.choice([1, 3, 16, 21, 40], 2)
    if backend.startswith("mosaic"):  # What kernels decline is tested with the choice of backends.
        groups, strides[: 2 * (rank == 3 and backend == "mosaic_gpu")] = 1, 1
    check(
        backend,
        rng,
        (rng.integers(1, 4), *image, groups * channels),
        (*kernel, channels, groups * features),
        STAGE_KINDS[case // 3],
        strides=strides.tolist(),
        dilation=dilation.tolist(),
        padding=padding.tolist(),
        groups=groups,
    )


LAYERS = {
    "stem": ((1, 23, 22, 3), (7, 7, 3, 64), {"strides": 2, "padding": 3}),
    "same": ((3, 14, 14, 64), (3, 3, 64, 64), {"padding": "SAME"}),
    "odd image, stride 2": ((1, 7, 9, 144), (3, 3, 144, 136), {"strides": 2, "padding": "SAME"}),
    "even image, stride 2": ((2, 8, 8, 48), (3, 3, 48, 32), {"strides": 2, "padding": 1}),
    "pointwise": ((2, 5, 6, 24), (1, 1, 24, 20), {}),
    "pointwise, stride 2": ((2, 6, 6, 32), (1, 1, 32, 16), {"strides": 2}),
    "pointwise, padded": ((1, 3, 3, 16), (1, 1, 16, 16), {"padding": (2, (0, 1))}),
    "padding beyond the filter": ((1, 2, 3, 16), (2, 2, 16, 16), {"padding": 4}),
    "no interior": ((2, 5, 5, 16), (3, 3, 16, 16), {"dilation": 4, "padding": 4}),
    "filter as large as the image": ((1, 4, 5, 9), (4, 5, 9, 1), {}),
    "large filter": ((1, 12, 11, 2), (9, 9, 2, 3), {"padding": "SAME"}),
    "one row": ((70, 1, 64, 16), (3, 3, 16, 16), {"padding": 1}),
    "one pixel": ((130, 1, 1, 32), (3, 3, 32, 16), {"padding": 1}),
    "depthwise": ((2, 9, 9, 12), (3, 3, 1, 12), {"groups": 12, "padding": "SAME", "strides": 2}),
    "depth multiplier": ((1, 8, 5), (3, 1, 15), {"groups": 5, "dilation": 2}),
    "large depthwise": (
        (1, 20, 12, 3),
        (9, 8, 1, 6),
        {"groups": 3, "strides": (2, 1), "dilation": (2, 1), "padding": 1},
    ),
    "grouped pointwise": ((1, 4, 4, 6), (1, 1, 2, 9), {"groups": 3}),
}


@on_backends(LAYERS, interpreted=6, kernel_takes=lambda name: "groups" not in LAYERS[name][2])
def test_layers(backend, case):
    x_shape, w_shape, options = LAYERS[case]
    check(backend, np.random.default_rng(len(case)), x_shape, w_shape, **options)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding", "shape"),
    [
        ((0, 5, 3), (3, 3, 2), "SAME", (0, 5, 2)),
        ((2, 5, 3), (3, 3, 0), "SAME", (2, 5, 0)),
        ((2, 0, 3), (3, 3, 2), "SAME", (2, 0, 2)),
        ((2, 0, 3), (3, 3, 2), 2, (2, 2, 2)),
        ((2, 5, 0), (3, 0, 2), "VALID", (2, 3, 2)),
    ],
)
def test_empty_dimensions(backend, x_shape, w_shape, padding, shape):
    x, w = np.ones(x_shape, np.int8), jb.prepack(np.ones(w_shape, np.int8), backend=backend)
    actual = jb.qconv(
        x, w, padding=padding, x_zero_point=5, bias=7, backend=backend, interpret=True
    )
    assert_same(actual, np.full(shape, 7, np.int32))


def test_blocked_arrays_are_read_by_their_letters():
    rng = np.random.default_rng(2)
    x, w = random_integers(rng, (2, 5, 6, 10)), random_integers(rng, (3, 2, 5, 6))
    expected, image = reference.conv(x, w, groups=2), jb.pack(x, "nChw8c", source="nhwc")
    grouped = jb.pack(w.reshape(3, 2, 5, 2, 3), "gOIhw4i4o", source="hwigo")
    assert_same(jb.qconv(image, jb.pack(w, "OIhw4i16o4i", source="hwio"), groups=2), expected)
    assert_same(jb.qconv(image, grouped, groups=2), expected)
    with pytest.raises(ValueError, match="w holds 2 groups, but groups is 1"):
        jb.qconv(image, grouped)


X, W = np.ones((1, 4, 4, 6), np.int8), np.ones((3, 3, 6, 4), np.int8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X.astype(np.float32)}, TypeError, "x must be int8 or uint8, not float32"),
        ({"w": W.astype(np.float16)}, TypeError, "w must be int8 or uint8, not float16"),
        ({"x": X[..., :5]}, ValueError, "has 5 channels, but w .* expects 6"),
        ({"x": X[0, 0]}, ValueError, "1 to 3 spatial axes"),
        ({"w": W[0]}, ValueError, "w must be .* with 4 axes"),
        (
            {"x": X[:, :2]},
            ValueError,
            r"spans \(3, 3\) pixels, which is larger than the padded image, \(2, 4\)",
        ),
        ({"dilation": 2}, ValueError, r"spans \(5, 5\)"),
        ({"groups": 3}, ValueError, "groups=3 does not divide the 4 output channels"),
        ({"groups": 0}, ValueError, "groups must be at least 1"),
        ({"strides": 0}, ValueError, "strides must be one positive integer"),
        ({"strides": (1, 1, 1)}, ValueError, "each of the 2 spatial axes"),
        ({"strides": 1.5}, TypeError, "strides takes integers"),
        ({"padding": "CIRCULAR"}, ValueError, "'SAME', 'VALID', not 'CIRCULAR'"),
        ({"padding": -1}, ValueError, "none negative"),
        ({"padding": [(1, 1)]}, ValueError, "each of the 2 spatial axes"),
        ({"x_zero_point": 128}, ValueError, "x_zero_point .* outside int8"),
        ({"w_zero_point": [0, 0, 0, -129]}, ValueError, "w_zero_point .* -129"),
        ({"x": jb.pack(X, "aBcd8b")}, ValueError, "'aBcd8b' do not say which axes"),
        ({"w": jb.pack(W, "abcd")}, ValueError, "'abcd' do not say which axes"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        jb.qconv(**{"x": X, "w": W} | changes)
