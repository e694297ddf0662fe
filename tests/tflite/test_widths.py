"""int4 weights and int16 activations, against the live runtimes."""

import numpy as np
import pytest

import jaxblock as jb
from tests.support import random_integers
from tests.targets import ALL_CASES
from tests.tflite import live, width_cases
from tests.tflite.cases import Cases
from tests.tflite.test_operators import assert_matches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("seed", range(4 if ALL_CASES else 1))
@pytest.mark.parametrize("runtime", live.RUNTIMES)
@pytest.mark.parametrize("family", width_cases.FAMILIES, ids=lambda family: family.__name__)
def test_operators_equal_the_runtime(family, runtime, seed):
    family(c := Cases("int8", seed, batch=1 + ALL_CASES), runtime)
    assert_matches(c, runtime)


@pytest.mark.parametrize("runtime", live.RUNTIMES)
def test_dense_sums_that_overflow_int32(runtime):
    """Five products of extremes stay within int32, so the bias and a second layer go beyond."""
    c = Cases("int8", seed=0)
    for depth, most_bias in ((5, 2**33), (1200, 1)):
        x = c.rng.choice(np.int16([-32768, 32767]), (c.batch, 30, depth))
        x[:, :2] = np.int16([[-32768], [32767]])
        w = c.rng.choice(np.int8([-128, 127]), (40, depth))
        w[:2] = np.int8([[-128], [127]])
        bias = c.rng.integers(-most_bias, most_bias, 40)
        sums = x.astype(np.int64) @ w.T + bias
        assert abs(sums).max() > 2**32
        inputs = [c.feed(x, 2**-10), c.constant(w, 0.0077), c.constant(bias, 0.0077 / 1024)]
        y = c.tensor((1, 30, 40), np.int16, 2.1)
        c.op("FULLY_CONNECTED", inputs, y, KeepNumDims=True)
    assert_matches(c, runtime)


@pytest.mark.parametrize("runtime", ["reference", "xnnpack"])
def test_ties_of_32_bit_sums(runtime):
    c, steps = Cases("int8", seed=0), {"StrideH": 1, "StrideW": 1}
    x = c.feed(c.rng.integers(-99, 99, (c.batch, 6, 6, 4), np.int16), 1.0)
    for features in (3, 8, 11):
        shape, scales = (1, 6, 6, features), np.ones(features)
        w = c.constant(c.rng.integers(-9, 9, (features, 1, 1, 4), np.int8), scales)
        bias = c.constant(np.zeros(features, np.int32), scales)
        c.op("CONV_2D", [x, w, bias], c.tensor(shape, np.int16, 4.0), **steps)
        inputs = [c.constant(shape), w, x, bias]
        c.op("TRANSPOSE_CONV", inputs, c.tensor(shape, np.int16, 4.0), **steps)
    assert_matches(c, runtime)


@pytest.mark.parametrize("runtime", ("xnnpack", "reference")[: 1 + ALL_CASES])
def test_quotients_products_and_indices_of_int16(runtime):
    def of_all_sizes(shape, scale):
        values = random_integers(c.rng, (c.batch, *shape), np.int16)
        values >>= c.rng.integers(0, 15, values.shape, np.int16)
        return c.feed(np.where(values == 0, np.int16(-32768), values), scale)

    c = Cases("int16", seed=0)
    a, b = of_all_sizes((60, 1), 3e-4), of_all_sizes((1, 60), 7e-4)
    for scale in (0.01, 2e-6):
        c.op("DIV", [a, b], c.result((60, 60), (scale, 0)), **c.activation())
    x = of_all_sizes((50, 3), 1e-4)
    c.op("REDUCE_PROD", [x, c.constant([2])], c.result((50,), (1e-5, 0)))
    w = c.constant(random_integers(c.rng, (3, 7)), 0.01)
    c.op("BATCH_MATMUL", [x, w], c.result((50, 7), (2e-4, 0)))
    table = c.constant(random_integers(c.rng, (40_000,), np.int16), 1.0)
    c.op("GATHER", [table, c.feed(np.int16([[0, 32767], [5, 9]]), 1.0)], c.like(table, (1, 2)))
    assert_matches(c, runtime)


@pytest.mark.parametrize("runtime", ("xnnpack", "micro", "reference")[: 2 + ALL_CASES])
def test_a_keyword_models_wide_scores(runtime):
    c = Cases("int8", seed=0)
    for classes, beta in ((2, 1.0), (37, 0.7)):
        scores = c.tensor((1, 300, classes), np.int16, 2**-16, -32768)
        c.op("SOFTMAX", [c.random((300, classes))], scores, Beta=beta)
        c.op("QUANTIZE", [scores], c.tensor((1, 300, classes), np.int32, beta / 2**16, 9))
    assert_matches(c, runtime)


def test_what_the_runtimes_do_not_agree_on_is_refused():
    def refused(cause, add):
        add(c := Cases("int8", seed=0))
        with pytest.raises(ValueError, match=cause):
            jb.tflite.load(c.build())

    def wide(c, scale=0.5, zero_point=0):
        return c.input((1, 2, 2, 2), np.int16, scale, zero_point)

    def depthwise(c, w, x):
        c.op("DEPTHWISE_CONV_2D", [x, w], c.like(x), StrideH=1, StrideW=1)

    ones = np.ones((1, 1, 1, 2), np.int8)
    refused(
        "int16 and int4", lambda c: depthwise(c, width_cases.nibbles(c, ones.shape, 1), wide(c))
    )
    refused("the zero point 0", lambda c: depthwise(c, c.constant(ones, 1), wide(c, 0.5, 3)))
    refused("pot_scale_int16", lambda c: c.op("ADD", [wide(c), wide(c, 0.25)], c.like(0)))
    refused("output scale 1/32768", lambda c: c.op("TANH", [wide(c)], c.like(0)))


def test_gelu_is_within_one():
    width_cases.int16_gelu(c := Cases("int8", seed=0, batch=1))
    with pytest.warns(UserWarning, match="may differ by 1"):
        results = np.int32(jb.tflite.load(c.build())(*c.samples))
    differences = abs(results - live.run("reference", c.build(), *c.samples))
    assert differences.max() <= 1
    assert differences.mean() < 0.01
