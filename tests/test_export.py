"""`jax.export` of whole models."""

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.cli.job import DIGITS, DIGITS_MODEL
from tests.support import assert_same
from tests.targets import ALL_CASES, pretend
from tests.tflite import test_models
from tests.tflite.test_model import BYTES, REALS, assert_gives, network

needs_all_cases = pytest.mark.skipif(not ALL_CASES, reason="JAXBLOCK_ALL_CASES is not set")


def round_trip(function, *args, **options):
    saved = jax.export.export(jax.jit(function), **options)(*args).serialize()
    return jax.export.deserialize(saved)


@needs_all_cases
def test_a_convolutional_network_comes_back_equal():
    model, x = jb.tflite.load(DIGITS_MODEL), np.load(DIGITS)["input"][:3]
    with jb.use_backend("xla"):
        assert_same(round_trip(model, x).call(x), model(x))


def test_one_export_serves_every_platform():
    model = jb.tflite.load(network().build())
    with jb.use_backend("xla"):
        exported = round_trip(model, REALS, BYTES, platforms=["cpu", "cuda", "tpu"])
    assert_gives(exported.call(REALS, BYTES))


def test_a_symbolic_batch_is_refused_by_name():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8, 8, 1"), np.int8)
    with pytest.raises(ValueError, match=r"symbolic batch n.*once for each batch size"):
        jax.export.export(jax.jit(jb.tflite.load(DIGITS_MODEL)))(x)


def test_an_export_for_a_tpu_holds_its_kernel():
    model = jb.tflite.load(network().build())
    with pretend("TPU v6 lite", "tpu"):
        exported = round_trip(model, REALS, BYTES, platforms=["tpu"])
    assert "tpu_custom_call" in exported.mlir_module()


@needs_all_cases
@test_models.pytestmark[0]
@pytest.mark.parametrize("name", test_models.MLPERF_TINY)
def test_real_models_give_the_runtimes_outputs(name):
    model, expected = test_models.load(name, "reference")
    with jb.use_backend("xla"):
        exported = round_trip(model, expected["input"])
    assert_same(exported.call(expected["input"]), expected["output_ref"])
