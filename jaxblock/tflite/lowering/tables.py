"""Operators on one byte at a time. Each becomes a table of its 256 results."""

import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.quantization import FixedPoint, quantize_multiplier, transcendental
from jaxblock.quantization.stages import MAX_SHIFT, MIN_SHIFT
from jaxblock.tflite import kernels
from jaxblock.tflite.graph import FileTensor, Operator
from jaxblock.tflite.kernels import Kernel, bind
from jaxblock.tflite.lowering.activations import quantized_range, round_ties_away
from pallas_kernels.fixed_point import shift_right_ties_away, shift_right_ties_up

# LiteRT's optimized QUANTIZE takes this many values at once, and the rest by the reference's rule.
_VECTOR = 16
# How far glibc's tanhf strays from the nearest float32, in units of the last place.
_TANHF_ERROR = 2


def requantize(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    table = _saturated(y, _rescaled(x, y, rounding))
    if rounding == "double_up" and x.size % _VECTOR:
        tail = _saturated(y, _rescaled(x, y, "double"))
        if not np.array_equal(table, tail):
            start, axes = x.size - x.size % _VECTOR, tuple(range(len(x.shape)))
            kernel = bind(kernels.look_up_with_tail, start=start, axes=axes)
            return kernel.with_arrays(table=table, tail=tail)
    return _kernel(x, table)


def relu(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    if rounding == "clamp":  # TFLite Micro does not look at the output's quantization.
        return _kernel(x, np.clip(_values(x), *quantized_range(x, 0, 6)).astype(y.dtype))
    bounds = quantized_range(y, 0, 6 if op.kind == "RELU6" else np.inf)
    return _kernel(x, np.clip(_saturated(y, _rescaled(x, y, rounding)), *bounds))


def leaky_relu(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    below = _rescaled(x, y, rounding, op.option("Alpha"))
    return _kernel(x, _saturated(y, np.where(_steps(x) < 0, below, _rescaled(x, y, rounding))))


def logistic(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    if rounding == "double":
        return _kernel(x, _in_fixed_point(x, transcendental.logistic, bits=8, zero_point=-128))
    exp = np.exp(-_reals(x).astype(np.float64))
    # The reference rounds each step to float32, and XNNPACK only the last.
    reals = 1 / (1 + (exp.astype(np.float32) if rounding == "away" else exp))
    return _kernel(x, _quantized(y, reals.astype(np.float32), rounding))


def tanh(op: Operator, rounding: str) -> Kernel:
    x, y = op.input(), op.output
    if rounding == "double":
        return _kernel(x, _in_fixed_point(x, transcendental.tanh, bits=7, zero_point=0))
    reals = np.tanh(_reals(x).astype(np.float64)).astype(np.float32)
    error = _TANHF_ERROR * np.spacing(reals)
    unsure = _quantized(y, reals - error, rounding) != _quantized(y, reals + error, rounding)
    if unsure.any():
        warnings.warn(
            f"{op} may differ from the runtime by 1 for the inputs {_values(x)[unsure].tolist()}, "
            "whose results are so near a tie that the C library's tanhf decides them",
            stacklevel=1,
        )
    return _kernel(x, _quantized(y, reals, rounding))


def hard_swish(op: Operator, rounding: str) -> Kernel:
    """x times a gate that rises from 0 to 1 over [-3, 3], both in int16 fixed point."""
    x, y = op.input(), op.output
    fine, fine_scale = _steps(x) << 7, x.scale / 128

    def times(values: np.ndarray, multiplier: np.ndarray) -> np.ndarray:
        narrow = min((int(multiplier) + 2**15) >> 16, 2**15 - 1)
        return _shift(shift_right_ties_up, values * narrow, 15)

    def shift_left(values: np.ndarray, bits: int) -> np.ndarray:
        return np.clip(values << min(bits, 16), -(2**15), 2**15 - 1)

    multiplier, shift = quantize_multiplier(fine_scale / np.float32(3 / 2**15))
    if shift < 0:  # The last doubling waits, so that saturation before it does not show.
        gate = shift_left(times(shift_left(fine, -int(shift) - 1), multiplier), 1)
    else:
        gate = _shift(shift_right_ties_away, times(fine, multiplier), shift)

    multiplier, shift = quantize_multiplier(fine_scale / y.scale)
    if shift < 0:
        raise ValueError("its input's scale must be less than 128 times its output's")
    product = np.trunc(((gate + 2**15) >> 1) * times(fine, multiplier) / 2**15)
    return _kernel(x, _saturated(y, _shift(shift_right_ties_away, product, shift)))


def concatenation_table(x: FileTensor, y: FileTensor) -> np.ndarray:
    """How CONCATENATION brings a uint8 input to its output's quantization."""
    scale = x.scale * (1 / y.scale)
    reals = _values(x).astype(np.float32) * scale + np.float32(-x.zero_point) * scale
    return _saturated(y, round_ties_away(reals))


def _kernel(x: FileTensor, table: np.ndarray) -> Kernel:
    """Most tables of RELU and QUANTIZE only shift and clamp, which is faster without them."""
    values, low, high = _values(x), int(table[0]), int(table[-1])
    rising = int(np.argmax(table > low))
    offset = int(table[rising] - values[rising])
    if np.array_equal(table, np.clip(values + offset, low, high)):
        dtype = table.dtype.name
        return bind(kernels.shift_and_clamp, offset=offset, bounds=(low, high), dtype=dtype)
    return bind(kernels.look_up).with_arrays(table=table)


def _values(x: FileTensor) -> np.ndarray:
    return np.arange(256, dtype=np.int64) + x.limits[0]


def _steps(x: FileTensor) -> np.ndarray:
    return _values(x) - x.zero_point


def _reals(x: FileTensor) -> np.ndarray:
    return _steps(x).astype(np.float32) * x.scale


def _saturated(y: FileTensor, steps: np.ndarray) -> np.ndarray:
    return np.clip(steps + y.zero_point, *y.limits).astype(y.dtype)


def _quantized(y: FileTensor, reals: np.ndarray, rounding: str) -> np.ndarray:
    steps = reals * (1 / y.scale)
    if rounding == "away":
        return _saturated(y, round_ties_away(steps))
    return _saturated(y, np.rint(steps + y.zero_point) - y.zero_point)


def _shift(how: Callable[..., jax.Array], values: np.ndarray, bits: int | np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(how)(values.astype(np.int32), np.int32(bits)), np.int64)


def _rescaled(x: FileTensor, y: FileTensor, rounding: str, slope: float = 1) -> np.ndarray:
    """Each value of x times `slope`, in steps of y."""
    if rounding == "fixed8":
        multiplier = np.rint(256 * (x.scale / y.scale * np.float32(slope)))
        return _shift(shift_right_ties_up, _steps(x) * multiplier, 8)
    multiplier, shift = quantize_multiplier(np.float64(x.scale) * abs(slope) / y.scale)
    stage = FixedPoint(multiplier, shift, dtype=jnp.int32, rounding=rounding)
    return np.asarray(stage(_steps(x)), np.int64) * (-1 if slope < 0 else 1)


def _in_fixed_point(
    x: FileTensor, function: Callable[[jax.Array], jax.Array], bits: int, zero_point: int
) -> np.ndarray:
    """TFLite Micro's int8 table of a function from Q4 to Q0, keeping `bits` fractional bits."""
    multiplier, shift = quantize_multiplier(np.float64(x.scale) * 2**27)
    steps, reach = _steps(x), np.floor(np.ldexp(15.0 * 2**27, shift))
    to_q4 = FixedPoint(multiplier, np.clip(shift, MIN_SHIFT, MAX_SHIFT), dtype=jnp.int32)
    results = np.asarray(jax.jit(function)(to_q4(steps)))
    inside = _shift(shift_right_ties_away, results, 31 - bits) + zero_point
    table = np.select([steps <= -reach, steps >= reach], [-128, 127], inside)
    return np.minimum(table, 127).astype(np.int8)
