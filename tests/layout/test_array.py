import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from tests import peers
from tests.layout import oracle
from tests.layout.oracle import counting
from tests.support import assert_same

X = counting((2, 11, 3, 2), np.float32)
STACK = np.stack([X, -X, 2 * X])


def pack(x):
    return jb.pack(x, "nChw8c", source="nchw")


def test_attributes_and_printing():
    b = pack(X)
    assert (b.shape, b.ndim, b.dtype, b.batch_shape) == (X.shape, 4, np.float32, ())
    assert repr(b) == (
        "BlockedArray(float32[n=2, c=11, h=3, w=2], 'nChw8c', data.shape=(2, 2, 3, 2, 8))"
    )
    assert "float32[3, n=2, c=11" in repr(jax.eval_shape(jax.vmap(pack), STACK))
    assert repr(jax.tree.map(lambda _: "leaf", b)) == "BlockedArray('nChw8c', data='leaf')"


@pytest.mark.parametrize(
    "survive", [jax.jit(lambda b: b), lambda b: pickle.loads(pickle.dumps(b)), copy.deepcopy]
)
def test_survives(survive):
    b = survive(pack(X))
    assert b.layout == jb.Layout("nChw8c")
    assert_same(np.asarray(b), X)


def test_numpy_conversion_honours_its_arguments():
    assert_same(np.asarray(pack(X), np.int16), X.astype(np.int16))
    assert np.array(pack(X)).flags.writeable
    with pytest.raises(ValueError, match="copies"):
        np.asarray(pack(X), copy=False)


def test_vmap_adds_an_axis_outside_the_layout():
    batch = jax.vmap(pack)(STACK)
    assert (batch.shape, batch.batch_shape, batch.dims) == (STACK.shape, (3,), X.shape)
    assert_same(jax.vmap(jb.unpack)(batch), STACK)
    assert_same(jb.unpack(jb.reorder(batch, "nChw4c"), "nhwc"), np.moveaxis(STACK, 2, -1))
    assert_same(jb.reshape(batch, (22, 6)), STACK.reshape(3, 22, 6))
    assert_same(jb.reshape(batch, (2, 11, 6)), STACK.reshape(3, 2, 11, 6))


def test_scan_carries_and_stacks():
    def step(total, b):
        return jax.tree.map(jnp.add, total, b), jb.reorder(b, "nhwc")

    total, stacked = jax.lax.scan(step, pack(X), jax.vmap(pack)(STACK))
    assert_same(total, 3 * X)
    assert_same(stacked, STACK)


def test_a_gradient_is_blocked_with_zero_padding():
    gradient = jax.jit(jax.grad(lambda b: (jb.unpack(b) ** 2).sum()))(pack(X))
    assert_same(np.asarray(gradient.data).ravel(), oracle.buffer(2 * X, "aBcd8b"))


def test_mapping_away_an_axis_of_the_layout_raises():
    with pytest.raises(ValueError, match="own axes was mapped away"):
        jax.vmap(jb.unpack)(pack(X))
    with pytest.raises(ValueError, match="a blocked one was cut"):
        jb.unpack(jax.tree.map(lambda data: data[:, :1], pack(X)))


def test_export_with_a_symbolic_batch():
    def convert(x):
        return jb.reorder(pack(x), "nChw4c")

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 11, h, 2"), X.dtype)
    saved = jax.export.export(jax.jit(convert))(spec).serialize()
    b = jax.export.deserialize(saved).call(X)
    assert b.layout.tag == "nChw4c"
    assert_same(b, X)


def test_sharding_over_two_devices():
    script = """
import jax, numpy as np, jaxblock as jb
x = np.arange(4 * 32 * 32 * 48, dtype=np.float32).reshape(4, 32, 32, 48)
expected = x.reshape(4, 32, 32, 3, 16).transpose(0, 3, 1, 2, 4)
pack = lambda x: jb.pack(x, "nChw16c", source="nhwc")
for kind in jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto:
    mesh = jax.make_mesh((2,), ("n",), axis_types=(kind,))
    rows = jax.NamedSharding(mesh, jax.P("n"))
    compiled = jax.jit(pack, in_shardings=rows).lower(x).compile()
    assert "all-gather" not in compiled.as_text()
    b = compiled(jax.device_put(x, rows))
    assert np.array_equal(b.data, expected)

def local(b):
    assert b.shape == (2, 48, 32, 32)
    return jb.reorder(b, "nChw8c")

b = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec))(b)
assert np.array_equal(jb.unpack(b, "nhwc"), x)
"""
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    root = Path(jb.__file__).parent.parent
    subprocess.run([sys.executable, "-c", script], check=True, env=env, cwd=root)


def test_a_foreign_buffer_is_wrapped_and_its_padding_cleared():
    clean = oracle.buffer(X, "aBcd8b")
    foreign = np.where(clean == 0, np.float32("nan"), clean)
    b = jb.BlockedArray.from_buffer(foreign, jb.Layout("nChw8c").describe(X.shape), "nChw8c")
    assert_same(b, X)
    assert_same(b.to_buffer(), clean)
    assert_same(b.to_buffer(jb.Layout("nhwc").describe(X.shape)), oracle.buffer(X, "acdb"))


def scattered_descriptors():
    """A sample of oneDNN's strided descriptors and submemories, with their elements' offsets."""
    for case in peers.load("onednn_desc_ops")[::4]:
        if case["status"] == "success" and case["op"] == "strides":
            offsets = np.tensordot(case["strides"], np.indices(case["dims"]), 1)
            yield jb.MemoryDesc(case["dims"], case["strides"]), offsets
        elif case["status"] == "success" and case["op"] == "submemory":
            layout, pairs = (
                jb.Layout(case["tag"]),
                zip(case["offsets"], case["sub_dims"], strict=True),
            )
            offsets, _ = oracle.offsets(layout.abstract.tag, case["dims"])
            piece = layout.describe(case["dims"]).submemory(case["sub_dims"], case["offsets"])
            yield piece, offsets[tuple(slice(at, at + n) for at, n in pairs)]


def test_reading_and_writing_with_gaps_offsets_and_broadcasts():
    descs, offsets = zip(*scattered_descriptors(), strict=True)
    assert len(descs) > 30

    def read_then_write(i, flat):
        b = jb.BlockedArray.from_buffer(flat, descs[i])
        return jb.unpack(b), None if 0 in descs[i].strides else b.to_buffer(descs[i])

    inputs = [counting((desc.span,)) for desc in descs]
    results = oracle.in_one_program(read_then_write, inputs)
    for where, (plain, written) in zip(offsets, results, strict=True):
        assert_same(plain, (where + 1).astype(np.int32))
        if written is not None:
            expected = np.zeros(len(written), np.int32)
            expected[where] = where + 1
            assert_same(written, expected)


@pytest.mark.parametrize("channels", [slice(0, 8), slice(8, 11), slice(0, 3)])
def test_writing_a_piece_leaves_the_rest(channels):
    whole, piece, expected = pack(X), -X[1:, channels], X.copy()
    expected[1:, channels] = piece
    desc = whole.desc.submemory(piece.shape, (1, channels.start, 0, 0))
    written = pack(piece).to_buffer(desc, into=whole.to_buffer())
    assert_same(written, oracle.buffer(expected, "aBcd8b"))


DESC = jb.Layout("nChw8c").describe(X.shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.BlockedArray(X, "nChw8c", X.shape), "use pack for a plain array"),
        (lambda: jb.BlockedArray.from_buffer(X.ravel(), DESC), "at least 192 elements"),
        (lambda: jb.BlockedArray.from_buffer(bytes(768), DESC), "np.frombuffer"),
        (lambda: jb.BlockedArray.from_buffer(X.ravel(), "nchw"), "describe"),
        (lambda: pack(X[:1]).to_buffer(DESC), "must have the dims"),
        (lambda: pack(X).to_buffer(jb.MemoryDesc(X.shape, (0, 6, 2, 1))), "does not broadcast"),
        (lambda: pack(X).to_buffer(into=np.zeros(192, np.int8)), "dtype float32"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
