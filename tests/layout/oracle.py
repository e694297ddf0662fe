"""Blocked layouts in NumPy, one element at a time, and random tags to try them on."""

import math
import re

import jax
import numpy as np
from hypothesis import strategies as st

LETTERS = "abcdefghijkl"


def offsets(tag, dims):
    """The offset of every element under an abstract tag, and the buffer's length."""
    blocks = [(int(size), LETTERS.index(d)) for size, d in re.findall(r"(\d+)(\w)", tag)]
    rest, counts = list(np.indices(dims)), list(dims)
    offset, weight = np.zeros(dims, np.int64), 1
    for size, d in reversed(blocks):
        offset += rest[d] % size * weight
        rest[d], counts[d], weight = rest[d] // size, -(-counts[d] // size), weight * size
    for d in map(LETTERS.index, reversed(tag[: len(dims)].lower())):
        offset += rest[d] * weight
        weight *= counts[d]
    return offset, weight


def buffer(x, tag):
    """`x` in logical order, as the flat buffer of an abstract tag."""
    where, length = offsets(tag, x.shape)
    flat = np.zeros(length, x.dtype)
    flat[where] = x
    return flat


def counting(shape, dtype=np.int32):
    """1, 2, 3...: no element can be taken for padding."""
    return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


def in_one_program(function, inputs):
    """`function(i, x)` for each input, compiled once instead of once for each."""
    quickly = {"xla_backend_optimization_level": 0}  # The arrays are tiny; compiling is the cost.
    program = jax.jit(lambda xs: list(map(function, range(len(xs)), xs)), compiler_options=quickly)
    return program(list(inputs))


@st.composite
def tags(draw, rank):
    block = st.tuples(st.sampled_from([2, 4, 3, 8, 1]), st.sampled_from(LETTERS[:rank]))
    blocks = draw(st.lists(block, max_size=3))
    blocked = {letter for _, letter in blocks}
    outer = [c.upper() if c in blocked else c for c in draw(st.permutations(LETTERS[:rank]))]
    return "".join(outer) + "".join(f"{size}{letter}" for size, letter in blocks)


@st.composite
def problems(draw, count, least=1):
    """Dims, and `count` tags for them."""
    dims = draw(st.lists(st.integers(least, 9), min_size=1, max_size=4))
    return tuple(dims), *(draw(tags(len(dims))) for _ in range(count))
