"""oneDNN's memory descriptor: where each element of a tensor lies in a flat buffer."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxblock.layout import grammar


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class MemoryDesc:
    """A tensor's sizes and the fields of `dnnl_blocking_desc_t`, all counted in elements.

    Build one from a tag with `Layout(tag).describe(dims)`, from strides with
    `MemoryDesc(dims, strides)`, or from the raw fields by keyword.

    Attributes:
        dims: The logical sizes.
        strides: For each logical dimension, the distance between whole blocks; 0 broadcasts.
        inner_blks: The sizes of the inner blocks, outermost first.
        inner_idxs: The logical dimension that each inner block divides.
        padded_dims: The sizes with padding; by default, `dims` rounded up to whole blocks.
        offset0: The offset of the first element.
    """

    dims: tuple[int, ...]
    strides: tuple[int, ...]
    inner_blks: tuple[int, ...]
    inner_idxs: tuple[int, ...]
    padded_dims: tuple[int, ...]
    offset0: int

    def __init__(
        self,
        dims: Sequence[int],
        strides: Sequence[int],
        *,
        inner_blks: Sequence[int] = (),
        inner_idxs: Sequence[int] = (),
        inner_nblks: int | None = None,
        padded_dims: Sequence[int] | None = None,
        offset0: int = 0,
    ) -> None:
        """`inner_nblks` says how many entries of the two inner arrays count, as in C."""

        def store(name: str, values: Iterable[int]) -> None:
            object.__setattr__(self, name, integers(name, values))

        store("dims", dims)
        store("strides", strides)
        store("inner_blks", inner_blks[:inner_nblks])
        store("inner_idxs", inner_idxs[:inner_nblks])
        object.__setattr__(self, "offset0", *integers("offset0", [offset0]))
        self._check_fields(inner_nblks)
        if padded_dims is None:
            padded_dims = [n + -n % b for n, b in zip(self.dims, self.block_shape, strict=True)]
        store("padded_dims", padded_dims)
        self._check_extents()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MemoryDesc) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    @property
    def ndim(self) -> int:
        """The number of logical dimensions."""
        return len(self.dims)

    @property
    def inner_nblks(self) -> int:
        """The number of inner blocks."""
        return len(self.inner_blks)

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The logical extent of one whole block."""
        shape = [1] * self.ndim
        for size, dim in self._blocks():
            shape[dim] *= size
        return tuple(shape)

    @property
    def block_counts(self) -> tuple[int, ...]:
        """The number of blocks along each logical dimension."""
        return tuple(-(-n // b) for n, b in zip(self.padded_dims, self.block_shape, strict=True))

    @property
    def size(self) -> int:
        """The number of elements that oneDNN allocates: padding, gaps and a trailing gap too."""
        if 0 in self.dims:
            return 0
        block = math.prod(self.inner_blks)
        pairs = zip(self.block_counts, self.strides, strict=True)
        return max(count * stride if count > 1 else block for count, stride in pairs)

    @property
    def span(self) -> int:
        """The length of the shortest buffer that holds the tensor, counting from offset 0."""
        if 0 in self.dims:
            return 0
        pairs = zip(self.block_counts, self.strides, strict=True)
        last_block = sum((count - 1) * stride for count, stride in pairs)
        return self.offset0 + last_block + math.prod(self.inner_blks)

    def nbytes(self, dtype: DTypeLike) -> int:
        """`size` in bytes. Types narrower than a byte count as packed, as in oneDNN."""
        return _bytes(self.size, dtype)

    def padding_bytes(self, dtype: DTypeLike) -> int:
        """The bytes lost to padding."""
        return _bytes(math.prod(self.padded_dims) - math.prod(self.dims), dtype)

    def offset(self, index: Sequence[Any]) -> Any:
        """The position in the buffer of a logical index.

        Coordinates may be integer arrays, NumPy or traced, which broadcast together:
        `desc.offset(np.indices(desc.dims))` gives every offset.
        """
        self._check_rank("the index", index)
        rest = [self._coordinate(dim, value) for dim, value in enumerate(index)]
        offset, weight = self.offset0, 1
        for size, dim in reversed(self._blocks()):
            offset = offset + rest[dim] % size * weight
            rest[dim] = rest[dim] // size
            weight *= size
        return offset + sum(map(operator.mul, rest, self.strides))

    def index(self, offset: int) -> tuple[int, ...] | None:
        """The logical index at a position in the buffer, or None for padding and gaps.

        A broadcast dimension has all its elements in one place, and reads as 0.
        """
        end = max(self.size, self.span)
        if not 0 <= operator.index(offset) < end:
            raise ValueError(f"offset {offset} is outside the buffer; use 0 <= offset < {end}")
        rest = int(offset) - self.offset0
        if rest < 0:
            return None
        index = [0] * self.ndim
        for dim in self._strided_dims():
            index[dim], rest = divmod(rest, self.strides[dim])
        weight = math.prod(self.inner_blks)
        if rest >= weight:
            return None
        for size, dim in self._blocks():
            weight //= size
            index[dim] = index[dim] * size + rest // weight % size
        return tuple(index) if all(map(operator.lt, index, self.dims)) else None

    def _strided_dims(self) -> list[int]:
        """The dimensions whose stride is ever taken, from the longest stride to the shortest."""
        counts = self.block_counts
        return [dim for dim in self._order() if counts[dim] > 1 and self.strides[dim]]

    def submemory(self, dims: Sequence[int], offsets: Sequence[int]) -> MemoryDesc:
        """The piece of these sizes that starts at the index `offsets`, in the same buffer."""
        dims, offsets = integers("dims", dims), integers("offsets", offsets)
        self._check_rank("dims", dims)
        self._check_rank("offsets", offsets)
        if any(n + at > whole for n, at, whole in zip(dims, offsets, self.dims, strict=True)):
            raise ValueError(
                f"a piece of {dims} at {offsets} is out of bounds; keep it within {self.dims}"
            )
        padded, offset0 = list(dims), self.offset0
        for dim, (size, at, block) in enumerate(zip(dims, offsets, self.block_shape, strict=True)):
            reaches_end = at + size == self.dims[dim]
            if at % block or not (reaches_end or size % block == 0 or size < block):
                raise ValueError(
                    f"the piece {at}:{at + size} of dimension {dim} cuts a block of {block}; start "
                    f"at a multiple of {block}, and take whole blocks, under one, or all the rest"
                )
            if reaches_end:
                padded[dim] = self.padded_dims[dim] - at
            offset0 += at // block * self.strides[dim]
        return dataclasses.replace(self, dims=dims, padded_dims=tuple(padded), offset0=offset0)

    def permute_axes(self, permutation: Sequence[int]) -> MemoryDesc:
        """The same buffer, with dimension d renumbered as `permutation[d]`.

        This is oneDNN's convention. NumPy's is its inverse: `x.transpose(argsort(permutation))`.
        """
        permutation = integers("permutation", permutation)
        if sorted(permutation) != list(range(self.ndim)):
            raise ValueError(
                f"{permutation} is no permutation; name each of 0 to {self.ndim - 1} once"
            )
        old = [permutation.index(dim) for dim in range(self.ndim)]
        return dataclasses.replace(
            self,
            dims=tuple(self.dims[dim] for dim in old),
            padded_dims=tuple(self.padded_dims[dim] for dim in old),
            strides=tuple(self.strides[dim] for dim in old),
            inner_idxs=tuple(permutation[dim] for dim in self.inner_idxs),
        )

    def reshape(self, dims: Sequence[int]) -> MemoryDesc:
        """The same buffer as a row-major reshape of the logical tensor, if no data has to move."""
        if (result := self.try_reshape(dims)) is None:
            raise ValueError(
                f"reshaping {self.dims} to {tuple(dims)} would move data, since it splits or "
                "joins dimensions that are blocked or not adjacent in memory; jaxblock.reshape "
                "does that to an array"
            )
        return result

    def try_reshape(self, dims: Sequence[int]) -> MemoryDesc | None:
        """Like `reshape`, but None where data would have to move."""
        dims = integers("dims", dims)
        if math.prod(dims) != math.prod(self.dims):
            raise ValueError(
                f"cannot reshape {self.dims} to {dims}; the new dims must hold "
                f"{math.prod(self.dims)} elements, not {math.prod(dims)}"
            )
        if 0 in dims:  # There is no data to move, so row-major order serves as well as any.
            dense = [math.prod(max(1, n) for n in dims[d + 1 :]) for d in range(len(dims))]
            return self if dims == self.dims else MemoryDesc(dims, dense)
        strides, padded, renumbered = [1] * len(dims), list(dims), {}
        old, new = self.ndim, len(dims)  # The dimensions from these on have been matched.
        while old or new:
            old_size, new_size = self.dims[old - 1] if old else 0, dims[new - 1] if new else 0
            if old_size == 1 and self.padded_dims[old - 1] == 1:
                old -= 1
            elif old_size == new_size:
                old, new = old - 1, new - 1
                strides[new], padded[new] = self.strides[old], self.padded_dims[old]
                renumbered[old] = new
            elif old_size == 1:
                return None
            elif new_size == 1:
                new -= 1
                strides[new] = strides[new + 1] * padded[new + 1] if new + 1 < len(dims) else 1
            else:
                first_old, first_new = _shortest_runs(self.dims[:old], dims[:new])
                if not self._is_one_run(range(first_old, old)):
                    return None
                for dim in range(first_new, new):
                    strides[dim] = self.strides[old - 1] * math.prod(dims[dim + 1 : new])
                old, new = first_old, first_new
        if any(dim not in renumbered for dim in self.inner_idxs):
            return None
        return dataclasses.replace(
            self,
            dims=dims,
            padded_dims=tuple(padded),
            strides=tuple(strides),
            inner_idxs=tuple(renumbered[dim] for dim in self.inner_idxs),
        )

    def to_tag(self, letters: str | None = None) -> str:
        """The tag that gives this descriptor: "aBcd8b", or "nChw8c" with `letters="nchw"`.

        Sizes of 1 can make several tags fit, and any of them may be returned.
        """
        tag = self.nearest_tag(letters)
        if not self.is_dense:
            raise ValueError(
                f"no tag describes {self}, which has an offset, gaps, broadcasts or unusual "
                f"padding; BlockedArray.from_buffer copies it into the dense {tag!r}"
            )
        return tag

    def nearest_tag(self, letters: str | None = None) -> str:
        """The tag with the same blocks and order of dimensions, whatever lies between them."""
        logical = grammar.parse(letters).letters if letters else grammar.ABSTRACT[: self.ndim]
        self._check_rank("letters", logical)
        return grammar.spell(grammar.Parts(logical, self._order(), self._blocks()))

    @property
    def is_dense(self) -> bool:
        """Whether the buffer is exactly the tensor's blocks, each once, as a tag lays them out."""
        triples = zip(self.dims, self.padded_dims, self.block_shape, strict=True)
        if self.offset0 or any(padded != n + -n % block for n, padded, block in triples):
            return False
        pairs = zip(self.block_counts, self.strides, strict=True)
        broadcasts = any(count > 1 and stride == 0 for count, stride in pairs)
        return not broadcasts and self.span == math.prod(self.padded_dims)

    def _blocks(self) -> tuple[tuple[int, int], ...]:
        return tuple(zip(self.inner_blks, self.inner_idxs, strict=True))

    def _order(self) -> tuple[int, ...]:
        # A dimension of one block has the same stride as the one just outside it.
        counts = self.block_counts
        return tuple(sorted(range(self.ndim), key=lambda d: (-self.strides[d], counts[d] <= 1)))

    def _key(self) -> tuple[Any, ...]:
        # As in oneDNN, the stride of an unpadded dimension of size 1 makes no difference.
        strides = tuple(s for s, n in zip(self.strides, self.padded_dims, strict=True) if n != 1)
        return self.dims, self.padded_dims, strides, self._blocks(), self.offset0

    def _is_one_run(self, dims: range) -> bool:
        """Whether these dimensions lie in memory as a single longer one would."""
        return all(
            dim not in self.inner_idxs and self.padded_dims[dim] == self.dims[dim] for dim in dims
        ) and all(self.strides[dim - 1] == self.strides[dim] * self.dims[dim] for dim in dims[1:])

    def _coordinate(self, dim: int, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return value
        value = np.asarray(value)
        if value.dtype.kind not in "iu":
            raise TypeError(f"an index holds integers, but coordinate {dim} is {value!r}")
        if np.any((value < 0) | (value >= self.dims[dim])):
            raise ValueError(
                f"coordinate {value} is out of bounds for dimension {dim} of {self.dims}; "
                "give the index in logical order, whatever the tag"
            )
        return value.astype(np.int64) if value.ndim else int(value)

    def _check_rank(self, name: str, values: Sequence[Any]) -> None:
        if len(values) != self.ndim:
            raise ValueError(
                f"{name} must have one entry for each of the {self.ndim} dimensions "
                f"{self.dims}, but got {values!r}"
            )

    def _check_fields(self, inner_nblks: int | None) -> None:
        if not 1 <= self.ndim <= grammar.MAX_RANK:
            raise ValueError(f"dims must have 1 to {grammar.MAX_RANK} entries, not {self.dims}")
        self._check_rank("strides", self.strides)
        if len(self.inner_idxs) != self.inner_nblks or inner_nblks not in (None, self.inner_nblks):
            raise ValueError(
                f"inner_blks {self.inner_blks} and inner_idxs {self.inner_idxs} must each have "
                f"{'the same number of' if inner_nblks is None else inner_nblks} entries"
            )
        if any(size == 0 or dim >= self.ndim for size, dim in self._blocks()):
            raise ValueError(
                f"inner_blks {self.inner_blks} must be positive, and inner_idxs "
                f"{self.inner_idxs} must be below the rank {self.ndim}; pass inner_nblks to "
                "ignore the unused end of a C array"
            )

    def _check_extents(self) -> None:
        self._check_rank("padded_dims", self.padded_dims)
        if any(map(operator.lt, self.padded_dims, self.dims)):
            raise ValueError(f"padded_dims {self.padded_dims} must be at least dims {self.dims}")
        if 0 in self.dims:
            return
        covered, counts = math.prod(self.inner_blks), self.block_counts
        for dim in reversed(self._strided_dims()):
            if self.strides[dim] < covered:
                raise ValueError(
                    f"strides {self.strides} make elements of {self.dims} overlap or interleave; "
                    f"the stride of dimension {dim} must be at least {covered}"
                )
            covered = self.strides[dim] * counts[dim]


def integers(name: str, values: Iterable[Any]) -> tuple[int, ...]:
    """`values` as Python integers, none of them negative."""
    try:
        result = tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{name} must be given as integers, but got {values!r}") from None
    if any(value < 0 for value in result):
        raise ValueError(f"{name} must not be negative, but got {result}")
    return result


def _bytes(elements: int, dtype: DTypeLike) -> int:
    return -(-elements * jax.dtypes.itemsize_bits(np.dtype(dtype)) // 8)


def _shortest_runs(old: Sequence[int], new: Sequence[int]) -> tuple[int, int]:
    """Where the shortest suffixes of `old` and `new` with equal products start."""
    i, j = len(old) - 1, len(new) - 1
    while (old_product := math.prod(old[i:])) != (new_product := math.prod(new[j:])):
        i, j = (i - 1, j) if old_product < new_product else (i, j - 1)
    return i, j
