"""What `qmatmul` and `qconv` share: their zero points, bias and stage, and the way to a backend."""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.backends import choice, dispatch, weights
from jaxblock.backends.choice import Route
from jaxblock.backends.facts import Facts, derive, needed
from jaxblock.backends.problems import Contraction, ContractionArrays, Formula, is_per_row
from jaxblock.backends.registry import BACKENDS
from jaxblock.backends.weights import PackedWeights
from jaxblock.ops import elementwise, int16, operands, tables
from jaxblock.ops.elementwise import Residual
from jaxblock.quantization import OutputStage, checks
from jaxblock.quantization.checks import Array, Numbers
from jaxblock.quantization.wide import WideStage
from pallas_kernels.fixed_point import INT32_MAX
from pallas_kernels.geometry import tap_count


class Terms(NamedTuple):
    """Checked parameters. Zero points are those of the operands as int8; None stands for zero."""

    x_zero_point: Array | None
    w_zero_point: Array | None
    bias: Array | None
    stage: OutputStage | None
    table: Array | None
    residual: Residual | None

    @property
    def dtype(self) -> np.dtype:
        """The result's."""
        return np.dtype(np.int32) if self.stage is None else self.stage.dtype


class Routes(NamedTuple):
    """The contraction's route, and those of the steps after it that its backend does not fuse."""

    contraction: Route
    table: Route | None
    residual: Route | None

    @property
    def problem(self) -> Contraction:
        assert isinstance(self.contraction.problem, Contraction)
        return self.contraction.problem


def facts_of(
    w: Array | PackedWeights,
    w_zero_point: Numbers = 0,
    bias: Numbers | None = None,
    output: OutputStage | None = None,
) -> Facts:
    """What `convolve` and `multiply` would learn from these concrete parameters.

    Given the result, they choose the same kernels when the parameters are traced.
    """
    point = zero_point("w_zero_point", w_zero_point, w.dtype, w.shape[-1])
    return derive(output, None if bias is None else checks.integers("bias", bias), point)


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
    table: Numbers | None,
    residual: Residual | None,
    problem: Contraction,
    shape: tuple[int, ...],
) -> Terms:
    """Checks the rest of the parameters against a result of `shape`."""
    if bias is not None:
        # Reading a device's int32 back would only stall it: every value is in range.
        if not isinstance(bias, jax.Array) or bias.dtype != jnp.int32:
            bias = checks.integers("bias", bias)
        bias = checks.per_channel("bias", bias, problem.features)
    if output is not None and not isinstance(output, OutputStage):
        raise TypeError(
            f"output must be an output stage or None, not {output!r}; make one with jb.output_stage"
        )
    safe = INT32_MAX // (_largest_magnitude(x_zero_point) * _largest_magnitude(w_zero_point))
    if problem.depth > safe and not isinstance(output, WideStage):
        warnings.warn(
            f"a sum of {problem.depth} products can overflow int32, and then wraps; with these "
            f"zero points, at most {safe} are safe",
            RuntimeWarning,
            stacklevel=3,
        )
    checked = Terms(x_zero_point, w_zero_point, bias, output and output._fit(shape), None, residual)
    if residual is not None:
        _check_residual(residual, checked.dtype, shape)
    return checked if table is None else checked._replace(table=_table(table, checked.dtype))


def described(terms: Terms, facts: Facts | None, sizes: Contraction) -> tuple[Terms, Contraction]:
    """The terms without those that the facts show to be idle, and the problem of all the rest."""
    known = facts or derive(terms.stage, terms.bias, terms.w_zero_point)
    terms = terms._replace(stage=needed(terms.stage, known))
    if known.least_w_zero_point == known.greatest_w_zero_point == 0:
        terms = terms._replace(w_zero_point=None)
    return terms, dataclasses.replace(
        sizes,
        has_w_zero_point=terms.w_zero_point is not None,
        stage=None if terms.stage is None else Formula.of(terms.stage),
        has_table=terms.table is not None,
        residual=None if terms.residual is None else Formula.of(terms.residual._addition),
        facts=known,
    )


def plan(
    op: str,
    x: Array,
    w: Array | PackedWeights,
    terms: Terms,
    facts: Facts | None,
    problem: Contraction,
    shape: tuple[int, ...],
    backend: str,
    interpret: bool | None,
) -> tuple[Terms, Routes]:
    """The terms that `described` leaves, and the routes for them."""
    terms, whole = described(terms, facts, problem)
    with_table = dataclasses.replace(whole, residual=None)
    bare = dataclasses.replace(with_table, has_table=False)

    asked = choice.request((x, w, terms), backend, interpret)
    shapes = f"{x.dtype}{list(x.shape)} x {w.dtype}{list(w.shape)} -> {terms.dtype}{list(shape)}"
    if isinstance(terms.stage, WideStage):
        # Any backend can sum each byte of x alone. Some take both at once, if x has no zero point.
        at_once = [dataclasses.replace(bare, x_dtype=x.dtype)] * (terms.x_zero_point is None)
        each = dataclasses.replace(bare, stage=None)
        return terms, Routes(choice.route(op, shapes, each, asked, *at_once), None, None)
    route = choice.route(op, shapes, bare, asked, *(p for p in (whole, with_table) if p != bare))
    y = jax.ShapeDtypeStruct(bare.out_shape, bare.dtype)
    table = residual = None
    if terms.table is not None and route.problem == bare:
        table = choice.route_part(tables.problem_of([y], terms.table), asked)
    if terms.residual is not None and route.problem != whole:
        residual = choice.route_part(elementwise.problem_of(y, y, terms.residual._addition), asked)
    return terms, Routes(route, table, residual)


def solve(x: jax.Array, w: jax.Array | PackedWeights, terms: Terms, routes: Routes) -> jax.Array:
    """The result with the problem's shape, of which x and per-row parameters may be any reshape."""
    problem = routes.problem
    w = w if isinstance(w, PackedWeights) else weights.pack_weights(w)
    if x.dtype != np.int16:
        x = weights.to_int8(x)
    elif problem.x_dtype == np.int16:
        terms = terms._replace(x_zero_point=jnp.int32(-128))  # That of the lower bytes.
    else:
        return _byte_by_byte(x, w, terms, routes)
    image = (axis.size for axis in problem.geometry)
    x = x.reshape(problem.batch, *image, problem.channels)
    rows = (*problem.out_shape[:-1], 1)
    stage = jax.tree.map(lambda p: p.reshape(rows) if is_per_row(p) else p, terms.stage)
    bias = whole_bias(w, terms, problem)

    residual: Any = None
    if terms.residual is not None:
        residual = terms.residual.b.reshape(problem.out_shape), terms.residual._addition
    fused: Any = None if routes.table else terms.table, None if routes.residual else residual
    arrays = ContractionArrays(x, w, *terms[:2], bias, stage, *fused)  # type: ignore[arg-type]
    y = dispatch.run(routes.contraction, arrays)
    if routes.table:
        y = dispatch.run(routes.table, ((y,), terms.table))
    return dispatch.run(routes.residual, (y, *residual)) if routes.residual else y


def whole_bias(w: PackedWeights, terms: Terms, problem: Contraction) -> jax.Array | None:
    """(features,): the bias, and what x's zero point adds to each sum."""
    bias: Any = terms.bias
    if terms.x_zero_point is not None:
        tap_sums = weights.plain(w.sums).reshape(tap_count(problem.geometry), problem.features)
        sums = tap_sums.sum(axis=0, dtype=jnp.int32)
        if terms.w_zero_point is not None:
            sums -= math.prod(w.shape[:-1]) * terms.w_zero_point
        bias = (0 if bias is None else bias) - terms.x_zero_point * sums
    return None if bias is None else jnp.broadcast_to(bias, (problem.features,))


def with_tiles(problem: Contraction, tiles: Mapping[str, int] | None, backend: str) -> Contraction:
    """Tiles belong to one kernel, so the call must name its backend."""
    if tiles is None:
        return problem
    if not isinstance(tiles, Mapping) or not all(isinstance(n, Integral) for n in tiles.values()):
        raise TypeError(f"tiles must map names to integers, as {{'n': 128}} does, not {tiles!r}")
    names = [name for name, each in BACKENDS.items() if each.has_tiles]
    if backend not in names:
        raise ValueError(
            f"tiles needs backend={' or '.join(map(repr, names))}, not {backend!r}; "
            "give it in the same call, as use_backend does not count"
        )
    if problem.groups > 1:
        raise ValueError(f"tiles is for dense layers, but this has {problem.groups} groups")
    return dataclasses.replace(problem, tiles=tuple(tiles.items()))


def _byte_by_byte(x: jax.Array, w: PackedWeights, terms: Terms, routes: Routes) -> jax.Array:
    def sums(part: jax.Array, zero_point: Any) -> jax.Array:
        is_zero = isinstance(zero_point, int) and not zero_point
        point = None if is_zero else jnp.asarray(zero_point, np.int32)
        return solve(part, w, terms._replace(x_zero_point=point, stage=None), routes)

    assert isinstance(terms.stage, WideStage)
    zero_point = 0 if terms.x_zero_point is None else terms.x_zero_point
    return terms.stage.of_sums(*int16.byte_sums(sums, x, zero_point))


def _table(table: Numbers, dtype: np.dtype) -> Array:
    if dtype not in (np.int8, np.uint8):
        raise ValueError(f"a table needs an output stage that gives int8 or uint8, not {dtype}")
    if isinstance(table, list | tuple):
        limits = np.iinfo(dtype)
        table = checks.integers("table", table, limits.min, limits.max).astype(dtype)
    table = operands.array(table)
    if (table.dtype, table.shape) != (dtype, (256,)):
        raise ValueError(
            f"table is {table.dtype}{list(table.shape)}, but must be {dtype}[256]: a result for "
            "each value that the output stage gives, from the least"
        )
    return table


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
