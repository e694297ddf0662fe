import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import STAGE_KINDS, assert_same, random_integers, random_stage
from tests.targets import BACKENDS, on_backends, run


@on_backends(range(2 * len(STAGE_KINDS)), interpreted=5)
def test_drawn_shapes_dtypes_zero_points_and_stages(backend, case):
    rng = np.random.default_rng(case)
    m, k, n = (
        int(rng.choice([1, rng.integers(2, 40), rng.integers(40, 300)], p=[0.15, 0.35, 0.5]))
        for _ in "mkn"
    )
    a = random_integers(rng, (m, k), rng.choice([np.int8, np.uint8]))
    b = random_integers(rng, (k, n), rng.choice([np.int8, np.uint8]))
    terms = {
        "a_zero_point": random_integers(rng, (), a.dtype),
        "b_zero_point": random_integers(rng, n if case % 2 else (), b.dtype),
        "bias": rng.integers(-5000, 5000, n, np.int32),
    }
    terms = {name: value for name, value in terms.items() if rng.random() < 0.75}
    stage, oracle = random_stage(rng, STAGE_KINDS[case // 2], (m, n), k)
    expected = oracle(reference.matmul(a, b, **terms))

    def layer(a, b, terms=terms, stage=stage):
        return jb.qmatmul(a, b, output=stage, **terms)

    weights = jb.prepack(b, backend=rng.choice(["xla", "native", "mosaic_gpu"])) if case % 3 else b
    traced = (terms, stage) if rng.random() < 0.5 else ()
    assert_same(run(backend, layer, a, weights, *traced), expected)


BATCHED = [
    ((7,), (7,)),
    ((2, 3, 5, 7), (7, 4)),
    ((3, 1, 5, 7), (2, 7, 4)),
    ((7,), (7, 4)),
    ((5, 7), (7,)),
    ((2, 5, 7), (7,)),
    ((7,), (2, 7, 4)),
    ((5, 7), (1, 1, 7, 4)),
    ((2, 5, 7), (2, 7, 4)),
]


@on_backends(BATCHED, interpreted=2)
def test_shapes_follow_numpy(backend, case):
    rng = np.random.default_rng(0)
    a, b = (random_integers(rng, shape) for shape in case)
    acc = reference.matmul(a, b, a_zero_point=3, b_zero_point=-2, bias=11)
    rows = rng.uniform(1, 2, acc.shape if b.ndim == 1 else acc.shape[:-1]).astype(np.float32)
    stage = jb.Dequantize(0.25, rows)

    def layer(a, b):
        return jb.qmatmul(a, b, a_zero_point=3, b_zero_point=-2, bias=11, output=stage)

    expected = np.float32(acc) * (np.float32(0.25) * (rows if b.ndim == 1 else rows[..., None]))
    assert_same(run(backend, layer, a, b), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_sums_that_float32_and_int16_get_wrong(backend):
    def layers(row, pixels):
        return jb.qmatmul(row, row.T), jb.qmatmul(pixels, np.int8([113, 113]), a_zero_point=144)

    long, short = run(backend, layers, np.full((1, 4609), 127, np.int8), np.uint8([255, 255]))
    assert_same(long, np.int32([[74338561]]))
    assert_same(short, np.int32(25086))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "shapes", [((0, 3), (3, 2)), ((4, 3), (3, 0)), ((4, 0), (0, 2)), ((0, 4, 3), (0, 3, 2))]
)
def test_empty_dimensions(backend, shapes):
    a, b = (np.ones(shape, np.int8) for shape in shapes)
    terms = {"a_zero_point": 1, "b_zero_point": 2, "bias": 40}
    actual = jb.qmatmul(
        a, b, output=jb.FixedPoint(2**30, 1), backend=backend, interpret=True, **terms
    )
    assert_same(actual, reference.fixed_point(reference.matmul(a, b, **terms), 2**30, 1))


def test_lists_and_blocked_arrays():
    rng = np.random.default_rng(1)
    a, b = random_integers(rng, (5, 20), np.uint8), random_integers(rng, (20, 3))
    expected = reference.matmul(a, b)
    assert_same(jb.qmatmul(a.tolist(), b.tolist()), expected)
    assert_same(jb.qmatmul(jb.pack(a, "nC8c"), jb.pack(b.T, "OI4i16o4i")), expected)
    assert_same(jb.qmatmul(jb.pack(a, "Ab4a"), jb.pack(b, "BA16a16b4a")), expected)


def test_only_a_sum_that_can_overflow_warns(recwarn):
    def trace(depth, **terms):
        x = jax.ShapeDtypeStruct((depth,), np.int8)
        jax.eval_shape(lambda a, b: jb.qmatmul(a, b, **terms), x, x)

    trace(131071)
    trace(33025, a_zero_point=127, b_zero_point=-128)
    assert not recwarn
    with pytest.warns(RuntimeWarning, match="131072 products can overflow"):
        trace(131072)
    with pytest.warns(RuntimeWarning, match="at most 33025"):
        trace(33026, a_zero_point=127, b_zero_point=-128)


A, B = np.ones((2, 3), np.int8), np.ones((3, 4), np.uint8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"a": np.ones((2, 3), np.float32)},
            TypeError,
            "a must be int8 or uint8, not float32.*quantize",
        ),
        ({"b": jnp.ones((3, 4), jnp.bfloat16)}, TypeError, "b must be .* not bfloat16"),
        ({"a": A.astype(np.int32)}, TypeError, "not int32"),
        ({"a": [[-1, 0, 200]]}, ValueError, "a must lie in .* has -1"),
        ({"b": B.T}, ValueError, r"cannot multiply \(2, 3\) by \(4, 3\)"),
        ({"a": np.int8(1)}, ValueError, "cannot multiply"),
        ({"a": np.stack([A] * 2), "b": np.stack([B] * 3)}, ValueError, "do not broadcast"),
        ({"a_zero_point": 128}, ValueError, "a_zero_point .* 128, which is outside int8"),
        ({"b_zero_point": -1}, ValueError, "b_zero_point .* -1, which is outside uint8"),
        ({"a_zero_point": 0.5}, TypeError, "a_zero_point must be an integer"),
        ({"a_zero_point": [1, 2]}, ValueError, "a_zero_point must be one value"),
        ({"b_zero_point": [1, 2]}, ValueError, "b_zero_point .* each of the 4 channels"),
        ({"bias": np.ones(4)}, TypeError, "bias must be an integer"),
        ({"bias": [1, 2, 3]}, ValueError, r"bias has shape \(3,\)"),
        ({"bias": 2**31}, ValueError, "bias must lie in"),
        ({"output": np.int8}, TypeError, "output must be an output stage"),
        ({"output": jb.FloatScale([1, 2])}, ValueError, r"FloatScale's scale has shape \(2,\)"),
        ({"backend": "cuda"}, ValueError, "backend must be one of 'auto'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        jb.qmatmul(**{"a": A, "b": B} | changes)
