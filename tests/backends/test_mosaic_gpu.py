import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxblock as jb
from jaxblock.backends.gpu import device, hopper
from jaxblock.ops.tables import map_bytes
from pallas_kernels.geometry import Axis
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.hopper import tiles as tiling
from tests import reference
from tests.support import (
    assert_same,
    random_integers,
    random_residual,
    random_stage,
    stage_and_oracle,
)
from tests.targets import (
    ALL_CASES,
    ON_HOPPER,
    lower_for_gpu,
    needs_gpu_kernels,
    needs_hopper,
    run,
    sample,
    without_races,
)

pytestmark = needs_gpu_kernels

PLAIN, H100 = forms.Form(), tiling.Card(132)


def here(cases, interpreted):
    """All cases on the card, and a sample for the slow interpreter."""
    return cases if ON_HOPPER else sample(cases, interpreted)


def force(monkeypatch, rows, n, k, consumers, team, resident, form=PLAIN, **more):
    """Three stages on few blocks, so that the ring wraps and every block has several turns."""

    def choose(layer, *_):
        gemm = forms.problem(layer, form)
        blocks = -(-gemm.features // n) if resident else 3
        box = tiling.best_box(gemm.pixels, rows)
        tiles = tiling.Tiles(box, n, k, 3, consumers, team, resident, blocks, **more)
        return forms.Choice(form, tiles)

    monkeypatch.setattr(forms, "choose", choose)
    monkeypatch.setattr(hopper, "interpreted", lambda tiles: tiles)


TILES = [
    (64, 32, 128, 2, 2, False),
    (64, 256, 64, 2, 2, True),
    (256, 64, 64, 2, 1, False),
    (128, 128, 32, 2, 1, False),
    (128, 64, 64, 2, 2, True),
    (64, 128, 64, 2, 1, True),
    (64, 128, 64, 3, 1, False),
    (128, 64, 32, 3, 3, True),
    (64, 192, 128, 3, 3, False),
]


@pytest.mark.parametrize("tiles", here(TILES, 2), ids=str)
def test_tiles_change_no_value(tiles, monkeypatch):
    force(monkeypatch, *tiles)
    rng = np.random.default_rng(0)
    x = random_integers(rng, (35, 15, 13, 48) if ON_HOPPER else (5, 9, 13, 48))
    w = random_integers(rng, (2, 2 if ON_HOPPER else 1, 48, 136 if tiles[1] > 32 else 40))
    options = {"strides": 2, "padding": 1, "x_zero_point": -128, "w_zero_point": 3}
    stage, oracle = stage_and_oracle("FixedPoint", rng.integers(2**30, 2**31, w.shape[-1]), 10, 5)
    expected, residual = oracle(reference.conv(x, w, **options)), None
    if tiles[1] <= 128:
        residual, expected = random_residual(rng, expected, "single")
    layer = functools.partial(jb.qconv, output=stage, residual=residual, **options)
    assert_same(run("mosaic_gpu", layer, x, w), expected)


@pytest.mark.skipif(ON_HOPPER, reason="the card does not interpret")
def test_an_idle_consumer_loads_operands_that_exist(monkeypatch):
    from pallas_kernels.gpu.hopper import operands

    columns, load = [], operands.load

    def watched(ref, box, column, *rest):
        jax.debug.callback(lambda at: columns.append(int(at)), column)
        return load(ref, box, column, *rest)

    force(monkeypatch, 64, 32, 64, 2, 1, True, backwards=True)
    monkeypatch.setattr(operands, "load", watched)
    a, b = random_integers(np.random.default_rng(8), (2, 64, 64))
    stage, oracle = stage_and_oracle("FixedPoint", 2**30 + np.arange(64), 9)
    y = jb.qmatmul(a, b, output=stage, backend="mosaic_gpu", interpret=True)
    assert_same(y, oracle(reference.matmul(a, b)))
    assert set(columns) == {0, 32}


SPLIT = [
    ((1, 7, 7, 96), (3, 3, 96, 40), {"splits": 3, "k": 64, "m": 64, "n": 32}, True),
    ((2, 5, 9, 256), (1, 1, 256, 72), {"splits": 8, "k": 32, "m": 64, "n": 64}, False),
    ((1, 14, 14, 128), (3, 3, 128, 256), {"splits": 2, "k": 64, "m": 128, "n": 64}, True),
    ((1, 7, 7, 512), (3, 3, 512, 512), {"splits": 6, "k": 128, "m": 64, "n": 32}, False),
    ((3, 1, 1, 2048), (1, 1, 2048, 1000), {"splits": 4, "k": 128, "m": 64, "n": 128}, False),
]


@pytest.mark.parametrize("case", SPLIT if ON_HOPPER else SPLIT[:2], ids=str)
def test_splitting_the_steps_among_blocks_changes_no_value(case):
    rng, (x_shape, w_shape, tiles, adds) = np.random.default_rng(5), case
    x, w = random_integers(rng, x_shape), random_integers(rng, w_shape)
    options = {"padding": w_shape[0] // 2, "x_zero_point": -128}
    options["bias"] = rng.integers(-9999, 9999, w_shape[-1], np.int32)
    acc = reference.conv(x, w, **options)
    stage, oracle = stage_and_oracle("FixedPoint", rng.integers(2**30, 2**31, w_shape[-1]), 12, 5)
    residual, expected = None, oracle(acc)
    if adds:
        residual, expected = random_residual(rng, expected, "single")
    options |= {"output": stage, "residual": residual, "tiles": tiles, "backend": "mosaic_gpu"}
    assert_same(run("mosaic_gpu", functools.partial(jb.qconv, **options), x, w), expected)


def test_a_split_layer_can_be_mapped():
    rng = np.random.default_rng(6)
    a, b = random_integers(rng, (3, 5, 256)), random_integers(rng, (3, 256, 32))
    layer = functools.partial(jb.qmatmul, backend="mosaic_gpu", tiles={"splits": 2, "k": 128})
    expected = np.stack([reference.matmul(*pair) for pair in zip(a, b, strict=True)])
    assert_same(run("mosaic_gpu", jax.vmap(layer), a, b), expected)


# On 7 blocks, each of these has a last wave of one or two items.
THINNED = [
    ((1, 5, 192, 32), (1, 1, 32, 24), {"m": 64, "n": 32, "k": 32, "team": 2}),
    ((3, 128, 1, 400), (1, 1, 400, 2700), {"m": 128, "n": 128, "team": 2}),
    ((11, 16, 16, 256), (3, 3, 256, 192), {"m": 64, "n": 192, "team": 3}),
]


@pytest.mark.parametrize("case", THINNED if ON_HOPPER or ALL_CASES else THINNED[:1], ids=str)
def test_a_thin_last_wave_changes_no_value(case, monkeypatch):
    monkeypatch.setattr(device, "cores", lambda *_: 7)
    monkeypatch.setattr(hopper, "interpreted", lambda tiles: tiles)
    rng, (x_shape, w_shape, tiles) = np.random.default_rng(7), case
    x, w = random_integers(rng, x_shape), random_integers(rng, w_shape)
    options = {"padding": "SAME", "x_zero_point": -128}
    stage, oracle = stage_and_oracle("FixedPoint", rng.integers(2**30, 2**31, w_shape[-1]), 11, 5)
    tiles = {"thins": 1, "widened": 1, **tiles}
    layer = functools.partial(jb.qconv, output=stage, backend="mosaic_gpu", tiles=tiles, **options)
    assert_same(run("mosaic_gpu", layer, x, w), oracle(reference.conv(x, w, **options)))


@pytest.mark.parametrize(
    ("rows", "tiles"),
    [(64, {"splits": 1}), (64, {"splits": 2}), (2**16 + 2**12, {"thins": 1})],
    ids=str,
)
def test_the_pipeline_lowers_inside_shard_map(rows, tiles):
    a, b = (jax.ShapeDtypeStruct(shape, np.int8) for shape in ((rows, 2048), (2048, 32)))
    layer = functools.partial(jb.qmatmul, backend="mosaic_gpu", tiles=tiles)
    h100 = jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("x",), (AxisType.Auto,), abstract_device=h100)
    mapped = jax.shard_map(layer, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(mapped).trace(a, b).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call @mosaic_gpu" in program


def test_only_a_deep_layer_with_few_tiles_is_split():
    def splits(batch, channels):
        layer = tiling.Gemm(batch, (Axis(7, 3, before=1, after=1),) * 2, channels, 512)
        return forms.choose(layer, 1, True, H100).tiles.splits

    assert splits(1, 512) > 1
    assert splits(256, 512) == splits(1, 32) == 1


FORMS = [
    ((2, 12, 16, 3), (7, 7), {"strides": 2, "padding": 3}),
    ((1, 9, 8, 3), (3, 3), {"strides": 2, "padding": "SAME"}),
    ((2, 7, 5, 1), (4, 2), {"strides": (3, 1), "padding": (2, (1, 3))}),
    ((1, 8, 12, 16), (3, 3), {"dilation": 2, "padding": 2, "strides": (2, 1)}),
    ((3, 17, 6), (3,), {"strides": 4}),
    ((1, 4, 6, 4, 5), (2, 3, 2), {"strides": (1, 2, 1), "padding": (1, 1, (0, 1))}),
    ((2, 3, 8, 24), (1, 1), {}),
]


def layer_of(x_shape, kernel, options):
    w_shape = (*kernel, x_shape[-1], 6)
    shapes = [jax.ShapeDtypeStruct(shape, np.int8) for shape in (x_shape, w_shape)]
    with pytest.MonkeyPatch.context() as patch:
        asked = []
        patch.setattr(forms, "choose", lambda layer, *_: asked.append(layer))
        patch.setattr("jaxblock.ops.conv._qconv", lambda *_: None)
        jb.explain(jb.qconv, *shapes, **options, backend="mosaic_gpu", interpret=True)
    return asked[0], w_shape


@pytest.mark.parametrize("case", FORMS, ids=str)
def test_every_form_is_the_same_convolution(case):
    rng = np.random.default_rng(4)
    layer, w_shape = layer_of(*case)
    x, w = random_integers(rng, case[0]), random_integers(rng, w_shape)
    expected = reference.conv(x, w, **case[2]).ravel()
    every = list(forms.forms(layer, 1, True, H100))
    assert any(form.pixels > 1 for form in every)
    weights = w if layer.geometry else w.reshape(w_shape[-2:])
    reformed = jax.jit(lambda w: [forms.weights(w, layer, form) for form in every])(weights)
    for form, filters in zip(every, reformed, strict=True):
        gemm, image = forms.problem(layer, form), x
        if form.rows:
            axes = forms.patches(layer, form).geometry
            image = image.reshape(len(x), *(axis.size for axis in axes), -1)
            image = np.pad(image, [(0, 0), *((a.before, max(a.after, 0)) for a in axes), (0, 0)])
            image = image[(slice(None), *(slice(axis.padded) for axis in axes))]
            kernel, options = described(axes, padded=False)
            image = reference.patches(image, kernel, **options)
        axes = gemm.geometry or (Axis(1, 1),)
        image = image.reshape(gemm.batch, *(axis.size for axis in axes), gemm.channels)
        kernel, options = described(axes, padded=True)
        filters = np.reshape(filters, (*kernel, gemm.channels, gemm.features))
        assert_same(reference.conv(image, filters, **options).ravel(), expected)


def described(axes, padded):
    options = {"strides": [a.stride for a in axes], "dilation": [a.dilation for a in axes]}
    options["padding"] = [(a.before, a.after) if padded else (0, 0) for a in axes]
    return [axis.taps for axis in axes], options


@pytest.mark.parametrize("case", here(list(enumerate(FORMS * 2)), 4), ids=str)
def test_forms_change_no_value(case, monkeypatch):
    rng = np.random.default_rng(case[0])
    layer, w_shape = layer_of(*case[1])
    x, w = random_integers(rng, case[1][0]), random_integers(rng, w_shape)
    planes = 3 - case[0] % 3
    wide = [form for form in forms.forms(layer, planes, True, H100) if form.pixels > 1]
    force(monkeypatch, 64, 64, 64, 1 + ON_HOPPER, 1, False, wide[rng.integers(len(wide))])
    w[..., 0] = 127  # Less -128, the one value that two planes cannot hold.
    w_zero_point = (planes > 1) * np.array([-125 - planes, 127, 0, 1, -1, 9])
    points = {"x_zero_point": 7, "w_zero_point": w_zero_point}
    acc = reference.conv(x, w, **points, **case[1][2])
    stage, oracle = random_stage(rng, "double", acc.shape, w.size // 6)
    call = functools.partial(jb.qconv, output=stage, **points, **case[1][2])
    assert_same(run("mosaic_gpu", call, x, w), oracle(acc))


@pytest.mark.parametrize(("zero_point", "planes"), [(0, 1), (-127, 2), (-128, 3)])
def test_a_narrow_layer_takes_the_fewest_planes(zero_point, planes):
    a, b = jax.ShapeDtypeStruct((2**16, 8), np.int8), np.ones((8, 8), np.int8)
    (plan,) = jb.explain(jb.qmatmul, a, b, b_zero_point=zero_point, interpret=True)
    assert plan.config.cut.form.planes == planes


@pytest.mark.skipif(ON_HOPPER, reason="the card does not interpret")
@pytest.mark.parametrize("crew", [(2, 2, False), (2, 1, True)], ids=str)
def test_the_pipeline_has_no_race(crew, monkeypatch, capfd):
    force(monkeypatch, 64, 64, 32, *crew)
    rng = np.random.default_rng(1)
    x, w = random_integers(rng, (1, 64 * 9, 64)), random_integers(rng, (1, 64, 64))
    stage, oracle = stage_and_oracle("FixedPoint", 2**30, 9)
    residual, expected = random_residual(rng, oracle(reference.conv(x, w)), "single")
    with without_races(monkeypatch, capfd):
        assert_same(jb.qconv(x, w, output=stage, residual=residual), expected)


@pytest.mark.skipif(ON_HOPPER, reason="the card does not interpret")
def test_three_chunks_do_not_race_through_two_buffers(monkeypatch, capfd):
    monkeypatch.setattr(device, "cores", lambda *_: 1)
    a, b = random_integers(np.random.default_rng(1), (2, 192, 64))
    stage, oracle = stage_and_oracle("FixedPoint", 2**30, 9)
    tiles = {"m": 64, "n": 192, "widened": 1, "splits": 1}
    with without_races(monkeypatch, capfd):
        y = jb.qmatmul(a, b.T, output=stage, backend="mosaic_gpu", interpret=True, tiles=tiles)
        assert_same(y, oracle(reference.matmul(a, b.T)))


@pytest.mark.skipif(ON_HOPPER, reason="the card does not interpret")
def test_that_check_finds_a_missing_fence(monkeypatch, capfd):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    # This crew is no other test's, so neither takes the other's compiled kernel.
    with pytest.raises(Exception, match=r"(?i)race detected"):
        test_the_pipeline_has_no_race((2, 2, True), monkeypatch, capfd)


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize(
    ("rounding", "dtype", "least", "shortcut"),
    [
        ("double", np.int16, None, "double"),
        ("double", np.int8, 100, "double_up"),
        ("double_up", np.int8, None, "double_up"),
        ("single", np.uint8, None, "single"),
    ],
)
def test_the_fast_rounding_equals_the_formula_at_ties_and_extremes(
    rounding, dtype, least, shortcut, folds
):
    rng = np.random.default_rng(2)
    shifts, limit = (1, 24), 2**30 if folds else 2**31 - 1
    if shortcut == "double":
        shifts, limit = ((2, 23), 2**29) if folds else ((2, 31), limit)
    shift = np.clip(np.repeat(np.arange(32), 8), *shifts)
    multiplier = np.where(np.arange(256) % 2, 2**30, rng.integers(0, 2**31, 256))
    multiplier[::8] = 2**31 - 1
    # Rows step through 64 neighbouring sums, around a tie of each column or an end of the range.
    ties = (rng.integers(-99, 25, 256) + 0.5) * 2.0 ** (31 + shift) / multiplier
    bias = np.clip([*ties[:-2], -limit, limit], -limit, limit).astype(np.int32)
    multiplier[0] = shift[0] = 0  # What a scale that vanishes becomes.
    a, b = np.arange(-32, 32, dtype=np.int8)[:, None], np.ones((1, 256), np.int8)
    stage, oracle = stage_and_oracle(
        "FixedPoint", multiplier, shift, 100, min=least, dtype=dtype, rounding=rounding
    )
    layer = functools.partial(jb.qmatmul, bias=bias, output=stage)
    config = jb.explain(layer, a, b, interpret=True)[0].config
    assert (config.roundings, config.folds_bias) == ((shortcut,), folds)
    assert_same(run("mosaic_gpu", layer, a, b), oracle(reference.matmul(a, b, bias=bias)))


@pytest.mark.parametrize(
    ("depth", "bias", "shift", "folds"),
    [
        (16448, 2**29, 23, True),
        (1, 2**29 + 1, 23, False),
        (16449, 2**29, 23, False),
        (1, -(2**31), 23, False),
        (1, 0, 24, False),
    ],
)
def test_the_bias_is_folded_only_where_nothing_can_wrap(depth, bias, shift, folds):
    a, stage = np.ones((depth, 1), np.int8), jb.FixedPoint(2**30, shift, 100)
    (plan,) = jb.explain(jb.qmatmul, a.T, a, bias=bias, output=stage, interpret=True)
    assert plan.config.folds_bias == folds


@pytest.mark.parametrize(
    ("shifts", "shortcut"), [([1, 24], "double_up"), ([2, 25], "double"), ([1, 25], None)]
)
def test_a_shortcut_must_suit_every_channel(shifts, shortcut):
    a, stage = np.ones((2, 2), np.int8), jb.FixedPoint(2**30, shifts, 100, min=100)
    (plan,) = jb.explain(jb.qmatmul, a, a, output=stage, interpret=True)
    assert plan.config.roundings == (shortcut,)


def test_a_traced_stage_takes_the_formula_that_suits_its_values():
    a, b = np.arange(-64, 64, dtype=np.int8)[:, None], np.ones((1, 16), np.int8)
    # The general formula, the fast one, the one after a ReLU, and that one with a left shift.
    shifts, bounds = np.array([1, 2, 1, -1]), np.array([-128, -128, 3, 3])
    stages = [jb.FixedPoint(2**30, s, 3, min=low) for s, low in zip(shifts, bounds, strict=True)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *stages)
    results = run(
        "mosaic_gpu", lambda s: jax.lax.map(lambda s: jb.qmatmul(a, b, output=s), s), stacked
    )
    acc = reference.matmul(a, b)[None]
    assert_same(
        results,
        reference.fixed_point(acc, 2**30, shifts[:, None, None], 3, min=bounds[:, None, None]),
    )


def test_the_kernel_refuses_uint8():
    from pallas_kernels.gpu.hopper.gemm import implicit_gemm

    x = np.ones((64, 32), np.uint8)
    with pytest.raises(TypeError, match="reads all bytes as int8"):
        implicit_gemm(x, x[:, None], None, None, (), None, None)


def test_a_convolution_stores_no_patches_and_no_padded_image():
    x = jax.ShapeDtypeStruct((8, 28, 28, 64), np.int8)
    w = jb.prepack(np.ones((3, 3, 64, 64), np.int8), backend="mosaic_gpu")
    layer = functools.partial(jb.qconv, strides=2, padding=1, x_zero_point=-128, w_zero_point=3)
    images = {
        word
        for word in lower_for_gpu(layer, x, w).replace(">", "<").split("<")
        if word.startswith("8x") and word.count("x") > 2
    }
    assert images == {"8x28x28x64xi8", "8x14x2x14x128xi8", "8x14x14x64xi32"}


@pytest.mark.parametrize("resident", [False, True])
def test_the_largest_tiles_fit_shared_memory(resident, monkeypatch):
    gemm = tiling.Gemm(512, (), 512, 512, 4)
    largest = max(
        (tiles for tiles in tiling.candidates(gemm, 132) if tiles.resident == resident),
        key=lambda tiles: tiles.stages * tiles.stage_bytes + tiles.fixed_bytes(gemm),
    )
    monkeypatch.setattr(forms, "choose", lambda *_: forms.Choice(forms.Form(), largest))
    a = jax.ShapeDtypeStruct((512, 512), np.int8)
    assert "mosaic_gpu" in lower_for_gpu(jb.qmatmul, a, a)


def test_an_image_beyond_31_bits_is_not_unfolded():
    geometry = (Axis(299, 3, 2),) * 2
    for batch, unfolds in [(8000, True), (8100, False)]:
        every = forms.forms(tiling.Gemm(batch, geometry, 3, 32), 1, True, H100)
        assert any(form.rows for form in every) == unfolds


def test_equal_layers_share_one_kernel():
    def network(x):
        # An argument lacks the pretended device in its type, so a layer of its own comes first.
        x = jb.qmax_pool(x, 1)
        for seed in range(3):
            w = random_integers(np.random.default_rng(seed), (3, 3, 128, 128))
            stage = jb.FixedPoint(2**30 + seed, 9 + seed, seed)
            x = jb.qconv(x, w, padding=1, x_zero_point=seed + 1, output=stage)
        return x

    program = lower_for_gpu(network, jax.ShapeDtypeStruct((2, 8, 8, 128), np.int8))
    assert program.count("custom_call @mosaic_gpu") == 2


def test_tiles_waste_little_on_real_layers():
    for batch, side in [(256, 56), (256, 7), (32, 14), (1, 56)]:
        layer = tiling.Gemm(batch, (Axis(side, 3, before=1, after=1),) * 2, 256, 256)
        tiles = forms.choose(layer, 1, True, H100).tiles
        covered = np.prod(tiling.box_counts(layer.pixels, tiles.box)) * tiles.rows
        assert covered <= 1.15 * batch * side**2, dataclasses.asdict(tiles)


@pytest.mark.parametrize(("channels", "features"), [(24, 144), (144, 24), (8, 8)])
def test_narrow_layers_need_no_padded_copy_of_their_images(channels, features):
    layer = tiling.Gemm(256 * 56 * 56, (), channels, features)
    gemm = forms.problem(layer, forms.choose(layer, 1, True, H100).form)
    assert (gemm.channels % 16, gemm.features % 16) == (0, 0)


@needs_hopper
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "strides"),
    [
        ((33, 28, 28, 128), (3, 3, 128, 128), 1),
        ((32, 56, 56, 64), (3, 3, 64, 128), 2),
        ((8, 224, 224, 3), (7, 7, 3, 64), 2),
        ((1, 2001, 1, 1040), (1, 1, 1040, 4500), 1),
        ((32, 56, 56, 24), (1, 1, 24, 144), 1),
        ((32, 56, 56, 64), (1, 1, 64, 256), 1),
        ((17, 56, 56, 144), (3, 3, 1, 144), 2),
    ],
)
def test_large_layers_equal_xla_a_thousand_times(x_shape, w_shape, strides):
    rng = np.random.default_rng(3)
    x, w = jax.device_put((random_integers(rng, x_shape), random_integers(rng, w_shape)))
    stage = jb.FixedPoint(rng.integers(2**30, 2**31, w_shape[-1]), 12)
    options = {"strides": strides, "padding": "SAME", "groups": x_shape[-1] // w_shape[-2]}
    table = random_integers(rng, 256)

    def layer(x, w):
        y = jb.qconv(x, w, x_zero_point=-128, output=stage, **options)
        residual = jb.Residual(y[::-1], a_scale=0.3, b_scale=0.2, y_scale=0.4)
        points = {"x_zero_point": 5, "w_zero_point": 3}
        z = jb.qconv(x, w, **points, output=stage, table=table, residual=residual, **options)
        patches = jb.im2col(y[:1, :, :, :16], 2, padding=1)
        return z, jb.qmax_pool(z, 3, padding="SAME"), patches, map_bytes([y, z], table)

    assert_repeats(layer, x, w)


def assert_repeats(function, *args):
    def mismatches(expected, args):
        def once(_, total):
            # The barrier ties the kernels to the loop, so that each round runs them anew.
            total, tied = jax.lax.optimization_barrier((total, args))
            pairs = zip(function(*tied), expected, strict=True)
            return total + sum((a != b).any().astype(np.int32) for a, b in pairs)

        return jax.lax.fori_loop(0, 1000, once, np.int32(0))

    assert run("mosaic_gpu", mismatches, run("xla", function, *args), args) == 0
