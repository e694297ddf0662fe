"""Quantized convolution."""

import functools
import math

import jax

from jaxblock.backends import weights
from jaxblock.backends.choice import Route
from jaxblock.backends.problem import Sizes
from jaxblock.backends.weights import PackedWeights
from jaxblock.layout import BlockedArray
from jaxblock.ops import contraction, operands, sharding
from jaxblock.ops.elementwise import Residual
from jaxblock.quantization import OutputStage
from jaxblock.quantization.checks import Numbers


def qconv(
    x: operands.Operand,
    w: operands.Weights,
    *,
    strides: operands.PerAxis = 1,
    padding: operands.Padding = "VALID",
    dilation: operands.PerAxis = 1,
    groups: int = 1,
    x_zero_point: Numbers = 0,
    w_zero_point: Numbers = 0,
    bias: Numbers | None = None,
    output: OutputStage | None = None,
    residual: Residual | None = None,
    backend: str = "auto",
    interpret: bool | None = None,
) -> jax.Array:
    """`output(conv(x - x_zero_point, w - w_zero_point) + bias)`, exactly, summed in int32.

    The result is (N, *out, O). Padding is real zero, that is `x_zero_point`.

    Args:
        x: int8 or uint8, (N, *spatial, C) with 1 to 3 spatial axes, or a `BlockedArray`.
        w: int8 or uint8, (*kernel, C / groups, O) as in Flax, `PackedWeights` or a `BlockedArray`.
        strides: One, or one per spatial axis.
        padding: "SAME", "VALID", one count, or a count or (before, after) per spatial axis.
        dilation: The distance between the filter's taps: one, or one per spatial axis.
        groups: Output channel o reads group `o // (O / groups)`. C groups make it depthwise.
        x_zero_point: One value of x's dtype.
        w_zero_point: One value of w's dtype, or one per output channel.
        bias: int32, one value or one per output channel.
        output: An output stage. None gives the int32 sums.
        residual: An array to add to what `output` gives, in the same pass where a backend can.
        backend: "auto", or a backend that must run the call or raise the reason.
        interpret: Whether to interpret a kernel on the CPU. None leaves it to `use_backend`.
    """
    if isinstance(w, BlockedArray) and not w.layout.letters.startswith(("oi", "goi")):
        raise ValueError(
            f"the letters of {w.layout.tag!r} do not say which axes are a filter's inputs and "
            "outputs; use a tag such as 'OIhw4i16o4i', to which jb.reorder converts"
        )
    operands.check_unstacked(w)
    image, w = operands.bytes_of("x", operands.image(x)), operands.weights("w", w, groups)
    if w.ndim != operands.spatial_rank(image.shape) + 2:
        raise ValueError(
            f"x has shape {image.shape}, so w must be (*kernel, C / groups, O) with "
            f"{image.ndim} axes, but has shape {w.shape}"
        )
    batch, channels, features = image.shape[0], image.shape[-1], w.shape[-1]
    groups = operands.group_count(groups, input_channels=channels, output_channels=features)
    if w.shape[-2] * groups != channels:
        raise ValueError(
            f"x {image.shape} has {channels} channels, but w {w.shape} with groups={groups} "
            f"expects {w.shape[-2] * groups}; x is (N, *spatial, C) and w (*kernel, C / groups, O)"
        )
    geometry = operands.geometry(image.shape, w.shape[:-2], strides, padding, dilation)
    sizes = Sizes(batch, channels, features, groups, geometry)
    shape = sizes.out_shape
    if groups == 1 and all(a.taps == a.stride == 1 and a.padded == a.size for a in geometry):
        sizes = Sizes(math.prod(shape[:-1]), channels, features)

    terms = contraction.terms(
        contraction.zero_point("x_zero_point", x_zero_point, image.dtype, None),
        contraction.zero_point("w_zero_point", w_zero_point, w.dtype, features),
        bias,
        output,
        sizes,
        shape,
        residual,
    )
    route = contraction.route("qconv", image, w, terms, sizes, shape, backend, interpret)
    return _qconv(image, w, terms, sizes, route, shape)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
@sharding.result_split(sharding.as_conv, operands=3)
def _qconv(
    x: jax.Array,
    w: jax.Array | PackedWeights,
    terms: contraction.Terms,
    sizes: Sizes,
    route: Route,
    shape: tuple[int, ...],
) -> jax.Array:
    if not sizes.geometry:  # A pointwise convolution is a matmul.
        w = weights.as_matrix(w) if isinstance(w, PackedWeights) else w.reshape(w.shape[-2:])
    return contraction.solve(x, w, terms, sizes, route).reshape(shape)
