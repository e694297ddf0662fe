"""A folder of images as a model's input."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxblock.cli.arrays import Rows
from jaxblock.tflite import Tensor

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def find(path: Path) -> dict[str, Path]:
    """The images at or under a path, sorted by their names relative to it."""
    if not path.is_dir():
        return {path.name: path}
    files = {
        file.relative_to(path).as_posix(): file
        for file in path.rglob("*")
        if file.suffix.lower() in SUFFIXES and not file.is_dir()
    }
    # Hidden files, such as macOS's "._cat.png", only look like images.
    if not (shown := sorted(name for name in files if "/." not in f"/{name}")):
        raise ValueError(f"{path} holds no images; the suffixes read are {' '.join(SUFFIXES)}")
    return {name: files[name] for name in shown}


def open_images(files: Sequence[Path], tensor: Tensor, pixel_range: Sequence[float] | None) -> Rows:
    """Each image is turned upright, converted to the input's channels and resized to fit."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise ValueError("reading images needs Pillow: pip install pillow") from None
    sample = tensor.shape[1:]
    height, width, channels = (*sample, 1)[:3] if len(sample) in (2, 3) else (0, 0, 0)
    if channels not in _MODES:
        raise ValueError(
            f"images need an input of (batch, height, width, 1, 3 or 4), but the model's is "
            f"{tensor}; give an .npy instead"
        )
    table = _pixel_values(tensor, pixel_range)

    def pixels(path: Path) -> np.ndarray:
        try:
            with Image.open(path) as file:
                image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert(_MODES[channels])
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise ValueError(f"cannot read the image {path}: {error}") from None
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR)).reshape(sample)

    def read(start: int, stop: int) -> np.ndarray:
        return table[np.stack([pixels(path) for path in files[start:stop]])]

    return Rows((len(files), *sample), tensor.dtype, read)


def _pixel_values(tensor: Tensor, pixel_range: Sequence[float] | None) -> np.ndarray:
    """The input's value for each of a pixel's 256."""
    if pixel_range is not None:
        if not np.isfinite(pixel_range).all() or pixel_range[0] == pixel_range[1]:
            raise ValueError(f"--pixel-range needs two different finite numbers, not {pixel_range}")
        return np.asarray(tensor.quantize(np.linspace(pixel_range[0], pixel_range[1], 256)))
    if tensor.dtype.itemsize > 1:
        raise ValueError(
            f"the model's input is {tensor.dtype}; say what pixels 0 and 255 stand for, such as "
            "--pixel-range 0 1 or --pixel-range -1 1"
        )
    return (np.arange(256) + np.iinfo(tensor.dtype).min).astype(tensor.dtype)
