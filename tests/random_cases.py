"""Random calls of every routed op, each with the oracle's answer.

A maker draws from three generators. `form` decides all that is compiled in: shapes, dtypes and
options. `known` gives zero points, biases and stages, and `data` gives the arrays. So cases with
equal `form` can share a program that takes their parameters as arguments, and cases with equal
`known` too can share one that holds them as constants.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import jaxblock as jb
from jaxblock.ops import elementwise, pooling, tables
from jaxblock.quantization.addition import Term, addition
from jaxblock.quantization.linear_sum import LinearSum
from tests import reference
from tests.support import STAGE_KINDS, random_integers, scaling_stage, stage_and_oracle, summed

BYTES = [np.dtype(np.int8), np.dtype(np.int8), np.dtype(np.uint8)]


class Case(NamedTuple):
    """`function(*arrays, **parameters)` must equal `expected`."""

    text: str
    function: Callable[..., Any]
    arrays: tuple
    parameters: dict
    expected: np.ndarray


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def size(form, most):
    """Mostly tiny, often a whole number of vectors, and otherwise anything."""
    aligned = 16 * form.integers(1, max(most // 16, 1) + 1)
    tiny = form.integers(1, 5)
    return min(int(pick(form, [tiny, tiny, aligned, form.integers(1, most + 1)])), most)


def source(form, shape, dtype):
    """A function that draws arrays: uniform, or only the range's ends, or nearly all one end."""
    limits = np.iinfo(dtype)
    ends = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
    share, special = pick(form, [(0, ends), (0, ends), (1, ends), (0.9, form.choice(ends, 1))])
    return lambda rng: np.where(
        rng.random(shape) < share, rng.choice(special, shape), random_integers(rng, shape, dtype)
    )


def values(rng, shape, dtype):
    return source(rng, shape, dtype)(rng)


def stage(form, known, typical, dtype=None):
    """A stage and its oracle, whose scale mostly spreads sums like `typical` over about a byte."""
    shape = typical.shape
    kinds = ["double"] * 4 + STAGE_KINDS[: None if dtype is None else -2]
    kind, channels = pick(form, kinds), pick(form, [shape[-1:], shape[-1:], ()])
    if kind == "none":
        return None, lambda acc: acc
    if kind == "dequantize":
        rows = known.uniform(0.1, 1, shape[:-1]) if form.random() < 0.5 else None
        floats = pick(form, ["float32", "bfloat16", "float16"])
        return stage_and_oracle(
            "Dequantize", known.uniform(1e-4, 1e-3, channels), rows, dtype=floats
        )

    dtype = dtype or np.dtype(pick(form, [*BYTES, *BYTES, np.int16, np.int32]))
    offset = int(pick(known, [-128, 127, *known.integers(-128, 60, 14)])) + 128 * (
        dtype == np.uint8
    )
    bounds = [{}, {}, {}, {"min": offset}, {"min": offset - 30, "max": offset + 60}]
    ending = {"dtype": dtype, **pick(form, bounds)}
    usual = max(int(np.median(abs(reference.wide(typical)))).bit_length() - 7, 0)
    usual = min(usual, 21) + known.integers(1, 3, channels)
    shift = pick(form, [*[usual] * 5, known.integers(0, 32, channels)])
    if kind in ("floor", "nearest"):
        multiplier = known.integers(100, 200, channels)
        return stage_and_oracle("IntegerScale", multiplier, usual + 8, 99, rounding=kind, **ending)
    # A power of two has ties everywhere.
    multiplier = known.choice(
        [0, *[2**30, 2**31 - 1] * 3, *known.integers(2**30, 2**31, 30)], channels
    )
    return scaling_stage(
        kind, multiplier, usual if kind == "left_shift" else shift, offset, **ending
    )


def formula_of_sum(form, known, dtype):
    """A sum's formula, and its oracle."""
    rounding = pick(form, ["double", "single", "float32", "linear"])
    if rounding == "linear":
        m, n, constant = known.integers(-(2**21), 2**21, 3) * [1, 1, 200]
        formula = LinearSum(*np.int32([m, n, constant, 21]), None, np.int32(120), dtype)
        return formula, lambda a, b: reference.finish(
            reference.wide(a) * m + reference.wide(b) * n + constant >> 21, max=120, dtype=dtype
        )
    scales = np.float32(pick(known, [known.integers(1, 9, 3) / 10, known.uniform(0.02, 0.1, 3)]))
    points, sign = values(known, 3, dtype).tolist(), pick(form, [1, 1, -1])
    formula = addition(tuple(map(Term, scales, points)), (dtype, dtype), None, rounding, sign < 0)
    return formula, lambda a, b: reference.finish(
        summed(a, b, scales, points, rounding, sign), dtype=dtype
    )


def window(form, most_taps, is_pool=False):
    """An image's spatial shape, a filter's, and options that fit them."""
    rank = pick(form, [1, 2, 2, 2, 3])
    kernel = tuple(int(form.integers(1, (most_taps if rank < 3 else 2) + 1)) for _ in range(rank))
    edges = [tuple(form.integers(0, taps + (not is_pool), 2).tolist()) for taps in kernel]
    options = {
        "strides": tuple(pick(form, [1, 1, 2, 3]) for _ in kernel),
        "padding": pick(form, ["SAME", "VALID", edges]),
    }
    dilation = 1 if is_pool else pick(form, [1, 1, 1, 2])
    image = tuple((taps - 1) * dilation + size(form, 40 // rank**2) for taps in kernel)
    return image, kernel, options if is_pool else options | {"dilation": dilation}


def terms(form, known, x, w, names):
    """Zero points and a bias, each of which may be absent."""
    features = w.shape[-1:] if w.ndim > 1 else ()
    reach = pick(form, [2**12] * 5 + [2**31])
    every = {
        names[0]: values(known, (), x.dtype).astype(np.int32),
        names[1]: values(known, pick(form, [(), features]), w.dtype).astype(np.int32),
        "bias": known.integers(-reach, reach, features).astype(np.int32),
    }
    return {name: value for name, value in every.items() if form.random() < 0.6}


def epilogue(form, known, data, typical, acc, may_add):
    """The parameters that follow the sums, a residual's array or None, and the result."""
    has_table, has_sum = form.random() < 0.25, may_add and form.random() < 0.3
    dtype = pick(form, BYTES) if has_table or has_sum else None
    output, oracle = stage(form, known, typical, dtype)
    parameters, y, b = {"output": output}, oracle(acc), None
    if has_table:
        parameters["table"] = random_integers(known, 256, dtype)
        y = reference.looked_up(parameters["table"], y)
    if has_sum:
        parameters["add"], add = formula_of_sum(form, known, dtype)
        y = add(y, b := values(data, y.shape, dtype))
    return parameters, b, y


def matmul(form, known, data):
    m, k, n = size(form, 150), size(form, pick(form, [64, 300, 2500])), size(form, 150)
    left, right = pick(form, [((), ())] * 3 + [((3,), ()), ((2,), (2,)), ((2, 1), (3,))])
    sources = [source(form, shape, pick(form, BYTES)) for shape in [(*left, m, k), (*right, k, n)]]
    pilot, (a, b) = ([draw(rng) for draw in sources] for rng in (known, data))
    given = terms(form, known, a, b, ("a_zero_point", "b_zero_point"))
    sums = (reference.matmul(*operands, **given) for operands in (pilot, (a, b)))
    after, _, y = epilogue(form, known, data, *sums, False)
    return Case("qmatmul", jb.qmatmul, (a, b), given | after, y)


def conv(form, known, data):
    image, kernel, options = window(form, 4)
    grouping = pick(form, ["dense"] * 4 + ["depthwise"] * 2 + ["grouped"])
    groups, channels, features = {
        "dense": (1, size(form, 80), size(form, 80)),
        "depthwise": (size(form, 48), 1, pick(form, [1, 1, 2])),
        "grouped": (pick(form, [2, 3]), size(form, 20), size(form, 20)),
    }[grouping]
    shapes = (size(form, 3), *image, groups * channels), (*kernel, channels, groups * features)
    return _conv(form, known, data, shapes, groups, options)


def narrow_conv(form, known, data):
    """Few channels in rows of whole words, as a network's first layers have."""
    kernel, stride = tuple(form.integers(1, 6, 2).tolist()), pick(form, [1, 1, 2])
    image = kernel[0] + size(form, 30), 4 * stride * int(form.integers(2, 9))
    channels, features = pick(form, [1, 3, 3, 4, 8, 24, 32]), pick(form, [16, 32, 48, 64])
    shapes = (size(form, 5), *image, channels), (*kernel, channels, features)
    return _conv(form, known, data, shapes, 1, {"strides": stride, "padding": "SAME"})


def _conv(form, known, data, shapes, groups, options):
    sources = [source(form, shape, pick(form, BYTES)) for shape in shapes]
    pilot, (x, w) = ([draw(rng) for draw in sources] for rng in (known, data))
    given = terms(form, known, x, w, ("x_zero_point", "w_zero_point"))
    sums = (reference.conv(*each, groups=groups, **options, **given) for each in (pilot, (x, w)))
    after, b, y = epilogue(form, known, data, *sums, True)

    def function(x, w, b, add=None, **parameters):
        residual = add and jb.Residual._of(b, add)
        return jb.qconv(x, w, groups=groups, residual=residual, **options, **parameters)

    return Case(f"qconv {groups=} {options}", function, (x, w, b), given | after, y)


def pool(form, known, data):
    image, kernel, options = window(form, 3, is_pool=True)
    x = values(data, (size(form, 3), *image, size(form, 48)), pick(form, BYTES))
    windows = reference.patches(x.astype(float), kernel, pad_value=np.nan, **options)
    taps = tuple(range(-1 - len(kernel), -1))
    op, y = jb.qmax_pool, np.nanmax(windows, taps)
    if form.random() < 0.5:
        op, y = jb.qavg_pool, reference.round_half_away(np.nanmean(windows, taps))
    text = f"{op.__name__} {kernel} {options}"
    return Case(text, lambda x: op(x, kernel, **options), (x,), {}, y.astype(x.dtype))


def sum_pixels(form, known, data):
    x = values(data, (size(form, 5), size(form, 300), size(form, 100)), pick(form, BYTES))
    return Case("sum_pixels", pooling.sum_pixels, (x,), {}, x.sum(1, np.int32))


def pair(form, data):
    n, h, w, c = whole = size(form, 3), size(form, 9), size(form, 9), size(form, 64)
    shapes = [whole, pick(form, [whole, whole, (n, 1, 1, c), (c,), (h, w, 1), ()])]
    dtype = pick(form, BYTES)
    return [values(data, shape, dtype) for shape in shapes[:: pick(form, [1, -1])]]


def add(form, known, data):
    a, b = pair(form, data)
    formula, oracle = formula_of_sum(form, known, a.dtype)
    return Case("qadd", elementwise.add, (a, b), {"formula": formula}, oracle(a, b))


def multiply(form, known, data):
    a, b = pair(form, data)
    a_zero, b_zero = values(known, 2, a.dtype).astype(np.int32)
    products = ((reference.wide(a) - a_zero) * (reference.wide(b) - b_zero)).astype(np.int32)
    output, oracle = stage(form, known, np.full_like(products, 2**13))
    parameters = {"a_zero_point": a_zero, "b_zero_point": b_zero, "output": output}
    return Case("qmul", jb.qmul, (a, b), parameters, oracle(products))


def map_bytes(form, known, data):
    rows, dtype = [size(form, 20) for _ in range(form.integers(1, 4))], pick(form, BYTES)
    pieces = [values(data, (*rows, size(form, 64)), dtype) for _ in range(form.integers(1, 4))]
    y = np.concatenate(pieces, -1)
    columns = pick(form, [(), y.shape[-1:], y.shape[-1:], None])
    table = None if columns is None else random_integers(known, (256, *columns), pick(form, BYTES))
    y = y if table is None else reference.looked_up(table, y)
    return Case("map_bytes", tables.map_bytes, (pieces,), {"table": table}, y)


def im2col(form, known, data):
    image, kernel, options = window(form, 3)
    dtype = pick(form, ["int8", "uint8", "int32", "float32"])
    x = values(data, (size(form, 3), *image, size(form, 40)), np.int8).astype(dtype)
    fill = values(known, (), np.int8).astype(dtype)
    y = reference.patches(x, kernel, pad_value=fill, **options)

    def function(x, pad_value):
        return jb.im2col(x, kernel, pad_value=pad_value, **options)

    y = y.reshape(*y.shape[: x.ndim - 1], -1)
    return Case(f"im2col {kernel} {options}", function, (x,), {"pad_value": fill}, y)


# Programs take these in turn. Half are convolutions and matmuls.
MAKERS = [
    conv,
    matmul,
    pool,
    conv,
    add,
    multiply,
    conv,
    matmul,
    map_bytes,
    im2col,
    narrow_conv,
    sum_pixels,
]
