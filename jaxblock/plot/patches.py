"""The pixels that one row of a patch matrix reads."""

import itertools
import math
from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from jaxblock.ops import operands
from jaxblock.plot import cells
from pallas_kernels.geometry import out_shape, taps

_ROW = 27  # The most cells on one line of the patch.


def im2col(
    input_shape: Sequence[int],
    kernel_shape: Sequence[int],
    row: int | Sequence[int],
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
    dilation: operands.PerAxis = 1,
) -> Figure:
    """The image with the pixels that a row of `jb.im2col` reads, and that row's columns.

    Each tap of the filter has a number and a color. Padding is hatched.

    Args:
        input_shape: (N, *spatial, C). A third spatial axis gets one panel per index.
        kernel_shape: As in `jb.im2col`, like `strides`, `padding` and `dilation`.
        row: The row of the (M, K) matrix, or the output position without its batch index.
    """
    rank, channels = operands.spatial_rank(input_shape), input_shape[-1]
    geometry = operands.geometry(input_shape, kernel_shape, strides, padding, dilation)
    position = _position(row, input_shape[0], out_shape(geometry))
    pixels = [
        tuple(
            at * axis.stride + t * axis.dilation - axis.before
            for at, t, axis in zip(position, tap, geometry, strict=True)
        )
        for tap in taps(geometry)
    ]
    extents = [range(-axis.before, axis.size + axis.after) for axis in geometry]
    length = len(pixels) * channels
    cells.check_count(max(math.prod(map(len, extents)), length), f"im2col of {tuple(input_shape)}")

    def style(pixel: tuple[int, ...]) -> dict[str, object]:
        inside = all(0 <= i < axis.size for i, axis in zip(pixel, geometry, strict=True))
        if pixel not in pixels:
            return cells.UNUSED if inside else cells.PADDING
        return cells.colored(pixels.index(pixel)) | ({} if inside else {"hatch": "////"})

    depths, rows, columns = [range(1)] * (3 - rank) + extents
    width = min(length, _ROW // channels * channels or _ROW)
    height = -(-length // width)
    inches = max(width, len(depths) * (len(columns) + 1)), len(rows) + height
    figure = plt.figure(
        figsize=(max(6, inches[0] * cells.INCHES + 0.8), inches[1] * cells.INCHES + 1.8),
        layout="constrained",
    )
    figure.suptitle(f"im2col of {tuple(input_shape)}: the patch at output position {position}")
    grid = figure.add_gridspec(2, len(depths), height_ratios=(len(rows), height))

    for panel, depth in enumerate(depths):
        ax = figure.add_subplot(grid[0, panel])
        cells.frame(ax, rows, columns, f"Depth {depth}" if rank == 3 else "The image: taps")
        for y, x in itertools.product(rows, columns):
            pixel = (depth, y, x)[-rank:]
            cells.cell(ax, y, x, style(pixel), str(pixels.index(pixel)) if pixel in pixels else "")

    ax = figure.add_subplot(grid[1, :])
    cells.frame(ax, range(height), range(width), "The row: each column's pixel and channel")
    ax.set(yticklabels=range(0, length, width))
    for column, (pixel, channel) in enumerate(itertools.product(pixels, range(channels))):
        cells.cell(ax, *divmod(column, width), style(pixel), f"{cells.joined(pixel)}\nc{channel}")
    return figure


def _position(row: int | Sequence[int], batch: int, out: tuple[int, ...]) -> tuple[int, ...]:
    if isinstance(row, Sequence):
        if len(row) == len(out) and all(0 <= at < n for at, n in zip(row, out, strict=True)):
            return tuple(row)
    elif 0 <= row < batch * math.prod(out):
        return tuple(map(int, np.unravel_index(row, (batch, *out))[1:]))
    raise ValueError(
        f"there is no row {row}; give a number below {batch * math.prod(out)}, "
        f"or a position within the output's {out}"
    )
