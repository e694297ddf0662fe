import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.backends import facts, problems, target, weights
from jaxblock.backends.xla import contraction, cudnn, products
from jaxblock.backends.xla import rounding as twin
from pallas_kernels.geometry import Axis
from tests import reference
from tests.support import assert_same, random_integers, random_stage, stage_and_oracle
from tests.targets import lower_for_gpu, pretend

FORMS = {"floats": products.in_float32, "int8": products.in_int8}

needs_cpu_convolution = pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="XLA's int8 library has no convolution before JAX 0.11"
)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("image", "kernel", "groups"),
    [((9,), (3,), 1), ((21, 20), (19, 19), 2), ((4, 5, 6), (2, 3, 2), 3)],
)
def test_the_forms_that_other_devices_take_are_exact_here_too(image, kernel, groups, form):
    rng = np.random.default_rng(0)
    x, w = random_integers(rng, (2, *image, 6)), random_integers(rng, (*kernel, 6 // groups, 12))
    geometry = tuple(Axis(size, taps, 2) for size, taps in zip(image, kernel, strict=True))
    product = jax.jit(FORMS[form], static_argnums=(2, 3))
    actual = product(*jax.device_put((x, jb.prepack(w)), jax.devices("cpu")[0]), geometry, groups)
    assert_same(actual, reference.conv(x, w, strides=2, groups=groups))


CUDNN = [
    # (channels, kernel, stride, features, groups)
    (112, 3, 1, 16, 1),
    (260, 3, 2, 32, 1),
    (3, 7, 2, 16, 1),
    (3, 3, 2, 16, 1),
    (9, 4, 1, 32, 1),
    (1024, 1, 1, 16, 1),
    (256, 3, 1, 256, 64),
    (224, 3, 1, 32, 2),
]


@pytest.mark.parametrize("case", CUDNN, ids=str)
def test_cudnns_form_is_exact_at_the_extremes(case):
    channels, size, stride, features, groups = case
    rng = np.random.default_rng(0)
    shapes = (3, 19, 20, channels), (size, size, channels // groups, features)
    x, w = (rng.choice(np.int8([-128, -127]), shape) for shape in shapes)
    geometry = Axis(19, size, stride), Axis(20, size, stride)
    assert cudnn.takes(len(x), geometry, channels, features, groups)
    y = jax.jit(cudnn.convolve, static_argnums=(2, 3))(x, w, geometry, groups)
    assert_same(y, reference.conv(x, w, strides=stride, groups=groups))


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "given"),
    [
        ((1, 15, 41, 16), (8, 8, 16, 16), (8, 3, 64, 64)),
        ((1, 32, 32, 1024), (1, 1, 1024, 16), (1, 1, 1024, 16)),
    ],
    ids=["widened", "1x1"],
)
def test_zero_points_stay_out_of_cudnns_sums(x_shape, w_shape, given, monkeypatch):
    """As int8 these bytes give sums of up to 2**24, and less their zero points four times that."""

    def on_cpu(x, w, geometry, groups):
        return cudnn.convolve(x, weights.plain(w.blocks), geometry, groups)

    rng = np.random.default_rng(0)
    x, w = (rng.choice(np.uint8([0, 1]), shape) for shape in (x_shape, w_shape))
    x[:, :8, :8], w[..., 0] = 0, 0
    points = {"x_zero_point": 255, "w_zero_point": 254}
    layer = functools.partial(jb.qconv, backend="xla", **points)
    filters = f"tensor<{'x'.join(map(str, given))}xi8>) -> "
    lines = lower_for_gpu(layer, x, w, device_kind="Tesla T4").splitlines()
    assert [filters in line for line in lines if "stablehlo.convolution" in line] == [True]
    monkeypatch.setattr(products, "on_cpu", on_cpu)
    assert_same(jax.jit(layer)(x, w), reference.conv(x, w, **points))


@pytest.mark.parametrize(
    ("capability", "side", "groups", "convolutions"),
    [("7.5", 3, 1, 1), ("7.5", 2, 1, 0), ("7.5", 1, 2, 0), ("6.1", 3, 2, 1), ("6.0", 3, 1, 0)],
)
def test_cudnn_is_given_only_what_it_has_an_int8_kernel_for(capability, side, groups, convolutions):
    x, w = np.ones((2, side, side, 32), np.int8), np.ones((3, 3, 32 // groups, 32), np.int8)
    layer = functools.partial(jb.qconv, padding="SAME", groups=groups)
    with pretend(f"card {capability}", capability=capability):
        program = jax.jit(layer).trace(x, w).lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("stablehlo.convolution") == convolutions


@pytest.mark.parametrize(
    ("rows", "depth", "convolutions"), [(1100, 48, 1), (99, 48, 0), (1100, 1040, 0)]
)
def test_cudnn_takes_a_long_matmul_whose_sums_it_can_hold(rows, depth, convolutions):
    rng = np.random.default_rng(2)
    a, b = random_integers(rng, (rows, depth)), random_integers(rng, (depth, 32))
    layer = functools.partial(jb.qmatmul, backend="xla")
    program = lower_for_gpu(layer, a, b, device_kind="Tesla T4")
    assert program.count("stablehlo.convolution") == convolutions
    expected = reference.matmul(a, b)
    assert_same(jax.jit(layer)(a, b), expected)
    if convolutions:
        assert_same(jax.jit(cudnn.convolve, static_argnums=(2, 3))(a, b, (), 1), expected)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_cudnn_is_given_no_groups_even_under_vmap(axes):
    rng = np.random.default_rng(1)
    xs, ws = random_integers(rng, (2, 1, 5, 5, 32)), random_integers(rng, (2, 3, 3, 16, 32))
    arguments = [a if axis == 0 else a[0] for a, axis in zip((xs, ws), axes, strict=True)]
    mapped = jax.vmap(functools.partial(jb.qconv, groups=2, backend="xla"), axes)
    program = lower_for_gpu(mapped, *arguments, device_kind="Tesla T4")
    assert program.count("stablehlo.convolution") == program.count("feature_group_count = 1 :") == 1
    form = functools.partial(cudnn.convolve, geometry=(Axis(5, 3),) * 2, groups=2)
    pairs = [(xs[i * (axes[0] == 0)], ws[i * (axes[1] == 0)]) for i in range(2)]
    expected = np.stack([reference.conv(*pair, groups=2) for pair in pairs])
    assert_same(jax.jit(jax.vmap(form, axes))(*arguments), expected)


@pytest.mark.parametrize("depth", [9, 1024, 1025, 4609])
@pytest.mark.parametrize("autotune", [0, 4])
def test_the_gpus_float_dot_is_exact_at_the_extremes_however_it_is_tiled(depth, autotune):
    rng = np.random.default_rng(depth)
    a, b = (rng.choice(np.int8([-128, -127]), shape) for shape in [(33, depth), (depth, 18)])
    a[0], b[:, 0], b[:, 1] = -128, -128, 127
    lowered = jax.jit(lambda a, b: products.on_gpu(a, b, (), 1)).lower(a, packed := jb.prepack(b))
    compiled = lowered.compile({"xla_gpu_autotune_level": autotune})
    assert_same(compiled(a, packed), reference.matmul(a, b))


@pytest.mark.parametrize("budget", [1, 300, 1500])
def test_working_in_pieces_changes_no_value(budget, monkeypatch):
    monkeypatch.setattr(
        contraction, "Config", functools.partial(contraction.Config, budget, budget)
    )
    rng = np.random.default_rng(budget)
    x, w = random_integers(rng, (5, 13, 9, 4)), random_integers(rng, (3, 2, 4, 5))
    options = {"strides": 2, "padding": 1, "x_zero_point": 7, "w_zero_point": -3}
    acc = reference.conv(x, w, **options)
    stage, oracle = random_stage(rng, "dequantize", acc.shape, 24)
    layer = jax.jit(lambda x: jb.qconv(x, w, output=stage, backend="xla", **options))
    assert "stablehlo.while" in layer.lower(x).as_text()
    assert_same(layer(x), oracle(acc))


def test_a_depthwise_filter_is_never_cut_into_pieces():
    x, w = jax.ShapeDtypeStruct((64, 112, 112, 32), np.int8), np.ones((3, 3, 1, 32), np.int8)
    layer = jax.jit(lambda x: jb.qconv(x, w, groups=32, output=jb.FixedPoint(1, 2), backend="xla"))
    assert "stablehlo.while" not in layer.trace(x).lower(lowering_platforms=("cpu",)).as_text()


@pytest.mark.parametrize("dtype", [np.int8, np.int32])
@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
@pytest.mark.parametrize(("words", "bits"), [("both words", 31), ("high word", 29)])
def test_the_twins_for_right_shifts_at_ties_and_extremes(words, bits, rounding, dtype):
    rng, count = np.random.default_rng(0), 5000
    centres = rng.integers(-255, 256, count) << rng.integers(0, 25, count)
    centres[::50] = -(2**31)
    acc = (centres + np.arange(-4, 5)[:, None]).astype(np.int32).clip(-(2**bits), 2**bits - 1)
    multiplier = rng.choice([0, 1, 2**30, 3 * 2**29, 2**31 - 1, 1234567891], count)
    arguments = multiplier, rng.integers(2, bits + 1, count), -3
    stage, oracle = stage_and_oracle("FixedPoint", *arguments, rounding=rounding, dtype=dtype)
    problem = problems.Contraction(1, 2 ** (bits - 17), 1, stage=problems.Formula.of(stage))
    assert twin.shortcut(dataclasses.replace(problem, facts=facts.derive(stage))) == words
    assert_same(jax.jit(twin.scale_down, static_argnums=2)(stage, acc, words), oracle(acc))


@pytest.mark.parametrize(
    ("depth", "bias", "shift", "words"),
    [
        (8224, 2**28, 29, "high word"),
        (8224, 2**28 + 1, 29, "both words"),
        (8225, 0, 29, "both words"),
        (1, -(2**31), 29, "both words"),
        (1, 0, 30, "both words"),
        (1, 0, 1, None),
    ],
)
def test_a_twin_is_taken_only_where_it_holds(depth, bias, shift, words):
    a, stage = np.ones((depth, 1), np.int8), jb.FixedPoint(2**30, shift)
    with jax.default_device("cpu"):
        (plan,) = jb.explain(jb.qmatmul, a.T, a, bias=bias, output=stage, backend="xla")
    assert plan.config.shortcut == words


@pytest.mark.parametrize("most", [1, 7, 30, 100, 10**6])
def test_tiles_stay_within_their_budget(most):
    window = contraction.tiling((5, 7, 9), most)
    assert most / 2 <= math.prod(d.step for d in window.dimensions) <= most or window.grid == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize(
    ("x", "w", "options", "convolutions"),
    [
        ((1, 40, 8), (3, 8, 8), {}, ["1x1x40x8xi8"]),
        ((1, 5, 5, 5, 8), (3, 3, 3, 8, 8), {}, ["3x5x5x24xi8"]),
        ((1, 22, 22, 3), (7, 7, 3, 8), {"strides": 2}, ["1x11x11x12xi8"]),
        ((1, 9, 9, 8), (3, 3, 1, 8), {"groups": 8}, []),
    ],
    ids=["1-D", "3-D", "stem", "depthwise"],
)
def test_cpus_get_only_the_convolution_that_is_fast_there(x, w, options, convolutions):
    traced = jax.jit(lambda x, w: jb.qconv(x, w, x_zero_point=3, backend="xla", **options)).trace(
        np.ones(x, np.uint8), np.ones(w, np.uint8)
    )
    lines = traced.lower(lowering_platforms=("cpu",)).as_text().splitlines()
    inputs = [
        line.split(": (tensor<")[1].split(">")[0] for line in lines if ".convolution(" in line
    ]
    assert inputs == (convolutions if jax.__version_info__ >= (0, 11) else [])


@needs_cpu_convolution
def test_few_features_are_filled_up_for_the_cpus_convolution():
    rng = np.random.default_rng(0)
    x, w = random_integers(rng, (2, 9, 9, 16)), random_integers(rng, (3, 3, 16, 16))
    layer = jax.jit(lambda x, w: jb.qconv(x, w, backend="xla"))
    assert "tensor<3x3x16x17xi8>" in layer.trace(x, w).lower(lowering_platforms=("cpu",)).as_text()
    assert_same(layer(x, w), reference.conv(x, w))


def test_a_single_row_meets_int8_weights_as_two():
    layer = jax.jit(lambda a, b: jb.qmatmul(a, b, a_zero_point=9, b_zero_point=1, backend="xla"))
    packed = jb.prepack(np.ones((64, 32), np.uint8), backend="xla")
    lowered = layer.trace(np.ones(64, np.uint8), packed).lower(lowering_platforms=("cpu",))
    assert "(tensor<2x64xi8>, tensor<32x64xi8>)" in lowered.as_text()


def test_few_rows_are_the_right_operand_of_many_features():
    layer = jax.jit(lambda a, b: jb.qmatmul(a, b, a_zero_point=9, b_zero_point=1, backend="xla"))
    rng = np.random.default_rng(0)
    a, b = (random_integers(rng, shape, np.uint8) for shape in [(1, 64), (64, 33)])
    packed = jb.prepack(b, backend="xla")
    lowered = layer.trace(a, packed).lower(lowering_platforms=("cpu",))
    assert "(tensor<33x64xi8>, tensor<2x64xi8>)" in lowered.as_text()
    assert_same(layer(a, packed), reference.matmul(a, b, a_zero_point=9, b_zero_point=1))


@needs_cpu_convolution
def test_transposes_around_a_convolution_leave_it_to_the_cpus_int8_library():
    def layer(nchw, oihw):
        x, w = nchw.transpose(0, 2, 3, 1), oihw.transpose(2, 3, 1, 0)
        return jb.qconv(x, w, strides=2, backend="xla").transpose(0, 3, 1, 2)

    operands = np.ones((2, 3, 64, 64), np.int8), np.ones((64, 3, 7, 7), np.int8)
    program = jax.jit(layer).lower(*jax.device_put(operands, jax.devices("cpu")[0])).compile()
    (convolution,) = (line for line in program.as_text().splitlines() if " convolution(" in line)
    assert convolution.split("=")[1].strip().startswith("s32[2,29,29,64]{3,2,1,0}")
    assert "wrapped_convolution" not in program.as_text()


@pytest.mark.parametrize(
    ("rows", "devices", "dtype"), [(15, 1, "f32"), (16, 1, "f16"), (32, 4, "f32"), (64, 4, "f16")]
)
def test_a_gpus_dot_has_float32_operands_or_names_its_algorithm(rows, devices, dtype):
    a, b = np.ones((2, rows, 64), np.int8), np.ones((2, 64, 64), np.int8)
    device = jax.sharding.AbstractDevice("NVIDIA A100", 108, "gpu")
    mesh = jax.sharding.AbstractMesh((devices,), ("x",), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        program = jax.jit(jb.qmatmul).trace(a, b).lower(lowering_platforms=("cuda",)).as_text()
    (line,) = (line for line in program.splitlines() if "dot_general" in line)
    assert f"(tensor<2x{rows}x1x64x{dtype}>, tensor<2x1x64x64x{dtype}>)" in line
    assert ("accumulation_type = f32" in line) == (dtype == "f16")


def test_a_small_grouped_convolution_multiplies_exactly():
    x, w = np.full((2, 2, 8), 71, np.int8), np.full((1, 4, 6), 127, np.int8)
    assert_same(jb.qconv(x, w, groups=2, backend="xla"), np.full((2, 2, 6), 4 * 9017, np.int32))


SIDES = [1, 2, 5, 15, 16, 17, 40]


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="is about XLA's emitters for GPUs")
@pytest.mark.parametrize("autotune", [0, 4])
@pytest.mark.parametrize("groups", [1, 3])
@pytest.mark.parametrize("rows", SIDES)
def test_small_dots_are_exact_on_a_gpu(rows, groups, autotune):
    rng = np.random.default_rng(rows)
    pairs = [
        (random_integers(rng, (1, rows, groups * k)), random_integers(rng, (1, k, groups * n)))
        for k, n in itertools.product([1, 2, 9, 16, 17, 1100], [1, 3, 16, 17])
    ]
    layers = jax.jit(lambda ps: [jb.qconv(*pair, groups=groups, backend="xla") for pair in ps])
    results = layers.lower(pairs).compile({"xla_gpu_autotune_level": autotune})(pairs)
    for y, pair in zip(results, pairs, strict=True):
        assert_same(y, reference.conv(*pair, groups=groups))


@pytest.mark.parametrize("precision", ["F16_F16_F16", "BF16_BF16_F32"])
def test_a_default_matmul_precision_changes_nothing(precision):
    rng = np.random.default_rng(0)
    x, w = random_integers(rng, (1, 20, 64)), random_integers(rng, (2, 64, 20))
    points = {"x_zero_point": 3, "w_zero_point": 5}
    with jax.default_matmul_precision(precision), jb.use_backend("xla"):
        assert_same(jb.qconv(x, w, **points), reference.conv(x, w, **points))
        assert_same(jb.qmatmul(x, w[0]), reference.matmul(x, w[0]))


def test_a_certain_target_takes_one_platforms_form():
    x, w = np.ones((1, 4, 8), np.int8), jb.prepack(np.ones((3, 8, 8), np.int8))
    layer = jax.jit(lambda x: jb.qconv(x, w, padding=1, backend="xla"))
    assert "platform_index" in str(layer.trace(x).jaxpr)
    with target.certain_from(x):
        assert "platform_index" not in str(layer.trace(x).jaxpr)
        assert_same(layer(x), reference.conv(x, w.unpack(), padding=1))


def test_one_export_holds_each_platforms_dot():
    a = random_integers(np.random.default_rng(0), (32, 32))
    multiply = jax.jit(lambda a, b: jb.qmatmul(a, b, backend="xla"))
    exported = jax.export.export(multiply, platforms=("cpu", "cuda", "tpu"))(a, a)
    assert "x32xf32>" in exported.mlir_module()
    assert_same(exported.call(a, a), reference.matmul(a, a))


@pytest.mark.parametrize("backend", ["xla", "auto"])
@pytest.mark.parametrize(
    ("rows", "features", "form"),
    [
        (32, 32, "accumulation_type = f32"),
        (2**22, 40, "accumulation_type = f32"),
        (2**22, 32, "stablehlo.convolution"),
    ],
    ids=["whole", "in pieces", "by cuDNN"],
)
def test_the_gpus_form_is_under_the_gradient(rows, features, form, backend):
    def total(scale, a, b):
        return jb.qmatmul(a, b, output=jb.Dequantize(scale), backend=backend).sum()

    a, b = (jax.ShapeDtypeStruct(shape, np.int8) for shape in [(rows, 256), (256, features)])
    assert form in lower_for_gpu(jax.grad(total), np.float32(1), a, b)
