"""Decides which row of a table belongs to each sample."""

import collections
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Sequence

from jaxblock.cli.folders import Listing
from jaxblock.cli.notices import counted, some, warn
from jaxblock.cli.tables import Column, Table, whole_number

_IN_ORDER = "--id-column none takes the rows in the samples' order"

Parts = tuple[str, ...]


def match(
    table: Table, labels: Column, samples: Listing | None, id_column: str | None
) -> tuple[Sequence[int], Column | None]:
    """Each sample's row, and the column that said so, or None if the rows go in order."""
    in_order = range(len(labels.cells)), None
    if id_column == "none":
        return in_order
    others = [column for column in table.columns if column is not labels]
    candidates = [column for column in others if column.names_files] or others
    if id_column:
        candidates = [table.column("--id-column", id_column)]
    if samples is None:
        if placed := _by_position(table, candidates, is_chosen=bool(id_column)):
            return placed
        _check_unused(table, candidates)
        return in_order

    found, failures = {}, []
    for column in candidates:
        try:
            found[column] = _by_name(table, column, labels, samples)
        except ValueError as error:
            if id_column or (_identifies(column) and not column.counts_rows):
                failures.append(f"{error}, going by {column}")
    # Row numbers can equal the files' numbers by chance.
    found = {c: result for c, result in found.items() if c.heading != ""} or found
    if len({tuple(rows) for rows, _ in found.values()}) > 1:
        raise ValueError(
            f"{' and '.join(map(str, found))} of {table.path} each name the samples, in different "
            "orders; say which to go by with --id-column"
        )
    for column, (rows, notices) in found.items():
        if column.heading != "" or not failures:
            for notice in notices:
                warn(notice)
            return rows, column
    if failures:
        raise ValueError(f"{failures[-1]}; {_IN_ORDER}")
    check_order(table.path, samples)
    _check_unused(table, candidates)
    return in_order


def _check_unused(table: Table, columns: Sequence[Column]) -> None:
    """Rows go in order. Whole numbers that differ in each row may be ids, whatever the heading."""
    for column in columns:
        numbers = [number for cell in column.cells if (number := whole_number(cell)) is not None]
        is_unique = len(set(numbers)) == len(column.cells)
        if is_unique and numbers != sorted(numbers) and not _identifies(column):
            warn(
                f"the rows of {table.path} are taken in order; if {column} holds the samples' "
                f"ids, give --id-column {column.place + 1}"
            )


def check_order(source: object, samples: Listing | None) -> None:
    """Warns if labels that go by order may have been listed in another one."""
    if samples is None or samples.root is None:
        return

    def as_people_sort(name: str) -> list[str]:
        return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    for a, b in zip(samples.names, samples.names[1:], strict=False):
        if as_people_sort(a.casefold()) > as_people_sort(b.casefold()):
            warn(
                f"{source} names no files, so its labels go to the images in Python's sorted "
                f"order, where {a!r} comes before {b!r}; to be sure, give a table of file,label"
            )
            return


def _identifies(column: Column) -> bool:
    """Whether a column looks as if it tells the samples apart, and is not a property of them."""
    if column.names_files or column.has_id_heading:
        return True
    numbers = sum(bool(re.fullmatch(r"[-+.,\deE]*", cell)) for cell in column.cells)
    is_text = 2 * numbers < len(column.cells)
    return column.is_distinct and (column.place == 0 or is_text)


def _by_position(
    table: Table, candidates: Sequence[Column], is_chosen: bool
) -> tuple[Sequence[int], Column] | None:
    """For samples that have no names, ids can only be their places in the array."""
    for column in candidates:
        if column.counts_rows or not (is_chosen or _identifies(column)):
            continue
        if column.positions and (is_chosen or (column.heading and column.has_id_heading)):
            others = (c for c in candidates if c.heading and c.has_id_heading and not c.counts_rows)
            if unlike := [c for c in others if c.positions not in (None, column.positions)]:
                raise ValueError(
                    f"{column} and {unlike[0]} of {table.path} each number the samples, in "
                    "different orders; say which to go by with --id-column"
                )
            if not is_chosen:
                warn(f"{column} of {table.path} is taken as each sample's place; {_IN_ORDER}")
            return sorted(range(len(column.cells)), key=column.positions.__getitem__), column
        if column.positions:
            raise ValueError(
                f"{column} of {table.path} holds row numbers that are out of order; --id-column "
                f"{column.place + 1} takes them as the samples' places, and {_IN_ORDER}"
            )
        problem = (
            f"{column} of {table.path} holds ids such as {column.cells[0]!r}, but the samples are "
            "not images and have no names"
        )
        if is_chosen or column.names_files:
            raise ValueError(f"{problem}; {_IN_ORDER}")
        warn(f"{problem}, so the rows are taken in order")
    return None


def _by_name(
    table: Table, ids: Column, labels: Column, samples: Listing
) -> tuple[list[int], list[str]]:
    """Each sample's row, and what the user should know of the match."""
    owners: dict[int, str] = {}
    rows, missing, moved = [], [], []
    for name, (fitting, is_moved) in zip(samples.names, _fits(ids.cells, samples), strict=True):
        if not fitting:
            missing.append(name)
            continue
        for row in fitting:
            if labels.cells[row] != labels.cells[fitting[0]]:
                raise ValueError(f"{table.row(row)} gives {name!r} a second, different class")
            if owners.setdefault(row, name) != name:
                raise ValueError(f"{table.row(row)} fits both {owners[row]!r} and {name!r}")
        rows.append(fitting[0])
        moved += fitting[:is_moved]
    unused = [cell for row, cell in enumerate(ids.cells) if row not in owners]
    if missing:
        raise ValueError(
            f"{table.path} has no label for {counted(len(missing), 'sample')} ({some(missing)})"
            + f", and no sample for {some(unused)}" * bool(unused)
        )
    notices = []
    if unused:
        notices.append(
            f"{counted(len(unused), 'row')} of {table.path} not used, for want of such a sample: "
            f"{some(unused)}"
        )
    if moved:
        notices.append(
            f"paths in {table.path} such as {ids.cells[moved[0]]!r} do not lead to {samples.root}, "
            "and are matched by their ends"
        )
    return rows, notices


def _fits(ids: Sequence[str], samples: Listing) -> Iterator[tuple[list[int], bool]]:
    """The rows that fit each sample best, and whether their paths start somewhere else.

    An id fits if it is the end of the sample's full path, with or without the suffix. A longer one
    must agree up to the name of the samples' folder, so train/1.png never labels test/1.png.
    """
    root = samples.root
    roots = {_parts(f(root)) for f in (os.path.abspath, os.path.realpath)} if root else {()}
    depths = {len(_parts(name)) + bool(root) for name in samples.names}
    paths = [(*parts[:-1], _plain(parts[-1])) if parts else () for parts in map(_parts, ids)]
    by_end = collections.defaultdict(list)
    for row, path in enumerate(paths):
        for end in {path[-depth:] for depth in depths}:
            by_end[end].append(row)

    for name in samples.names:
        *inner, last = _parts(name) or ("",)
        depth = len(inner) + 1 + bool(root)
        ranks: dict[int, tuple[bool, bool, int]] = {}
        for spelling in (_plain(posixpath.splitext(last)[0]), _plain(last)):
            for full in ((*outer, *inner, spelling) for outer in roots):
                for row in (r for n in range(depth) for r in by_end.get(full[-n - 1 :], ())):
                    shared = _shared_end(full, paths[row])
                    if shared >= min(depth, len(paths[row])):
                        # Best is the sample's own name, then an id that fits whole, then a longer.
                        rank = paths[row] == (*inner, spelling), shared == len(paths[row]), shared
                        ranks[row] = max(rank, ranks.get(row, rank))
        best = max(ranks.values(), default=(True, True, 0))
        yield [row for row, rank in ranks.items() if rank == best], bool(root) and not best[1]


def _shared_end(a: Parts, b: Parts) -> int:
    return next((n for n in range(min(len(a), len(b)), 0, -1) if a[-n:] == b[-n:]), 0)


def _parts(path: str) -> Parts:
    """macOS may store an accent as a character of its own, and web pages have no-break spaces."""
    text = unicodedata.normalize("NFC", path).replace("\\", "/").replace("\xa0", " ")
    return tuple(part for part in text.split("/") if part not in ("", ".", ".."))


def _plain(stem: str) -> str:
    """A spreadsheet turns the id 007 into 7, and pandas may make that 7.0."""
    number = whole_number(stem) if re.fullmatch(r"\d+(\.\d+(e\+\d+)?)?", stem) else None
    return stem if number is None else str(number)
