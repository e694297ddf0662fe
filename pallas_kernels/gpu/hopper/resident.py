"""The frame of kernels whose warpgroups each work alone, on layers that stay in shared memory.

There is no producer. A warpgroup loads its own rows into registers as `fragments`, and stores its
results from there, so after the start none waits at a barrier.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.gpu import tables
from pallas_kernels.gpu.epilogue import Epilogue
from pallas_kernels.gpu.hopper import fragments, memory, operands
from pallas_kernels.gpu.hopper.resident_tiles import DEPTH, ROWS
from pallas_kernels.gpu.indices import divide
from pallas_kernels.gpu.tiles import LANES

_BLOCK_AXIS, _WARPGROUP_AXIS = "block", "warpgroup"


class Layer(NamedTuple):
    """`epilogue(x @ w.T + bias)`, all of bytes but the bias. No operand varies by row."""

    w: jax.Array
    bias: jax.Array | None
    epilogue: Epilogue


class Parameters(NamedTuple):
    """A layer's arrays. In a kernel, each is in shared memory, or else is a scalar's value.

    Attributes:
        w: (tiles, features, `DEPTH`), with the tiles of the same features side by side.
    """

    w: Any
    bias: Any
    operands: Any
    table: Any


class Turns(NamedTuple):
    """A warpgroup's items: so many, from `first` on and `step` apart."""

    first: jax.Array
    step: int
    length: jax.Array

    def item(self, number: jax.Array) -> jax.Array:
        return self.first + number * self.step


def run_of(n: int) -> int:
    """The bytes that a thread stores at once, of a tile with n features."""
    return min(16, n // 4)


def arranged(layer: Layer, n: int, word: int, together: int = 1) -> Parameters:
    """For tiles of n features, so many of them multiplied together, and rows loaded by `word`s."""

    def by_feature(array: jax.Array, multiple: int = max(n, LANES)) -> jax.Array:
        if not array.ndim:
            return array
        missing = [(0, -len(array) % multiple)] + [(0, 0)] * (array.ndim - 1)
        return memory.in_runs(jnp.pad(array, missing), run_of(n))

    if layer.w.dtype != jnp.int8:
        raise TypeError(f"wgmma reads all bytes as int8, but got {layer.w.dtype}")
    w = jnp.pad(by_feature(layer.w, n), [(0, 0), (0, -layer.w.shape[1] % DEPTH)])
    w = fragments.as_loaded(w, word).reshape(-1, together * n, w.shape[1] // DEPTH, DEPTH)
    w = w.swapaxes(1, 2).reshape(-1, together * n, DEPTH)
    bias, others = jax.tree.map(by_feature, (layer.bias, layer.epilogue.operands))
    return Parameters(w, bias, others, layer.epilogue.table)


def launch(
    work: Callable[..., None],
    images: Any,
    layers: Sequence[Parameters | None],
    out_types: Sequence[jax.ShapeDtypeStruct],
    items: int,
    tiles: Any,
    name: str,
    interpret: bool,
) -> Sequence[jax.Array]:
    """Each warpgroup calls `work(turns, images, layers, results)`. `images` is any pytree."""
    arrays, structure = jax.tree.flatten((images, list(layers)))
    blocks = min(items, tiles.blocks)
    workers = blocks * tiles.consumers

    def kernel(*refs: Any) -> None:
        images, in_gmem = jax.tree.unflatten(structure, refs[: len(arrays)])
        *results, in_smem = refs[len(arrays) :]
        pairs = list(zip(in_gmem, in_smem, strict=True))
        warpgroup = lax.axis_index(_WARPGROUP_AXIS)

        @pl.when(warpgroup == 0)
        def _() -> None:
            for gmem, smem in pairs:
                if gmem:
                    _start_copies(gmem, smem, interpret)

        loaded = [gmem and _loaded(gmem, smem, interpret) for gmem, smem in pairs]
        first = warpgroup * blocks + lax.axis_index(_BLOCK_AXIS)
        count = divide(items - first + workers - 1, workers)[0]
        work(Turns(first, workers, count), images, loaded, results)

    return plgpu.kernel(
        kernel,
        out_type=tuple(out_types),
        scratch_types=[[layer and _scratch(layer, interpret) for layer in layers]],
        grid=(blocks,),
        grid_names=(_BLOCK_AXIS,),
        num_threads=tiles.consumers,
        thread_name=_WARPGROUP_AXIS,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            reduction_scratch_bytes=0, unsafe_no_auto_barriers=True
        ),
        interpret=plgpu.InterpretGPUParams() if interpret else None,
    )(*map(jnp.atleast_1d, arrays))


def load(arrays: Any, at: jax.Array, n: int, interpret: bool) -> Any:
    """A pytree of a layer's parameters, for a tile of n features from this one on."""

    def values(own: Any) -> Any:
        if not own.shape:
            return jnp.broadcast_to(own, (ROWS, n))
        return operands.load(own, None, at, (ROWS, n), interpret)

    return jax.tree.map(values, arrays)


def row_numbers() -> jax.Array:
    """Those of a tile, in the form in which `fragments` and `memory.store_runs` take them."""
    return plgpu.broadcasted_iota(jnp.int32, (ROWS, 8), 0, layout=memory.WGMMA)


class _Scratch(NamedTuple):
    w: Any
    by_feature: list[Any]
    table: Any
    arrived: Any


def _by_feature(layer: Parameters) -> list[Any]:
    return [x for x in jax.tree.leaves((layer.bias, layer.operands)) if x.shape not in ((), (1,))]


def _scratch(layer: Parameters, interpret: bool) -> _Scratch:
    (count, n, _), vectors = layer.w.shape, _by_feature(layer)
    return _Scratch(
        memory.box_buffers(count, (n,), DEPTH, jnp.int8, interpret),
        [plgpu.SMEM(x.shape, x.dtype) for x in vectors],
        tables.scratch(layer.table),
        plgpu.Barrier(num_arrivals=1 + len(vectors)),
    )


def _start_copies(gmem: Parameters, smem: _Scratch, interpret: bool) -> None:
    copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.arrived)
    copy(gmem.w, smem.w[interpret])  # The interpreter's two views are not the same memory.
    for source, target in zip(_by_feature(gmem), smem.by_feature, strict=True):
        copy(source, target, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def _loaded(gmem: Parameters, smem: _Scratch, interpret: bool) -> Parameters:
    copies = iter(smem.by_feature)
    bias, others = jax.tree.map(
        lambda ref: ref[0] if ref.shape == (1,) else next(copies), (gmem.bias, gmem.operands)
    )
    if gmem.table is not None:  # Each warpgroup writes all of it, so none waits for another.
        tables.copy(gmem.table, smem.table, 1, interpret)
    plgpu.barrier_wait(smem.arrived)
    return Parameters(smem.w[1], bias, others, smem.table)
