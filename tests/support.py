"""Assertions and random data that several test files share."""

import numpy as np

import jaxblock as jb
from tests import reference


def assert_same(actual, expected):
    """Equal shape, dtype and values."""
    np.testing.assert_array_equal(np.asarray(actual), np.asarray(expected), strict=True)


def random_integers(rng, shape, dtype=np.int8):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def stage_and_oracle(name, *args, **kwargs):
    """A stage, and the reference function with the same arguments."""
    return getattr(jb, name)(*args, **kwargs), lambda x: reference.STAGES[name](x, *args, **kwargs)
