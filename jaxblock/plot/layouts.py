"""A layout's memory order, with its blocks and padding."""

import dataclasses
import math
import operator
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxblock.layout import Layout, MemoryDesc
from jaxblock.plot import cells

_ROW = 16  # The cells that a row of the buffer aims for.


def layout(tag: str | Layout | MemoryDesc, dims: Sequence[int] | None = None) -> Figure:
    """The logical tensor with each element's offset, and the buffer with each element's index.

    Cells of one block share a color, as do those of one innermost run if there are no blocks.
    Padding is hatched, and gaps are grey.

    Args:
        tag: A layout, or a descriptor.
        dims: The logical sizes; a descriptor has its own.
    """
    if isinstance(tag, MemoryDesc) and dims is None:
        desc, letters, name = tag, Layout(tag.nearest_tag()).letters, f"strides {tag.strides}"
    elif not isinstance(tag, MemoryDesc) and dims is not None:
        desc, letters, name = Layout(tag).describe(dims), Layout(tag).letters, Layout(tag).tag
    else:
        raise TypeError("pass a tag and dims, as in layout('nChw8c', (1, 12, 2, 2)), or a desc")
    length, padded = max(desc.size, desc.span), desc.padded_dims
    cells.check_count(max(length, math.prod(padded)), f"{name} of {desc.dims}")

    # The tensor is drawn as a matrix, with two blocked dimensions on different sides.
    cut = min(desc.inner_idxs, default=(desc.ndim - 1) // 2) + 1
    sides = [slice(None, cut), slice(cut, None)]
    sides.sort(key=lambda side: math.prod(padded[side]))
    rows, columns = (list(np.ndindex(padded[side])) for side in sides)
    run = _run_length(desc)
    width = min(length, run * max(1, _ROW // run) if run <= 2 * _ROW else _ROW)
    height = -(-length // width)

    inches = (max(len(columns), width), len(rows) + height)
    figure, (tensor, buffer) = plt.subplots(
        2,
        figsize=(max(5.5, inches[0] * cells.INCHES + 1), inches[1] * cells.INCHES + 2.2),
        height_ratios=(len(rows), height),
        layout="constrained",
    )
    figure.suptitle(f"{name}: ({cells.joined(letters)}) = {desc.dims}, in {length} elements")

    with_padding = dataclasses.replace(desc, dims=padded)
    used = set()
    for index in np.ndindex(padded):
        offset = with_padding.offset(index)
        real = all(map(operator.lt, index, desc.dims))
        style = cells.colored((offset - desc.offset0) // run) if real else cells.PADDING
        row, column = (np.ravel_multi_index(index[s] or (0,), padded[s] or (1,)) for s in sides)
        cells.cell(tensor, int(row), int(column), style, str(offset))
        if offset not in used:
            cells.cell(
                buffer, offset // width, offset % width, style, cells.joined(index) if real else ""
            )
        used.add(offset)
    for offset in set(range(length)) - used:
        cells.cell(buffer, *divmod(offset, width), cells.UNUSED)

    cells.frame(tensor, range(len(rows)), range(len(columns)), "The tensor: each element's offset")
    tensor.set(yticklabels=map(cells.joined, rows), ylabel=cells.joined(letters[sides[0]]))
    tensor.set(xticklabels=map(cells.joined, columns), xlabel=cells.joined(letters[sides[1]]))
    cells.frame(buffer, range(height), range(width), "The buffer: each element's index")
    buffer.set(yticklabels=range(0, length, width), ylabel="offset")
    return figure


def _run_length(desc: MemoryDesc) -> int:
    """How many consecutive cells of the buffer share a color."""
    if desc.inner_blks:
        return math.prod(desc.inner_blks)
    strided = desc._strided_dims()
    return desc.strides[strided[-2]] if len(strided) > 1 else max(desc.size, 1)
