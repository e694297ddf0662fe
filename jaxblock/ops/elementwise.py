"""Quantized sums and products of arrays that broadcast."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock._pytree import assign, register
from jaxblock.ops import operands
from jaxblock.quantization import OutputStage, checks, stages
from jaxblock.quantization.addition import Addition, Term, addition
from jaxblock.quantization.checks import Array, Numbers
from pallas_kernels.fixed_point import mul_high_under_xla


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
        y_zero_point: One value of a's dtype, which may be traced.
        activation: None, "relu" or "relu6".
        rounding: "double" rounds each term and then their sum (LiteRT's reference kernel, TFLite
            Micro). "single" rounds only the sum, with ties upward (XNNPACK).
        subtract: Whether to take a - b.
    """
    a, b = _operands(a, b)
    terms = Term(a_scale, a_zero_point), Term(b_scale, b_zero_point), Term(y_scale, y_zero_point)
    return _add(addition(terms, (a.dtype, b.dtype), activation, rounding, bool(subtract)), a, b)


@register()
@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Residual:
    """A sum for `qconv` to fuse: its result a becomes `qadd(a, b, **the same arguments)`.

    b has the shape and dtype of the convolution's result. The other arguments are `qadd`'s.
    """

    b: jax.Array
    _addition: Addition

    def __init__(
        self,
        b: operands.Operand,
        *,
        a_scale: float,
        b_scale: float,
        y_scale: float,
        a_zero_point: Numbers = 0,
        b_zero_point: Numbers = 0,
        y_zero_point: Numbers = 0,
        activation: str | None = None,
        rounding: str = "double",
    ) -> None:
        b = operands.bytes_of("b", operands.image(b))
        terms = (
            Term(a_scale, a_zero_point),
            Term(b_scale, b_zero_point),
            Term(y_scale, y_zero_point),
        )
        assign(self, b=b, _addition=addition(terms, (b.dtype, b.dtype), activation, rounding))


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
    a, b = _operands(a, b)
    a_zero_point = checks.one_zero_point("a_zero_point", a_zero_point, a.dtype)
    b_zero_point = checks.one_zero_point("b_zero_point", b_zero_point, b.dtype)
    if output is not None and not isinstance(output, OutputStage):
        raise TypeError(f"output must be None or made by jb.output_stage, not {output!r}")
    return _multiply([(a, a_zero_point), (b, b_zero_point)], output)


def _operands(a: Numbers, b: Numbers) -> tuple[Array, Array]:
    a, b = operands.bytes_of("a", a), operands.bytes_of("b", b)
    try:
        np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not broadcast") from None
    return a, b


_add = jax.jit(Addition.__call__)


@jax.jit
def _multiply(terms: list[tuple[Array, Array]], stage: OutputStage | None) -> jax.Array:
    centred = (x.astype(jnp.int32) - zero_point for x, zero_point in terms)
    product = jnp.multiply(*jnp.broadcast_arrays(*centred))
    return (
        product
        if stage is None
        else stages.apply(stage._fit(product.shape), product, mul_high_under_xla)
    )
