"""Runs a program: as part of the caller's own, or at once with its constants prepared ahead."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxblock.backends import choice, target
from jaxblock.model import batching, cache, hoisting, precompiling
from jaxblock.model.passes import fuse_layers
from jaxblock.model.program import Program
from jaxblock.ops import sharding

# Each holds its weights in the form that one batch size needs.
_MOST_READY = 4
# Prepared arrays up to this size go into the compiled program, since every argument of a call
# takes the host about a microsecond.
_MOST_EMBEDDED_BYTES = 2**15


@dataclasses.dataclass
class Ready:
    """A model's latest compiled calls, each with its constants prepared.

    Finding a call takes as long as a small model runs. So `latest` has the last one again, under
    plain facts that are quick to gather, and that decide all which its own key does.
    """

    calls: dict[Hashable, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    latest: tuple[Any, Any] = None, None


def run(
    program: Callable[[], Program],
    inputs: Sequence[Any],
    runs: int,
    parameters: Any,
    ready: Ready,
    name: Hashable,
) -> tuple[jax.Array, ...]:
    """The results of a program, which is asked for only if `ready` has no call under its name.

    `parameters` are some of the program's arrays, which show where all of them are.
    """
    facts = name, target.circumstances(inputs), choice.block_setting(), cache.is_on()
    latest_facts, call = ready.latest
    if facts == latest_facts:
        return call(*inputs)
    if not target.is_eager(parameters, inputs):
        whole = program()
        with target.known_from(whole, inputs):
            return _traced(whole, inputs, runs)
    settings = choice.request((parameters, inputs)), jax.config.jax_enable_x64
    device = cache.placement(parameters, inputs)  # What the cache gives is bound to a device.
    key = name, tuple(x.shape for x in inputs), settings, device
    if (call := ready.calls.pop(key, None)) is None:
        make = functools.partial(prepare, whole := program(), runs, parameters, inputs)
        call = cache.kept(make, whole, inputs, device)
    ready.calls[key], ready.latest = call, (facts, call)
    for stale in list(ready.calls)[:-_MOST_READY]:
        ready.calls.pop(stale, None)
    return call(*inputs)


def prepare(program: Program, runs: int, *placed: Any) -> functools.partial:
    """The program as a function of a batch, with all that does not depend on the batch done now.

    It is for the device that the `placed` arrays are on.
    """
    device = target.current(placed)
    each = batching.runs_at_once(program, runs, device)
    arrays = [jax.ShapeDtypeStruct((each, *x.shape), x.dtype) for x in program.inputs]
    with target.certain_from(placed):
        traced = _call.trace(program, each, *arrays).jaxpr
    leaves = jax.tree.leaves(program)
    split = hoisting.split(traced, len(leaves))
    if device.capability is not None:  # An NVIDIA GPU.
        split = precompiling.precompiled(split, tuple(map(_type_of, leaves)))
    prepared = split.early(*leaves)
    small = jax.device_get([x if x.nbytes <= _MOST_EMBEDDED_BYTES else None for x in prepared])
    # XLA turns a constant whose values are all alike into a kernel that fills it on every call.
    small = [None if x is None or (x.size > 1 and np.all(x == x.flat[0])) else x for x in small]
    large = [x if embedded is None else None for x, embedded in zip(prepared, small, strict=True)]
    # As bytes they are a static argument, so models with equal values share one compilation.
    embedded = tuple(None if x is None else (x.tobytes(), x.dtype, x.shape) for x in small)
    static = _Static(split, embedded, program.inputs, program.outputs, runs, each)
    return functools.partial(_late, static, large)


def _type_of(x: Any) -> jax.ShapeDtypeStruct:
    is_committed = isinstance(x, jax.Array) and x.committed
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding if is_committed else None)


class _Static(tuple):
    """Arguments that `jit` hashes on every call, with the hash worked out once."""

    def __new__(cls, *items: Hashable) -> "_Static":
        return super().__new__(cls, items)

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


@functools.partial(jax.jit, static_argnums=1)
def _call(program: Program, runs: int, *inputs: jax.Array) -> list[jax.Array]:
    return fuse_layers(program, runs)(*inputs)


@functools.partial(jax.jit, static_argnums=0)
def _late(static: _Static, large: Sequence[Any], *inputs: jax.Array) -> tuple[jax.Array, ...]:
    split, embedded, given, wanted, runs, each = static
    prepared = [
        x if small is None else np.frombuffer(small[0], small[1]).reshape(small[2])
        for x, small in zip(large, embedded, strict=True)
    ]
    function = functools.partial(split.late, *prepared)
    return batching.in_parts(function, given, wanted, inputs, runs, each)


@functools.partial(jax.jit, static_argnums=2)
@sharding.result_split(lambda program, inputs: sharding.by_batch(*inputs), operands=2)
def _traced(program: Program, inputs: Sequence[jax.Array], runs: int) -> tuple[jax.Array, ...]:
    each = batching.runs_at_once(program, runs, target.current(inputs))
    whole = fuse_layers(program, each)
    return batching.in_parts(whole, program.inputs, program.outputs, inputs, runs, each)
