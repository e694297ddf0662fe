"""A model's state as callers hold it: an array for each variable, with rows for each stream."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxblock.model.batching import rows_per_run
from jaxblock.model.layers import Tensor
from jaxblock.ops import operands

State = tuple[jax.Array, ...]


def specs(tensors: Sequence[Tensor], first: Tensor, batch: int) -> list[jax.ShapeDtypeStruct]:
    """The tensors' arrays, when that of the model's first input has `batch` rows."""
    rows = (batch * rows_per_run(x) // rows_per_run(first) for x in tensors)
    pairs = zip(tensors, rows, strict=True)
    return [jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype) for x, count in pairs]


def repeated(values: Sequence[Any], wanted: Sequence[jax.ShapeDtypeStruct]) -> State:
    """One run's values for every stream."""
    return tuple(jnp.resize(x, spec.shape) for x, spec in zip(values, wanted, strict=True))


def check_is_sequence(state: Any) -> None:
    """This comes before the inputs are read, since the likely cause is that the two are swapped."""
    if not isinstance(state, tuple | list):
        raise ValueError(
            f"state must be like model.initial_state(), a tuple, but is {type(state).__name__}; "
            "it comes before the inputs"
        )


def checked(state: Any, wanted: Sequence[jax.ShapeDtypeStruct], batch: int) -> State:
    arrays: Any = tuple(map(operands.array, state))
    have, want = ([f"{x.dtype}{list(x.shape)}" for x in xs] for xs in (arrays, wanted))
    if have != want:
        raise ValueError(
            f"state must be like model.initial_state({batch}), a tuple of {want}, but is {have}"
        )
    return arrays
