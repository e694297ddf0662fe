"""The operators beyond a convolutional network's, against the runtimes themselves."""

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.cli import main
from jaxblock.quantization import floats
from tests.model.test_passes import steps
from tests.support import assert_same
from tests.targets import ALL_CASES
from tests.tflite import live, more_cases
from tests.tflite.builder import SAME, VALID
from tests.tflite.cases import Cases
from tests.tflite.test_operators import PROFILES, assert_matches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RUNTIMES = live.RUNTIMES if ALL_CASES else ("reference", "xnnpack")


def by_name(family):
    return family.__name__


@pytest.mark.parametrize("seed", range(4 if ALL_CASES else 1))
@pytest.mark.parametrize(("runtime", "dtype"), PROFILES if ALL_CASES else PROFILES[::2])
@pytest.mark.parametrize("family", more_cases.QUANTIZED, ids=by_name)
def test_quantized_operators_equal_the_runtime(family, runtime, dtype, seed):
    family(c := Cases(dtype, seed), runtime)
    assert_matches(c, runtime)


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("family", more_cases.PLAIN, ids=by_name)
def test_plain_operators_equal_the_runtime(family, runtime):
    family(c := Cases("int8", seed=0), runtime)
    # Closed over, the constants are open to XLA's rewriting.
    assert_matches(c, runtime, jax.jit if runtime == "xnnpack" else lambda model: model)


@pytest.mark.parametrize(
    ("family", "runtime"),
    [(more_cases.close_floats, runtime) for runtime in RUNTIMES]
    + [(more_cases.dynamic_range, runtime) for runtime in ("reference", "xnnpack")],
)
def test_close_operators_say_so_and_are_close(family, runtime):
    assert_close_and_warned(family, runtime)


def assert_close_and_warned(family, runtime):
    family(c := Cases("int8", seed=0), runtime)
    with pytest.warns(UserWarning, match=r"layers \[0, 1, 2, .*close, not exact"):
        model = jb.tflite.load(c.build(), runtime)
    expected = live.run(runtime, c.build(), *c.samples)
    for result, values in zip(model(*c.samples), expected, strict=True):
        np.testing.assert_allclose(result, values, rtol=0, atol=1e-5 * abs(values).max())


@pytest.mark.parametrize("runtime", ["reference", "xnnpack"])
def test_products_of_one_factor_and_products_that_wrap(runtime):
    c = Cases("int8", seed=0)
    x = c.random((1, 30, 32), (0.03, 4))
    c.op("REDUCE_PROD", [x, c.constant([1])], c.result((30, 32), (0.04, 11)))
    c.op("REDUCE_PROD", [x, c.constant([3])], c.result((1, 30), (0.04, 11)))
    assert_matches(c, runtime)


def test_a_dynamic_range_depthwise_filter_with_one_scale_is_warned_of():
    c = Cases("int8", seed=0)
    x, w = c.input((1, 2, 2, 3), np.float32), c.constant(np.ones((1, 1, 1, 3), np.int8), 0.1)
    c.op("DEPTHWISE_CONV_2D", [x, w], c.like(x), StrideH=1, StrideW=1, DepthMultiplier=1)
    with pytest.warns(UserWarning, match="reads a scale for each channel"):
        jb.tflite.load(c.build())


def test_the_default_log_softmax_is_within_one():
    c = Cases("int8", seed=0)
    c.op("LOG_SOFTMAX", [c.random((200, 20))], c.result((200, 20), (1 / 16, 127)))
    with pytest.warns(UserWarning, match="logarithm from the C library"):
        result = np.int32(jb.tflite.load(c.build(), "xnnpack")(*c.samples))
    differences = abs(result - live.run("xnnpack", c.build(), *c.samples)[0])
    assert differences.max() <= 1
    assert differences.mean() < 1e-3


def test_square_roots_are_correctly_rounded():
    x = np.random.default_rng(0).integers(2**23, 255 * 2**23, 10**5, np.int32).view(np.float32)
    x = np.concatenate([x, np.float32([0, 1, 4, np.nextafter(np.float32(4), 0), np.inf])])
    assert_same(jax.jit(floats.square_root)(x), np.sqrt(x))


def dilated(c, x, blocks, margins, crops, padding=VALID):
    """A convolution of 3 taps a side and a ReLU, as TensorFlow writes them for an open batch."""
    is_flat, unknown = len(blocks) == 1, c.tensors[x]["shape"]
    y = c.op("SPACE_TO_BATCH_ND", [x, c.constant(blocks), c.constant(margins)], c.like(x))
    if is_flat:
        y = c.op("EXPAND_DIMS", [y, c.constant(-3)], c.like(x, (1, *unknown)))
    w, bias, quantization = c.parameters(x, (4, 1 if is_flat else 3, 3, unknown[-1]), 0, True)
    result = c.result((1, 1, 4), quantization)
    y = c.op("CONV_2D", [y, w, bias], result, StrideH=1, StrideW=1, Padding=padding)
    if is_flat:
        y = c.op("SQUEEZE", [y], c.like(y, (1, 1, 4)), SqueezeDims=np.int32([1]))
    y = c.op("BATCH_TO_SPACE_ND", [y, c.constant(blocks), c.constant(crops)], c.like(y))
    return c.op("RELU", [y], c.like(y))


@pytest.mark.parametrize(("runtime", "dtype"), [("reference", "uint8"), ("xnnpack", "int8")])
def test_a_dilated_convolution_is_one_step(runtime, dtype):
    c = Cases(dtype, seed=0)
    dilated(c, c.random((7, 8, 3)), [2, 3], [[2, 3], [3, 4]], [[0, 1], [0, 1]])
    dilated(c, c.random((9, 3)), [4], [[8, 3]], [[0, 3]])
    assert_matches(c, runtime)
    names = steps(jb.tflite.load(c.build(), runtime))
    assert [name for name in names if name != "ShiftAndClamp"] == ["Convolve"] * 2


def test_blocks_that_are_no_dilation_stay():
    c = Cases("int8", seed=0)
    dilated(c, c.random((8, 8, 3)), [2, 2], [[0, 0]] * 2, [[0, 0]] * 2, SAME)
    dilated(c, c.random((8, 8, 3)), [2, 2], [[0, 0]] * 2, [[1, 0]] * 2)
    assert_matches(c, "reference")
    assert steps(jb.tflite.load(c.build())).count("BatchToSpace") == 2


def test_traces_and_comparisons_cover_every_output(tmp_path, capsys):
    c = Cases("int8", seed=0)
    x = c.random((6,))
    halves = c.op("SPLIT", [c.constant(1), x], [c.like(x, (1, 3)), c.like(x, (1, 3))], NumSplits=2)
    c.op("MAXIMUM", halves, c.like(halves[0]))
    model, (samples,) = jb.tflite.load(c.build()), c.samples
    (left, right), larger = model.trace(samples)
    assert_same(np.hstack([left, right]), samples)
    assert_same(larger, np.maximum(left, right))

    assert jb.tflite.compare(model, model, samples).first is None
    for dump in ([(left, right ^ 2), None], {"0.1": right ^ 2}, {f"t{halves[1]}": right ^ 2}):
        first = jb.tflite.compare(model, dump, samples).first
        assert (first.layer, first.name, first.count) == (0, f"t{halves[1]}", 6)
    with pytest.raises(ValueError, match="layer 0 has 2 outputs"):
        jb.tflite.compare(model, {0: left}, samples)

    file, data, trace = (str(tmp_path / name) for name in ("m.tflite", "x.npy", "trace.npz"))
    (tmp_path / "m.tflite").write_bytes(c.build())
    np.save(data, samples)
    assert not main(["run", file, data, "--trace", "-o", trace])
    assert list(np.load(trace)) == ["0.0", "0.1", "1"]
    np.savez(trace, **{"0.0": left, "0.1": right ^ 2})
    assert main(["compare", file, data, "--against", trace, "--check"]) == 1
    assert not main(["inspect", file])
    assert "int8[1, 3]" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "others", "options", "cause"),
    [
        ("GATHER", [[1]], {}, "indices that are negative, or not less than 1"),
        ("GATHER_ND", [[[0, -1]]], {}, "indices that are negative"),
        ("SLICE", [[0, 3, 0], [1, 2, 1]], {}, r"sizes \(1, 2, 1\) from \(0, 3, 0\) on do not fit"),
        ("SPLIT_V", [[3], 1], {"NumSplits": 1}, "cannot split axis 1"),
        ("UNPACK", [], {"Num": 4, "Axis": 1}, "count 4 outputs, but it has 1"),
        ("MIRROR_PAD", [[[0, 0], [4, 0], [0, 0]]], {}, "too few values to reflect"),
        ("REVERSE_V2", [[0, 2]], {}, "only neighbouring axes"),
        ("TILE", [[1, 2**15, 2**12]], {}, "the limit is"),
        ("REDUCE_MAX", [[1]], {}, "scale and zero point of its output"),
        ("L2_NORMALIZATION", [], {}, "scale 1/128 and the zero point 0"),
        ("L2_NORMALIZATION", [], {"FusedActivationFunction": 1}, "which no runtime applies"),
        ("LOG_SOFTMAX", [], {}, "scale 1/16 and the zero point 127"),
        ("SIN", [], {}, "SIN on int8"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(kind, others, options, cause):
    c = Cases("int8", seed=0)
    inputs = [c.random((4, 3), (0.5, 0)), *map(c.constant, others)]
    shape = (2**17, 3 * 2**12) if kind == "TILE" else (4, 3)
    c.op(kind, inputs, c.result(shape, (0.25, 0)), **options)
    with pytest.raises(ValueError, match=cause):
        jb.tflite.load(c.build())


def test_what_micro_cannot_do_is_warned_of():
    c = Cases("int8", seed=0)
    x = c.random((3, 2), (0.0371, 5))
    c.op("GELU", [x], c.like(x))
    c.op("SPACE_TO_BATCH_ND", [x, c.constant([2]), c.constant([[1, 0]])], c.like(x, (2, 2, 2)))
    with pytest.warns(UserWarning, match="TFLite Micro") as caught:
        results = jb.tflite.load(c.build(), "micro")(*c.samples)
    assert len(caught) == 2
    jax.tree.map(assert_same, list(results), live.run("reference", c.build(), *c.samples))


@pytest.mark.parametrize("runtime", ["reference", "xnnpack"])
@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_results_whose_range_was_measured_as_zero(dtype, runtime):
    more_cases.tiny_scales(c := Cases(dtype, seed=0))
    assert_matches(c, runtime)
