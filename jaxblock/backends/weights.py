"""Weights as the backends take them."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock._pytree import register
from jaxblock.backends.sums import sum_bytes
from jaxblock.layout import BlockedArray, Layout, pack, reorder, reshape, unpack


@register("dtype")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PackedWeights:
    """Weights in the layout that one backend likes: a pytree that `prepack` makes.

    Every backend accepts any, and repacks if it must.

    Attributes:
        blocks: The weights as int8. Those that were uint8 are stored less 128.
        sums: The int32 sums of `blocks` over input channels, which zero points are multiplied by.
            Its axes are in the order of `blocks`, so one PartitionSpec shards both.
        dtype: The weights' own dtype, which their zero point has too.
    """

    blocks: BlockedArray
    sums: BlockedArray
    dtype: np.dtype

    @property
    def layout(self) -> Layout:
        """The layout of `blocks`."""
        return self.blocks.layout

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the plain weights: (K, N) or (*kernel, C / groups, O)."""
        features, channels, *kernel = self.blocks.dims
        return (*self.blocks.batch_shape, *kernel, channels, features)

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    def unpack(self) -> jax.Array:
        """The plain weights that were packed."""
        signed = plain(self.blocks)
        if self.dtype == jnp.int8:
            return signed
        return lax.bitcast_convert_type(signed, jnp.uint8) ^ np.uint8(128)

    def __repr__(self) -> str:
        return f"PackedWeights({self.dtype}, {self.blocks!r})"


def spatial_letters(rank: int) -> str:
    """oneDNN's names for this many spatial axes."""
    return "dhw"[3 - rank :]


def to_int8(x: jax.Array) -> jax.Array:
    """int8 as it is, and uint8 less 128."""
    return x if x.dtype == jnp.int8 else lax.bitcast_convert_type(x ^ np.uint8(128), jnp.int8)


def pack_weights(w: jax.Array, layout: str | None = None) -> PackedWeights:
    """Packs (*kernel, C, O) weights. The default layout is that very order, and moves nothing."""
    source = spatial_letters(w.ndim - 2) + "io"
    signed = to_int8(w)
    blocks = pack(signed, layout or source, source)
    order = "".join(blocks.layout.letters[dim] for dim in blocks.layout.order)
    sums = sum_bytes(signed, -2)[..., None, :]
    return PackedWeights(blocks, pack(sums, order, source), w.dtype)


def plain(b: BlockedArray) -> jax.Array:
    """`blocks` or `sums` as (*kernel, C, O)."""
    return unpack(b, b.layout.letters[2:] + "io")


def stored_as(w: PackedWeights, layout: str) -> jax.Array:
    """The physical array in `layout`, which costs nothing if the weights were packed so."""
    return (w.blocks if w.layout == Layout(layout) else reorder(w.blocks, layout)).data


def as_matrix(w: PackedWeights) -> PackedWeights:
    """A filter of one tap as a matrix. Dropping its unit axes moves no data."""
    tag = "".join(letter for letter in w.layout.tag if letter not in "dhw")
    blocks = reshape(w.blocks, w.blocks.dims[:2], tag)
    return PackedWeights(blocks, reshape(w.sums, w.sums.dims[:2], "oi"), w.dtype)
