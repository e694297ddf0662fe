"""Which backend runs a call, and why."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax import lax

from jaxblock.backends import mosaic_gpu, mosaic_tpu, native, target, xla
from jaxblock.quantization import checks

# Fastest first. The last runs everything.
BACKENDS: dict[str, Any] = {
    "mosaic_gpu": mosaic_gpu,
    "mosaic_tpu": mosaic_tpu,
    "native": native,
    "xla": xla,
}

# User contexts are part of jit's cache key, so changing one traces a function anew.
_setting = jax.make_user_context(default_value=("auto", False))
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
    """The part of a plan that changes the program, to pass to `jit` as a static argument."""

    backend: str
    config: Hashable
    interpret: bool
    # XLA's route, if a kernel was chosen for a device that the operands may turn out not to be on.
    elsewhere: Route | None = None


@contextlib.contextmanager
def use_backend(name: str, interpret: bool = False) -> Iterator[None]:
    """Within the block, ops that leave `backend` as "auto" use this one.

    It takes effect on functions that were jitted and called before, too.
    """
    checks.choice("backend", name, ("auto", *BACKENDS))
    with _setting((name, bool(interpret))):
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


def requested(backend: str, interpret: bool | None) -> tuple[str, bool]:
    """An op's two arguments, completed by `use_backend`."""
    checks.choice("backend", backend, ("auto", *BACKENDS))
    block_backend, block_interpret = _setting.value
    name = block_backend if backend == "auto" else backend
    return name, block_interpret if interpret is None else bool(interpret)


def route(
    op: str,
    shapes: str,
    why_not: Callable[[Any, target.Target, bool], str | None],
    configure: Callable[[Any, target.Target, bool], Hashable],
    operands: Any,
    backend: str,
    interpret: bool | None,
) -> Route:
    """Chooses the backend for a call. The two functions put their question to a backend module."""
    name, interpret = requested(backend, interpret)
    device = target.current(operands)
    skipped = {}
    for chosen in BACKENDS if name == "auto" else [name]:
        if (reason := why_not(BACKENDS[chosen], device, interpret)) is None:
            break
        if name != "auto":
            raise ValueError(f"backend {name!r} cannot run {op} {shapes}: {reason}")
        skipped[chosen] = reason

    is_pallas = BACKENDS[chosen] not in (native, xla)
    config = configure(BACKENDS[chosen], device, interpret)
    if name == "auto" and isinstance(config, native.Config):
        config = dataclasses.replace(config, is_optional=True)
    plan = Plan(op, shapes, chosen, interpret and is_pallas, config, skipped)
    if _recorder.value is not None:
        _recorder.value(plan)
    elif interpret and skipped and not is_pallas:
        warnings.warn(f"no kernel can be interpreted for {plan}", stacklevel=2)
    guessed = name == "auto" and is_pallas and not interpret
    elsewhere = Route("xla", configure(xla, device, False), False) if guessed else None
    return Route(chosen, config, plan.interpret, elsewhere)


def follow(route: Route, run: Callable[[Any, Hashable, bool], jax.Array]) -> jax.Array:
    """Calls `run(backend module, config, interpret)` as the route says."""
    backend = BACKENDS[route.backend]
    if (elsewhere := route.elsewhere) is None:
        return run(backend, route.config, route.interpret)
    return lax.platform_dependent(
        default=lambda: follow(elsewhere, run),
        **{backend.PLATFORM: lambda: run(backend, route.config, False)},
    )
