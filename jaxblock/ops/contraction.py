"""What `qmatmul` and `qconv` share: their zero points, bias and stage, and the way to a backend."""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.backends import choice, weights
from jaxblock.backends.problem import Problem, Sizes, is_per_row
from jaxblock.backends.weights import PackedWeights
from jaxblock.ops.elementwise import Residual
from jaxblock.quantization import OutputStage, checks
from jaxblock.quantization.checks import Array, Numbers
from pallas_kernels.fixed_point import INT32_MAX
from pallas_kernels.geometry import tap_count


class Terms(NamedTuple):
    """Checked parameters. Zero points are those of the operands as int8; None stands for zero."""

    x_zero_point: Array | None
    w_zero_point: Array | None
    bias: Array | None
    stage: OutputStage | None
    residual: Residual | None = None

    @property
    def dtype(self) -> np.dtype:
        """The result's."""
        return np.dtype(np.int32) if self.stage is None else self.stage.dtype


def zero_point(name: str, value: Numbers, dtype: np.dtype, channels: int | None) -> Array | None:
    """The zero point of an operand once it is int8. It may vary if `channels` is given."""
    point = checks.zero_point(name, value, dtype)
    if channels is None and point.shape not in ((), (1,)):
        raise ValueError(
            f"{name} must be one value, but has shape {point.shape}; only the weights' zero point "
            "may vary by channel"
        )
    point = checks.per_channel(name, point, channels or 0)
    if dtype == jnp.uint8:
        point = point - np.int32(128)
    return point if checks.is_traced(point) or point.any() else None


def terms(
    x_zero_point: Array | None,
    w_zero_point: Array | None,
    bias: Numbers | None,
    output: OutputStage | None,
    sizes: Sizes,
    shape: tuple[int, ...],
    residual: Residual | None = None,
) -> Terms:
    """Checks the rest of the parameters against a result of `shape`."""
    if bias is not None:
        # Reading a device's int32 back would only stall it: every value is in range.
        if not isinstance(bias, jax.Array) or bias.dtype != jnp.int32:
            bias = checks.integers("bias", bias)
        bias = checks.per_channel("bias", bias, sizes.features)
    if output is not None and not isinstance(output, OutputStage):
        raise TypeError(
            f"output must be an output stage or None, not {output!r}; make one with jb.output_stage"
        )
    depth = tap_count(sizes.geometry) * sizes.channels // sizes.groups
    safe = INT32_MAX // (_largest_magnitude(x_zero_point) * _largest_magnitude(w_zero_point))
    if depth > safe:
        warnings.warn(
            f"a sum of {depth} products can overflow int32, and then wraps; with these zero "
            f"points, at most {safe} are safe",
            RuntimeWarning,
            stacklevel=3,
        )
    checked = Terms(x_zero_point, w_zero_point, bias, output and output._fit(shape), residual)
    if residual is not None:
        _check_residual(residual, checked.dtype, shape)
    return checked


def route(
    op: str,
    x: Array,
    w: Array | PackedWeights,
    terms: Terms,
    sizes: Sizes,
    shape: tuple[int, ...],
    backend: str,
    interpret: bool | None,
) -> choice.Route:
    sizes = _completed(sizes, terms)
    return choice.route(
        op,
        f"{x.dtype}{list(x.shape)} x {w.dtype}{list(w.shape)} -> {terms.dtype}{list(shape)}",
        lambda module, *where: module.why_not(sizes, *where),
        lambda module, *where: module.configure(sizes, terms.stage, terms.bias, *where),
        (x, w, terms),
        backend,
        interpret,
    )


def solve(
    x: jax.Array, w: jax.Array | PackedWeights, terms: Terms, sizes: Sizes, route: choice.Route
) -> jax.Array:
    """The result with `sizes.out_shape`, of which x and per-row parameters may be any reshape."""
    sizes = _completed(sizes, terms)
    w = w if isinstance(w, PackedWeights) else weights.pack_weights(w)
    image = (axis.size for axis in sizes.geometry)
    x = weights.to_int8(x).reshape(sizes.batch, *image, sizes.channels)
    rows = (*sizes.out_shape[:-1], 1)
    stage = jax.tree.map(lambda p: p.reshape(rows) if is_per_row(p) else p, terms.stage)

    bias: Any = terms.bias
    if terms.x_zero_point is not None:
        tap_sums = weights.plain(w.sums).reshape(tap_count(sizes.geometry), sizes.features)
        sums = tap_sums.sum(axis=0, dtype=jnp.int32)
        if terms.w_zero_point is not None:
            sums -= math.prod(w.shape[:-1]) * terms.w_zero_point
        bias = (0 if bias is None else bias) - terms.x_zero_point * sums
    if bias is not None:
        bias = jnp.broadcast_to(bias, (sizes.features,))

    problem: Any = Problem(x, w, *terms[:2], bias, stage)  # type: ignore[arg-type]
    if terms.residual is None:
        return choice.follow(route, lambda module, *how: module.run(problem, sizes, *how))
    b, add = terms.residual.b.reshape(sizes.out_shape), terms.residual._addition

    def run(module: Any, *how: Any) -> jax.Array:
        if getattr(module, "FUSES_RESIDUAL", False):
            return module.run(problem._replace(residual=(b, add)), sizes, *how)
        return add(module.run(problem, sizes, *how), b)

    return choice.follow(route, run)


def _completed(sizes: Sizes, terms: Terms) -> Sizes:
    return dataclasses.replace(
        sizes,
        has_w_zero_point=terms.w_zero_point is not None,
        has_residual=terms.residual is not None,
    )


def _check_residual(residual: Residual, dtype: np.dtype, shape: tuple[int, ...]) -> None:
    if not isinstance(residual, Residual):
        raise TypeError(
            f"residual must be a jb.Residual or None, not {type(residual).__name__}; the sum needs "
            "its scales, as in jb.Residual(b, a_scale=..., b_scale=..., y_scale=...)"
        )
    if (residual.b.dtype, residual.b.shape) != (dtype, shape):
        raise ValueError(
            f"the residual is {residual.b.dtype}{list(residual.b.shape)}, but the output stage "
            f"gives {dtype}{list(shape)}; they must be alike, or else add them with jb.qadd"
        )


def _largest_magnitude(zero_point: Array | None) -> int:
    """The most that an int8 can differ from the zero point."""
    if zero_point is None:
        return 128
    if checks.is_traced(zero_point):
        return 255
    return int(max(127 - zero_point.min(), zero_point.max() + 128))
