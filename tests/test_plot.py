import importlib
import io

import numpy as np
import pytest

import jaxblock as jb
from tests.layout import oracle

plt = pytest.importorskip("matplotlib.pyplot")
plot = importlib.import_module("jaxblock.plot")


@pytest.fixture(autouse=True)
def no_display():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def labels(ax):
    """The text in each (row, column)."""
    return {text.get_position()[::-1]: text.get_text() for text in ax.texts}


def hatched(ax):
    return {(p.get_y() + 0.5, p.get_x() + 0.5) for p in ax.patches if p.get_hatch()}


def test_a_layout_shows_offsets_indices_and_padding():
    figure = plot.layout("OI2i2o2i", (3, 7))
    tensor, buffer = figure.axes
    offsets, length = oracle.offsets("AB2b2a2b", (3, 7))
    assert len(labels(tensor)) == length
    for (o, i), offset in np.ndenumerate(offsets):
        assert labels(tensor)[o, i] == str(offset)
        assert labels(buffer)[divmod(offset, 16)] == f"{o},{i}"
    assert hatched(buffer) == {divmod(n, 16) for n in set(range(length)) - set(offsets.ravel())}
    figure.savefig(io.BytesIO())


def test_a_descriptor_shows_its_gaps():
    _, buffer = plot.layout(jb.MemoryDesc((3,), (2,), offset0=1)).axes
    assert labels(buffer) == {(0, 1): "0", (0, 3): "1", (0, 5): "2"}


def test_a_window_numbers_its_tiles_in_order():
    window = jb.Window([(0, 2, 1), (-1, 4, 3), (1, 6, 4)])
    panels = plot.window(window, (2, 4, 6)).axes
    shown = {(z, *at): text for z, ax in enumerate(panels) for at, text in labels(ax).items()}
    assert shown == {index: str(number) for number, index in enumerate(window)}
    assert hatched(panels[0]) == {(-1, x) for x in range(1, 6)}


@pytest.mark.parametrize("shape", [(2, 7, 2), (1, 4, 5, 2), (1, 3, 3, 4, 1)])
def test_a_patch_names_the_pixels_that_im2col_reads(shape):
    x, kernel = oracle.counting(shape), (2,) * (len(shape) - 2)
    settings = {"strides": 2, "padding": 1, "dilation": 2}
    patches = np.asarray(jb.im2col(x, kernel, **settings))
    *_, ax = plot.im2col(shape, kernel, 1, **settings).axes
    read = []
    for at, text in labels(ax).items():
        index = (0, *map(int, text.replace("\nc", ",").split(",")))
        read.append(0 if at in hatched(ax) else x[index])
    assert read == patches.reshape(-1, patches.shape[-1])[1].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.layout("nChw8c", (8, 64, 56, 56)), "choose sizes that give 1 to 2048"),
        (lambda: plot.layout("nChw8c"), "pass a tag and dims"),
        (lambda: plot.window(jb.Window.over((4, 4)), (4,)), "has 2 axes"),
        (lambda: plot.im2col((1, 4, 4, 1), (3, 3), 4), "a number below 4"),
        (lambda: plot.im2col((1, 4, 4, 1), (3, 3), (0, 2)), r"within the output's \(2, 2\)"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
