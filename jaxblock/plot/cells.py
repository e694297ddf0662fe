"""Grids of labelled cells, which all the pictures are made of."""

from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

MAX_CELLS = 2048
INCHES = 0.42  # The side of a cell.

# Styles of `cell`.
PADDING: dict[str, Any] = {"facecolor": "white", "hatch": "////", "edgecolor": "0.75"}
UNUSED: dict[str, Any] = {"facecolor": "0.95", "edgecolor": "0.85"}


def check_count(count: int, what: str) -> None:
    """Refuses a picture that would be empty, or too fine to read."""
    if not 0 < count <= MAX_CELLS:
        raise ValueError(
            f"{what} has {count} cells; choose sizes that give 1 to {MAX_CELLS}, "
            "which show the same pattern"
        )


def colored(number: int) -> dict[str, Any]:
    """The style of the cells in a numbered group. Neighbouring numbers differ clearly."""
    palette = mpl.colormaps["Set3"]
    hues = (0, 5, 2, 6, 3, 4, 11, 7, 9, 1, 10)  # Without its grey, which means unused here.
    return {"facecolor": palette(hues[number % len(hues)]), "edgecolor": "white"}


def cell(ax: Axes, row: int, column: int, style: dict[str, Any], text: str = "") -> None:
    """Fills the unit square around (column, row)."""
    ax.add_artist(Rectangle((column - 0.5, row - 0.5), 1, 1, linewidth=0.6, **style))
    if text:
        size = min(9, 44 / max(map(len, text.split("\n"))))
        ax.text(column, row, text, ha="center", va="center", fontsize=size, in_layout=False)


def outline(ax: Axes, rows: range, columns: range, **style: Any) -> None:
    """Draws a frame around a box of cells."""
    corner = (columns.start - 0.5, rows.start - 0.5)
    box = Rectangle(corner, len(columns), len(rows), fill=False, zorder=2, clip_on=False, **style)
    ax.add_artist(box)


def frame(ax: Axes, rows: range, columns: range, title: str) -> None:
    """Shows these cells as squares, row 0 on top, with a tick for each."""
    ax.set(xlim=(columns.start - 0.5, columns.stop - 0.5), ylim=(rows.stop - 0.5, rows.start - 0.5))
    ax.set(aspect="equal", anchor="NW", xticks=columns, yticks=rows)
    ax.set_title(title, loc="left", fontsize=10)
    ax.tick_params(length=0, labelsize=8)
    ax.spines[:].set_visible(False)


def joined(values: Sequence[object]) -> str:
    """An index or a list of dimensions, compactly."""
    return ",".join(map(str, values))
