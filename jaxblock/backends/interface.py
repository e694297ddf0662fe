"""What a backend is: a table with an operation for each kind of problem that it has kernels for."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from types import MappingProxyType
from typing import Any

from jaxblock.backends.problems import Problem
from jaxblock.backends.target import Target


def _nothing(*_: Any) -> None:
    return None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Operation:
    """How a backend solves one kind of problem. A kernel is never asked about an empty one.

    Attributes:
        why_not: `(problem, target, interpret)` gives the reason that it cannot, or None.
        configure: `(problem, target, interpret)` gives a hashable, printable value that says how it
            would. It is a pure function, and all its arguments are hashable.
        run: `(arrays, problem, config, interpret)` gives the result, with the problem's `out_shape`
            and `dtype`. It needs no rule for `vmap` or for gradients: `dispatch` has them.
        most_mapped: `(problem)` gives the longest axis over which `jax.vmap` may map `run`. With
            none, a `vmap` that cannot become a longer batch becomes a loop.
        saving: `(config)` gives the modelled time that it saves over solving a problem's parts one
            by one, in any unit.
    """

    why_not: Callable[[Any, Target, bool], str | None] = _nothing
    configure: Callable[[Any, Target, bool], Hashable] = _nothing
    run: Callable[[Any, Any, Any, bool], Any]
    most_mapped: Callable[[Any], int | None] = _nothing
    saving: Callable[[Any], float] = lambda config: 0


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """A named table of operations.

    Attributes:
        name: What users call it.
        operations: The operation for each class of problem.
        weight_layout: The tag in which it likes weights that have this many spatial axes.
        why_not: `(target, interpret)` gives the reason that none of its operations can run there.
        platform: The one platform that its kernels compile for. None is for plain JAX, which runs
            anywhere and which JAX can map and differentiate.
        can_interpret: Whether its kernels have an interpreter.
        is_local: Whether its kernels suit only this process, so that "auto" never exports them.
        has_tiles: Whether callers may choose the tiles of its dense layers.
    """

    name: str
    operations: Mapping[type[Problem], Operation]
    weight_layout: Callable[[int], str]
    why_not: Callable[[Target, bool], str | None] = _nothing
    platform: str | None = None
    can_interpret: bool = False
    is_local: bool = False
    has_tiles: bool = False

    def __post_init__(self) -> None:
        vars(self)["operations"] = MappingProxyType(dict(self.operations))

    def __repr__(self) -> str:
        return f"Backend({self.name!r})"
