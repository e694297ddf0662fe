"""An image file as the 8-bit pixels that a viewer would show."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageColor, ImageFile, ImageOps

# From the TIFF specification: tags, and then values of the last three.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _PLANAR, _SAMPLE_FORMAT = 258, 262, 284, 339
_WHITE_IS_ZERO, _IN_PLANES, _SIGNED = 0, 2, 2


@contextlib.contextmanager
def opened(path: str) -> Iterator[ImageFile.ImageFile]:
    """Pillow decodes lazily, so the block's errors name the file too."""
    try:
        # One read, since each system call makes a thread queue for the GIL again.
        with io.FileIO(path) as file, Image.open(io.BytesIO(content := file.readall())) as image:
            if kind := _misread(image):
                raise ValueError(f"Pillow misreads {kind}; save it as a PNG")
            yield image
    except Image.UnidentifiedImageError:
        reason = "its format is unknown"
        if content.startswith((b"II*\0", b"MM\0*")):
            reason = (
                "it is a damaged TIFF, or one that Pillow does not read, such as of float64, "
                "float16 or floats in colour; save it as a PNG"
            )
        raise ValueError(f"cannot read the image {path}: {reason}") from None
    except (OSError, EOFError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None


def _misread(image: ImageFile.ImageFile) -> str | None:
    """What kind of TIFF the image is, if Pillow would give wrong pixels for it with no error."""
    if (tags := getattr(image, "tag_v2", None)) is None:
        return None
    decoder, _, _, arguments = image.tile[0]
    # libtiff has already put the bytes in the machine's order.
    if decoder == "libtiff" and arguments and arguments[0] in ("I;16BS", "I;32BS", "F;32BF"):
        return "a compressed big-endian TIFF of floats or signed integers"
    is_deep, is_colour = max(tags.get(_BITS_PER_SAMPLE, (1,))) > 8, len(image.getbands()) > 1
    if decoder == "raw" and is_deep and tags.get(_PLANAR) == _IN_PLANES and is_colour:
        return "an uncompressed TIFF of more than 8 bits that has a plane for each colour"
    return None


def read_mask(path: str) -> Image.Image:
    """A class for each pixel, as int32: a palette's index, or a grey value."""
    with opened(path) as file:
        if file.format == "JPEG" or getattr(file, "is_animated", False):
            raise ValueError("a mask must be one frame, and not a JPEG, which changes its values")
        ImageOps.exif_transpose(file, in_place=True)
        values = np.atleast_3d(np.asarray(file.convert("RGB") if "A" in file.mode else file))
        if (values != values[..., :1].astype(np.int32)).any():
            raise ValueError("a mask must have a palette, or a grey value for each class")
        return Image.fromarray(values[..., 0].astype(np.int32))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Reads images in one of Pillow's modes. It notes what it has to assume.

    Attributes:
        mode: "L", "RGB" or "RGBA".
        white: The value of white in images of more than 8 bits, if the user gave it.
        background: The colour behind transparent pixels, if the user gave it.
        assumed: Each assumption, in words that follow a path, and the first image that needed it.
    """

    mode: str
    white: float | None
    background: str | None
    assumed: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.white is not None and not 0 < self.white < np.inf:
            raise ValueError(f"--white-level must be a positive number, not {self.white}")
        if self.background is not None:
            ImageColor.getrgb(self.background)

    def __call__(self, path: str) -> Image.Image:
        with opened(path) as file:
            # A phone's JPEG (MPO) holds previews and depth maps behind the picture.
            if getattr(file, "is_animated", False) and file.format != "MPO":
                self._note(path, "has several frames, of which only the first is read")
            if file.mode == "CMYK" and file.info.get("icc_profile"):
                self._note(path, "is CMYK, and is converted to RGB without its colour profile")
            is_signed = _SIGNED in getattr(file, "tag_v2", {}).get(_SAMPLE_FORMAT, ())
            is_deep = any(";16" in str(tile[3]) for tile in file.tile)  # Loading clears `tile`.
            ImageOps.exif_transpose(file, in_place=True)
            image: Image.Image = file
            if is_signed and image.mode == "L" and np.asarray(image).view(np.int8).min() < 0:
                raise ValueError("it holds int8 values below 0, which is black; save it as uint8")
            if image.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                image = self._eight_bits(image, path)
            elif is_deep and 0 < np.asarray(image.convert("RGB")).max() < 2**6:
                self._note(path, "has 16 bits a channel but uses at most 14, so is dark")
            if image.has_transparency_data and self.mode != "RGBA":
                image = self._flattened(image.convert("RGBA"), path)
            if image.mode == "LAB":
                image = image.convert("RGB")
            return image if image.mode == self.mode else image.convert(self.mode)

    def _eight_bits(self, image: Image.Image, path: str) -> Image.Image:
        values, tags = np.asarray(image), getattr(image, "tag_v2", {})
        low, high = values.min().item(), values.max().item()
        white = self.white or self._white(image, high, path)
        if not 0 <= low <= high <= white:
            raise ValueError(
                f"its values run from {low:g} to {high:g}, not from 0 to {white:g}; --white-level "
                "sets the value of white"
            )
        if white == 2**16 - 1 and values.dtype.kind != "f":
            grey = (values >> 8).astype(np.uint8)  # As Pillow reads 16-bit colour.
        else:
            grey = np.rint(values * (255 / white)).astype(np.uint8)
        if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
            grey = 255 - grey
        if (clear := image.info.get("transparency")) is not None:
            grey = np.dstack([grey, np.uint8(255) * (values != clear)])
        return Image.fromarray(grey)

    def _white(self, image: Image.Image, high: float, path: str) -> float:
        if image.mode == "F" and high < 2:
            return 1
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            self._note(path, "does not say what white is; 255 is taken (see --white-level)")
            return 255
        (bits,) = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))
        if bits == 16 and 0 < high < 2**14:
            self._note(path, "has 16 bits but uses at most 14, so is dark (see --white-level)")
        return 2**bits - 1

    def _flattened(self, image: Image.Image, path: str) -> Image.Image:
        def on(colour: str) -> Image.Image:
            behind = Image.new("RGBA", image.size, colour)
            return Image.alpha_composite(behind, image).convert("RGB")

        flat = on(self.background or "white")
        least, most = image.getchannel("A").getextrema()
        if self.background or least == 255:
            return flat
        if least != most and np.asarray(flat).min() == 255:
            self._note(path, "is white on transparent, and is laid on black (see --background)")
            return on("black")
        self._note(path, "is partly transparent, and is laid on white (see --background)")
        return flat

    def _note(self, path: str, what: str) -> None:
        self.assumed.setdefault(what, path)
