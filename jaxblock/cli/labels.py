"""Reads each sample's class."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxblock.cli import arrays, class_folders, class_maps, matching, tables
from jaxblock.cli.archives import is_archive
from jaxblock.cli.arrays import Rows
from jaxblock.cli.classes import WITH_BACKGROUND, Classes
from jaxblock.cli.job import Job
from jaxblock.cli.notices import warn
from jaxblock.cli.scoring import IGNORED
from jaxblock.cli.tables import Column, Kind, Table, whole_number
from jaxblock.cli.tasks import Task

_FLAGS = ("label_column", "id_column", "label_offset", "ignore_label")
_CERTAIN_KEYS = ("labels", "label")  # An array called y may hold the targets of a regression.


@dataclasses.dataclass(frozen=True)
class Labels:
    """A class or IGNORED for each prediction, and in words where they came from.

    `classes` may have gained names from the labels' folders.
    """

    rows: Rows
    origin: str
    classes: Classes


def find_labels(
    args: argparse.Namespace, job: Job, task: Task | None, classes: Classes
) -> Labels | None:
    """Those of --labels, or else those beside the inputs in their .npz."""
    path, key = args.labels or job.sources[0], args.label_column
    if is_archive(path):
        archive = job.archives[path]
        only = archive.keys[0] if args.labels and len(archive.keys) == 1 else None
        key = key or archive.label_key(job.inputs[0].name) or only
        if args.labels and not key:
            raise ValueError(f"{path} holds {archive.keys}; name the labels with --label-column")
    elif key and (path.is_dir() or arrays.is_array(path)):
        raise ValueError(f"--label-column would do nothing, because {path} has no columns")
    flags = [flag for flag in _FLAGS if getattr(args, flag) is not None]
    if not args.labels and not (key and is_archive(path)):
        if flags:
            raise ValueError(f"--{flags[0].replace('_', '-')} would do nothing without --labels")
        return None
    try:
        if task is None:
            raise ValueError(
                "accuracy needs a score for each class, but the output is "
                f"{job.model.outputs[args.score_output]}; --score-output chooses another"
            )
        if task.shape:
            return Labels(*class_maps.open_maps(args, path, key, job, task), classes)
        return _read(args, path, key, job, classes)
    except ValueError as error:
        if args.labels or flags or (task and not task.shape and key in _CERTAIN_KEYS):
            raise
        warn(f"{key!r} in {path} is not used as labels: {error}")
        return None


def _read(
    args: argparse.Namespace, path: Path, key: str | None, job: Job, classes: Classes
) -> Labels:
    if path.is_dir():
        table, classes = class_folders.read(path, job.samples, classes, bool(args.classes))
        column, origin = table.columns[0], f"the folders in {path}"
    elif is_archive(path) or arrays.is_array(path):
        table = _array_table(path, key, job, classes.count)
        column, origin = table.columns[0], f"{key!r} in {path}" if key else str(path)
    else:
        table = tables.read_table(path, classes.is_label)
        column = table.column("--label-column", key) if key else table.label_column()
        origin = f"{column} of {path}"
    rows, ids = matching.match(table, column, job.samples, args.id_column)
    for rival in () if key or column.heading is None else table.rivals(column, ids, classes.count):
        warn(
            f"{column} of {path} is taken as the classes; if {rival} holds them, give "
            f"--label-column {rival.place + 1}"
        )
    values = _numbers(args, table, column, rows, classes)
    if len(values) != job.count:
        hint = len(values) == job.count + 1 and column.heading is None and column.kind == "text"
        raise ValueError(
            f"{path} has {len(values):,} labels, for {job.count:,} samples"
            + "; if its first line is a heading, as pandas' 0 is, make that 'label'" * bool(hint)
        )
    origin += f", matched by {ids or 'order'}" * (not path.is_dir())
    return Labels(arrays.in_memory(values), origin, classes)


def _numbers(
    args: argparse.Namespace, table: Table, column: Column, rows: Sequence[int], classes: Classes
) -> np.ndarray:
    """The model's class for each of these rows. They hold names, or else numbers."""
    firsts = {column.cells[row]: row for row in reversed(rows)}
    numbers = {cell: whole_number(cell) for cell in firsts}
    ignored = {c for c, n in numbers.items() if args.ignore_label == (c if n is None else str(n))}
    known = [
        number for cell, number in numbers.items() if number is not None and cell not in ignored
    ]
    # Classes may be called "1", "10" and "2", but an array's integers are never names.
    are_names = column.kind == "text" and all(
        classes.called(cell) for cell in firsts.keys() - ignored
    )
    offset = args.label_offset or 0
    if known and not are_names and args.label_offset is None and column.kind != "classes":
        offset = classes.offset(min(known), max(known), table.path)
    elif offset and not known:
        raise ValueError(f"--label-offset would do nothing, because {table.path} holds names")

    found = dict.fromkeys(ignored, IGNORED)
    for cell in sorted(firsts.keys() - ignored, key=firsts.__getitem__):
        where, number, named = table.row(firsts[cell]), numbers[cell], classes.called(cell)
        if number is not None and not (are_names and args.label_offset is None):
            if not 0 <= number + offset < classes.count:
                raise ValueError(
                    f"{where} has the label {number}, but the classes are {-offset} to "
                    f"{classes.count - 1 - offset}; see --label-offset and --ignore-label"
                )
            found[cell] = number + offset
        elif len(named) == 1:
            found[cell] = named[0]
        else:
            problem = f"the name of classes {named}" if named else "no class's number or name"
            fix = "" if classes.names else "; --classes gives the names"
            raise ValueError(f"{where} is {cell[:80]!r}, which is {problem}{fix}")
    return np.array([found[column.cells[row]] for row in rows], np.int32)


def _array_table(path: Path, key: str | None, job: Job, classes: int) -> Table:
    """An array's labels, beside the samples' names if they come from another file."""
    rows = job.archives[path].open(key) if key else arrays.open_array(path)
    is_row_vector = (rows.shape, job.count) == ((1, classes), classes)
    widths = (classes, classes - (classes == WITH_BACKGROUND))
    kind: Kind = "text" if rows.dtype.kind in "SU" else "numbers"
    if len(rows.shape) == 2 and rows.shape[1] in widths and not is_row_vector:
        kind = "classes"
        # A row of 1,000 for a model of 1,001 classes lacks the background, which is class 0.
        cells = [str(place + classes - rows.shape[1]) for place in _hot_places(path, rows)]
    elif sum(size != 1 for size in rows.shape) <= 1:
        cells = arrays.texts(rows)
    else:
        raise ValueError(
            f"{path} must hold a class or a one-hot row of {classes} for each sample, but is "
            f"{rows.dtype}{list(rows.shape)}"
        )
    columns = [Column(0, key, cells, kind)]
    is_apart = key and not any(map(path.samefile, job.sources))
    if key and is_apart and (ids := job.archives[path].names(key, len(cells))):
        columns.append(Column(1, "name", ids.names))
    return Table(path, columns, lambda row: f"entry {row} of {path}")


def _hot_places(path: Path, rows: Rows) -> list[int]:
    """Smoothed labels will do, but a row with no one largest value names no class."""
    places: list[int] = []
    for part in arrays.pieces(rows):
        top = part.max(axis=1, keepdims=True)
        is_hot = ((part == top).sum(axis=1) == 1) & (part.min(axis=1) >= 0) & (top[:, 0] <= 1)
        if not is_hot.all():
            raise ValueError(f"row {len(places) + is_hot.argmin()} of {path} is not one-hot")
        places += part.argmax(axis=1).tolist()
    return places
