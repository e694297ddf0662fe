"""However an image was saved, the model gets the pixels that a viewer shows."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.cli.files import write_identity
from tests.support import assert_same

GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
WIDE = GREY.astype(np.uint16)
ORIENTATION, PHOTOMETRIC = 274, 262


def picture(*channels):
    planes = np.broadcast_arrays(*map(np.uint8, channels))
    return Image.fromarray(np.dstack(planes) if len(planes) > 1 else planes[0])


def palette(first=(0, 0, 0)):
    image = Image.frombytes("P", (3, 2), bytes(range(6)))
    image.putpalette([*first, *np.repeat(GREY.ravel()[1:], 3).tolist()])
    return image


def turned():
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    return {"exif": exif}


@pytest.fixture
def seen(command):
    """The grey pixels that a model gets from a file."""
    write_identity("grey.tflite", (1, 2, 3, 1), dtype=np.uint8, scale=1.0)

    def run(line):
        command(f"run grey.tflite {line} -o y.npy")
        return np.load("y.npy").reshape(2, 3)

    return run


FRAMES = {"save_all": True, "append_images": [picture(255 - GREY)]}
CASES = {
    "16 bits.png": (Image.fromarray(WIDE * 257), {}, ""),
    "16 bits.pgm": (Image.fromarray(WIDE * 257), {}, ""),
    "big-endian.tif": (Image.fromarray((WIDE * 256).astype(">u2")), {}, ""),
    "32 bits.tif": (Image.fromarray(np.int32(GREY)), {}, "255 is taken"),
    "floats to 1.tif": (Image.fromarray(np.float32(GREY / 255)), {}, ""),
    "floats to 255.tif": (Image.fromarray(np.float32(GREY)), {}, "255 is taken"),
    "zero is white.tif": (Image.fromarray(~(WIDE * 257)), {"tiffinfo": {PHOTOMETRIC: 0}}, ""),
    "palette.gif": (palette(), {}, ""),
    "opaque.png": (picture(GREY, GREY, GREY, 255), {}, ""),
    "black ink.png": (picture(0, 0, 0, 255 - GREY), {}, "laid on white"),
    "grey and alpha.png": (picture(0, 255 - GREY), {}, "laid on white"),
    "white ink.png": (picture(255, 255, 255, GREY), {}, "laid on black"),
    "clear index.png": (palette(), {"transparency": 5}, "laid on white"),
    "clear value.png": (picture(np.where(GREY == 255, 9, GREY)), {"transparency": 9}, "on white"),
    "clear 16 bits.png": (
        Image.fromarray(np.where(GREY == 255, 9, WIDE * 257)),
        {"transparency": 9},
        "laid on white",
    ),
    "cmyk.tif": (picture(GREY).convert("CMYK"), {}, ""),
    "profile.tif": (picture(GREY).convert("CMYK"), {"icc_profile": b"?"}, "colour profile"),
    "turned.png": (picture(np.rot90(GREY)), turned(), ""),
    "turned.tif": (picture(np.rot90(GREY)), turned(), ""),
    "turned 16 bits.png": (Image.fromarray(np.rot90(WIDE * 257)), turned(), ""),
    "turned floats.tif": (Image.fromarray(np.float32(np.rot90(GREY) / 255)), turned(), ""),
    "pages.tif": (picture(GREY), FRAMES, "several frames"),
    "animated.gif": (picture(GREY), FRAMES, "several frames"),
    "animated.png": (picture(GREY), FRAMES, "several frames"),
}


@pytest.mark.parametrize("name", CASES)
def test_every_form_gives_the_same_pixels(command, seen, name):
    image, options, warning = CASES[name]
    image.save(path := name.replace(" ", "_"), **options)
    assert_same(seen(path), GREY)
    assert warning in command.warnings
    assert bool(warning) == bool(command.warnings)


@pytest.mark.parametrize(("mode", "name"), [("CMYK", "a.jpg"), ("LAB", "a.tif")])
def test_lossy_colour_spaces(seen, mode, name):
    picture(GREY).convert("RGB").convert(mode).save(name, quality=100 if mode == "CMYK" else None)
    assert np.abs(seen(name).astype(int) - GREY).max() <= 2


def test_the_white_level(command, seen):
    Image.fromarray(WIDE // 51 * 819).save("12.png")
    assert seen("12.png").max() == 15
    assert "uses at most 14" in command.warnings
    assert_same(seen("12.png --white-level 4095"), GREY)
    assert not command.warnings


def test_colour_of_16_bits(command, seen):
    tifffile.imwrite("a.tif", np.dstack([WIDE * 257] * 3), photometric="rgb")
    assert_same(seen("a.tif"), GREY)
    assert not command.warnings
    tifffile.imwrite("a.tif", np.dstack([WIDE * 16] * 3), photometric="rgb")
    assert_same(seen("a.tif"), GREY // 16)
    assert "uses at most 14" in command.warnings


@pytest.mark.parametrize("value", [-0.5, 1.25, 300, np.nan])
def test_floats_of_an_unknown_range_are_refused(command, value):
    Image.fromarray(np.float32([[0, value]])).save("a.tif")
    assert "--white-level" in command("run rgb.tflite a.tif", 2)


PLANES = {"photometric": "rgb", "planarconfig": "separate"}
PACKED = {"byteorder": ">", "compression": "zlib"}


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (np.float32(GREY), PACKED, "compressed big-endian"),
        (np.int16(GREY), PACKED, "compressed big-endian"),
        (np.stack([WIDE * 256] * 3), PLANES, "a plane for each colour"),
        (np.int8(GREY - np.int16(128)), {}, "below 0"),
        (GREY / 255, {}, "float64"),
        (np.float32(GREY), {"byteorder": ">"}, None),
        (WIDE * 256, PACKED, None),
        (np.stack([GREY] * 3), PLANES, None),
        (np.stack([WIDE * 256] * 3), PLANES | PACKED, None),
    ],
)
def test_a_tiff_is_read_rightly_or_refused(command, seen, values, options, message):
    tifffile.imwrite("a.tif", values, **options)
    if message:
        assert message in command("run grey.tflite a.tif", 2)
    else:
        assert_same(seen("a.tif"), GREY)


def test_the_background(command, seen):
    palette(first=(255, 0, 0)).save("a.png", transparency=0)
    assert_same(seen("a.png --background black"), GREY)
    assert not command.warnings
