"""The ops under JAX's transformations, with packed weights."""

import pickle

import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import assert_same, random_integers
from tests.targets import BACKENDS, HAS_GPU_KERNELS, lower_for_gpu, run

RNG = np.random.default_rng(0)
X, W = random_integers(RNG, (3, 2, 6, 5, 16)), random_integers(RNG, (3, 3, 3, 16, 16))
ZERO_POINTS, SHIFTS = np.int32([-128, 0, 9]), np.int32([10, 11, 1])


def layer(x, w, zero_point, shift):
    stage = jb.FixedPoint(2**20 << (shift - 1), shift, zero_point)
    return jb.qconv(x, w, padding="SAME", x_zero_point=zero_point, output=stage)


def oracle(x, w, zero_point, shift):
    acc = reference.conv(x, w, padding="SAME", x_zero_point=zero_point)
    return reference.fixed_point(acc, 2**20 << (shift - 1), shift, zero_point)


@pytest.mark.parametrize("backend", BACKENDS)
def test_vmap_over_images(backend):
    mapped = jax.vmap(lambda x, w: layer(x, w, -128, 10), (0, None))
    expected = np.stack([oracle(x, W[0], -128, 10) for x in X])
    assert_same(run(backend, mapped, X, jb.prepack(W[0], backend=backend)), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_vmap_over_weights_zero_points_and_shifts(backend):
    packed = jax.vmap(lambda w: jb.prepack(w, backend=backend))(W)
    mapped = jax.vmap(layer, (None, 0, 0, 0))
    expected = np.stack([oracle(X[0], *each) for each in zip(W, ZERO_POINTS, SHIFTS, strict=True)])
    assert_same(run(backend, mapped, X[0], packed, ZERO_POINTS, SHIFTS), expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_scan_over_layers(backend):
    def network(x, layers):
        return jax.lax.scan(lambda x, each: (layer(x, *each), None), x, layers)[0]

    expected = X[0]
    for each in zip(W, ZERO_POINTS, SHIFTS, strict=True):
        expected = oracle(expected, *each)
    packed = jax.vmap(lambda w: jb.prepack(w, backend=backend))(W)
    assert_same(run(backend, network, X[0], (packed, ZERO_POINTS, SHIFTS)), expected)


def test_shard_map_over_images():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
    sharded = jax.shard_map(
        lambda x, w: layer(x, w, 9, 10),
        mesh=mesh,
        in_specs=(jax.P("batch"), jax.P()),
        out_specs=jax.P("batch"),
    )
    assert_same(jax.jit(sharded)(X[0], jb.prepack(W[0])), oracle(X[0], W[0], 9, 10))


@pytest.mark.parametrize("backend", ["xla", "native", "mosaic_gpu", "mosaic_tpu"])
@pytest.mark.parametrize("shape", [(20, 3), (2, 5, 3), (1, 1, 17, 2), (2, 1, 2, 3, 4)])
def test_packing_loses_nothing(backend, shape):
    w = random_integers(np.random.default_rng(1), shape, np.uint8)
    packed = pickle.loads(pickle.dumps(jb.prepack(w, backend=backend)))
    assert (packed.shape, packed.dtype) == (w.shape, w.dtype)
    assert_same(packed.unpack(), w)
    assert_same(jb.prepack(packed, backend="xla").unpack(), w)


def test_a_packed_stack_is_a_batch_of_matrices():
    a, b = X[:, 0, 0], W[:, 0, 0]
    assert_same(jb.qmatmul(a, jax.vmap(jb.prepack)(b)), reference.matmul(a, b))
    assert_same(jb.qmatmul(a, jb.prepack(b)), reference.matmul(a, b))


def test_export_takes_packed_weights():
    args = X[0], jb.prepack(W[0]), ZERO_POINTS[0], SHIFTS[0]
    with jb.use_backend("xla"):
        saved = jax.export.export(jax.jit(layer))(*args).serialize()
    assert_same(jax.export.deserialize(saved).call(*args), oracle(X[0], W[0], -128, 10))


def test_eager_calls_with_new_values_do_not_compile_again(caplog):
    layer(X[0], W[0], 5, 10)
    with jax.log_compiles():
        layer(X[1], W[1], 6, 11)
        assert not caplog.records
        layer(X[1, :1], W[1], 6, 11)
        assert caplog.records


def test_x64_changes_nothing():
    with jax.enable_x64():
        assert_same(jax.jit(layer)(X[0], W[0], 5, 10), oracle(X[0], W[0], 5, 10))
        assert ("mosaic_gpu" in lower_for_gpu(layer, X[0], W[0], 5, 10)) == HAS_GPU_KERNELS


def test_prepack_names_what_is_wrong():
    with pytest.raises(ValueError, match=r"w must be \(K, N\) or"):
        jb.prepack(np.ones(3, np.int8))
    with pytest.raises(ValueError, match="groups=3 does not divide the 16 output channels"):
        jb.prepack(W[0], groups=3)
