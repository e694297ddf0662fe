"""Reads a text file of labels as columns, and finds the one that holds the classes."""

from __future__ import annotations

import csv
import dataclasses
import functools
import io
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from jaxblock.cli import folders
from jaxblock.cli.notices import counted, some, warn

# Headings of the classes' column, in falling order of certainty.
_LABEL_HEADINGS = (
    r"labels?|class|target",
    r"(true|gt|actual)?(label|class|category|target)(id|idx|index|name|number)?"
    r"|(ground)?truth|gt|ytrue",
    r"y",
)
# Beside one of these, a column headed "label" may hold predictions.
_TRUTH_HEADING = r"(true|gt|actual)(label|class|category|target).*|(ground)?truth|gt|ytrue"
_ID_HEADING = r"(image|img|file|sample|row)?(id|name|path|stem|index|idx|number|no)?"
_TITLE_ROWS = 30
_FILE_FIRST = re.compile(rf'([^"]+(?:{"|".join(map(re.escape, folders.SUFFIXES))}))\s+(.+)', re.I)

# What a column's cells were: text, an array's numbers, or the classes that one-hot rows marked.
Kind = Literal["text", "numbers", "classes"]
Row = tuple[int, list[str]]  # A line's number and its cells.


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """`heading` is None if the table has none, and "" above pandas' and R's row numbers."""

    place: int
    heading: str | None
    cells: Sequence[str]
    kind: Kind = "text"

    def __str__(self) -> str:
        return f"column {self.heading or self.place + 1!r}"

    def is_headed(self, pattern: str) -> bool:
        return self.heading is not None and _is_heading(self.heading, pattern)

    def groups_rows_like(self, other: Column) -> bool:
        """Whether each cell always has the same one beside it, as a class's number has its name."""
        pairs = set(zip(self.cells, other.cells, strict=True))
        return len(pairs) == len(set(self.cells)) == len(set(other.cells))

    @property
    def has_id_heading(self) -> bool:
        return self.is_headed(_ID_HEADING)

    @functools.cached_property
    def names_files(self) -> bool:
        return 2 * sum(map(folders.is_image, self.cells)) > len(self.cells)

    @property
    def is_binary(self) -> bool:
        """The first cell is left out, since it may be a heading that was not recognized."""
        cells = {cell.lower() for cell in self.cells[1:]}
        return bool(cells) and set(map(whole_number, cells - {"true", "false"})) <= {0, 1}

    @functools.cached_property
    def is_distinct(self) -> bool:
        return len(set(self.cells)) == len(self.cells)

    @functools.cached_property
    def positions(self) -> list[int] | None:
        """The cells counted from 0, if they are 0 to n - 1 or 1 to n in any order."""
        numbers = [number for cell in self.cells if (number := whole_number(cell)) is not None]
        first = min(numbers, default=0)
        if first in (0, 1) and sorted(numbers) == list(range(first, first + len(self.cells))):
            return [number - first for number in numbers]
        return None

    @property
    def counts_rows(self) -> bool:
        return self.positions == list(range(len(self.cells)))


@dataclasses.dataclass(frozen=True)
class Table:
    """`row(index)` says where a row came from, for a message."""

    path: Path
    columns: Sequence[Column]
    row: Callable[[int], str]

    def column(self, flag: str, name: str) -> Column:
        """By its heading, or else by its place, from 1."""
        found = [c for c in self.columns if (c.heading or "").casefold() == name.casefold()]
        found = found or [c for c in self.columns if str(c.place + 1) == name]
        if len(found) != 1:
            raise ValueError(f"{flag} {name} must name one column of {self.path}: {self._headings}")
        return found[0]

    def label_column(self) -> Column:
        """The column headed as the classes, or else the only one that does not name the samples."""
        has_x = any(column.is_headed("x") for column in self.columns)  # Then y is a coordinate.
        for pattern in _LABEL_HEADINGS[: -1 if has_x else None]:
            if found := [column for column in self.columns if column.is_headed(pattern)]:
                # A class's number may have its name beside it.
                found = [c for c in found if whole_number(c.cells[0]) is not None] or found
                found = found[:1] if len({tuple(c.cells) for c in found}) == 1 else found
                break
        else:
            found = [c for c in self.columns if not c.names_files and not c.has_id_heading]
            if len(found) == 2 and found[0].place == 0:
                is_id = found[0].is_distinct if len(self.columns) == 2 else found[0].counts_rows
                found = found[is_id:]
        if sum(column.is_binary for column in found) > 2:
            raise ValueError(
                f"{self.path} seems to hold one-hot rows, which are not read from text; save them "
                "as an .npy file, or name a column of classes with --label-column"
            )
        if len(found) != 1:
            raise ValueError(
                f"cannot tell which column of {self.path} holds the classes: {self._headings}; "
                "say with --label-column, or head just one 'label'"
            )
        for other in self.columns:
            if other.is_headed(_TRUTH_HEADING) and not other.groups_rows_like(found[0]):
                raise ValueError(
                    f"{found[0]} and {other} of {self.path} hold different classes; say which is "
                    "the true one with --label-column"
                )
        return found[0]

    def rivals(self, labels: Column, ids: Column | None, classes: int) -> list[Column]:
        """Other columns that may be the classes, and that would give another accuracy."""
        is_certain = labels.is_headed(_LABEL_HEADINGS[0])

        def is_rival(column: Column) -> bool:
            if column in (labels, ids) or column.groups_rows_like(labels):
                return False
            if any(map(column.is_headed, _LABEL_HEADINGS[:-1])):
                return True
            if is_certain or column.counts_rows or len(cells := set(column.cells)) < 2:
                return False
            return all(n is not None and 0 <= n < classes for n in map(whole_number, cells))

        return list(filter(is_rival, self.columns))

    @property
    def _headings(self) -> str:
        return f"it has {some([column.heading or column.place + 1 for column in self.columns])}"


def whole_number(text: str) -> int | None:
    try:
        value = float(text.replace("_", "?"))  # np.savetxt writes 3.000000000000000000e+00.
    except ValueError:
        return None
    return int(value) if value.is_integer() and abs(value) < 2**53 else None


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_table(path: Path, is_label: Callable[[str], bool]) -> Table:
    """Lines above the heading are reported and skipped. `is_label` knows a class's cell."""
    text = read_text(path)
    try:
        rows = [row for row in _rows(text, is_label) if any(row[1])]
    except csv.Error as error:
        raise ValueError(f"{path} is not a table ({error})") from None
    if _has_row_names(text, rows):
        rows[0][1].insert(0, "")
    titles, heading, body = _parted(rows, is_label)
    if not body:
        raise ValueError(f"no line of {path} holds a class's number, or a name from --classes")
    if titles:
        numbers = some([number for number, _ in titles])
        warn(f"skipped {counted(len(titles), 'line')} above the table in {path}: {numbers}")
    width = len(heading or body[0][1])
    for number, cells in body:
        if any(cells[width:]):
            raise ValueError(f"line {number} of {path} has {len(cells)} cells, not {width}")
        cells += [""] * (width - len(cells))
    columns = [
        Column(place, heading[place] if heading else None, [cells[place] for _, cells in body])
        for place in range(width)
    ]
    columns = [column for column in columns if column.heading or any(column.cells)]
    lines = [number for number, _ in body]
    return Table(path, columns, lambda row: f"line {lines[row]} of {path}")


def _has_row_names(text: str, rows: Sequence[Row]) -> bool:
    """R's write.table starts each row with a name that has no heading: in quotes, or 1 to n."""
    if len(rows) < 2 or any(len(row) != len(rows[0][1]) + 1 or not row[-1] for _, row in rows[1:]):
        return False
    names = Column(0, "", [cells[0] for _, cells in rows[1:]])
    is_quoted = all(line.startswith('"') for line in text.splitlines() if line.strip())
    return names.is_distinct and (is_quoted or bool(names.positions and "0" not in names.cells))


def _parted(
    rows: list[Row], is_label: Callable[[str], bool]
) -> tuple[list[Row], list[str] | None, list[Row]]:
    """The titles, the heading and the body."""
    for place, (_, cells) in enumerate(rows[:_TITLE_ROWS]):
        is_pandas = len(cells) > 1 and cells == ["", *map(str, range(len(cells) - 1))]
        if (is_pandas and place == 0) or (_heads_labels(cells) and not any(map(is_label, cells))):
            return rows[:place], cells, rows[place + 1 :]
    width = statistics.mode(len(cells) for _, cells in reversed(rows)) if rows else 0
    for place, (_, cells) in enumerate(rows):
        if len(cells) == width and any(map(is_label, cells)):
            above = rows[place - 1][1] if place else []
            if any(above[-1:]) and len(above) == width:
                return rows[: place - 1], above, rows[place:]
            return rows[:place], None, rows[place:]
    return rows, None, []


def _heads_labels(cells: Sequence[str]) -> bool:
    return any(_is_heading(cell, pattern) for cell in cells for pattern in _LABEL_HEADINGS)


def _is_heading(cell: str, pattern: str) -> bool:
    """Case, spaces and punctuation aside. pandas reads an empty heading as "Unnamed: 0"."""
    return bool(re.fullmatch(pattern, re.sub(r"^unnamed: \d+$|[\W_]", "", cell.lower())))


def _rows(text: str, is_label: Callable[[str], bool]) -> Iterator[Row]:
    """Cells are parted by the mark that most lines have, or else by spaces."""
    lines = list(_uncommented(text))
    filled = [line for line in lines if line.strip(' ,;\t"\n')]
    uses = {mark: sum(mark in line for line in filled) for mark in "\t;,"}
    mark = max(uses, key=uses.__getitem__)
    if 2 * uses[mark] > len(filled):
        reader = csv.reader(lines, delimiter=mark, skipinitialspace=True)
        rows = ((reader.line_num, cells) for cells in reader)
    else:
        rows = ((n, _words(line.strip(",; \t\n"), is_label)) for n, line in enumerate(lines, 1))
    for number, cells in rows:
        yield number, [cell.strip() for cell in cells]


def _uncommented(text: str) -> Iterator[str]:
    """np.savetxt writes its heading as a comment, just above the first row."""
    lines = list(io.StringIO(text))
    first = next((n for n, line in enumerate(lines) if not line.startswith("#")), 0)
    for number, line in enumerate(lines):
        words = re.split(r"[\s,;]+", line[1:].strip()) if number == first - 1 else []
        if _heads_labels(words) and len(words) == len(re.split(r"[\s,;]+", lines[first].strip())):
            yield line[1:].lstrip(" ")
        else:
            yield "\n" if line.startswith(("#", "```")) else line


def _words(line: str, is_label: Callable[[str], bool]) -> list[str]:
    """The name of a file or of a class may have spaces of its own."""
    if is_label(line):
        return [line]
    if match := _FILE_FIRST.fullmatch(line):
        return [match[1], *_words(match[2], is_label)]
    return next(csv.reader([line.replace("\t", " ")], delimiter=" ", skipinitialspace=True))
