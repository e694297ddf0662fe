"""Reads each sample's class."""

import collections
import contextlib
import csv
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxblock.cli import arrays, images
from jaxblock.cli.job import LABEL_KEYS, Job

_LINE = "one class number, or an image's file name and a class number"
_HEADINGS = (*LABEL_KEYS, "class", "target")


def read_labels(path: Path, job: Job, classes: int, cleanup: contextlib.ExitStack) -> np.ndarray:
    """One class from 0 to `classes - 1` for each sample."""
    if arrays.is_archive(path):
        keys = arrays.archive_keys(path)
        key = next((key for key in LABEL_KEYS if key in keys), keys[0] if len(keys) == 1 else None)
        labels = _from_array(path, arrays.open_member(path, key or LABEL_KEYS[0], cleanup), classes)
    elif path.suffix.lower() == ".npy":
        labels = _from_array(path, arrays.open_array(path), classes)
    else:
        labels = _from_text(path, job.names)
    if len(labels) != job.count:
        raise ValueError(f"{path} has {len(labels):,} labels, for {job.count:,} samples")
    if (bad := labels[~np.isin(labels, np.arange(classes))]).size:
        raise ValueError(f"{path} has the label {bad[0]}, but the classes are 0 to {classes - 1}")
    return labels.astype(np.int64)


def _from_array(path: Path, rows: arrays.Rows, classes: int) -> np.ndarray:
    if rows.dtype.kind not in "iufb" or rows.shape[1:] not in ((), (1,), (classes,)):
        raise ValueError(
            f"{path} must hold a class number or a one-hot row of {classes} for each sample, but "
            f"is {rows.dtype}{list(rows.shape)}"
        )
    labels = rows.read(0, 2**62)
    return labels.ravel() if rows.shape[1:] in ((), (1,)) else labels.argmax(axis=1)


def _from_text(path: Path, names: Sequence[str] | None) -> np.ndarray:
    """Lines with a class and perhaps an image's name. Lines above the first are a heading."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    entries: list[tuple[int, str | None, int]] = []
    column = None
    for number, cells in _rows(lines):
        headed = [place for place, cell in enumerate(cells) if cell.lower() in _HEADINGS]
        if headed and not entries:
            column = headed[0]
            continue
        name = next((cell for cell in cells if cell.lower().endswith(images.SUFFIXES)), None)
        rest = [cell for cell in cells if cell and cell != name]
        if column is not None:
            rest = cells[column : column + 1]
        elif len(rest) == 2 and rest[0] == str(len(entries)):  # pandas numbers its rows.
            rest = rest[1:]
        if len(rest) == 1 and (label := _class(rest[0])) is not None:
            entries.append((number, name, label))
        elif entries or column is not None:
            line = lines[number - 1][:80]
            raise ValueError(f"line {number} of {path} is {line!r}, but must hold {_LINE}")
    if not entries:
        raise ValueError(f"no line of {path} holds {_LINE}; call their column 'label'")
    if all(name is None for _, name, _ in entries):
        return np.array([label for *_, label in entries])
    return _by_name(path, entries, names)


def _by_name(
    path: Path, entries: Sequence[tuple[int, str | None, int]], names: Sequence[str] | None
) -> np.ndarray:
    if names is None:
        number = next(number for number, name, _ in entries if name is not None)
        raise ValueError(
            f"line {number} of {path} names an image, but the samples are not images; give one "
            "class number a line"
        )
    names = list(map(_composed, names))
    found: dict[str, int] = {}
    for number, name, label in entries:
        key = PurePosixPath(_composed(name or "").replace("\\", "/")).as_posix()
        if found.setdefault(key, label) != label:
            raise ValueError(f"line {number} of {path} gives {name!r} a second, different class")
    # A bare file name will do where only one image has it.
    uses = collections.Counter(bare := [PurePosixPath(name).name for name in names])
    keys = [b if n not in found and uses[b] == 1 else n for n, b in zip(names, bare, strict=True)]
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in found]:
        raise ValueError(f"{path} has no label for {len(missing)} image(s), such as {missing[0]!r}")
    return np.array([found[key] for key in keys])


def _composed(name: str) -> str:
    """macOS may store an accent in a file's name as a character of its own."""
    return unicodedata.normalize("NFC", name)


def _rows(lines: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    """The number and cells of each line that is neither blank nor a comment."""
    kept = {n: x for n, x in enumerate(lines, 1) if x.strip(' ,;\t"') and not x.startswith("#")}
    uses = {mark: sum(mark in line for line in kept.values()) for mark in "\t;,"}
    delimiter = max(uses, key=uses.__getitem__)
    for number, line in kept.items():
        if 2 * uses[delimiter] > len(kept):
            cells = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True))
        else:
            cells = line.rstrip(",;").rsplit(maxsplit=1)
        yield number, [cell.strip().strip('"') for cell in cells]


def _class(text: str) -> int | None:
    try:
        value = float(text)  # np.savetxt writes 3.000000000000000000e+00.
    except ValueError:
        return None
    return int(value) if value.is_integer() and abs(value) < 2**31 else None
