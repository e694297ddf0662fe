"""Checks the addresses of interpreted kernels that load and store with no copy engine.

The interpreter clamps an index or drops it, where a GPU would touch other memory.
"""

import contextlib

import jax
import numpy as np
from jax import lax

from tests.targets import ON_HOPPER


@contextlib.contextmanager
def within_bounds(monkeypatch):
    """Fails if the block makes no such load or no such store, or one that is outside its array."""
    if ON_HOPPER:
        yield
        return
    from pallas_kernels.gpu.hopper import fragments, memory

    inside, load, store = {"load": [], "store": []}, fragments.load, memory.store_runs

    def note(kind, ref, at, counts):
        def add(at, counts):
            at = np.asarray(at)[np.broadcast_to(counts, at.shape)]
            inside[kind].append(((at >= 0) & (at < size)).all())

        size = ref.shape[0]
        jax.debug.callback(add, at, counts)

    def checked_load(ref, start, offsets, length, word, ends, interpret):
        for i, offset in enumerate(offsets if interpret else ()):
            words = lax.broadcasted_iota(np.int32, (1, length), 1)
            column = ends and ends.column[:, :1] + words
            counts = (column >= 0) & (column < ends.widths[i]) if ends else True
            note("load", ref, (start[:, :1] + offset + words) * word, counts)
        return load(ref, start, offsets, length, word, ends, interpret)

    def checked_store(value, run, ref, start, room, is_ragged, interpret):
        if interpret:
            column = lax.broadcasted_iota(np.int32, value.shape, 1)
            note("store", ref, start[:, :1] * run + column, column * int(is_ragged) < room[:, :1])
        store(value, run, ref, start, room, is_ragged, interpret)

    monkeypatch.setattr(fragments, "load", checked_load)
    monkeypatch.setattr(memory, "store_runs", checked_store)
    yield
    jax.effects_barrier()
    for kind, each in inside.items():
        assert each, f"there was no {kind}"
        assert all(each), f"a {kind} is out of bounds"
