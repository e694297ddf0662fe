"""Operations on one quantized value at a time. Each becomes a table of all its results."""

import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.graph import Node, Tensor
from jaxblock.graph import operations as ops
from jaxblock.model.lowering import curves16, integers
from jaxblock.model.lowering.activations import quantized_range, round_ties_away
from jaxblock.model.lowering.lookups import LookUp, LookUpWide, WithTail, look_up
from jaxblock.model.program import Step
from jaxblock.quantization import FixedPoint, quantize_multiplier, transcendental
from jaxblock.quantization.stages import MAX_SHIFT, MIN_SHIFT
from jaxblock.runtimes import Rule
from pallas_kernels.fixed_point import shift_right_ties_away, shift_right_ties_up

# How far glibc's functions stray from the nearest float32, in units of the last place.
_C_LIBRARY_ERROR = 2
# The fractional bits of an inverse square root, before it is rescaled.
_ROOT_BITS = 20


def requantize(op: ops.Quantize, node: Node, rule: Rule) -> Step:
    (x,), y, rounding = node.inputs, node.output, str(rule.rounding)
    table = saturated(y, _rescaled(x, y, rounding))
    if rule.tail and not np.array_equal(table, tail := saturated(y, _rescaled(x, y, "double"))):
        return WithTail(LookUp(table), LookUp(tail), rule.tail.start, len(x.shape))
    return _step(x, table)


def square(op: ops.Multiply, node: Node, rule: Rule) -> Step:
    x, y = node.inputs[0], node.output
    table = _quantized(y, _reals(x) * _reals(x), str(rule.rounding))
    return _step(x, np.clip(table, *quantized_range(y, op.activation, rule.bounds)))


def clamp(op: ops.Clamp, node: Node, rule: Rule) -> Step:
    (x,), y, rounding = node.inputs, node.output, str(rule.rounding)
    if rounding == "clamp":  # TFLite Micro does not look at the output's quantization.
        return _step(x, np.clip(_values(x), *quantized_range(x, op.bounds)).astype(y.dtype))
    bounds = quantized_range(y, op.bounds)
    return _step(x, np.clip(saturated(y, _rescaled(x, y, rounding)), *bounds))


def leaky_relu(op: ops.LeakyRelu, node: Node, rule: Rule) -> Step:
    (x,), y, rounding = node.inputs, node.output, str(rule.rounding)
    below = _rescaled(x, y, rounding, op.slope)
    return _step(x, saturated(y, np.where(steps_of(x) < 0, below, _rescaled(x, y, rounding))))


def logistic(op: ops.Logistic, node: Node, rule: Rule) -> Step:
    (x,), y, rounding = node.inputs, node.output, str(rule.rounding)
    if rounding == "double":
        return _step(x, _in_fixed_point(x, transcendental.logistic, bits=8, zero_point=-128))
    exp = np.exp(-_reals(x).astype(np.float64))
    # The reference rounds each step to float32, and XNNPACK only the last.
    reals = 1 / (1 + (exp.astype(np.float32) if rounding == "away" else exp))
    return _step(x, _quantized(y, reals.astype(np.float32), rounding))


def tanh(op: ops.Tanh, node: Node, rule: Rule) -> Step:
    (x,), rounding = node.inputs, str(rule.rounding)
    if rounding == "double":
        return _step(x, _in_fixed_point(x, transcendental.tanh, bits=7, zero_point=0))
    return _from_c_library(node, rounding, lambda reals, call: call(np.tanh, reals))


def curve(op: ops.Elu | ops.Gelu | ops.Exp | ops.Log, node: Node, rule: Rule) -> Step:
    def formula(x: np.ndarray, call: Callable[..., np.ndarray]) -> np.ndarray:
        match op:
            case ops.Elu():
                return np.where(x < 0, call(np.expm1, x), x)
            case ops.Gelu(approximate=True):
                inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
                return x / 2 * (1 + call(np.tanh, inner))
            case ops.Gelu():
                return x / 2 * call(np.vectorize(math.erfc), x * np.float32(-math.sqrt(0.5)))
            case ops.Exp():
                return call(np.exp, x)
        return np.where(x > 0, call(np.log, x), np.float32(-np.inf))

    if node.output.dtype == "int16":
        least = node.output.scale * -(2**15) if isinstance(op, ops.Log) else -np.inf
        return _sampled(node, lambda x: np.where((y := formula(x, _nearest)) > -np.inf, y, least))
    return _from_c_library(node, str(rule.rounding), formula)


def square_root(op: ops.Sqrt, node: Node, rule: Rule) -> Step:
    """The runtimes fail on a negative number."""
    (x,), y = node.inputs, node.output
    return _step(x, saturated(y, np.trunc(np.sqrt(np.maximum(_reals(x), 0)) / y.scale)))


def inverse_root(op: ops.Rsqrt, node: Node, rule: Rule) -> Step:
    """Zero gives the largest value. The runtimes fail on a negative number."""
    (x,), y, steps = node.inputs, node.output, steps_of(node.inputs[0])
    if rule.rounding == "samples32":
        return _sampled(node, lambda x: np.where(x > 0, 1 / np.sqrt(x), y.scale * (2**15 - 1)))
    multipliers, shifts = jax.jit(transcendental.inverse_root)(steps.astype(np.int32))
    roots = integers.times(1, np.asarray(multipliers), np.asarray(shifts) - _ROOT_BITS)
    real = np.float64 if rule.rounding == "double64" else np.float32
    multiplier, shift = quantize_multiplier(1 / np.float64(np.sqrt(real(x.scale)) * y.scale))
    if not MIN_SHIFT <= (shift := shift + _ROOT_BITS) <= MAX_SHIFT:
        raise ValueError("its scales make the runtimes shift by a count that int32 does not allow")
    return _step(
        x, saturated(y, np.where(steps > 0, integers.times(roots, multiplier, shift), 2**16))
    )


def absolute(op: ops.Abs, node: Node, rule: Rule) -> Step:
    (x,), y = node.inputs, node.output
    return _step(
        x, saturated(y, integers.scaled(np.abs(steps_of(x)), float(x.scale) / float(y.scale)))
    )


def hard_swish(op: ops.HardSwish, node: Node, rule: Rule) -> Step:
    """x times a gate that rises from 0 to 1 over [-3, 3], both in int16 fixed point."""
    (x,), y = node.inputs, node.output
    fine, fine_scale = steps_of(x) << 7, x.scale / 128

    def times(values: np.ndarray, multiplier: np.ndarray) -> np.ndarray:
        narrow = min((int(multiplier) + 2**15) >> 16, 2**15 - 1)
        return _shift(shift_right_ties_up, values * narrow, 15)

    def shift_left(values: np.ndarray, bits: int) -> np.ndarray:
        return np.clip(values << min(bits, 16), -(2**15), 2**15 - 1)

    def scalar_shift(values: np.ndarray, bits: np.ndarray) -> np.ndarray:
        if bits < 16:
            return integers.shift_ties_away(values, bits)
        return np.where(values < 0, -1, 1)  # The runtimes' mask of dropped bits overflows int16.

    gate_multiplier, gate_shift = quantize_multiplier(fine_scale / np.float32(3 / 2**15))
    multiplier, shift = quantize_multiplier(fine_scale / y.scale)
    if shift < 0:
        raise ValueError("its input's scale must be less than 128 times its output's")

    def table(whole: Callable[..., np.ndarray], shift_right: Callable[..., np.ndarray]) -> Step:
        if gate_shift < 0:  # The last doubling waits, so that saturation before it does not show.
            gate = shift_left(times(shift_left(fine, -int(gate_shift) - 1), gate_multiplier), 1)
        else:
            gate = shift_right(times(fine, gate_multiplier), gate_shift)
        product = whole(((gate + 2**15) >> 1) * times(fine, multiplier) / 2**15)
        return _step(x, saturated(y, shift_right(product.astype(np.int64), shift)))

    scalar = table(np.trunc, scalar_shift)
    if rule.rounding == "double16":
        return scalar
    vector = table(np.floor, functools.partial(_shift, shift_right_ties_up))
    return WithTail(vector, scalar, rule.tail.start, len(x.shape)) if rule.tail else vector


def concatenation_table(x: Tensor, y: Tensor) -> np.ndarray:
    """How a concatenation brings a uint8 input to its output's quantization."""
    scale = x.scale * (1 / y.scale)
    reals = _values(x).astype(np.float32) * scale + np.float32(-x.zero_point) * scale
    return saturated(y, round_ties_away(reals))


def _from_c_library(node: Node, rounding: str, formula: Callable[..., np.ndarray]) -> Step:
    """The table of `formula(reals, call)`, in which `call(f, x)` stands for a C function.

    C libraries differ in the last places, so this warns of entries that depend on those.
    """
    (x,), y = node.inputs, node.output

    def table(error: int) -> np.ndarray:
        def call(function: Callable[[np.ndarray], np.ndarray], reals: np.ndarray) -> np.ndarray:
            nearest = _nearest(function, reals)
            # Whole results are limits and exact cases, on which all agree.
            return np.where(nearest % 1 > 0, nearest + error * np.spacing(nearest), nearest)

        return _quantized(y, formula(_reals(x), call), rounding)

    if (unsure := table(-_C_LIBRARY_ERROR) != table(_C_LIBRARY_ERROR)).any():
        warnings.warn(
            f"the {node.kind} that writes {y} may differ from the runtime by 1 for the inputs "
            f"{_values(x)[unsure].tolist()}, whose results are so near a tie that the C library "
            "decides them",
            stacklevel=1,
        )
    return _step(x, table(0))


def _nearest(function: Callable[[np.ndarray], np.ndarray], reals: np.ndarray) -> np.ndarray:
    return function(reals.astype(np.float64)).astype(np.float32)


def _sampled(node: Node, function: Callable[[np.ndarray], np.ndarray]) -> Step:
    (x,), y = node.inputs, node.output
    if x.zero_point or y.zero_point:
        raise ValueError("with int16, its input and output must have the zero point 0")
    return LookUpWide(curves16.sampled(function, x.scale, -(2**15), y.scale))


def _step(x: Tensor, table: np.ndarray) -> Step:
    return LookUpWide(table) if "int16" in (x.dtype, table.dtype) else look_up(table, x.dtype)


def _values(x: Tensor) -> np.ndarray:
    return np.arange(x.limits[0], x.limits[1] + 1)


def steps_of(x: Tensor) -> np.ndarray:
    return _values(x) - x.zero_point


def _reals(x: Tensor) -> np.ndarray:
    return steps_of(x).astype(np.float32) * x.scale


def saturated(y: Tensor, steps: np.ndarray) -> np.ndarray:
    return np.clip(steps + y.zero_point, *y.limits).astype(y.dtype)


def _quantized(y: Tensor, reals: np.ndarray, rounding: str) -> np.ndarray:
    steps = reals * (1 / y.scale)
    if rounding == "away":
        return saturated(y, round_ties_away(steps))
    return saturated(y, np.rint(steps + y.zero_point) - y.zero_point)


def _shift(how: Callable[..., jax.Array], values: np.ndarray, bits: int | np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(how)(values.astype(np.int32), np.int32(bits)), np.int64)


def _rescaled(x: Tensor, y: Tensor, rounding: str, slope: float = 1) -> np.ndarray:
    """Each value of x times `slope`, in steps of y."""
    if rounding == "fixed8":
        factor = np.rint(256 * (x.scale / y.scale * np.float32(slope)))
        return _shift(shift_right_ties_up, steps_of(x) * factor, 8)
    multiplier, shift = quantize_multiplier(np.float64(x.scale) * abs(slope) / y.scale)
    stage = FixedPoint(multiplier, shift, dtype=jnp.int32, rounding=rounding)
    return np.asarray(stage(steps_of(x)), np.int64) * (-1 if slope < 0 else 1)


def _in_fixed_point(
    x: Tensor, function: Callable[[jax.Array], jax.Array], bits: int, zero_point: int
) -> np.ndarray:
    """TFLite Micro's int8 table of a function from Q4 to Q0, keeping `bits` fractional bits."""
    multiplier, shift = quantize_multiplier(np.float64(x.scale) * 2**27)
    steps, reach = steps_of(x), np.floor(np.ldexp(15.0 * 2**27, shift))
    to_q4 = FixedPoint(multiplier, np.clip(shift, MIN_SHIFT, MAX_SHIFT), dtype=jnp.int32)
    results = np.asarray(jax.jit(function)(to_q4(steps)))
    inside = _shift(shift_right_ties_away, results, 31 - bits) + zero_point
    table = np.select([steps <= -reach, steps >= reach], [-128, 127], inside)
    return np.minimum(table, 127).astype(np.int8)
