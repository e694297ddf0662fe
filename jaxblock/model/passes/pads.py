"""convolve(pad(x)) = convolve(x) with more padding, and likewise for a max pool.

A convolution pads with its input's zero point, so the pad must too. A max pool's padding takes no
part, so the pad's value must be one that no pixel lies below. An average would count it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxblock.model.lowering.activations import bounds_of
from jaxblock.model.lowering.arithmetic import Add, Multiply
from jaxblock.model.lowering.contractions import Convolve
from jaxblock.model.lowering.lookups import Join, LookUp, ShiftAndClamp
from jaxblock.model.lowering.movement import Pad
from jaxblock.model.lowering.reductions import MaxPool
from jaxblock.model.program import Call, Program, Value

# Of int8, which every pool works on once `make_signed` has run.
_LEAST = -128


def fold_pads(program: Program) -> Program:
    writers, calls = program.writers(), []
    least: dict[Value, int] = {}
    for call in program.calls:
        least |= _least(call, least)
        while folded := _folded(call, writers, least):
            call = folded
        calls.append(call)
    return program.rewritten(calls)


def _folded(call: Call, writers: Mapping[Value, Call], least: Mapping[Value, int]) -> Call | None:
    step: Any = call.step
    pad = writers.get(call.inputs[0]) if isinstance(step, Convolve | MaxPool) else None
    if pad is None or not isinstance(pad.step, Pad):
        return None
    (x,), (batch, *spatial, channels) = pad.inputs, pad.step.widths
    if any(batch) or any(channels) or not all(x.shape):
        return None

    own = step.geometry(pad.output.shape)
    padding = tuple((a.before + n, a.after + m) for a, (n, m) in zip(own, spatial, strict=True))
    if isinstance(step, Convolve):
        is_exact = pad.step.value == step.product.x_zero_point
    else:
        sees_pixels = all(max(edges) < a.taps for edges, a in zip(padding, own, strict=True))
        is_exact = sees_pixels and pad.step.value <= max(least.get(x, _LEAST), step.bounds[0])
    if not is_exact:
        return None
    step = dataclasses.replace(step, padding=padding)
    return call.with_work_of(pad, step=step, inputs=(x, *call.inputs[1:]))


def _least(call: Call, least: Mapping[Value, int]) -> dict[Value, int]:
    """For the call's result, a number that no element lies below, if one is known."""
    match call.step:
        case Convolve(addition=formula) | Add(formula) | Multiply(formula) if formula is not None:
            low = bounds_of(formula)[0]
        case Convolve(product):
            low = bounds_of(product.stage)[0] if product.table is None else product.table.min()
        case LookUp(table) | Join(table=table) if table is not None:
            low = table.min()
        case ShiftAndClamp(ramp):
            low = ramp.low
        case MaxPool(bounds=bounds):
            low = np.clip(least.get(call.inputs[0], _LEAST), *bounds)
        case _:
            return {}
    return {call.output: int(low)}
