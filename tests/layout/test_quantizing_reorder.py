import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import peers
from tests.layout import oracle
from tests.support import assert_same

PARAMETERS = ("src_scale", "src_zero_point", "dst_scale", "dst_zero_point")


def test_onednn_buffers():
    cases = peers.load("onednn_quant_reorder")

    def convert(i, arrays):
        tag, dtype = cases[i]["tag"], cases[i]["buffer"].dtype
        return jb.quantizing_reorder(arrays.pop("src"), tag, dtype, source="nchw", **arrays)

    inputs = [{name: case[name] for name in ("src", *PARAMETERS) if name in case} for case in cases]
    for case, b in zip(cases, oracle.in_one_program(convert, inputs), strict=True):
        flat = np.asarray(b.data).ravel()
        if flat.dtype == np.float32:  # Some of oneDNN's kernels multiply by 1 / dst_scale.
            np.testing.assert_allclose(flat, case["buffer"], rtol=2.5e-7, strict=True)
        else:
            assert_same(flat, case["buffer"])


def test_ties_go_to_even_after_the_zero_point_and_extremes_saturate():
    x = np.array([0.5, 1.5, -1.5, 1e30, -np.inf, np.nan], np.float32)
    b = jb.quantizing_reorder(x, "A8a", np.int8, dst_zero_point=1)
    assert_same(b.data, np.array([[2, 2, 0, 127, -128, 1, 0, 0]], np.int8))


def test_the_division_is_exact():
    x, scale = np.arange(256, dtype=np.float32) / np.float32(127.5) - 1, np.float32(2 / 255)
    b = jax.jit(lambda x: jb.quantizing_reorder(x, "A16a", np.int16, dst_scale=scale))(x)
    assert_same(b, np.rint(x / scale).astype(np.int16))


@pytest.mark.parametrize(
    ("axis", "given", "meant"),
    [(None, (4,), (4, 1)), ("i", (4,), (1, 4)), (1, (4,), (1, 4)), (None, (1, 4), (1, 4))],
)
def test_scales_follow_a_logical_dimension_of_a_batch(axis, given, meant):
    w, scale = oracle.counting((2, 4, 4), np.int8), np.array([1, 2, 4, 8], np.float32)
    batch = jax.vmap(lambda w: jb.pack(w, "Io3i"))(w)
    b = jb.quantizing_reorder(batch, "Oi8o", "float32", src_scale=scale.reshape(given), axis=axis)
    assert_same(b, w * scale.reshape(meant))


def test_a_float_result_is_differentiable():
    def total(x):
        return jb.quantizing_reorder(x, "A4a", "float32", src_scale=3, dst_scale=2).data.sum()

    assert_same(jax.grad(total)(np.ones(3, np.float32)), np.full(3, 1.5, np.float32))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dst_zero_point": 128}, "dst_zero_point .* outside int8"),
        ({"dst_scale": 0.0}, "dst_scale must be finite and positive"),
        ({"src_scale": [1, 2]}, "src_scale has .* a vector along axis 1"),
        ({"axis": "w"}, "one of 'n', 'c'"),
        ({"source": "cn"}, "leave it out"),
        ({"dtype": bool}, "dtype must be one of"),
        ({"layout": "nwc"}, "use a tag of rank 2"),
    ],
)
def test_errors(arguments, message):
    b = jb.pack(np.ones((2, 3), np.float32), "nc")
    with pytest.raises((ValueError, TypeError), match=message):
        jb.quantizing_reorder(b, **{"layout": "nC4c", "dtype": np.int8} | arguments)
