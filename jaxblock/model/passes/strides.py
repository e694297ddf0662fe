"""A convolution whose readers all skip the same pixels does not compute those.

The first ResNets stride in 1x1 layers, so three quarters of each stage's last result go unread.
The stride moves back through 1x1 layers, and ends in the first filter that is wider.
"""

import collections
import dataclasses
from typing import Any

from jaxblock.graph.operations import Pair
from jaxblock.model.lowering.contractions import Convolve
from jaxblock.model.lowering.reductions import MaxPool
from jaxblock.model.program import Call, Program, Value

_DENSE = (1, 1)
_NO_PADDING = ((0, 0), (0, 0))
_ANY_BYTE = (-128, 127)


def hoist_strides(program: Program) -> Program:
    ids = program.new_ids()
    # Last call first. A call's place in this list stays the same when it is rewritten.
    calls: list[Call] = []
    readers: dict[Value, list[int]] = collections.defaultdict(list)

    def add(call: Call) -> None:
        for x in call.inputs:
            readers[x].append(len(calls))
        calls.append(call)

    def thinned(x: Value, strides: Pair) -> Value:
        sides = (-(-size // stride) for size, stride in zip(x.shape[1:3], strides, strict=True))
        return Value(next(ids), (x.shape[0], *sides, x.shape[3]), x.dtype)

    for call in reversed(program.calls):
        places = readers[call.outputs[0]] if _may_skip(call, program) else []
        strides, *others = {_skipped(calls[i], call.output) for i in places} or {_DENSE}
        if others or strides == _DENSE:
            add(call)
            continue
        y, picked = thinned(call.output, strides), [thinned(b, strides) for b in call.inputs[1:]]
        for i in places:
            step: Any = calls[i].step
            step = dataclasses.replace(step, strides=_DENSE, padding=_NO_PADDING)
            calls[i] = dataclasses.replace(calls[i], step=step, inputs=(y, *calls[i].inputs[1:]))
        inputs = call.inputs[0], *picked
        add(dataclasses.replace(call, step=_strided(call, strides), inputs=inputs, outputs=(y,)))
        for b, few in zip(call.inputs[1:], picked, strict=True):
            # Picking the residual's pixels is work for the sum, which is the call's last layer.
            pick = MaxPool(_DENSE, strides, _NO_PADDING, _ANY_BYTE)
            add(Call(pick, (b,), (few,), call.layers[-1:]))

    copies = {call.output: call.inputs[0] for call in calls if _is_copy(call)}
    return program.rewritten(reversed(calls)).substituted(copies)


def _may_skip(call: Call, program: Program) -> bool:
    if not isinstance(call.step, Convolve) or call.step.mixes:
        return False
    return call.output.dtype == "int8" and call.output not in program.outputs


def _skipped(reader: Call, y: Value) -> Pair:
    """The distance between the pixels of y that a call reads, if it starts at the first."""
    if not isinstance(reader.step, Convolve | MaxPool) or y in reader.inputs[1:]:
        return _DENSE
    geometry = reader.step.geometry(y.shape)
    is_pick = all(axis.taps == 1 and axis.padded == axis.size for axis in geometry)
    return reader.step.strides if is_pick else _DENSE


def _strided(call: Call, strides: Pair) -> Convolve:
    step: Any = call.step
    geometry = step.geometry(call.inputs[0].shape)
    # Strides multiply from layer to layer, and kernels pad an image to a whole one. All that go
    # beyond the last window give the same single output, so the shortest of those is taken.
    pairs = zip(geometry, strides, strict=True)
    longer = tuple(min(a.stride * n, max(1, a.padded - a.reach + 1)) for a, n in pairs)
    padding = tuple((axis.before, axis.after) for axis in geometry)
    return dataclasses.replace(step, strides=longer, padding=padding)


def _is_copy(call: Call) -> bool:
    if not isinstance(pool := call.step, MaxPool) or call.output.dtype != "int8":
        return False
    return (pool.window, pool.strides, pool.bounds) == (_DENSE, _DENSE, _ANY_BYTE)
