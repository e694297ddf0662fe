"""Comparing runs, and exporting layers."""

import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import assert_same
from tests.tflite.builder import SAME, Builder
from tests.tflite.cases import Cases

X = np.int8([[4, 8], [-10, 1], [2, 12]])


@pytest.fixture(scope="module")
def content():
    b = Builder()
    x = b.input((1, 2), np.int8, 0.5, name="x")
    x = b.op("RESHAPE", [x, b.constant([1, 2])], b.like(x))
    y = b.tensor((1, 2), np.int8, 1.0, name="dense")
    b.op("FULLY_CONNECTED", [x, b.constant(np.eye(2, dtype=np.int8), 0.5)], y)
    return b.build()


def test_two_runtimes(content):
    model = jb.tflite.load(content)
    result = jb.tflite.compare(model, jb.tflite.load(content, "xnnpack"), X)
    assert result.first == jb.tflite.Difference(1, "FULLY_CONNECTED", "dense", (3, 2), 2, 1, (1, 0))
    assert "layer 1 (FULLY_CONNECTED), in 2 of 6 values, by up to 1" in str(result)
    assert jb.tflite.compare(model, model, X).first is None


def test_a_model_loads_inside_jit(content):
    result = jax.jit(lambda x: jb.tflite.load(content)(x))(X)
    assert_same(result, np.int8([[1, 2], [-3, 0], [1, 3]]))


def test_a_dump_by_name_index_or_place(content):
    model, dump = jb.tflite.load(content), np.int8([1, 2, -3, 0, 1, -128])
    for other in ({"x": X, "dense": dump}, {"1": dump}, {1: dump, 0: X}, [None, dump]):
        first = jb.tflite.compare(model, other, X).first
        assert (first.layer, first.count, first.largest, first.position) == (1, 1, 131, (2, 1))


@pytest.mark.parametrize(
    ("dump", "message"),
    [
        ({"Dense": X}, "'Dense' is not one layer"),
        ({}, "no layer"),
        ({1: X, "dense": X}, "layer 1 twice"),
        ([X], "1 tensors for 2 layers"),
        ({1: X.T}, r"must be int8\[3, 2\].*is int8\[2, 3\]"),
        ({1: X.view(np.uint8)}, "but is uint8"),
    ],
)
def test_a_dump_that_does_not_fit(content, dump, message):
    with pytest.raises(ValueError, match=message):
        jb.tflite.compare(jb.tflite.load(content), dump, X)


def test_comparisons_of_different_things_are_refused(content):
    model = jb.tflite.load(content)
    with pytest.raises(ValueError, match=r"same layers add up, not \[0\] and \[1\]"):
        jb.tflite.compare(model, {0: X}, X) + jb.tflite.compare(model, {1: X}, X)
    with pytest.raises(TypeError, match="a model or dumped tensors, not 'micro'"):
        jb.tflite.compare(model, "micro", X)


def test_an_exported_convolution_can_be_recomputed_from_its_file(tmp_path):
    c = Cases("uint8", seed=0)
    x = c.random((5, 5, 3))
    w, bias, quantization = c.parameters(x, (6, 3, 2, 3), 0, False)
    y = c.result((3, 5, 6), quantization)
    c.op("CONV_2D", [x, w, bias], y, StrideH=2, StrideW=1, FusedActivationFunction=3)
    model, weights = jb.tflite.load(c.build()), c.tensors[w]["data"]

    jb.tflite.export_layer(model, 0, tmp_path / "layer.npz", *c.samples)
    with np.load(tmp_path / "layer.npz") as file:
        f = dict(file)
    assert_same(f["weights"], weights)
    assert_same(f["input"], c.samples[0])
    accumulators = reference.conv(
        f["input"],
        f["weights"].transpose(1, 2, 3, 0),
        strides=f["strides"],
        padding=str(f["padding"]),
        x_zero_point=f["input_zero_point"],
        w_zero_point=f["weight_zero_point"],
        bias=f["bias"],
    )
    assert_same(f["accumulators"], accumulators)
    bounds = {"min": f["output_min"], "max": f["output_max"], "dtype": np.uint8}
    scaling = f["multiplier"], f["shift"], f["output_zero_point"]
    assert_same(f["output"], reference.fixed_point(accumulators, *scaling, **bounds))
    assert_same(f["output"], model(*c.samples))

    tags = {"layout": "nChw4c", "weight_layout": "Ohwi4o"}
    blocked = jb.tflite.export_layer(model, 0, tmp_path / "layer.npz", *c.samples, **tags)
    padded = np.pad(accumulators, [(0, 0)] * 3 + [(0, 2)]).reshape(2, 3, 5, 2, 4)
    assert_same(blocked["accumulators"], np.moveaxis(padded, 3, 1))
    padded = np.pad(weights, [(0, 2)] + [(0, 0)] * 3).reshape(2, 4, 3, 2, 3)
    assert_same(blocked["weights"], np.moveaxis(padded, 1, -1))
    assert blocked["output_dims"].tolist() == [2, 6, 3, 5]
    assert [path.name for path in tmp_path.iterdir()] == ["layer.npz"]


def test_other_layers_export_the_files_own_weights(tmp_path):
    c, path, strides = Cases("int8", seed=0), tmp_path / "layer.npz", {"StrideH": 2, "StrideW": 2}
    x = c.random((2, 2, 3))
    up, depthwise = c.parameters(x, (4, 3, 3, 3), 0, True), c.parameters(x, (1, 2, 2, 4), 3, True)
    y = c.result((4, 4, 4), up[2])
    c.op("TRANSPOSE_CONV", [c.constant([1, 4, 4, 4]), up[0], x, up[1]], y, Padding=SAME, **strides)
    c.op("DEPTHWISE_CONV_2D", [y, *depthwise[:2]], c.result((2, 2, 4)), **strides)
    model = jb.tflite.load(c.build(), "xnnpack")
    for index, ((w, bias, _), y) in enumerate(
        zip((up, depthwise), model.trace(*c.samples), strict=True)
    ):
        f = jb.tflite.export_layer(model, index, path, *c.samples)
        assert_same(f["weights"], c.tensors[w]["data"])
        assert_same(f["bias"], c.tensors[bias]["data"])
        assert_same(f["output"], y)
        assert_same(y, reference.float_scale(f["accumulators"], f["scale"], f["output_zero_point"]))
    grouped = jb.tflite.export_layer(model, 1, path, *c.samples, weight_layout="Goihw4g")
    assert_same(grouped["weights"].ravel(), c.tensors[depthwise[0]]["data"].ravel())


def test_a_dense_layer_and_a_layer_without_weights(content, tmp_path):
    model = jb.tflite.load(content)
    f = jb.tflite.export_layer(model, 1, tmp_path / "dense.npz", X, layout="nC4c")
    assert_same(f["accumulators"], np.pad(np.int32(X), [(0, 0), (0, 2)])[:, None])
    assert f["scale"].tolist() == [0.25, 0.25]
    with pytest.raises(ValueError, match=r"a layer with weights, \[1\], not 0"):
        jb.tflite.export_layer(model, 0, tmp_path / "reshape.npz", X)
