"""Several layers as one problem. Only models call these."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxblock.backends import choice, dispatch, weights
from jaxblock.backends.choice import Request, Route
from jaxblock.backends.facts import Facts
from jaxblock.backends.problems import (
    Chain,
    Contraction,
    ContractionArrays,
    ConvStencil,
    Formula,
    MaxPool,
    Problem,
    Sum,
)
from jaxblock.backends.weights import PackedWeights
from jaxblock.ops import contraction
from pallas_kernels.geometry import Geometry

_INT8 = np.dtype(np.int8)


class Layer(NamedTuple):
    """A convolution of int8. The fields are `conv.convolve`'s arguments."""

    w: PackedWeights
    facts: Facts | None
    x_zero_point: int
    w_zero_point: int
    bias: Any
    output: Any
    table: Any


class Described(NamedTuple):
    """A problem, and the weights and terms of each of its layers, or None for one without."""

    problem: Any
    parameters: list[Any]


def saving(problem: Problem, asked: Request) -> float:
    """What a backend expects one kernel to save over one a layer. Nothing, if it has none."""
    route = choice.route_part(problem, asked)
    return route.operation.saving(route.config)


def as_chain(rows: int, layers: tuple[Layer | None, ...], addition: Sum) -> Described:
    """The shortcut's, the main and the following layer, each of one tap."""
    each = (
        _described(layer, Contraction(rows, layer.w.shape[-2], layer.w.shape[-1]))
        if layer
        else (None, None)
        for layer in layers
    )
    (shortcut, main, following), parameters = zip(*each, strict=True)
    main = dataclasses.replace(main, residual=Formula.of(addition))
    return Described(Chain(shortcut, main, following), list(parameters))


def as_conv_stencil(
    batch: int, dense: Layer, depthwise: Layer | None, geometries: tuple[Geometry, Geometry]
) -> Described:
    """A dense layer, and a depthwise one or else a max pool."""
    channels, features = dense.w.shape[-2:]
    conv, first = _described(dense, Contraction(batch, channels, features, 1, geometries[0]))
    if depthwise is None:
        pool = MaxPool(batch, features, geometries[1], conv.dtype)
        return Described(ConvStencil(conv, pool), [first, None])
    sizes = Contraction(batch, features, depthwise.w.shape[-1], features, geometries[1])
    stencil, second = _described(depthwise, sizes)
    return Described(ConvStencil(conv, stencil), [first, second])


def chain(x: jax.Array, b: jax.Array, layers: Described, addition: Sum) -> tuple[jax.Array, ...]:
    """`y = addition(main(x), shortcut(b) or b)`, and `following(y)` if there is such a layer."""
    widths = " -> ".join(str(layer.features) for layer in layers.problem.layers[1:] if layer)
    route = _route("chain", (x, b), widths, layers)
    return _chain(x, b, layers.parameters, addition, route)


def conv_stencil(x: jax.Array, layers: Described) -> jax.Array:
    """The second layer of the first."""
    result = f"{layers.problem.dtype}{list(layers.problem.out_shape)}"
    return _conv_stencil(x, layers.parameters, _route("conv_stencil", (x,), result, layers))


def _described(layer: Layer, sizes: Contraction) -> tuple[Contraction, Any]:
    terms = contraction.terms(
        contraction.zero_point("x_zero_point", layer.x_zero_point, _INT8, None),
        contraction.zero_point("w_zero_point", layer.w_zero_point, layer.w.dtype, sizes.features),
        *(layer.bias, layer.output, layer.table, None, sizes, sizes.out_shape),
    )
    terms, problem = contraction.described(terms, layer.facts, sizes)
    return problem, (layer.w, terms)


def _route(op: str, images: tuple[jax.Array, ...], result: str, layers: Described) -> Route:
    shapes = f"{', '.join(f'{x.dtype}{list(x.shape)}' for x in images)} -> {result}"
    return choice.route(op, shapes, layers.problem, choice.request((images, layers.parameters)))


def _arrays(images: tuple[Any, ...], parameters: list[Any], route: Route) -> list[Any]:
    def arrays_of(image: Any, own: Any, problem: Any) -> ContractionArrays:
        w, terms = own
        w = w if problem.geometry else weights.as_matrix(w)
        bias = contraction.whole_bias(w, terms, problem)
        zero_points = terms.x_zero_point, terms.w_zero_point
        return ContractionArrays(image, w, *zero_points, bias, terms.stage, terms.table)

    assert isinstance(route.problem, Chain | ConvStencil)
    each = zip(images, parameters, route.problem.layers, strict=True)
    return [own and arrays_of(image, own, problem) for image, own, problem in each]


@functools.partial(jax.jit, static_argnums=4)
def _chain(
    x: jax.Array, b: jax.Array, parameters: list[Any], addition: Sum, route: Route
) -> tuple[jax.Array, ...]:
    pixels, x, b = x.shape[:-1], lax.collapse(x, 0, -1), lax.collapse(b, 0, -1)
    shortcut, main, following = _arrays((b, x, None), parameters, route)
    main = main._replace(residual=(None if shortcut else b, addition))
    results = dispatch.run(route, (shortcut, main, following))
    return tuple(y.reshape(*pixels, y.shape[-1]) for y in results)


@functools.partial(jax.jit, static_argnums=2)
def _conv_stencil(x: jax.Array, parameters: list[Any], route: Route) -> jax.Array:
    return dispatch.run(route, tuple(_arrays((x, None), parameters, route)))
