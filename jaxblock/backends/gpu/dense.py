"""A dense matmul or convolution, as a call of either implicit GEMM."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxblock.backends import weights
from jaxblock.backends.gpu import epilogues
from jaxblock.backends.problems import Contraction, ContractionArrays, is_per_row
from jaxblock.backends.target import Target
from jaxblock.quantization import Float64Scale, wide
from pallas_kernels.geometry import reads_padding, tap_count
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.forms import Choice, Form
from pallas_kernels.gpu.tiles import ALIGNMENT, Card, Gemm
from pallas_kernels.patches import choose_problem


class Call(NamedTuple):
    """The arguments that both `implicit_gemm` functions describe.

    Attributes:
        pad_value: None where the kernel meets no padding but zeros.
        gemm: The sizes that the form gives. If they have an unfolding, x is the layer's own.
        tap_sums: Gives (taps, features): the sums over channels of all that x is multiplied by.
    """

    x: jax.Array
    w: jax.Array
    bias: jax.Array | None
    residual: jax.Array | None
    epilogue: Any
    w_zero_point: jax.Array | None
    pad_value: jax.Array | None
    tap_sums: Callable[[], jax.Array]
    x_upper: jax.Array | None
    gemm: Gemm


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An implicit GEMM.

    Attributes:
        card: `(target, interpret)` gives what chooses its tiles.
        launch: `(call, tiles, interpret)` gives the result.
        refusal: Why there are problems that its card does not take.
    """

    card: Callable[[Target, bool], Card]
    launch: Callable[[Call, Any, bool], jax.Array]
    refusal: str


def takes(problem: Contraction, card: Card) -> bool:
    return any(forms.forms(layer_of(problem), 1, False, card))


def choose(problem: Contraction, card: Card) -> Choice:
    # A widened pixel would need a row parameter for each of its parts.
    may_widen = not problem.is_per_row
    return forms.choose(layer_of(problem), planes(problem), may_widen, card, problem.tiles)


def planes(problem: Contraction) -> int:
    """Minus the zero point is one more plane of int8, or two if it may be 128."""
    return 1 + problem.has_w_zero_point * (1 + (problem.facts.least_w_zero_point == -128))


def weight_layout(rank: int) -> str:
    return f"o{weights.spatial_letters(rank)}I{ALIGNMENT}i"


def call(
    arrays: ContractionArrays,
    problem: Contraction,
    form: Form,
    roundings: tuple[Any, ...],
    folds_bias: bool,
    interpret: bool,
) -> Call:
    layer = layer_of(problem)
    gemm = forms.problem(layer, form)

    def reformed(parameter: jax.Array) -> jax.Array:
        if is_per_row(parameter):
            return parameter.reshape(*gemm.pixels, 1)
        return jnp.tile(parameter, form.pixels) if parameter.ndim else parameter

    bias, stage = jax.tree.map(reformed, (arrays.bias, arrays.stage))
    residual, addition = arrays.residual or (None, None)
    upper = None
    if isinstance(stage, wide.WideStage):
        epilogue = epilogues.of_int16(stage, gemm.features, interpret)
        upper, lower = wide.bytes_of(arrays.x)
        upper = _image(arrays._replace(x=upper, pad_value=None), layer, form, interpret)
        arrays = arrays._replace(x=lower)
    else:
        epilogue = epilogues.epilogue(stage, arrays.table, addition, roundings, interpret)
    if folds_bias:
        epilogue, bias = epilogues.folded(epilogue, bias, gemm.features, roundings), None
    meets_padding = form.slides or (not form.rows and reads_padding(gemm.geometry))
    return Call(
        _image(arrays, layer, form, interpret),
        _weights(arrays, layer, form),
        bias,
        None if residual is None else residual.reshape(*gemm.pixels, gemm.features),
        epilogue,
        arrays.w_zero_point if form.planes == 1 else None,
        arrays.pad_value if meets_padding else None,
        lambda: _tap_sums(arrays, layer, form),
        upper,
        gemm,
    )


def layer_of(problem: Contraction) -> Gemm:
    shape = problem.batch, problem.geometry, problem.channels, problem.features
    return Gemm(
        *shape,
        problem.dtype.itemsize,
        residual=problem.residual is not None,
        x_bytes=problem.x_dtype.itemsize,
        long_stage=problem.stage is not None and problem.stage.kind is Float64Scale,
    )


def _image(arrays: ContractionArrays, layer: Gemm, form: Form, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu.im2col import im2col

    x, gemm = arrays.x, forms.problem(layer, form)
    if form.slides:
        return x
    if form.rows:
        unfolding = forms.patches(layer, form)
        fill = jnp.int8(0) if arrays.pad_value is None else arrays.pad_value.astype(jnp.int8)
        x = im2col(x, fill, unfolding, choose_problem(unfolding, x.dtype, x.dtype), interpret)
    return x.reshape(gemm.batch, *(axis.size for axis in gemm.geometry), gemm.channels)


def _weights(arrays: ContractionArrays, layer: Gemm, form: Form) -> jax.Array:
    """(features, planes * taps, channels rounded up), which for the plain form is how they lie."""
    if form == Form():
        stored = weights.stored_as(arrays.w, weight_layout(len(layer.geometry)))
        return stored.reshape(layer.features, tap_count(layer.geometry), -1)
    planes = [weights.plain(arrays.w.blocks)]
    if (point := arrays.w_zero_point) is not None:
        parts = [-point] if form.planes == 2 else [-(point >> 1), (point >> 1) - point]
        planes += [jnp.broadcast_to(part.astype(jnp.int8), planes[0].shape) for part in parts]
    w = jnp.concatenate([forms.weights(plane, layer, form) for plane in planes])
    return jnp.pad(jnp.moveaxis(w, -1, 0), [(0, 0), (0, 0), (0, -w.shape[1] % ALIGNMENT)])


def _tap_sums(arrays: ContractionArrays, layer: Gemm, form: Form) -> jax.Array:
    sums = weights.plain(arrays.w.sums)
    if arrays.w_zero_point is not None:
        sums -= layer.channels * jnp.broadcast_to(arrays.w_zero_point, sums.shape)
    return forms.weights(sums, layer, form)[:, 0]
