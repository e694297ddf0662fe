import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.quantization import floats
from tests import reference
from tests.support import assert_same, random_integers


def expected_quantized(x, scale, zero_point, dtype=np.int8, rounding="even"):
    steps = (np.float32(x) / np.float32(scale)).astype(np.float64)
    rounded = np.rint(steps) if rounding == "even" else reference.round_half_away(steps)
    return reference.finish(rounded, zero_point, dtype=dtype)


@pytest.mark.parametrize("divisors", [(), (500,), (400, 500)])
def test_division_is_correctly_rounded(divisors):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(400, 500)) * 2.0 ** rng.integers(-40, 40, (400, 500)))
    y = np.float32(2 ** rng.uniform(-40, 40, divisors))
    assert_same(jax.jit(lambda x, y: floats.divide(x, jnp.broadcast_to(y, x.shape)))(x, y), x / y)


@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("scale", [2 / 255, 0.1, 0.5, np.linspace(0.003, 7, 300)])
def test_quantize_at_ties(scale, rounding):
    ties = np.float32((np.arange(-130, 130) + 0.5)[:, None] * np.float32(scale))
    x = np.concatenate([np.nextafter(ties, np.float32(to)) for to in (-1e9, ties, 1e9)])
    expected = expected_quantized(x, scale, 3, rounding=rounding)

    def quantize(x, scale=scale):
        return jb.quantize(x, scale, 3, rounding=rounding)

    assert_same(quantize(x), expected)
    assert_same(jax.jit(quantize)(x), expected)
    assert_same(jax.jit(quantize)(x, np.float32(scale)), expected)


@pytest.mark.parametrize("rounding", ["even", "away"])
@pytest.mark.parametrize("zero_point", [-128, 127])
def test_bytes_near_every_tie_and_whole_step_at_any_scale(zero_point, rounding):
    powers = np.random.default_rng(2).uniform(-100, 100, 200)
    scale = np.float32([*2**powers, 1, 1 - 2**-24, 2**-110, 1e38, 3e38])[:, None]
    with np.errstate(over="ignore"):
        halves = np.float32(np.arange(-520, 521) / 2 * np.float64(scale)).clip(-3e38, 3e38)
    x = np.hstack([(halves.view(np.int32) + steps).view(np.float32) for steps in range(-2, 3)])
    x[np.isnan(x)] = 0  # What lies just before a zero.
    expected = expected_quantized(x, scale, zero_point, rounding=rounding)
    assert_same(jb.quantize(x, scale, zero_point, rounding=rounding), expected)


def test_a_traced_zero_point_outside_the_dtype_still_saturates():
    x, zero_point = (
        np.float32([[-1e9, -1e3, -300, 0, 900, 1e9]] * 3),
        np.int32([200, -1000, 2**31 - 1]),
    )
    y = jax.jit(lambda zero_point: jb.quantize(x, 1.0, zero_point, axis=0))(zero_point)
    assert_same(y, np.int8(np.clip(np.int64(x) + zero_point[:, None], -128, 127)))


def test_every_pixel_value_quantizes_as_in_numpy():
    x = np.arange(256, dtype=np.float32) / np.float32(127.5) - 1
    assert_same(jax.jit(lambda x: jb.quantize(x, 2 / 255))(x), expected_quantized(x, 2 / 255, 0))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32])
def test_quantize_saturates_and_sends_nan_to_the_zero_point(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    zero = 0 if dtype == np.int32 else 5
    result = jb.quantize([np.inf, -np.inf, 3e38, np.nan, 0, -0.0, 1e-42], 0.01, zero, dtype=dtype)
    assert_same(result, np.array([greatest, least, greatest] + [zero] * 4, dtype))


def test_scales_run_along_an_axis_or_broadcast():
    rng = np.random.default_rng(1)
    x, scale, zero_point = rng.normal(size=(3, 4, 3)), np.float32([0.1, 0.02, 0.3]), [1, -2, 3]
    columns = scale[:, None, None], np.reshape(zero_point, (3, 1, 1))
    q = expected_quantized(x, *columns)
    assert_same(jb.quantize(x, scale, zero_point, axis=0), q)
    assert_same(jb.quantize(x, *columns), q)
    assert_same(
        jb.dequantize(q, scale, zero_point, axis=0), np.float32(q - columns[1]) * columns[0]
    )


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_quantize_undoes_dequantize(dtype):
    q = random_integers(np.random.default_rng(2), 2000, dtype)
    assert_same(jb.quantize(jb.dequantize(q, 0.037, 11), 0.037, 11, dtype=dtype), q)


@pytest.mark.parametrize(
    ("low", "high", "options", "scale", "zero_point"),
    [
        (-1, 3, {}, 4 / 255, -64),
        (2, 6, {}, 6 / 255, -128),
        (-6, -2, {"dtype": np.uint8}, 6 / 255, 255),
        (0, 0, {}, 1, -128),
        (-1, 3, {"symmetric": True}, 3 / 127, 0),
        (-5, 3, {"symmetric": True, "dtype": np.uint8}, 5 / 127, 128),
    ],
)
def test_choose_quantization(low, high, options, scale, zero_point):
    def choose(low, high):
        return jb.choose_quantization(low, high, **options)

    for found in (choose(low, high), jax.jit(choose)(low, high)):
        assert_same(found[0], np.float32(scale))
        assert_same(found[1], np.int32(zero_point))


def test_a_concrete_range_stays_concrete_inside_jit():
    def layer(acc):
        return jb.output_stage(1, 1, *jb.choose_quantization(0, 510))(acc)

    assert jax.jit(layer)(np.int32(100)) == -78


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jb.quantize([1.0], np.nan), ValueError, "scale must be finite.* nan"),
        (lambda: jb.quantize([1.0], -1), ValueError, "positive.* has -1"),
        (lambda: jb.quantize([1.0], 0), ValueError, "positive.* has 0"),
        (lambda: jb.quantize([1.0], 1, 200), ValueError, "200, which is outside int8"),
        (lambda: jb.quantize([1.0], 1, 2, dtype=np.int32), ValueError, "have no zero point"),
        (lambda: jb.quantize([1j], 1), TypeError, "real numbers"),
        (lambda: jb.quantize(np.ones((2, 3)), [1, 1]), ValueError, r"scale has shape \(2,\)"),
        (lambda: jb.dequantize([1.5], 1), TypeError, "q must be an integer"),
        (lambda: jb.choose_quantization(2, 1), ValueError, "low <= high"),
        (lambda: jb.choose_quantization([0, np.nan], 1), ValueError, r"\[nan, 1.0\]"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
