"""A user's own kernel, run over a window."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxblock as jb
from jaxblock import Window
from tests.support import assert_same
from tests.targets import pretend


def add_within(window, x, y, interpret=True):
    """x + y inside the window, and x in the rest of its tiles."""

    def kernel(x_ref, y_ref, out_ref):
        tile = x_ref[...]
        out_ref[...] = jnp.where(
            window.mask(), tile + jnp.broadcast_to(y_ref[...], tile.shape), tile
        )

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=window.grid,
        in_specs=[window.block_spec(x.shape), window.block_spec(y.shape)],
        out_specs=window.block_spec(),
        interpret=interpret,
    )(x, y)


@pytest.mark.parametrize(
    ("shape", "other", "window"),
    [
        ((8, 12), (8, 12), Window.over((8, 12), 4)),
        ((7, 10), (7, 1), Window.over((7, 10), 4)),
        ((3, 7, 10), (10,), Window.over((3, 7, 10), (2, 4, 4))),
        ((1, 10), (1, 10), Window.over((1, 10), 4)),
        ((9, 14), (1, 14), Window([(2, 7, 2), (4, 11, 4)])),
        ((9, 14), (9, 14), Window([(1, 9, 3), (3, 14, 4)])),
        ((9, 14), (9, 1), Window([(1, 3, 3), (3, 12, 4)])),
    ],
)
def test_ragged_edges_offsets_and_broadcasts(shape, other, window):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(1, 1000, size, np.int32) for size in (shape, other))
    inside = tuple(slice(d.start, d.end) for d in window.dimensions)
    tiled = tuple(
        slice(start, end + (start - end) % step) for start, end, step in window.dimensions
    )
    expected = x.copy()
    expected[inside] = (x + y)[inside]
    assert_same(np.asarray(add_within(window, x, y))[tiled], expected[tiled])


def test_a_broadcast_window_gives_the_same_blocks():
    window = Window.over((7, 10), 4)
    spec = window.broadcast_if_dimension_le_one((7, 1)).block_spec()
    assert (spec.block_shape, spec.index_map(1, 2)) == ((4, 1), (1, 0))


@pytest.mark.parametrize("start", [0, 8])
def test_lowers_for_a_tpu(start):
    window = Window([(start, 50, 16), (0, 300, 128)])
    x, y = np.zeros((50, 300), np.int32), np.zeros((1, 300), np.int32)
    with pretend("TPU v5 lite", "tpu"):
        traced = jax.jit(lambda x, y: add_within(window, x, y, interpret=False)).trace(x, y)
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_a_kernel_over_the_blocks_of_a_layout():
    x = np.arange(70, dtype=np.int32).reshape(7, 10)
    b = jb.pack(x, "BA4a4b")
    data = add_within(jb.block_window(b, physical=True), b.data, b.data)
    assert_same(jb.BlockedArray(data, b.layout, b.shape), 2 * x)
