import hashlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given

import jaxblock as jb
from tests import peers
from tests.layout import oracle
from tests.layout.oracle import counting
from tests.support import assert_same


def pack(x, tag):
    return jb.pack(x, tag, source=jb.Layout(tag).letters)


def operations(function, *args, platform="cpu"):
    text = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return set(re.findall(r"stablehlo\.(\w+)", text))


def test_onednn_buffers():
    cases = peers.load("onednn_reorder")
    inputs = [counting(case["dims"]) for case in cases]
    packed = oracle.in_one_program(lambda i, x: pack(x, cases[i]["tag"]), inputs)
    for case, b in zip(cases, packed, strict=True):
        flat = np.asarray(b.data).ravel()
        assert hashlib.sha256(flat.astype("<i4").tobytes()).hexdigest() == case["sha256"], b
        assert list(b.desc.strides) == case["strides"]
        if "buffer" in case:
            assert_same(flat, case["buffer"])


def test_seven_channels_leave_a_zero_tail():
    b = pack(counting((1, 7, 1, 5)), "nChw8c")
    assert b.data.size == b.desc.size == 40
    assert_same(np.asarray(b.data).reshape(5, 8) == 0, np.tile(np.arange(8) == 7, (5, 1)))


def test_blocked_to_blocked_equals_the_route_through_plain_in_one_transpose():
    b = pack(counting((2, 17, 3, 2)), "nChw8c")
    assert_same(jb.reorder(b, "nChw16c").data, jb.reorder(jb.reorder(b, "nchw"), "nChw16c").data)
    text = jax.jit(lambda b: jb.reorder(b, "nChw16c")).lower(b).as_text()
    assert text.count("stablehlo.transpose") == 1


@given(oracle.problems(1, least=0))
def test_unpack_undoes_pack_and_offset_agrees_with_it(problem):
    dims, tag = problem
    x = counting(dims)
    b = jb.pack(x, tag)
    flat = np.asarray(b.data).ravel()
    assert_same(flat, oracle.buffer(x, tag))
    assert_same(flat[b.desc.offset(np.indices(dims))], x)
    assert_same(jb.unpack(b), x)


@given(oracle.problems(3))
@example(((25, 5), "Ab12a", "bA16a", "AB3a2b8a"))
def test_reorders_compose_and_clear_the_padding(problem):
    dims, first, second, third = problem
    x = counting(dims)
    dirty = oracle.buffer(x, first).reshape(jb.Layout(first).physical_shape(dims))
    b = jb.BlockedArray(np.where(dirty == 0, -1, dirty), first, dims)

    @jax.jit
    def routes(b):
        return jb.reorder(b, third), jb.reorder(jb.reorder(b, second), third)

    for result in routes(b):
        assert_same(np.asarray(result.data).ravel(), oracle.buffer(x, third))


def test_source_and_target():
    x = counting((2, 3, 4, 5))
    b = jb.pack(x.transpose(0, 2, 3, 1), "nChw8c", source="NHWC")
    assert_same(np.asarray(b.data).ravel(), oracle.buffer(x, "aBcd8b"))
    assert_same(jb.unpack(b, "chwn"), x.transpose(1, 2, 3, 0))
    assert_same(jb.unpack(jb.pack(x, "aBcd8b"), "nhwc"), x.transpose(0, 2, 3, 1))
    assert jb.pack(x, "ldOI16o4i").shape == x.shape


def test_every_dtype_keeps_its_bits():
    scalar_types = [t for t in vars(jnp).values() if isinstance(t, type(jnp.int8))]
    # JAX has names for these, but cannot run any program on them.
    unusable = ["int1", "uint1", "complex32", "bcomplex32", "float8_e5m3fnu"]
    if jax.__version_info__ < (0, 11):
        unusable += ["float6_e2m3fn", "float6_e3m2fn"]
    dtypes = sorted({np.dtype(t) for t in scalar_types if t.dtype.name not in unusable}, key=str)
    assert len(dtypes) >= 26
    inputs = [(counting((3, 5)) % 3).astype(dtype) for dtype in dtypes]

    def there_and_on(_, x):
        b = jax.lax.optimization_barrier(jb.reorder(jb.pack(x, "aB4b"), "BA2a8b"))
        return b.data, jb.unpack(b)

    with jax.enable_x64(True):
        results = oracle.in_one_program(there_and_on, inputs)
    for x, (data, plain) in zip(inputs, results, strict=True):
        assert data.dtype == plain.dtype == x.dtype
        assert np.asarray(data).tobytes() == oracle.buffer(x, "BA2a8b").tobytes(), x.dtype
        assert np.asarray(plain).tobytes() == x.tobytes(), x.dtype


def test_random_keys_and_special_floats():
    keys = jax.random.split(jax.random.key(0), 5)
    assert_same(jax.random.key_data(jb.unpack(jb.pack(keys, "A4a"))), jax.random.key_data(keys))
    x = np.array([np.nan, -0.0, np.inf], np.float32)
    data = jb.reorder(jb.pack(x, "A2a"), "A8a").data
    assert np.asarray(data).tobytes() == x.tobytes() + bytes(20)


def test_gradients_skip_the_padding():
    x, weights = counting((3, 5), np.float32), counting((2, 1, 2, 8), np.float32)
    gradient = jax.grad(lambda x: jnp.vdot(jb.reorder(jb.pack(x, "aB4b"), "AB2a8b").data, weights))
    assert_same(jax.jit(gradient)(x), weights.ravel()[oracle.offsets("AB2a8b", x.shape)[0]])


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("dims", [(2, 17, 3, 3), (256, 256, 3, 3)])
def test_no_gather_scatter_or_loop(platform, dims):
    def convert(x):
        blocked = jb.pack(x, "aBcd8b", source="acdb")
        others = [jb.reorder(blocked, tag) for tag in ("aBcd16b", "aBcd12b", "abcd")]
        return blocked, others, jb.reorder(others[-1], "ABcd4b16a4b")

    x = jax.ShapeDtypeStruct((dims[0], *dims[2:], dims[1]), np.int8)
    found = operations(convert, x, platform=platform)
    assert "transpose" in found
    assert not [op for op in found if re.search("gather|scatter|while|custom_call", op)]


@pytest.mark.parametrize("tag", ["nChw16c", "ABcd4b16a4b"])
@pytest.mark.parametrize("shape", [(2, 3, 5, 17), (32, 7, 7, 64)])
def test_a_round_trip_compiles_to_no_transpose(tag, shape):
    def round_trip(x):
        return jb.unpack(jb.pack(x, tag, source="nhwc"), "nhwc")

    x = counting(shape, np.float32)
    compiled = jax.jit(round_trip).lower(x).compile()
    assert not re.search(r" (transpose|pad)\(", compiled.as_text())
    assert_same(compiled(x), x)


def test_a_round_trip_sees_changes_to_the_data():
    @jax.jit
    def doubled(x):
        return jb.unpack(jax.tree.map(lambda data: 2 * data, jb.pack(x, "aB4b")))

    assert_same(doubled(counting((2, 5))), 2 * counting((2, 5)))


def test_arm_reshape_layer():
    cases = [case for case in peers.load("acl_rearrange") if case["op"] == "reshape"]
    assert len(cases) == 6
    for case in cases:
        shape = case["acl_out_shape"][::-1]
        tag = "aB4b" if len(shape) == 2 else "aBc4b" if len(shape) == 3 else "aBcd4b"
        b = jb.pack(case["x"], "aBcd8b")
        kept, chosen = jax.jit(lambda b, s=shape, t=tag: (jb.reshape(b, s), jb.reshape(b, s, t)))(b)
        assert_same(kept, case["y"])
        assert_same(np.asarray(chosen.data).ravel(), oracle.buffer(case["y"], tag))


def test_reshape_moves_no_data_where_onednn_moves_none():
    cases = [
        case
        for case in peers.load("onednn_desc_ops")
        if case["op"] == "reshape" and case["status"] == "success"
    ]
    inputs = [
        jax.eval_shape(lambda c=case: pack(jnp.zeros(c["dims"]), c["tag"])) for case in cases[::3]
    ]

    def reshape_all(arrays):
        return [jb.reshape(b, case["new_dims"]) for b, case in zip(arrays, cases[::3], strict=True)]

    assert operations(reshape_all, inputs) == {"reshape"}


@pytest.mark.parametrize(
    ("dims", "shape", "layout", "result", "free"),
    [
        ((2, 9, 3, 4), (2, 9, -1), None, "aBc8b", True),
        ((2, 9, 3, 4), (2, 9, 12), "nCw8c", "nCw8c", True),
        ((2, 9, 3, 4), (2, 9, 6, 2), None, "nChw8c", True),
        ((2, 9, 3, 4), (2, 9, 12), "nwc", "nwc", False),
        ((2, 9, 3, 4), (3, 6, 3, 4), None, "nChw8c", False),
        ((2, 9, 3, 4), -1, None, "a", False),
        ((2, 1, 3, 4), (2, 12), None, "ab", False),
        ((2, 0, 3, 4), (0, 5), None, "ab", True),
    ],
)
def test_reshape_chooses_a_layout(dims, shape, layout, result, free):
    x = counting(dims)
    b = pack(x, "nChw8c")
    reshaped = jb.reshape(b, shape, layout)
    assert reshaped.layout.tag == result
    expected = oracle.buffer(x.reshape(shape), reshaped.layout.abstract.tag)
    assert_same(np.asarray(reshaped.data).ravel(), expected)
    assert ("transpose" not in operations(lambda b: jb.reshape(b, shape, layout), b)) == free


X = counting((1, 3, 2, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.pack(X, "nChw8c"), "source='nchw' .oneDNN's habit. or source='nhwc'"),
        (lambda: jb.pack(X, "OIhw8i8o"), "source='oihw' .oneDNN's habit. or source='hwio'"),
        (lambda: jb.pack(X[0], "nChw8c", source="nchw"), "use a tag of rank 3"),
        (lambda: jb.pack(X[None], "nChw8c", source="nchw"), "jax.vmap over leading axes"),
        (lambda: jb.pack(X, "OIhw8i8o", source="nhwc"), "give the letters 'oihw'"),
        (lambda: jb.pack(X, "nchw", source="nChw8c"), "use reorder"),
        (lambda: jb.pack(pack(X, "nhwc"), "nChw8c"), "use reorder"),
        (lambda: jb.unpack(pack(X, "nhwc"), "nwc"), "give the letters 'nchw'"),
        (lambda: jb.reorder(X, "nChw8c"), "make one with pack"),
        (lambda: jb.reorder(pack(X, "nhwc"), "nCw8c"), "use a tag of rank 4"),
        (lambda: jb.reshape(pack(X, "nhwc"), (5, -1)), "must hold 12 elements"),
        (lambda: jb.reshape(pack(X, "nhwc"), (-1, -1, 12)), "at most one may be -1"),
        (lambda: jb.reshape(pack(X, "nhwc"), (3, 4), "nhwc"), "use a tag of rank 2"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
