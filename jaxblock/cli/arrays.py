"""Arrays in files, read a few rows at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np


@dataclasses.dataclass(frozen=True)
class Rows:
    """An array that stays on disk. `read(start, stop)` gives some of its rows."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".npz"


def open_array(path: Path, name: object = None) -> Rows:
    """An .npy file, which errors call `name`."""
    with _reading(name or path, "an .npy file of numbers"):
        array = np.lib.format.open_memmap(path, mode="r")
    dtype = array.dtype.newbyteorder("=")

    def read(start: int, stop: int) -> np.ndarray:
        # Mapped anew each time, so that pages already read leave the process.
        return np.array(np.atleast_1d(np.lib.format.open_memmap(path, mode="r"))[start:stop], dtype)

    return Rows(array.shape, dtype, read)


def archive_keys(path: Path) -> list[str]:
    with _reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        return [name[:-4] for name in archive.namelist() if name.endswith(".npy")]


def open_member(path: Path, key: str, cleanup: contextlib.ExitStack) -> Rows:
    """One array of an .npz. It is unpacked to a scratch file, which can be mapped."""
    if key not in (keys := archive_keys(path)):
        raise ValueError(f"{path} has no array {key!r}; it has {keys}")
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), "array.npy")
    with (
        _reading(path, "an .npz file"),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{key}.npy") as member,
        scratch.open("wb") as copy,
    ):
        shutil.copyfileobj(member, copy)
    return open_array(scratch, f"{key!r} in {path}")


@contextlib.contextmanager
def _reading(name: object, kind: str) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        EOFError,
        OverflowError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise ValueError(f"{name} is truncated, damaged, or not {kind} ({error})") from None
