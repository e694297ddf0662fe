"""Reads each sample's class."""

import collections
import contextlib
import csv
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from jaxblock.cli import arrays, images
from jaxblock.cli.job import LABEL_KEYS, Job

_LINE = "one class number, or an image's file name and a class number"
_CLASS = re.compile(r"\+?(-?\d{1,18})(\.0*)?")
_SCIENTIFIC = re.compile(r"\d\.\d+e\+0\d", re.IGNORECASE)  # As np.savetxt writes by default.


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
    """Lines of `class`, or of `image, class`. Lines above the first of those are a heading."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    entries: list[tuple[int, str | None, int]] = []
    for number, line in enumerate(lines, 1):
        if not (fields := _fields(line)) or fields[0].startswith("#"):
            continue
        *before, last = fields
        named = len(before) == 1 and before[0].lower().endswith(images.SUFFIXES)
        counted = before == [str(len(entries))]  # As pandas writes by default.
        if (label := _class(last)) is not None and (named or counted or not before):
            entries.append((number, before[0] if named else None, label))
        elif entries:
            raise ValueError(f"line {number} of {path} is {line[:80]!r}, but must be {_LINE}")
    if not entries:
        raise ValueError(f"no line of {path} is {_LINE}")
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
    found: dict[str, int] = {}
    for number, name, label in entries:
        key = PurePosixPath((name or "").replace("\\", "/")).as_posix()
        if found.setdefault(key, label) != label:
            raise ValueError(f"line {number} of {path} gives {name!r} a second, different class")
    # A bare file name will do where only one image has it.
    uses = collections.Counter(bare := [PurePosixPath(name).name for name in names])
    keys = [b if n not in found and uses[b] == 1 else n for n, b in zip(names, bare, strict=True)]
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in found]:
        raise ValueError(f"{path} has no label for {len(missing)} image(s), such as {missing[0]!r}")
    return np.array([found[key] for key in keys])


def _fields(line: str) -> list[str]:
    """The last delimiter of a line is the real one, since a class number holds none."""
    line = line.strip(" ,;\t")
    head = line.rstrip(' "+-.0123456789')
    if not head.endswith((",", ";", "\t")):
        return [field.strip('"') for field in line.rsplit(maxsplit=1) if field.strip('"')]
    fields = next(csv.reader([line[:4096]], delimiter=head[-1], skipinitialspace=True))
    return [field.strip() for field in fields if field.strip()]


def _class(text: str) -> int | None:
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(match[1]) if (match := _CLASS.fullmatch(text)) else None
