"""Dumps in a device's layout, in Python and on the command line, and `jaxblock convert`."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from tests.layout import oracle
from tests.support import assert_same, random_integers
from tests.tflite.builder import Builder

X = random_integers(np.random.default_rng(0), (3, 2, 3, 18))
NCHW = np.moveaxis(X, -1, 1)
ROWS = X.reshape(3, -1)


def stored(x, tag):
    """A buffer as a device leaves it, with rubbish in its padding."""
    where, length = oracle.offsets(jb.Layout(tag).abstract.tag, x.shape)
    flat = np.full(length, 77, x.dtype)
    flat[where] = x
    return flat


def unsigned(x):
    return (x.astype(np.int16) + 128).astype(np.uint8)


@pytest.fixture(scope="module")
def content():
    """Its layers give the image, then that with one spatial axis, and then with none."""
    b = Builder()
    x = b.input((1, 2, 3, 18), np.int8, 0.5)
    for shape in (1, 2, 3, 18), (1, 6, 18), (1, 108):
        y = b.tensor(shape, np.int8, 0.5, name=f"rank{len(shape)}")
        x = b.op("RESHAPE", [x, b.constant(list(shape))], y)
    return b.build()


@pytest.fixture(scope="module")
def model(content):
    return jb.tflite.load(content)


@pytest.mark.parametrize("tag", ["NHCWB16", "CHW4", "HWC8", "nchw", "Cnhw4c", "NChw2n8c"])
def test_a_dump_is_read_in_its_layout_and_its_padding_ignored(model, tag):
    dump = stored(NCHW, tag)
    physical = dump.reshape(jb.Layout(tag).physical_shape(NCHW.shape))
    for values in dump, physical:
        assert (
            jb.tflite.compare(model, {0: values, 1: X.ravel(), 2: ROWS}, X, layout=tag).first
            is None
        )
    dump[jb.Layout(tag).describe(NCHW.shape).offset((2, 17, 1, 0))] ^= 2
    first = jb.tflite.compare(model, {0: dump}, X, layout=tag).first
    assert (first.count, first.largest, first.position) == (1, 2, (2, 1, 0, 17))
    assert first.would_match == ()


def test_layouts_by_layer(model):
    dump = {
        0: stored(NCHW, "NHCWB16"),
        1: stored(X.reshape(3, 6, 18), "aBc4b"),
        2: stored(ROWS, "nC16c"),
    }
    assert (
        jb.tflite.compare(model, dump, X, layout={"*": "NHCWB16", "rank3": "aBc4b"}).first is None
    )
    assert jb.tflite.compare(model, {0: jb.pack(X, "CHW4", source="nhwc")}, X).first is None


@pytest.mark.parametrize(
    ("dump", "layout", "hint"),
    [
        (NCHW.ravel(), None, "in the layout nchw"),
        (X.ravel(), "nchw", "in the model's own order of axes"),
        (stored(NCHW, "NHCWB16"), "CHW16", "in the layout nhCw16c (NHCWB16)"),
        (unsigned(X).view(np.int8), None, "with the other signedness: it holds uint8, each value"),
        (unsigned(NCHW).view(np.int8).ravel(), None, "in the layout nchw, with the other sign"),
    ],
)
def test_a_dump_that_differs_gets_a_hint(model, dump, layout, hint):
    result = jb.tflite.compare(model, {0: dump}, X, layout=layout)
    assert result.first.count and result.first.would_match[0].startswith(hint)
    assert f"The dump of layer 0 would match {hint}" in str(result)


@pytest.mark.parametrize(
    ("dump", "layout", "message"),
    [
        (stored(NCHW, "HWC8"), None, r"is int8\[432\]. It would match in the layout nhwC8c \(HWC8"),
        (NCHW, None, r"is int8\[3, 18, 2, 3\]. It would match in the layout nchw$"),
        (X, "nchw", "It would match in the model's own order"),
        (unsigned(X), None, "It would match with the other signedness: it holds uint8"),
        (X.view(np.uint8), None, "its bytes are int8, saved as uint8"),
        (stored(~NCHW, "HWC8"), None, r"but is int8\[432\]$"),
        (X.ravel()[1:], "CHW4", r"int8\[3, 5, 2, 3, 4\], which is \[3, 2, 3, 18\] in 'nChw4c'"),
        (X, {0: "ncw"}, "cannot be in 'ncw', which has 3 dimensions"),
        (X, {1: "ncw"}, "a layout is given for 'rank3', which is not in the dump"),
    ],
)
def test_a_dump_that_does_not_fit(model, dump, layout, message):
    with pytest.raises(ValueError, match=message):
        jb.tflite.compare(model, {0: dump}, X, layout=layout)


def test_a_dump_that_fits_several_layouts_has_them_all_named(model):
    with pytest.raises(ValueError, match=r"\(NHCWB16\); or .*nhwC16c \(HWC16\)"):
        jb.tflite.compare(model, {2: stored(ROWS, "nC16c")}, X)


def test_the_command_reads_layouts_batch_by_batch(command, content):
    Path("m.tflite").write_bytes(content)
    np.save("x.npy", X)
    Path("dump").mkdir()
    line = "compare m.tflite x.npy --against dump --batch-size 2"
    np.save("dump/2.npy", stored(ROWS, "nC16c").reshape(3, -1))
    for tag in "Cnhw4c", "NHCWB16":
        stored(NCHW, tag).tofile("dump/0.bin")
        assert "No difference" in command(f"{line} --layout {tag} --layout 2=nC16c --check")
    assert "Its first batch would match in the layout nhCw16c (NHCWB16)" in command(line, 2)
    assert "layer 0 would match in the layout nhCw16c" in command(
        f"{line} --layout CHW16 --check", 1
    )
    layers = json.loads(command(f"{line} --layout CHW16 --json"))["layers"]
    assert [each["would_match"] for each in layers] == [["in the layout nhCw16c (NHCWB16)"], []]

    faulty = NCHW.copy()
    faulty[2, 0, 0, 0] ^= 1  # In the second batch.
    stored(faulty, "NHCWB16").tofile("dump/0.bin")
    assert "would match" not in command(f"{line} --layout CHW16")

    assert "given twice for all layers" in command(f"{line} --layout nchw --layout nhwc", 2)
    assert "--layout describes a dump" in command("compare m.tflite x.npy --layout nchw", 2)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float32"])
def test_convert_there_and_back(command, dtype):
    x = NCHW.astype(dtype) * np.array(2**40 + 1 if dtype == "int64" else 1, dtype)
    np.save("x.npy", np.moveaxis(x, 1, -1))
    assert "(3, 18, 2, 3) in nhCw16c" in command("convert x.npy y.bin --from nhwc --to NHCWB16")
    assert_same(np.fromfile("y.bin", dtype), oracle.buffer(x, "acBd16b"))

    stored(x, "NHCWB16").tofile("y.bin")
    command(f"convert y.bin z.npy --from NHCWB16 --to CHW4 --dims 3x18x2x3 --dtype {dtype}")
    assert_same(np.load("z.npy"), oracle.buffer(x, "aBcd4b").reshape(3, 5, 2, 3, 4))
    command("convert z.npy z.npy --from CHW4 --to nchw --dims 3 18 2 3")
    assert_same(np.load("z.npy"), x)


def test_convert_takes_one_image_without_its_batch(command):
    np.save("x.npy", X[0])
    assert "(1, 18, 2, 3) in nhCw16c" in command("convert x.npy y.bin --from hwc --to NHCWB16")
    assert_same(np.fromfile("y.bin", np.int8), oracle.buffer(NCHW[:1], "acBd16b"))
    command("convert y.bin z.npy --from NHCWB16 --to chw --dims 1 18 2 3")
    assert_same(np.load("z.npy"), NCHW[0])


def test_convert_takes_any_npy_and_flips_the_sign_but_not_of_padding(command):
    np.save("x.npy", np.asfortranarray(NCHW.astype(">i2")))
    command("convert x.npy y.bin --from nchw --to nhwc")
    assert_same(np.fromfile("y.bin", np.int16), X.ravel().astype(np.int16))
    np.save("x.npy", X)
    command("convert x.npy y.npy --from nhwc --to HWC8 --flip-sign")
    assert_same(np.load("y.npy").ravel(), oracle.buffer(unsigned(NCHW), "acdB8b"))
    command("convert y.npy x.npy --from HWC8 --to nhwc --dims 3 18 2 3 --flip-sign")
    assert_same(np.load("x.npy"), X)
    NCHW.astype(jnp.bfloat16).tofile("x.bin")
    command("convert x.bin y.bin --from nchw --to nhwc --dims 3 18 2 3 --dtype bfloat16")
    assert Path("y.bin").read_bytes() == X.astype(jnp.bfloat16).tobytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("x.bin y.npy --from nhwc --to nchw", "give them as --dims N C H W"),
        ("x.npy y.npy --from CHW4 --to nchw", "give them as --dims N C H W"),
        ("x.npy y.npy --from nchw --to nhwc --dims 3 18 2 3", "is stored as [3, 18, 2, 3]"),
        (
            "x.bin y.npy --from CHW4 --to nhwc --dims 3 18 2 3",
            "360 elements, but x.bin holds int8[324]",
        ),
        ("x.npy y.npy --from nhwc --to chw", "holds 3 samples, and 'chw' only one"),
        ("x.npy y.npy --from nhwc --to ncw", "must have as many"),
        ("x.npy y.npy --from nhwc --to nchw --dtype uint8", "holds int8, not uint8"),
        ("x.bin y.npy --from a --to a --dtype int4", "whole bytes"),
        ("x.bin y.npy --from a --to a --dtype int64", "no whole number of int64"),
        ("x.bin y.npy --from a --to a --dtype int16 --flip-sign", "for int8 and uint8"),
        ("x.bin y.npy --from a --to a --dtype bfloat16", "write a raw file"),
        ("x.npy y.npz --from nhwc --to nchw", "y.npz is an archive"),
        ("x.bin y.npy --from nwc --to hwc --dims 3 18 6", "so c would become h"),
        ("gone.bin y.npy --from a --to a", "gone.bin: No such file"),
    ],
)
def test_convert_refuses_and_keeps_the_output(command, flags, message):
    np.save("x.npy", X)
    X.tofile("x.bin")
    Path("y.npy").write_text("kept")
    assert message in command(f"convert {flags}", 2)
    assert Path("y.npy").read_text() == "kept"
