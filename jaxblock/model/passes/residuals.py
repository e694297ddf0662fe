"""add(convolve(x), b) is one step, whose kernel adds b before it stores its result."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from jaxblock.model.lowering.arithmetic import Add
from jaxblock.model.lowering.contractions import Convolve
from jaxblock.model.program import Call, Program, Value
from jaxblock.quantization.linear_sum import LinearSum
from pallas_kernels.geometry import is_pointwise


def fuse_sums(program: Program) -> Program:
    varying = program.varying()  # A constant has no row for each run, as the result does.
    convolutions = {
        y: call
        for y, call in program.sole_writers().items()
        if isinstance(call.step, Convolve) and call.step.product.groups == 1
    }
    order = {call: place for place, call in enumerate(program.calls)}
    return program.rewritten(_fused(c, convolutions, order, varying) or c for c in program.calls)


def _fused(
    call: Call,
    convolutions: Mapping[Value, Call],
    order: Mapping[Call, int],
    varying: Collection[Value],
) -> Call | None:
    if not isinstance(call.step, Add):
        return None
    found = [convolutions[x] for x in call.inputs if x in convolutions]
    if not found or not all(x in varying and x.shape == call.output.shape for x in call.inputs):
        return None
    # A pointwise one, which may join a chain. Or the later, so that its input is not kept waiting.
    conv, (a, b) = max(found, key=lambda each: (_is_pointwise(each), order[each])), call.inputs
    addition = call.step.addition
    if not isinstance(addition, LinearSum) and addition.subtract:  # No kernel fuses that.
        return None
    addition = addition if conv.output == a else _swapped(addition)
    step = dataclasses.replace(conv.step, addition=addition)  # type: ignore[type-var]
    return call.with_work_of(conv, step=step, inputs=(*conv.inputs, b if conv.output == a else a))


def _is_pointwise(call: Call) -> bool:
    step: Any = call.step
    return is_pointwise(step.geometry(call.inputs[0].shape))


def _swapped(addition: Any) -> Any:
    """The sum with its operands in the other order, since a convolution's result comes first."""
    if isinstance(addition, LinearSum):
        a, b = addition.a_multiplier, addition.b_multiplier
        return dataclasses.replace(addition, a_multiplier=b, b_multiplier=a)
    names = ("zero_points", "multipliers", "shifts")
    swapped = {name: (*(v := getattr(addition, name))[1::-1], *v[2:]) for name in names}
    return dataclasses.replace(addition, **swapped)
