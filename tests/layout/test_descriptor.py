import jax
import numpy as np
import pytest
from hypothesis import given

import jaxblock as jb
from tests import peers
from tests.layout import oracle
from tests.support import assert_same

CASES = peers.load("onednn_desc_ops")


def describe(tag, dims):
    return jb.Layout(tag).describe(dims)


OPERATIONS = {
    "tag": lambda c: describe(c["tag"], c["dims"]),
    "strides": lambda c: jb.MemoryDesc(c["dims"], c["strides"]),
    "submemory": lambda c: describe(c["tag"], c["dims"]).submemory(c["sub_dims"], c["offsets"]),
    "permute_axes": lambda c: describe(c["tag"], c["dims"]).permute_axes(c["perm"]),
    "reshape": lambda c: describe(c["tag"], c["dims"]).reshape(c["new_dims"]),
}
REFUSALS = {
    ("strides", "invalid_arguments"): "overlap or interleave|must not be negative",
    ("submemory", "invalid_arguments"): "out of bounds",
    ("submemory", "unimplemented"): "cuts a block",
    ("reshape", "invalid_arguments"): "would move data|must hold",
}


@pytest.mark.parametrize("op", sorted({case["op"] for case in CASES}))
def test_onednn_operations(op):
    for case in (case for case in CASES if case["op"] == op):
        if case["status"] != "success":
            with pytest.raises(ValueError, match=REFUSALS[op, case["status"]]):
                OPERATIONS[op](case)
            continue
        desc, expected = OPERATIONS[op](case), dict(case["result"])
        if op == "reshape":  # oneDNN leaves the stride of an unpadded 1 arbitrary.
            triples = zip(expected["padded_dims"], desc.strides, expected["strides"], strict=True)
            expected["strides"] = [ours if n == 1 else theirs for n, ours, theirs in triples]
        assert {f: np.asarray(getattr(desc, f)).tolist() for f in expected} == expected, case


def test_views_keep_every_element_in_its_place():
    for case in CASES:
        if case["status"] != "success" or case["op"] in ("tag", "strides"):
            continue
        parent, view = describe(case["tag"], case["dims"]), OPERATIONS[case["op"]](case)
        expected = parent.offset(np.indices(parent.dims))
        if case["op"] == "submemory":
            pairs = zip(case["offsets"], view.dims, strict=True)
            expected = expected[tuple(slice(at, at + n) for at, n in pairs)]
        elif case["op"] == "permute_axes":
            expected = expected.transpose(np.argsort(case["perm"]))
        assert_same(view.offset(np.indices(view.dims)), expected.reshape(view.dims))


def test_offsets_in_vnni_weights():
    desc = describe("OIhw4i16o4i", (32, 32, 3, 3))
    assert [desc.offset(i) for i in [(0, 0, 0, 1), (1, 0, 0, 0), (0, 4, 0, 0)]] == [256, 4, 64]
    assert describe("OIhw4i16o4i", (20, 18, 3, 3)).offset((17, 6, 1, 2)) == 5958


def test_offset_takes_traced_coordinates():
    desc = describe("nChw8c", (2, 17, 5, 4))
    assert jax.jit(lambda c: desc.offset((1, c, 0, 3)))(16) == 480 + 2 * 160 + 3 * 8


@given(oracle.problems(1))
def test_index_undoes_offset(problem):
    dims, tag = problem
    desc, (offsets, length) = describe(tag, dims), oracle.offsets(tag, dims)
    assert_same(desc.offset(np.indices(dims)), offsets)
    indices = {int(offset): index for index, offset in np.ndenumerate(offsets)}
    for offset in range(0, length, 1 + length // 300):
        assert desc.index(offset) == indices.get(offset)


def test_index_knows_gaps_and_offsets():
    desc = jb.MemoryDesc((2, 2), (1, 3), offset0=1)
    assert [desc.index(i) for i in range(6)] == [None, (0, 0), (1, 0), None, (0, 1), (1, 1)]


def test_raw_fields_as_c_holds_them():
    desc = jb.MemoryDesc(
        (2, 17, 5, 4),
        np.array([480, 160, 32, 8]),
        inner_nblks=1,
        inner_blks=[8] + [0] * 11,
        inner_idxs=[1] + [0] * 11,
    )
    assert desc == describe("nChw8c", (2, 17, 5, 4))
    assert (desc.to_tag(), desc.to_tag("nchw")) == ("aBcd8b", "nChw8c")


def test_equality_ignores_the_stride_of_a_one():
    assert len({describe("nchw", (2, 1, 3, 4)), describe("nhwc", (2, 1, 3, 4))}) == 1
    assert describe("nchw", (2, 2, 3, 4)) != describe("nhwc", (2, 2, 3, 4))


def test_bytes():
    desc = describe("nChw16c", (1, 3, 5, 5))
    assert (desc.nbytes("float32"), desc.padding_bytes("float32")) == (1600, 1300)
    assert (desc.nbytes("int4"), desc.padding_bytes("int4")) == (200, 163)


def test_span_is_what_a_buffer_needs():
    assert (jb.MemoryDesc((3, 4), (8, 1)).size, jb.MemoryDesc((3, 4), (8, 1)).span) == (24, 20)
    assert (jb.MemoryDesc((5,), (0,)).size, jb.MemoryDesc((5,), (0,)).span) == (0, 1)


DESC = describe("nChw8c", (2, 17, 5, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DESC.offset((0, 17, 0, 0)), "out of bounds for dimension 1"),
        (lambda: DESC.offset((0, 0, 0)), "one entry for each of the 4"),
        (lambda: DESC.offset((0, 1.0, 0, 0)), "holds integers"),
        (lambda: DESC.index(960), "offset < 960"),
        (lambda: DESC.permute_axes((0, 1, 1, 2)), "each of 0 to 3 once"),
        (lambda: DESC.submemory((1, 8, 5, 4), (1, 0, 0, 0)).to_tag(), "from_buffer copies it"),
        (lambda: jb.MemoryDesc((3, 4), (8, 1)).to_tag(), "gaps"),
        (lambda: jb.MemoryDesc((3, 4), (-4, 1)), "strides must not be negative"),
        (lambda: jb.MemoryDesc((3, 4.0), (4, 1)), "dims must be given as integers"),
        (lambda: jb.MemoryDesc((9,), (8,), inner_blks=[8]), "the same number of entries"),
        (lambda: jb.MemoryDesc((9,), (8,), inner_blks=[8, 0], inner_idxs=[0, 0]), "inner_nblks"),
        (lambda: jb.MemoryDesc((9,), (4,), inner_blks=[8], inner_idxs=[0]), "at least 8"),
        (lambda: jb.MemoryDesc((9,), (1,), padded_dims=[8]), "at least dims"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
