"""What an im2col kernel is asked to do, and how it cuts the work."""

import dataclasses
import math
import operator

import jax.numpy as jnp
import numpy as np

from pallas_kernels.geometry import Geometry, out_shape, tap_count

VECTOR_BYTES = 16  # The widest load and store of a GPU thread.


@dataclasses.dataclass(frozen=True)
class Patches:
    """The patch matrix of (batch, *image, channels): a row per output pixel.

    Its columns run over (group, tap, channel), or with `channels_first` over (group, channel, tap).
    """

    batch: int
    channels: int
    geometry: Geometry
    groups: int = 1
    channels_first: bool = False

    @property
    def rows(self) -> int:
        return self.batch * math.prod(out_shape(self.geometry))

    @property
    def columns(self) -> int:
        return tap_count(self.geometry) * self.channels

    @property
    def image_size(self) -> int:
        return self.batch * math.prod(axis.size for axis in self.geometry) * self.channels

    @property
    def shape(self) -> tuple[int, ...]:
        """(batch, *out, columns)."""
        return (self.batch, *out_shape(self.geometry), self.columns)

    @property
    def row_lengths(self) -> tuple[int, int]:
        """The elements in a step along the first spatial axis: of the image and of the result."""
        others = self.geometry[1:]
        pixels = math.prod(axis.size for axis in others)
        return pixels * self.channels, math.prod(out_shape(others)) * self.columns

    @property
    def run(self) -> int:
        """How many neighbouring columns are sure to be neighbours in the image too."""
        interleaved = self.channels_first and tap_count(self.geometry) > 1
        return 1 if interleaved else self.channels // self.groups


@dataclasses.dataclass(frozen=True)
class Im2colProblem:
    """Composable Kernel's `BlockImageToColumnProblem`: the types and tiles of an im2col kernel.

    `im2col_problem` chooses one, and `dataclasses.replace` changes it. None changes a value.

    Attributes:
        in_dtype: The image's dtype.
        out_dtype: The patches' dtype.
        spatial_rank: 1, 2 or 3.
        block_shape: The (rows, columns) of the patch matrix that one block of a kernel writes.
        in_alignment: How many channels may be loaded as one vector. It divides a group's channels.
        out_alignment: How many columns may be stored as one vector. It divides the columns of the
            matrix and of a block.
    """

    in_dtype: np.dtype
    out_dtype: np.dtype
    spatial_rank: int
    block_shape: tuple[int, int]
    in_alignment: int
    out_alignment: int

    def __post_init__(self) -> None:
        block = tuple(map(operator.index, self.block_shape))
        dtypes = {"in_dtype": jnp.dtype(self.in_dtype), "out_dtype": jnp.dtype(self.out_dtype)}
        vars(self).update(dtypes, block_shape=block)
        if len(block) != 2 or min(block) < 1:
            raise ValueError(f"block_shape must be positive (rows, columns), not {block}")
        for name in ("in_alignment", "out_alignment"):
            if operator.index(getattr(self, name)) < 1:
                raise ValueError(f"{name} must be at least 1, not {getattr(self, name)}")
        if block[1] % self.out_alignment:
            raise ValueError(
                f"out_alignment={self.out_alignment} does not divide a block's {block[1]} columns"
            )


def choose_problem(patches: Patches, in_dtype: np.dtype, out_dtype: np.dtype) -> Im2colProblem:
    """The widest vectors that the shapes allow, in blocks of about 1024 of them."""
    widest = max(1, VECTOR_BYTES // out_dtype.itemsize)
    in_alignment = math.gcd(patches.run, widest)
    out_alignment = math.gcd(patches.columns, widest)
    # Whole rows where they fit, so that a block writes one stretch of memory.
    vectors = max(1, patches.columns // out_alignment)
    most = max(128, 1024 * in_alignment // out_alignment)
    columns = math.ceil(vectors / math.ceil(vectors / most))
    block = (most // columns, columns * out_alignment)
    rank = len(patches.geometry)
    return Im2colProblem(in_dtype, out_dtype, rank, block, in_alignment, out_alignment)


def check_problem(
    problem: Im2colProblem, patches: Patches, in_dtype: np.dtype, out_dtype: np.dtype
) -> None:
    """Refuses a description that does not fit the call."""
    if not isinstance(problem, Im2colProblem):
        raise TypeError(f"problem must be an Im2colProblem, not {problem!r}; see im2col_problem")
    call = {"in_dtype": in_dtype, "out_dtype": out_dtype, "spatial_rank": len(patches.geometry)}
    for name, value in call.items():
        if (stated := getattr(problem, name)) != value:
            raise ValueError(f"the problem's {name} is {stated}, but this call's is {value}")
    if patches.run % problem.in_alignment:
        raise ValueError(
            f"in_alignment={problem.in_alignment} does not divide {patches.run}, the number of "
            "channels that stay together: those of one group, or 1 with channels_first"
        )
    if patches.columns % problem.out_alignment:
        raise ValueError(
            f"out_alignment={problem.out_alignment} does not divide the patch matrix's "
            f"{patches.columns} columns"
        )
