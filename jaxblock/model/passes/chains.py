"""y = add(main(x), shortcut(b)) and z = following(y) are one step, if all three are pointwise.

Either outer layer may be missing.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxblock.backends.choice import Request
from jaxblock.model.lowering.contractions import Convolve
from jaxblock.model.program import Call, Program, Step, frozen
from jaxblock.ops import fused
from pallas_kernels.geometry import is_pointwise


@frozen("shortcut", "main", "following")
class Chain(Step):
    """Takes x and b, and gives y, and z if there is a following layer."""

    shortcut: Convolve | None
    main: Convolve
    following: Convolve | None

    def described(self, rows: int) -> fused.Described:
        steps = self.shortcut, self.main, self.following
        layers = tuple(step.layer if step else None for step in steps)
        return fused.as_chain(rows, layers, self.main.addition)

    def __call__(self, x: jax.Array, b: jax.Array) -> tuple[jax.Array, ...]:
        return fused.chain(x, b, self.described(math.prod(x.shape[:-1])), self.main.addition)


def chain_layers(program: Program, runs: int, asked: Request) -> Program:
    def saving(option: tuple[Call, list[Call]]) -> float:
        step: Any = option[0].step
        rows = runs * math.prod(option[0].inputs[0].shape[:-1])
        return fused.saving(step.described(rows).problem, asked)

    varying, sole = program.varying(), program.sole_writers()
    # An operand that does not vary has one row for all the runs.
    pointwise = [c for c in program.calls if _is_chainable(c) and varying.issuperset(c.inputs)]
    free = [call for call in pointwise if len(call.inputs) == 1]
    replaced: dict[Call, Call | None] = {}
    for main in (call for call in pointwise if len(call.inputs) == 2):
        shortcuts = [call for call in free if sole.get(main.inputs[1]) is call]
        readers = [call for call in free if call.inputs == main.outputs]
        priced = ((saving(option), option) for option in _options(shortcuts, main, readers))
        saved, best = max(priced, key=lambda pair: pair[0], default=(0, None))
        if best and saved > 0:
            # Where the main layer stood, every operand is ready and no result is yet needed.
            replaced |= dict.fromkeys(best[1]) | {main: best[0]}
            free = [call for call in free if call not in replaced]
    return program.rewritten(filter(None, (replaced.get(call, call) for call in program.calls)))


def _options(
    shortcuts: list[Call], main: Call, readers: list[Call]
) -> Iterator[tuple[Call, list[Call]]]:
    """Each chain around the main layer, with the other calls whose place it takes."""
    for shortcut, following in itertools.product([*shortcuts, None], [*readers, None]):
        if others := [call for call in (shortcut, following) if call]:
            steps: Any = (call and call.step for call in (shortcut, main, following))
            inputs = (main.inputs[0], *shortcut.inputs) if shortcut else main.inputs
            outputs = (*main.outputs, *(following.outputs if following else ()))
            step = Chain(*steps)
            yield main.with_work_of(*others, step=step, inputs=inputs, outputs=outputs), others


def _is_chainable(call: Call) -> bool:
    if not isinstance(step := call.step, Convolve) or step.product.groups > 1 or step.product.tail:
        return False
    return call.inputs[0].dtype == "int8" and is_pointwise(step.geometry(call.inputs[0].shape))
