import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxblock as jb
from jaxblock import Dimension, Window
from tests.support import assert_same

SIZE = 12
triples = st.tuples(st.integers(0, 3), st.integers(0, 9), st.integers(1, 4)).map(
    lambda t: (t[0], t[0] + t[1], t[2])
)
windows = st.lists(triples, min_size=1, max_size=3)


def visits(regions, rank):
    """How often each element is covered."""
    counts = np.zeros((SIZE,) * rank, int)
    for region in regions:
        counts[region] += 1
    return counts


def once(dimensions):
    return visits([tuple(slice(start, end) for start, end, _ in dimensions)], len(dimensions))


@given(windows, st.integers(0, 2), st.integers(1, 6))
def test_parts_cover_a_window_exactly_once(dimensions, axis, total):
    window, rank = Window(dimensions), len(dimensions)
    parts = window.split(axis % rank, total)
    assert_same(visits((part.region() for part in parts), rank), once(dimensions))
    assert sorted(index for part in parts for index in part) == list(window)
    counts = [part.grid[axis % rank] for part in parts]
    assert counts == sorted(counts, reverse=True) and counts[0] - counts[-1] <= 1


@given(windows, st.integers(0, 4))
def test_tiles_and_slices_cover_a_window_exactly_once(dimensions, slice_rank):
    window, rank = Window(dimensions), len(dimensions)
    assert_same(visits(window.tiles(), rank), once(dimensions))
    slices = window.slice_windows(slice_rank)
    assert_same(visits((part.region() for part in slices), rank), once(dimensions))


@given(windows)
def test_numpy_slices_pick_what_iteration_visits(dimensions):
    window = Window(dimensions)
    x = np.arange(SIZE**window.ndim).reshape((SIZE,) * window.ndim)
    assert x[window.to_slices()].shape == window.grid
    assert x[window.to_slices()].ravel().tolist() == [x[index] for index in window]


def test_a_collapsed_window_covers_the_same_elements_of_the_reshaped_array():
    x, full = np.arange(120).reshape(5, 2, 3, 4), Window.over((5, 2, 3, 4))
    window = full.set(0, (1, 3, 1))
    collapsed = window.collapse(full, first=3, last=0)
    assert collapsed == Window([(1, 3, 1), (0, 1, 1), (0, 1, 1), (0, 24, 1)])
    assert_same(x.reshape(5, 1, 1, 24)[collapsed.region()].ravel(), x[window.region()].ravel())


def test_x_y_and_z_are_the_last_axes_and_always_exist():
    window = Window().set(Window.Y, Dimension(2, 6, 2))
    assert (window.ndim, window.x, window.y, window.z) == (2, Dimension(), window[0], Dimension())
    assert window.to_arm() == ((0, 1, 1), (2, 6, 2), *[(0, 1, 1)] * 4)
    assert Window.from_arm(window.to_arm(), ndim=2) == window
    assert Window().use_tensor_dimensions((1, 3, 8)) == Window.over((1, 3, 8))


def test_a_broadcast_axis_stays_on_one_element():
    window = Window.over((4, 6), 2).broadcast_if_dimension_le_one((6,))
    assert window == Window([(0, 0, 0), (0, 6, 2)])
    assert (window.grid, window.region()) == ((1, 3), (slice(0, 1), slice(0, 6)))


def test_a_window_is_a_value():
    window = Window.over(np.array([4, 6]), (1, 4))
    assert repr(window) == "Window([(0, 4, 1), (0, 6, 4)])"
    assert {window: 1}[pickle.loads(pickle.dumps(window))] == 1
    assert (window.shape, window.grid) == ((4, 1), (4, 2))
    with pytest.raises(AttributeError):
        window.dimensions = ()


def test_the_window_of_a_layouts_blocks():
    x = np.arange(1, 71, dtype=np.int32).reshape(7, 10)
    b = jb.pack(x, "AB2b4a2b")
    logical, physical = jb.block_window(b), jb.block_window(b, physical=True)
    assert logical == jb.block_window(b.desc) == Window([(0, 7, 4), (0, 10, 4)])
    for tile, block in zip(logical.tiles(), physical.tiles(), strict=True):
        assert set(np.asarray(b.data)[block].ravel()) - {0} == set(x[tile].ravel())


W = Window.over((4, 6), (1, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Window((4, 6)), "Window.over takes a shape"),
        (lambda: Window([(0, 4.0, 1)]), "end must be an integer"),
        (lambda: Window([(4, 0, -1)]), "use a positive step"),
        (lambda: Window.over((4, 6), (2,)), "one positive step per axis"),
        (lambda: Window.over((4, 6), 0), "one positive step per axis"),
        (lambda: W[2], "-6 <= axis < 2"),
        (lambda: W.validate(), "end it at 4 or 8"),
        (lambda: W.adjust(0, -5, at_start=False).grid, "ends before it starts"),
        (lambda: W.shift(0, -1).region(), "pad the array"),
        (lambda: W.split(0, 0), "at least 1"),
        (lambda: W.broadcast_if_dimension_le_one((6,)).split(0, 2), "split first"),
        (lambda: Window.over((2,) * 7).to_arm(), "collapse the others first"),
        (lambda: W.block_spec((4, 5)), "must be 1 or reach the window's end"),
        (lambda: jb.block_window(np.zeros(3)), "needs a BlockedArray"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
