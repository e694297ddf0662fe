"""A window's tiles, laid over a tensor."""

import itertools
import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxblock.plot import cells
from jaxblock.window import Dimension, Window

_PANELS_PER_ROW = 4


def window(window: Window, shape: Sequence[int]) -> Figure:
    """The tiles of a window over a tensor of `shape`, numbered in the order of iteration.

    The last two axes make a panel, with one panel per index of the others. A dashed frame shows
    how far a ragged tile would reach, and cells outside the tensor are hatched.
    """
    if len(shape) != window.ndim:
        raise ValueError(f"{window} has {window.ndim} axes, so its shape cannot be {tuple(shape)}")
    title = f"{window} over {tuple(shape)}"
    missing = max(0, 2 - len(shape))
    shape = (1,) * missing + tuple(shape)
    dimensions = [Dimension()] * missing + [d._moving() for d in window.dimensions]
    *outer, rows, columns = extents = [
        range(min(0, d.start), max(size, d.start + len(d._coordinates()) * d.step))
        for d, size in zip(dimensions, shape, strict=True)
    ]
    cells.check_count(math.prod(map(len, extents)), title)
    outer = [
        range(r.start, max(n, d.end)) for r, n, d in zip(outer, shape, dimensions, strict=False)
    ]

    panels = list(itertools.product(*outer))
    across = min(len(panels), _PANELS_PER_ROW)
    down = -(-len(panels) // across)
    width, height = len(columns) * cells.INCHES + 0.6, len(rows) * cells.INCHES + 0.6
    figure = plt.figure(figsize=(max(6, across * width), down * height + 0.4), layout="constrained")
    figure.suptitle(title, fontsize=11)

    for position, panel in enumerate(panels, 1):
        ax = figure.add_subplot(down, across, position)
        cells.frame(ax, rows, columns, f"[{cells.joined([*panel, ':', ':'])}]" if panel else "")
        for row, column in itertools.product(rows, columns):
            index = (*panel, row, column)
            number = _tile_number(index, dimensions)
            inside = all(0 <= i < size for i, size in zip(index, shape, strict=True))
            if number is None:
                if inside:
                    cells.cell(ax, row, column, cells.UNUSED)
                continue
            y, x = dimensions[-2:]
            starts_tile = row in y._coordinates() and column in x._coordinates()
            style = cells.colored(number) | ({} if inside else {"hatch": "////"})
            cells.cell(ax, row, column, style, str(number) if starts_tile else "")
            if starts_tile:
                tile = range(row, row + y.step), range(column, column + x.step)
                cells.outline(ax, *tile, linestyle="--", edgecolor="0.5")
                cells.outline(ax, tile[0][: y.end - row], tile[1][: x.end - column], linewidth=1.4)
    return figure


def _tile_number(index: Sequence[int], dimensions: Sequence[Dimension]) -> int | None:
    """The iteration that covers an element, if any does."""
    pairs = list(zip(index, dimensions, strict=True))
    if not all(d.start <= i < d.end for i, d in pairs):
        return None
    steps = [(i - d.start) // d.step for i, d in pairs]
    return int(np.ravel_multi_index(steps, Window(dimensions).grid))
