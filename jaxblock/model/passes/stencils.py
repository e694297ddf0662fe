"""depthwise(convolve(x)) and max_pool(convolve(x)) are one step, where a backend gains by that."""

from typing import Any

import jax
from jax import lax

from jaxblock.backends.choice import Request
from jaxblock.model.lowering.contractions import Convolve
from jaxblock.model.lowering.reductions import MaxPool
from jaxblock.model.program import Call, Ints, Program, Step, frozen
from jaxblock.ops import fused
from pallas_kernels.geometry import out_shape


@frozen("conv", "stencil")
class ConvStencil(Step):
    conv: Convolve
    stencil: Convolve | MaxPool

    def described(self, shape: Ints) -> fused.Described:
        """For images of this shape, whose first axis counts those of all runs."""
        first = self.conv.geometry(shape)
        second = self.stencil.geometry((shape[0], *out_shape(first), 1))
        depthwise = self.stencil.layer if isinstance(self.stencil, Convolve) else None
        return fused.as_conv_stencil(shape[0], self.conv.layer, depthwise, (first, second))

    def __call__(self, x: jax.Array) -> jax.Array:
        images = lax.collapse(x, 0, 2)
        y = fused.conv_stencil(images, self.described(images.shape))
        return y.reshape(*x.shape[:2], *y.shape[1:])


def fuse_stencils(program: Program, runs: int, asked: Request) -> Program:
    varying, sole = program.varying(), program.sole_writers()

    def merged(call: Call) -> Call:
        first: Any = sole.get(call.inputs[0]) if _is_stencil(call) else None
        if first is None or not _is_plain(first) or first.step.product.groups > 1:
            return call
        (x,), step = first.inputs, ConvStencil(first.step, call.step)  # type: ignore[arg-type]
        problem = step.described((runs * x.shape[0], *x.shape[1:])).problem
        pays = x in varying and fused.saving(problem, asked) > 0
        return call.with_work_of(first, step=step, inputs=(x,)) if pays else call

    return program.rewritten(map(merged, program.calls))


def _is_stencil(call: Call) -> bool:
    if isinstance(call.step, MaxPool):
        return call.step.bounds == (-128, 127)
    step: Any = call.step
    return _is_plain(call) and step.product.groups == call.inputs[0].shape[-1] > 1


def _is_plain(call: Call) -> bool:
    if not isinstance(step := call.step, Convolve):
        return False
    return step.addition is None and not step.product.tail and call.inputs[0].dtype == "int8"
