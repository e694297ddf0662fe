import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxblock as jb
from pallas_kernels.geometry import Axis
from pallas_kernels.gpu import tiles as tiling
from tests import reference
from tests.support import assert_same, random_integers, random_stage, stage_and_oracle
from tests.targets import ON_HOPPER, lower_for_gpu, needs_gpu_kernels, needs_hopper, run

pytestmark = needs_gpu_kernels


def force_tiles(monkeypatch, rows, n, k, together):
    """Three stages on three blocks, so that the ring wraps and every block has several turns."""

    def choose(batch, geometry, channels, features, itemsize, cores):
        box = tiling.best_box((batch, *(axis.out for axis in geometry)), rows)
        return tiling.Tiles(box, n, k, 3, together, 3)

    monkeypatch.setattr(tiling, "choose_tiles", choose)


TILES = [(64, 32, 128, True), (128, 128, 32, False), (64, 256, 64, True), (256, 64, 64, False)]


@pytest.mark.parametrize("tiles", TILES if ON_HOPPER else TILES[:2], ids=str)
def test_tiles_change_no_value(tiles, monkeypatch):
    force_tiles(monkeypatch, *tiles)
    rng = np.random.default_rng(0)
    x, w = (
        random_integers(rng, (15 if ON_HOPPER else 5, 15, 13, 48)),
        random_integers(rng, (2, 2, 48, 136)),
    )
    options = {"strides": 2, "padding": 1, "x_zero_point": -128, "w_zero_point": 3}
    acc = reference.conv(x, w, **options)
    stage, oracle = random_stage(rng, "double", acc.shape, 192)
    layer = functools.partial(jb.qconv, output=stage, **options)
    assert_same(run("mosaic_gpu", layer, x, w), oracle(acc))


@pytest.mark.skipif(ON_HOPPER, reason="the card does not interpret")
@pytest.mark.parametrize("together", [False, True])
def test_the_pipeline_has_no_race(together, monkeypatch, capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    force_tiles(monkeypatch, 64, 64, 32, together)
    checking = plgpu.InterpretGPUParams(detect_races=True)
    asked = []
    monkeypatch.setattr(plgpu, "InterpretGPUParams", lambda: asked.append(1) or checking)
    rng = np.random.default_rng(1)
    a, b = random_integers(rng, (64 * 9, 64)), random_integers(rng, (64, 64))
    assert_same(jb.qmatmul(a, b, backend="mosaic_gpu", interpret=True), reference.matmul(a, b))
    assert asked
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("rounding", "dtype"), [("double", np.int16), ("double_up", np.int8), ("single", np.uint8)]
)
def test_the_fast_rounding_equals_the_formula_at_ties_and_extremes(rounding, dtype):
    rng = np.random.default_rng(2)
    shift = np.repeat(np.arange(2, 32), 16)
    multiplier = np.where(np.arange(480) % 2, 2**30, rng.integers(0, 2**31, 480))
    multiplier[::16] = 2**31 - 1
    # Rows step through 64 neighbouring sums, around a tie of each column or an end of int32.
    ties = (rng.integers(-99, 99, 480) + 0.5) * 2.0 ** (31 + shift) / multiplier
    bias = np.clip(ties, -(2**31) + 32, 2**31 - 32).astype(np.int32)
    a, b = np.arange(-32, 32, dtype=np.int8)[:, None], np.ones((1, 480), np.int8)
    stage, oracle = stage_and_oracle(
        "FixedPoint", multiplier, shift, 100, dtype=dtype, rounding=rounding
    )
    layer = functools.partial(jb.qmatmul, bias=bias, output=stage)
    assert jb.explain(layer, a, b, interpret=True)[0].config.fast_rounding
    assert_same(run("mosaic_gpu", layer, a, b), oracle(reference.matmul(a, b, bias=bias)))


def test_the_kernel_refuses_uint8():
    from pallas_kernels.gpu.gemm import implicit_gemm

    x = np.ones((64, 32), np.uint8)
    with pytest.raises(TypeError, match="reads all bytes as int8"):
        implicit_gemm(x, x[:, None], None, (), None, None)


def test_a_convolution_stores_no_patches_and_no_padded_image():
    x = jax.ShapeDtypeStruct((8, 28, 28, 64), np.int8)
    w = jb.prepack(np.ones((3, 3, 64, 64), np.int8), backend="mosaic_gpu")
    layer = functools.partial(jb.qconv, strides=2, padding=1, x_zero_point=-128)
    images = {
        word
        for word in lower_for_gpu(layer, x, w).replace(">", "<").split("<")
        if word.startswith("8x")
    }
    assert images == {"8x28x28x64xi8", "8x14x2x14x128xi8", "8x14x14x64xi32"}


def test_the_largest_tiles_fit_shared_memory(monkeypatch):
    def used(tiles):
        return tiles.stages * tiles.stage_bytes + 2 * 2 * tiles.rows * 128

    largest = max(tiling.candidates((512,), 4, 132), key=used)
    monkeypatch.setattr(tiling, "choose_tiles", lambda *_: largest)
    a = jax.ShapeDtypeStruct((512, 512), np.int8)
    assert "mosaic_gpu" in lower_for_gpu(jb.qmatmul, a, a)


def test_tiles_waste_little_on_real_layers():
    for batch, side in [(256, 56), (256, 7), (32, 14), (1, 56)]:
        tiles = tiling.choose_tiles(
            batch, (Axis(side, 3, before=1, after=1),) * 2, 128, 128, 1, 132
        )
        covered = np.prod(tiling.box_counts((batch, side, side), tiles.box)) * tiles.rows
        assert covered <= 1.15 * batch * side**2, dataclasses.asdict(tiles)


@needs_hopper
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "strides"),
    [
        ((33, 28, 28, 128), (3, 3, 128, 128), 1),
        ((32, 56, 56, 64), (3, 3, 64, 128), 2),
        ((8, 224, 224, 3), (7, 7, 3, 64), 2),
        ((1, 2001, 1, 1040), (1, 1, 1040, 4500), 1),
    ],
)
def test_large_layers_equal_xla_every_time(x_shape, w_shape, strides):
    rng = np.random.default_rng(3)
    x, w = jax.device_put((random_integers(rng, x_shape), random_integers(rng, w_shape)))
    stage = jb.FixedPoint(rng.integers(2**30, 2**31, w_shape[-1]), 12)
    options = {"strides": strides, "padding": "SAME", "x_zero_point": -128, "output": stage}
    expected = jb.qconv(x, w, backend="xla", **options)
    for _ in range(20):
        assert (jb.qconv(x, w, backend="mosaic_gpu", **options) == expected).all()
