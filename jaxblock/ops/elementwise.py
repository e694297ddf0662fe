"""Quantized sums and products of arrays that broadcast."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.ops import operands
from jaxblock.quantization import (
    FixedPoint,
    IntegerScale,
    OutputStage,
    checks,
    output_stage,
    quantize_multiplier,
    stages,
)
from jaxblock.quantization.checks import Array, Numbers
from pallas_kernels.fixed_point import mul_high_under_xla

# Both roundings bring the terms to a common scale that is about this many bits finer.
_EXTRA_BITS = 20


def qadd(
    a: Numbers,
    b: Numbers,
    *,
    a_scale: float,
    b_scale: float,
    y_scale: float,
    a_zero_point: Numbers = 0,
    b_zero_point: Numbers = 0,
    y_zero_point: Numbers = 0,
    activation: str | None = None,
    rounding: str = "double",
    subtract: bool = False,
) -> jax.Array:
    """The sum of the reals that a and b stand for, quantized to a's dtype.

    Args:
        a: int8 or uint8.
        b: int8 or uint8. The two broadcast, as in NumPy.
        a_scale: Each scale is one concrete number, read as float32.
        b_scale: b's scale.
        y_scale: The result's scale.
        a_zero_point: One value of a's dtype, which may be traced.
        b_zero_point: One value of b's dtype, which may be traced.
        y_zero_point: One concrete value of a's dtype.
        activation: None, "relu" or "relu6".
        rounding: "double" rounds each term and then their sum (LiteRT's reference kernel, TFLite
            Micro). "single" rounds only the sum, with ties upward (XNNPACK).
        subtract: Whether to take a - b.
    """
    checks.choice("rounding", rounding, ("double", "single"))
    terms = _terms(a, b, a_zero_point, b_zero_point)
    dtype = terms[0][0].dtype
    scales = np.array([one_scale("a_scale", a_scale), one_scale("b_scale", b_scale)])
    y = one_scale("y_scale", y_scale)
    ratio = float(scales.max()) / float(y)
    if ratio >= 2.0**19 or (rounding == "single" and ratio < 2.0**-12):
        raise ValueError(
            f"the larger input scale is {ratio:.3g} times y_scale, which {rounding} rounding "
            "cannot hold in 32 bits; check the scales"
        )
    bounds = output_stage(y, 1, y, y_zero_point, dtype=dtype, activation=activation)
    assert isinstance(bounds, FixedPoint)
    finish = functools.partial(
        FixedPoint, offset=bounds.offset, min=bounds.min, max=bounds.max, dtype=dtype
    )

    align: list[OutputStage]
    if rounding == "double":
        common = 2 * np.float64(scales.max())
        align = [FixedPoint(*quantize_multiplier(s / common), dtype=jnp.int32) for s in scales]
        stage = finish(*quantize_multiplier(common / 2**_EXTRA_BITS / y))
        return _add(terms, align, stage, _EXTRA_BITS, bool(subtract))
    shift = _EXTRA_BITS + 1 - int(np.frexp(scales.max() / y)[1])
    multipliers = np.rint(np.ldexp(scales / y, shift)).astype(np.int32)
    align = [IntegerScale(m, 0, dtype=jnp.int32) for m in multipliers]
    return _add(terms, align, finish(2**30, shift - 1, rounding="single"), 0, bool(subtract))


def qmul(
    a: Numbers,
    b: Numbers,
    *,
    a_zero_point: Numbers = 0,
    b_zero_point: Numbers = 0,
    output: OutputStage | None = None,
) -> jax.Array:
    """`output((a - a_zero_point) * (b - b_zero_point))`, element by element.

    Args:
        a: int8 or uint8.
        b: int8 or uint8. The two broadcast, as in NumPy.
        a_zero_point: One value of a's dtype.
        b_zero_point: One value of b's dtype.
        output: An output stage, such as `output_stage(a_scale, b_scale, y_scale, y_zero_point)`.
            None gives the int32 products.
    """
    terms = _terms(a, b, a_zero_point, b_zero_point)
    if output is not None and not isinstance(output, OutputStage):
        raise TypeError(f"output must be None or made by jb.output_stage, not {output!r}")
    return _multiply(terms, output)


def one_scale(name: str, value: Numbers) -> np.float32:
    """A scale from which multipliers or a table can be worked out on the host."""
    if checks.is_traced(value):
        raise TypeError(f"{name} must be concrete; close over it, or make it a static argument")
    return np.float32(_one(name, checks.scales(name, value)))


Term = tuple[Array, Array]


def _terms(a: Numbers, b: Numbers, a_zero_point: Numbers, b_zero_point: Numbers) -> list[Term]:
    terms = []
    for name, values, zero_point in (("a", a, a_zero_point), ("b", b, b_zero_point)):
        x, label = operands.bytes_of(name, values), f"{name}_zero_point"
        terms.append((x, _one(label, checks.zero_point(label, zero_point, x.dtype))))
    shapes = [x.shape for x, _ in terms]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(f"shapes {shapes[0]} and {shapes[1]} do not broadcast") from None
    return terms


def _one(name: str, value: Array) -> Array:
    if value.size != 1:
        raise ValueError(f"{name} must be one value, but has shape {value.shape}")
    return value.reshape(())


def _centred(terms: list[Term]) -> Sequence[jax.Array]:
    return jnp.broadcast_arrays(*(x.astype(jnp.int32) - zero_point for x, zero_point in terms))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _add(
    terms: list[Term], align: list[OutputStage], stage: OutputStage, shift: int, subtract: bool
) -> jax.Array:
    a, b = (
        stages.apply(each, x << shift, mul_high_under_xla)
        for each, x in zip(align, _centred(terms), strict=True)
    )
    return stages.apply(stage, a - b if subtract else a + b, mul_high_under_xla)


@jax.jit
def _multiply(terms: list[Term], stage: OutputStage | None) -> jax.Array:
    product = jnp.multiply(*_centred(terms))
    return (
        product
        if stage is None
        else stages.apply(stage._fit(product.shape), product, mul_high_under_xla)
    )
