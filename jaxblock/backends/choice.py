"""Which backend runs a call, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxblock.backends import target
from jaxblock.backends.interface import Backend, Operation
from jaxblock.backends.problems import Problem
from jaxblock.backends.registry import BACKENDS, FALLBACK
from jaxblock.backends.target import Target
from jaxblock.quantization import checks

# User contexts are part of jit's cache key, so changing one traces a function anew.
_setting = jax.make_user_context(default_value=("auto", False))
_fusing = jax.make_user_context(default_value=True)
_recorder = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one call runs.

    Attributes:
        op: The function that was called.
        shapes: Its operands and result, as text.
        backend: The backend that runs it.
        interpret: Whether that backend's kernel is interpreted.
        config: The backend's own choices, such as tiles. It is for reading; its type may change.
        skipped: For each faster backend, why it was passed over.
    """

    op: str
    shapes: str
    backend: str
    interpret: bool
    config: Hashable
    skipped: dict[str, str]

    @property
    def tiles(self) -> dict[str, int] | None:
        """The `tiles=` that makes the same choice, or None if the call's kernel takes none."""
        return getattr(self.config, "settings", None)

    def __str__(self) -> str:
        how = f"{self.backend}{' (interpreted)' if self.interpret else ''}"
        reasons = "".join(f"\n    not {name}: {why}" for name, why in self.skipped.items())
        return f"{self.op} {self.shapes}: {how}{reasons}"


class Explanation(tuple[Plan, ...]):
    """The plan of each call, in order. It prints as one line a call, plus reasons."""

    def __str__(self) -> str:
        return "\n".join(map(str, self))

    __repr__ = __str__


@dataclasses.dataclass(frozen=True)
class Route:
    """A problem and how it runs, to pass to `jit` as a static argument and then to `dispatch.run`.

    Attributes:
        is_guess: Whether the kernel was chosen for a device that the program may turn out not to
            be for, and must then give way to the fallback.
    """

    problem: Problem
    backend: Backend
    config: Hashable
    target: Target
    interpret: bool = False
    is_guess: bool = False

    @property
    def operation(self) -> Operation:
        return self.backend.operations[type(self.problem)]

    def fallback(self) -> Route:
        """The same problem in plain JAX."""
        return _configured(self.problem, FALLBACK, self.target)

    def resized(self, problem: Problem) -> Route | None:
        """Another problem on this backend, if it takes it."""
        if why_not(self.backend, problem, self.target, self.interpret):
            return None
        return _configured(problem, self.backend, self.target, self.interpret, self.is_guess)

    def shared_by(self, count: int) -> Route:
        """The route for each of `count` such problems that run side by side."""
        device = dataclasses.replace(self.target, shared_by=count)
        return _configured(self.problem, self.backend, device, self.interpret, self.is_guess)


@dataclasses.dataclass(frozen=True)
class Request:
    """Where a call is to run.

    Attributes:
        name: A backend's, or "auto".
        is_own: Whether the call named it itself, and did not leave that to `use_backend`.
        fuses: Whether a model may run several layers as one kernel; see `unfused`.
    """

    name: str
    interpret: bool
    is_own: bool
    target: Target
    fuses: bool


@contextlib.contextmanager
def use_backend(name: str, interpret: bool = False) -> Iterator[None]:
    """Within the block, ops that leave `backend` as "auto" use this one.

    It takes effect on functions that were jitted and called before, too.
    """
    checks.choice("backend", name, ("auto", *BACKENDS))
    with _setting((name, bool(interpret))):
        yield


@contextlib.contextmanager
def unfused() -> Iterator[None]:
    """Within the block, models run no two layers in one kernel. It is for tests and benchmarks."""
    with _fusing(False):
        yield


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Which backend each op in `function(*args, **kwargs)` would take under `jit`, and why.

    Nothing is run. `function` is an op such as `qconv`, or anything that calls ops, and
    arrays may be given as `jax.ShapeDtypeStruct`. Code that JAX traces once, like the body of a
    `scan` or repeated calls of one jitted function, is listed once.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    traced = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]

    def call(*arrays: jax.Array) -> None:
        given = dict(zip(traced, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(tree, (given.get(i, x) for i, x in enumerate(leaves)))
        function(*args, **kwargs)

    plans: list[Plan] = []
    with _recorder(lambda plan: plans.append(plan)):
        jax.eval_shape(call, *(leaves[i] for i in traced))
    return Explanation(plans)


def block_setting() -> Hashable:
    """The arguments of the innermost `use_backend` and `unfused`."""
    return _setting.value, _fusing.value


def request(operands: Any, backend: str = "auto", interpret: bool | None = None) -> Request:
    """An op's two arguments, completed by `use_backend` and by where its operands are."""
    checks.choice("backend", backend, ("auto", *BACKENDS))
    block_backend, block_interpret = _setting.value
    is_own = backend != "auto"
    interpret = block_interpret if interpret is None else bool(interpret)
    name = backend if is_own else block_backend
    return Request(name, interpret, is_own, target.current(operands), _fusing.value)


def why_not(backend: Backend, problem: Problem, device: Target, interpret: bool) -> str | None:
    """The reason that a backend cannot solve a problem, or None."""
    if backend is FALLBACK:
        return None
    if (operation := backend.operations.get(type(problem))) is None:
        return f"it has no {problem.kernel} kernel"
    if reason := backend.why_not(device, interpret):
        return reason
    if problem.is_empty:
        return "there is nothing to compute"
    return operation.why_not(problem, device, interpret)


def choose(problem: Problem, asked: Request) -> tuple[Backend, dict[str, str]]:
    """The first backend that was asked for and takes the problem, or else the fallback.

    With it comes the reason for each one that was passed over.
    """
    skipped: dict[str, str] = {}
    for backend in BACKENDS.values() if asked.name == "auto" else [BACKENDS[asked.name]]:
        if (reason := why_not(backend, problem, asked.target, asked.interpret)) is None:
            return backend, skipped
        skipped[backend.name] = reason
    return FALLBACK, skipped


def route(op: str, shapes: str, problem: Problem, asked: Request, *richer: Problem) -> Route:
    """The route of a user's call, which `explain` lists.

    The backend is chosen for `problem`. It then runs the first of `richer` that it takes too: these
    are the same problem with further steps fused.
    """
    backend, skipped = choose(problem, asked)
    if asked.name in skipped and not _may_fall_back(problem, asked):
        raise ValueError(f"backend {asked.name!r} cannot run {op} {shapes}: {skipped[asked.name]}")
    taken = (p for p in richer if not why_not(backend, p, asked.target, asked.interpret))
    chosen = _as_asked(next(taken, problem), backend, asked)
    plan = Plan(op, shapes, backend.name, chosen.interpret, chosen.config, skipped)
    needs_kernel = not (problem.is_light or problem.is_empty)
    if _recorder.value is not None:
        _recorder.value(plan)
    elif asked.interpret and skipped and needs_kernel and not chosen.interpret:
        warnings.warn(f"no kernel can be interpreted for {plan}", stacklevel=2)
    return chosen


def route_part(problem: Problem, asked: Request) -> Route:
    """The route of a light step that belongs to a call, but that its backend does not fuse."""
    return _as_asked(problem, choose(problem, asked)[0], asked)


def _may_fall_back(problem: Problem, asked: Request) -> bool:
    """A whole model must run under `use_backend`, so only a call's own choice binds a light op."""
    has_kernel = type(problem) in BACKENDS[asked.name].operations
    return problem.is_empty or (problem.is_light and not (asked.is_own and has_kernel))


def _as_asked(problem: Problem, backend: Backend, asked: Request) -> Route:
    interpret = asked.interpret and backend.can_interpret
    is_guess = asked.name == "auto" and not (interpret or asked.target.is_certain)
    return _configured(problem, backend, asked.target, interpret, is_guess)


def _configured(
    problem: Problem,
    backend: Backend,
    device: Target,
    interpret: bool = False,
    is_guess: bool = False,
) -> Route:
    config = backend.operations[type(problem)].configure(problem, device, interpret)
    return Route(problem, backend, config, device, interpret, is_guess)
