import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.quantization import stages
from tests import reference
from tests.support import assert_same, random_integers, stage_and_oracle

DTYPES = [np.int8, np.uint8, np.int16, np.int32]
EDGES = np.unique(
    np.clip(
        [s * 2**p + d for p in range(32) for s in (1, -1) for d in range(-2, 3)],
        -(2**31),
        2**31 - 1,
    )
).astype(np.int32)
COLUMNS = 124


def accumulators(rng):
    """Values around every power of two, then random ones of every magnitude."""
    shape = (400, COLUMNS)
    drawn = random_integers(rng, shape, np.int32) >> rng.integers(0, 31, shape, np.int32)
    return np.concatenate([np.repeat(EDGES[:, None], COLUMNS, 1), drawn])


def check(stage, oracle, acc):
    """Called directly, as a constant of a jit, and with the multiply that XLA's backend uses."""
    expected = oracle(acc)
    assert_same(stage(acc), expected)
    assert_same(jax.jit(lambda x: stage(x))(acc), expected)
    backend = jax.jit(lambda s, x: stages.apply(s, x, jax.lax.mulhi))
    assert_same(backend(stage._fit(acc.shape), acc), expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
def test_fixed_point_at_every_shift(rounding, dtype):
    rng = np.random.default_rng(0)
    multiplier = np.concatenate(
        [rng.choice([0, 1, 2**30, 2**31 - 1], 62), rng.integers(2**30, 2**31, 62)]
    )
    shift = np.tile(np.arange(-30, 32), 2)
    pair = stage_and_oracle("FixedPoint", multiplier, shift, -7, dtype=dtype, rounding=rounding)
    check(*pair, accumulators(rng))


@pytest.mark.parametrize("rounding", ["floor", "nearest"])
def test_integer_scale_wraps_as_the_peers_do(rounding):
    rng = np.random.default_rng(1)
    parameters = [rng.integers(0, high, COLUMNS) for high in (300, 32, 9999)]
    pair = stage_and_oracle("IntegerScale", *parameters, dtype=np.int32, rounding=rounding)
    check(*pair, accumulators(rng))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32])
@pytest.mark.parametrize("rounding", ["even", "away"])
def test_float_scale_at_every_magnitude(rounding, dtype):
    rng = np.random.default_rng(2)
    scale = 2.0 ** np.concatenate([np.arange(-40, 22), rng.uniform(-30, 4, 62)])
    pair = stage_and_oracle("FloatScale", scale, 101, dtype=dtype, rounding=rounding)
    check(*pair, accumulators(rng))


def near_ties(rng, dtype, columns=4096):
    """Accumulators, and scales within two steps of putting each on a tie."""
    acc = rng.integers(1, 2 ** rng.integers(2, 31, columns)) * rng.choice([-1, 1], columns)
    ties = rng.integers(0, 2 ** rng.integers(0, 30 if dtype == np.float64 else 8, columns)) + 0.5
    scale = (ties / np.abs(acc)).astype(dtype)
    scale += (np.spacing(scale) * rng.integers(-2, 3, columns)).astype(dtype)
    return acc.astype(np.int32)[None], scale


@pytest.mark.parametrize("rounding", ["even", "away"])
def test_float_scale_at_ties(rounding):
    acc, scale = near_ties(np.random.default_rng(3), np.float32)
    stage, oracle = stage_and_oracle("FloatScale", scale, -77, dtype=np.int16, rounding=rounding)
    check(stage, oracle, acc)
    if rounding == "away":
        fused = (acc.astype(np.float32).astype(np.float64) * scale - 77).astype(np.float32)
        assert (reference.round_half_away(fused) != oracle(acc)).any(), "no case tells an FMA"


def test_float64_scale_at_ties_that_only_its_rounded_product_reaches():
    acc, scale = near_ties(np.random.default_rng(4), np.float64)
    stage, oracle = stage_and_oracle("Float64Scale", scale, dtype=np.int32)
    check(stage, oracle, acc)
    assert_same(stage.scale, scale)
    ratios = [s.as_integer_ratio() for s in scale]
    exact = [(2 * abs(int(x)) * p + q) // (2 * q) for x, (p, q) in zip(acc[0], ratios, strict=True)]
    assert (np.abs(oracle(acc)) != exact).sum() > 100


def test_float64_scale_at_every_magnitude():
    rng = np.random.default_rng(5)
    scale = np.concatenate(
        [[0, 1e-300, 1e30], 2.0 ** np.arange(-40, 35), 2 ** rng.uniform(-40, 33, 46)]
    )
    check(*stage_and_oracle("Float64Scale", scale, 3, dtype=np.int32), accumulators(rng))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("per_column", [False, True])
def test_dequantize(per_column, per_row, dtype):
    rng = np.random.default_rng(6)
    acc = accumulators(rng)
    columns = rng.uniform(1e-4, 1, COLUMNS if per_column else ())
    rows = rng.uniform(1e-4, 1, len(acc) if per_row else ())
    check(*stage_and_oracle("Dequantize", columns, rows, dtype=dtype), acc)


def test_row_scales_may_keep_their_last_axis_or_broadcast():
    acc, rows = np.arange(24).reshape(2, 3, 4), np.float32([1, 2, 3])
    expected = (acc * rows[:, None]).astype(np.float32)
    for row_scale in (rows, np.tile(rows, (2, 1)), rows[None, :, None]):
        assert_same(jb.Dequantize(1, row_scale)(acc), expected)
    with pytest.raises(ValueError, match=r"row_scale has shape \(4,\).*\(2, 3\)"):
        jb.Dequantize(1, np.ones(4))(acc)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "bounds", [(0, 0), (5, None), (None, 90), (-(2**31), 2**31 - 1), (300, 400)]
)
def test_bounds_are_literal_and_then_the_dtype_saturates(bounds, dtype):
    low, high = bounds
    stage, oracle = stage_and_oracle("FixedPoint", 2**31 - 1, 0, 99, min=low, max=high, dtype=dtype)
    assert_same(stage(EDGES), oracle(EDGES))


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("double", [2, 3, -2, -3]),
        ("double_up", [2, 3, -1, -2]),
        ("single", [1, 3, -1, -2]),
        ("float32", [1, 2, -2, -2]),
        ("float64", [1, 3, -2, -3]),
    ],
)
def test_the_five_roundings_disagree_on_a_quarter(rounding, expected):
    assert jb.output_stage(0.5, 0.5, 1, rounding=rounding)([5, 10, -6, -10]).tolist() == expected


def test_double_rounding_can_miss_the_nearest_integer():
    assert jb.FixedPoint(1583594044, 9)(7984) == 12
    assert jb.FixedPoint(1583594044, 9, rounding="single")(7984) == 11


def test_one_channel_may_be_a_scalar_accumulator():
    assert_same(jb.FixedPoint([2**30], [0])(8), np.int8(4))
    assert_same(jb.Dequantize([0.5])(8), np.float32(4))


@pytest.mark.parametrize(
    "stage",
    [
        jb.FixedPoint([2**30, 2**31 - 1], [1, -1], 3, min=0, dtype=np.uint8, rounding="single"),
        jb.IntegerScale(3, 2, -5, rounding="nearest"),
        jb.FloatScale([0.3, 0.1], max=7),
        jb.Float64Scale([0.3, 0.1], dtype=np.int16),
        jb.Dequantize([0.3, 0.1], 2, dtype=jnp.bfloat16),
    ],
    ids=lambda stage: type(stage).__name__,
)
def test_a_stage_survives_pickle_stacking_and_export(stage):
    acc = np.arange(-20, 20, dtype=np.int32).reshape(-1, 2)
    expected = stage(acc)
    assert_same(pickle.loads(pickle.dumps(stage))(acc), expected)
    stacked = jax.tree.map(lambda p: np.stack([p, p]), stage)
    assert_same(jax.vmap(lambda s: s(acc))(stacked), np.stack([expected] * 2))
    saved = jax.export.export(jax.jit(lambda s, x: s(x)))(stage, acc).serialize()
    assert_same(jax.export.deserialize(saved).call(stage, acc), expected)


def test_a_stage_can_be_built_from_tracers():
    build = jax.jit(lambda m, s, z: jb.FixedPoint(m, s, z, min=z, max=z + 3)(jnp.arange(-2, 9) * 4))
    assert build(2**30, 1, 10).tolist() == [10, 10, 10, 11, 12, 13, 13, 13, 13, 13, 13]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jb.FixedPoint(-1, 0), ValueError, "multiplier must lie in .* has -1"),
        (lambda: jb.FixedPoint(2**31, 0), ValueError, "multiplier .* has 2147483648"),
        (lambda: jb.FixedPoint(2**70, 0), ValueError, "multiplier must lie in"),
        (lambda: jb.FixedPoint(0.5, 0), TypeError, "multiplier must be an integer"),
        (lambda: jb.FixedPoint(1, [3, 32]), ValueError, "shift .* has 32"),
        (lambda: jb.IntegerScale(1, -1), ValueError, "shift .* has -1"),
        (lambda: jb.FixedPoint(1, 0, 128), ValueError, "zero point.* 128, which is outside int8"),
        (lambda: jb.FixedPoint(1, 0, min=5, max=4), ValueError, "min is 5 and max is 4"),
        (lambda: jb.IntegerScale(1, 0, min=[0, 5], max=4), ValueError, "min must not exceed max"),
        (lambda: jb.FixedPoint(1, 0, dtype=np.float32), TypeError, "dtype .* not float32"),
        (lambda: jb.FixedPoint(1, 0, rounding="up"), ValueError, "'double_up'.* not 'up'"),
        (lambda: jb.FloatScale(np.nan), ValueError, "scale must be finite.* has nan"),
        (lambda: jb.FloatScale(1e39), ValueError, "scale must be finite"),
        (lambda: jb.Float64Scale([1, -2]), ValueError, "not negative, but has -2"),
        (lambda: jb.Dequantize(1, -0.5), ValueError, "row_scale .* has -0.5"),
        (lambda: jb.FixedPoint(1, 0)(np.ones(2)), TypeError, "input must be an integer"),
        (lambda: jb.FixedPoint([1, 2], 0)([1, 2, 3]), ValueError, r"multiplier has shape \(2,\)"),
        (lambda: jax.jit(jb.Float64Scale)(0.5), TypeError, "needs concrete values"),
    ],
)
def test_bad_parameters_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
