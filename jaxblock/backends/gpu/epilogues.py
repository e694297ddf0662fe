"""Output stages and residual sums, as the kernels' epilogues."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.backends.facts import Facts
from jaxblock.backends.problems import Contraction, Formula, Sum
from jaxblock.quantization import FixedPoint, wide
from jaxblock.quantization.linear_sum import LinearSum
from jaxblock.quantization.product import Product
from pallas_kernels.fixed_point import INT32_MAX


def shortcuts(stage: Formula | None, facts: Facts) -> tuple[str | None, ...]:
    """The roundings of `rounding.scale_down` to compile, with None for the stage's own formula.

    That is the fastest which gives the stage's results, or if its parameters are unknown, them all.
    """
    if stage is None or stage.kind is not FixedPoint or stage.dtype == jnp.int32:
        return (None,)
    if not facts.knows_stage:
        return (None, stage.rounding, *(["double_up"] if stage.rounding == "double" else []))
    upward = facts.least_shift >= 1 and facts.offset_bits <= 31
    if stage.rounding != "double":
        return (stage.rounding if upward else None,)
    if upward and facts.hides_negative_ties:
        return ("double_up",)
    return ("double" if facts.least_shift >= 2 else None,)


def can_fold(problem: Contraction, roundings: tuple[Any, ...]) -> bool:
    """Whether the stage and the bias are known to suit `rounding.fold`."""
    if None in roundings:
        return False
    if roundings != ("double",):
        return problem.largest_sum < 2**31
    return problem.largest_sum < 2**30 and problem.facts.offset_bits <= 30


def epilogue(
    stage: Any,
    table: jax.Array | None,
    addition: Sum | None,
    roundings: tuple[Any, ...],
    interpret: bool,
    raises: bool = False,
) -> Any:
    """`addition(table[stage(acc) - dtype.min], residual)`; each part may be None.

    If it `raises`, it has only a stage, and its formulas give `stage(acc) - dtype.min` as int32.
    """
    from pallas_kernels.gpu.epilogue import Epilogue

    formulas = tuple(functools.partial(_formula, name, raises, interpret) for name in roundings)
    choice = _fastest(stage) if len(formulas) > 1 else None
    dtype = next((part.dtype for part in (addition, stage) if part is not None), jnp.int32)
    return Epilogue(formulas, choice, (stage, None, addition), dtype, table)


def of_product(product: Product, roundings: tuple[Any, ...], interpret: bool) -> Any:
    """The epilogue that multiplies a, in the accumulators' place, by b, in the residual's."""
    plain = epilogue(product.stage, None, None, roundings, interpret)

    def formula(scale: Any, a: jax.Array, operands: Any, b: jax.Array, table: None) -> jax.Array:
        a_zero_point, b_zero_point, rest = operands
        return scale((a - a_zero_point) * (b.astype(jnp.int32) - b_zero_point), rest, None, table)

    return plain._replace(
        formulas=tuple(functools.partial(formula, scale) for scale in plain.formulas),
        operands=(product.a_zero_point, product.b_zero_point, plain.operands),
    )


def of_int16(whole: wide.WideStage, features: int, interpret: bool) -> Any:
    """The epilogue of a `FixedPoint` whose sums are a pair: the lower bytes' and the upper's."""
    from pallas_kernels.gpu import instructions
    from pallas_kernels.gpu.epilogue import Epilogue

    def formula(sums: Any, operands: Any, *_: None) -> jax.Array:
        (lower, upper), ((high, low, short, bits), stage) = sums, operands
        if interpret:
            total = wide.add(wide.joined(upper, lower), wide.Wide(high, low))
            y = wide.scale_by(total, short, bits)
        else:
            y = instructions.scale_wide(upper, lower, high, low, short, bits)
        return stage._finish(y, stage.offset)

    stage: Any = whole.stage
    parts = whole.bias_high, whole.bias_low, *wide.shortened(stage.multiplier, stage.shift)
    words = jnp.stack([jnp.broadcast_to(part, features) for part in parts], -1)
    return Epilogue((formula,), None, (words, stage), whole.dtype)


def folded(plain: Any, bias: jax.Array | None, features: int, roundings: tuple[Any, ...]) -> Any:
    """An epilogue of one rounding, for accumulators that lack the bias."""
    from pallas_kernels.gpu.rounding import fold

    (stage, _, *rest), (rounding,) = plain.operands, roundings
    bias = jnp.zeros(features, jnp.int32) if bias is None else bias
    words = fold(bias, stage.multiplier, stage.shift, stage.offset, rounding)
    return plain._replace(operands=(stage, words, *rest))


def of_raised(addition: LinearSum, a: int = 0, b: int = 0) -> LinearSum:
    """The same sum, for operands from which these have been taken."""
    constant = addition.constant + a * addition.a_multiplier + b * addition.b_multiplier
    return dataclasses.replace(addition, constant=constant)


def _fastest(stage: FixedPoint) -> jax.Array:
    """On the device, the choice that `shortcuts` makes: an index into all that it lists."""
    shift, multiplier, offset, low = jnp.broadcast_arrays(
        stage.shift,
        stage.multiplier,
        stage.offset,
        np.int32(jnp.iinfo(stage.dtype).min) if stage.min is None else stage.min,
    )
    shift = jnp.where((multiplier == 0) & (shift < 2), 2, shift)
    upward = (shift >= 1) & (jnp.abs(offset) <= INT32_MAX >> jnp.maximum(shift, 0))
    if stage.rounding != "double":
        return jnp.min(upward.astype(np.int32))
    # After a ReLU, no negative sum shows which way its ties went.
    upward &= low >= offset
    # A bit for each shortcut, so that one reduction, and so one kernel, judges both.
    suits = (shift >= 2).astype(np.int32) + 2 * upward.astype(np.int32)
    return jnp.minimum(jnp.bitwise_and.reduce(suits.ravel()), 2).astype(np.int32)


def _formula(
    rounding: str | None,
    raises: bool,
    interpret: bool,
    acc: jax.Array,
    operands: Any,
    residual: Any,
    table: Any,
) -> jax.Array:
    from pallas_kernels.gpu import instructions, tables
    from pallas_kernels.gpu.rounding import scale_down, scale_folded

    stage, words, addition = operands
    mul_high = functools.partial(instructions.mul_high, interpret=interpret)
    if rounding is None:
        y = acc if stage is None else stage._apply(acc, mul_high)
    elif words is None:
        y = scale_down(acc, stage.multiplier, stage.shift, stage.offset, rounding, interpret)
    else:
        y = scale_folded(acc, words, rounding, interpret)
    # A shortcut leaves the saturation to the step that follows, which does it at less cost.
    if rounding is not None:
        y = jnp.clip(y, stage.min, stage.max)
    if raises:
        return instructions.above_least(y.astype(jnp.int32), stage.dtype, interpret)
    if table is not None:
        y = tables.look_up(table, y.astype(jnp.int32), stage.dtype, interpret)
    elif rounding is not None and addition is None:
        y = instructions.saturate(y, stage.dtype, interpret)
    elif rounding is not None:
        y, least = instructions.above_least(y, stage.dtype, interpret), jnp.iinfo(stage.dtype).min
        if isinstance(addition, LinearSum):  # Its constant takes the offset at no cost.
            addition = of_raised(addition, a=least)
        else:
            y += least
    if addition is None:
        return y
    y = addition.unsaturated(y.astype(jnp.int32), residual.astype(jnp.int32), mul_high)
    return instructions.saturate(y, addition.dtype, interpret)
