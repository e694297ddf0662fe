"""Odd, unsupported and damaged files."""

import gzip
import struct
import tracemalloc
import warnings

import jax
import numpy as np
import pytest
import tflite

import jaxblock as jb
from jaxblock.cli.job import DIGITS_MODEL
from tests import reference
from tests.support import assert_same, random_integers
from tests.targets import ALL_CASES
from tests.tflite import cases, more_cases, rare_cases, stateful_cases, width_cases
from tests.tflite.builder import Builder

RNG = np.random.default_rng(0)
X, W = random_integers(RNG, (3, 2, 2, 3)), random_integers(RNG, (4, 1, 1, 3))
BIAS, SCALES = np.int32([5, -6, 700, 0]), np.float32([1, 2, 4, 8]) / 1024


def convolution():
    """Its tensors are the input, weights, bias and output, in that order."""
    b = Builder()
    inputs = [b.input((1, 2, 2, 3), np.int8, 1.0), b.constant(W, SCALES), b.constant(BIAS, SCALES)]
    b.op("CONV_2D", inputs, b.tensor((1, 2, 2, 4), np.int8, 1.0), StrideH=1, StrideW=1)
    return b


@pytest.mark.parametrize(
    ("tensor", "change"),
    [(2, {"axis": 3}), (2, {"scale": None}), (3, {"shape": ()}), (3, {"shape": (1, 1, 1, 4)})],
    ids=["bias on dimension 3", "bare bias", "unknown rank", "placeholder sizes"],
)
def test_quirks_of_converters_change_nothing(tensor, change):
    b = convolution()
    b.tensors[tensor] |= change
    accumulators = reference.conv(X, W.transpose(1, 2, 3, 0), bias=BIAS)
    expected = reference.fixed_point(accumulators, 2**30, [9, 8, 7, 6])
    assert_same(jb.tflite.load(b.build())(X), expected)


def test_one_message_lists_all_that_is_missing():
    b = Builder()
    x, wide = b.input((1, 4), np.float32), b.input((1, 4), np.uint32)
    b.op("FULLY_CONNECTED", [x, b.constant(np.ones((4, 4), np.uint8), 0.1)], b.like(x))
    b.op("ADD", [wide, wide], b.like(wide))
    for kind in ("ATAN2", "UNIQUE", "UNIQUE", "MyOp"):
        b.op(kind, [x], b.tensor((1, 4), np.float16 if kind == "ATAN2" else np.float32))
    with pytest.raises(ValueError, match="unsupported operators") as caught:
        jb.tflite.load(b.build())
    message = str(caught.value)
    wanted = ["ATAN2 (float16", "UNIQUE", "'MyOp'", "ADD on uint32", "TED on float32 and uint8"]
    assert [message.count(part) for part in wanted] == [1] * len(wanted)
    assert message.endswith("Convert it with full-integer int8 quantization")


def test_conversion_is_not_advised_where_it_would_not_help():
    b = Builder()
    x = b.input((1, 4), np.uint32)
    b.op("ADD", [x, x], b.like(x))
    with pytest.raises(ValueError, match="ADD on uint32") as caught:
        jb.tflite.load(b.build())
    assert "Convert" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\x1c\0\0", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (gzip.compress(b"model", mtime=0), "gzip"),
        (b"\x08\x07\x12\x07pytorch:\x00", "not a .tflite model"),
        (b"\xff\xff\xff\x7fTFL3", "truncated or damaged"),
    ],
)
def test_foreign_files(content, cause, tmp_path):
    (path := tmp_path / "m.tflite").write_bytes(content)
    with pytest.raises(ValueError, match=rf"m\.tflite: .*{cause}"):
        jb.tflite.load(path)


def test_truncation_anywhere():
    content = DIGITS_MODEL.read_bytes()
    for length in [*range(8, len(content) - 4, 211), len(content) - 4]:
        with pytest.raises(ValueError, match="truncated"):
            jb.tflite.load(content[:length])


@pytest.mark.parametrize(
    ("tensor", "change", "cause"),
    [
        (0, {"shape": (1, 2**20, 2**20, 3)}, r"tensor 0.*2\*\*31 elements"),
        (0, {"shape": (1, -2, 2, 3)}, "negative"),
        (0, {"shape": (1, 2, 2, 5)}, r"operator 0 \(CONV_2D\).*5 channels"),
        (0, {"shape": (1, 9000, 9000, 3)}, r"gives the shape \(1, 9000, 9000, 4\), but the file"),
        (3, {"shape": (1, 9000, 9000, 4)}, r"gives the shape \(1, 2, 2, 4\), but the file"),
        (0, {"scale": np.nan}, "scale of tensor 0.*finite"),
        (0, {"scale": None}, "must have one scale"),
        (3, {"zero_point": 200}, r"zero point of tensor 3.*\[-128, 127\]"),
        (1, {"shape": (4000, 1, 1, 3)}, "takes 12,000 bytes, but the buffer has 12"),
        (1, {"data": None}, "holds no data"),
        (1, {"axis": 3}, "4 along axis 0"),
        (1, {"zero_point": 1}, "must have the zero point 0"),
        (2, {"shape": (2,), "data": BIAS[:2]}, r"bias must be int32\[4\]"),
    ],
)
def test_tensors_that_make_no_sense(tensor, change, cause):
    b = convolution()
    b.tensors[tensor] |= change
    with pytest.raises(ValueError, match=cause):
        jb.tflite.load(b.build())


def test_graphs_that_make_no_sense():
    with pytest.raises(ValueError, match="tensor index 99 is beyond the file's 4 tensors"):
        jb.tflite.load(convolution().build(outputs=[99]))
    b = convolution()
    b.op("RELU", [3], 0)
    with pytest.raises(ValueError, match="overwrites tensor 0"):
        jb.tflite.load(b.build([3]))
    b = convolution()
    b.tensors[1]["data"], b.inputs = None, [0, 1]
    with pytest.raises(ValueError, match="only constant weights are supported"):
        jb.tflite.load(b.build())


def test_wrong_arguments():
    with pytest.raises(ValueError, match=r"'reference', 'micro', 'xnnpack', .*, not 'tflm'"):
        jb.tflite.load(DIGITS_MODEL, "tflm")
    with pytest.raises(TypeError, match="a path or a model's bytes"):
        jb.tflite.load(3)


def test_a_name_cannot_steer_a_terminal():
    b = convolution()
    b.tensors[0]["name"] = "\x1b[2Jnaïve"
    assert jb.tflite.load(b.build()).inputs[0].name == "\N{REPLACEMENT CHARACTER}[2Jnaïve"


def mutants(content, rng, count):
    """Files with one word changed outside the weights, where a change would be harmless."""
    model, weights = tflite.Model.GetRootAs(content), set()
    for buffer in map(model.Buffers, range(model.BuffersLength())):
        if buffer.DataLength() > 32:
            start = content.find(buffer.DataAsNumpy().tobytes())
            weights.update(range(start, start + buffer.DataLength()))
    places = [place for place in range(0, len(content) - 3, 4) if place not in weights]
    for place in rng.choice(places, count):
        (old,) = struct.unpack_from("<I", content, place)
        values = [0, 1, 7, 2**15, 2**30, 2**31 - 1, 2**31, 2**32 - 1, old + 1, old ^ 4, old ^ 256]
        new = struct.pack("<I", int(rng.choice(values)) % 2**32)
        yield content[:place] + new + content[place + 4 :]


def load_in_little_memory(content):
    tracemalloc.start()
    try:
        with warnings.catch_warnings(action="ignore"):
            return jb.tflite.load(content)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**26


@pytest.mark.parametrize(
    "family",
    [
        family
        for module in (cases, more_cases, rare_cases, stateful_cases, width_cases)
        for family in module.FAMILIES
    ],
    ids=lambda family: family.__name__,
)
def test_a_mutant_is_refused_or_can_run(family):
    family(c := cases.Cases("int8", seed=0))
    refused, count = 0, 100 if ALL_CASES else 15 if family in cases.FAMILIES else 6
    for mutant in mutants(c.build(), c.rng, count):
        try:
            model = load_in_little_memory(mutant)
        except ValueError as error:
            assert str(error).startswith("cannot load the model: ")
            refused += 1
            continue
        inputs = [jax.ShapeDtypeStruct(t.shape or (1,), t.dtype) for t in model.inputs]
        assert len(jax.eval_shape(model.trace, *inputs)) == len(model.layers)
    assert refused
