"""What the shared op tests leave out: the kernel's own edges, and the choice made at lowering."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import STAGE_KINDS, assert_same, random_integers, random_stage, stage_and_oracle
from tests.targets import KERNEL_CALLS, needs_native, run

pytestmark = needs_native

KERNEL = KERNEL_CALLS["native"]
RAGGED_CASES = int(os.environ.get("JAXBLOCK_RAGGED_CASES", 6))
X, W = (random_integers(np.random.default_rng(0), s) for s in [(2, 6, 6, 16), (3, 3, 16, 16)])


def check(rng, x_shape, w_shape, kind, **options):
    """Every array is an argument, and so an allocation of its own, whose ends a sanitizer sees."""
    x, w = random_integers(rng, x_shape), random_integers(rng, w_shape)
    terms = {"x_zero_point": np.int32(-7), "bias": rng.integers(-999, 999, w_shape[-1], np.int32)}
    if rng.random() < 0.5:
        terms["w_zero_point"] = rng.integers(-128, 128, w_shape[-1], np.int32)
    acc = reference.conv(x, w, **terms, **options)
    stage, oracle = random_stage(rng, kind, acc.shape, w[..., 0].size)

    def layer(x, w, terms, stage):
        return jb.qconv(x, w, output=stage, **terms, **options)

    for weights in (w, jb.prepack(w, groups=options.get("groups", 1))):
        assert_same(run("native", layer, x, weights, terms, stage), oracle(acc))


@pytest.mark.parametrize("seed", range(RAGGED_CASES))
def test_ragged_shapes(seed):
    rng = np.random.default_rng(seed)
    rank = rng.integers(1, 4)
    kernel, strides, dilation = (rng.integers(1, high, rank) for high in (4, 4, 3))
    padding = rng.integers(0, 3, (rank, 2)) * (seed % 5 > 0)
    least = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1)
    image = least + rng.integers(0, [150, 20, 6][rank - 1], rank)
    few, some, many = rng.integers(2, 4), *rng.integers(1, 70, 2)
    groups, channels, features = [(1, some, many), (few, some, many), (many, 1, few - 1)][seed % 3]
    x_shape = (rng.integers(1, 4), *image, groups * channels)
    geometry = {"strides": strides, "dilation": dilation, "padding": padding}
    options = {name: value.tolist() for name, value in geometry.items()}
    kind = STAGE_KINDS[seed % len(STAGE_KINDS)]
    check(rng, x_shape, (*kernel, channels, groups * features), kind, groups=groups, **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((3, 29, 31, 20), (3, 3, 20, 72), 1),
        ((1, 1, 2, 3001), (1, 1, 3001, 333), 1),
        ((1, 9, 11, 64), (3, 3, 32, 160), 2),
        ((2, 23, 19, 40), (3, 3, 1, 40), 40),
        ((1, 9, 9, 300), (5, 5, 1, 300), 300),
    ],
    ids=["by rows", "by features", "by groups", "depthwise", "wide depthwise"],
)
def test_work_that_threads_share(x_shape, w_shape, groups):
    check(np.random.default_rng(1), x_shape, w_shape, "double", groups=groups, padding="SAME")


@pytest.mark.parametrize(
    ("x_shape", "features", "kind", "options"),
    [
        ((2, 7, 9, 18), 21, "dequantize", {"padding": 1}),
        ((1, 5, 151, 16), 8, "none", {}),
        ((9, 2, 3, 300), 33, "even", {"padding": [(2, 0), (3, 1)]}),
        ((2, 3, 6, 5, 34), 16, "single", {"padding": 1, "strides": (2, 1, 1)}),
    ],
    ids=["odd", "long lines", "mostly padding", "3-D"],
)
def test_ragged_3x3_filters_which_are_transformed_without_vnni(x_shape, features, kind, options):
    w_shape = (1, 3, 3, x_shape[-1], features)[-len(x_shape) :]
    check(np.random.default_rng(features), x_shape, w_shape, kind, **options)


@pytest.mark.parametrize(
    ("x_shape", "kernel", "kind", "options"),
    [
        ((2, 9, 37, 40), (5, 5), "double", {"padding": "SAME", "strides": 2}),
        ((3, 6, 27, 9), (2, 5), "even", {"padding": [(0, 1), (6, 3)]}),
        ((2, 150, 33), (5,), "single", {}),
    ],
    ids=["strided", "mostly padding", "1-D"],
)
def test_ragged_depthwise_lines_of_five_taps(x_shape, kernel, kind, options):
    groups = x_shape[-1]
    check(np.random.default_rng(0), x_shape, (*kernel, 1, groups), kind, groups=groups, **options)


@pytest.mark.parametrize(
    ("x_shape", "kernel", "options"),
    [
        ((5, 7, 7, 40), (3, 3), {"padding": 1}),
        ((2, 3, 301, 9), (3, 3), {"padding": [(0, 2), (4, 5)]}),
        ((3, 40, 1, 33), (3, 3), {"padding": 1}),
        ((3, 15, 21, 20), (3, 3), {"padding": 3, "strides": 2, "dilation": 2}),
        ((2, 4, 5, 9, 8), (3, 1, 3), {"padding": (1, 0, 1)}),
    ],
    ids=["short lines", "long lines", "one column", "dilated", "3-D"],
)
def test_nine_taps_slide_across_padding_but_not_across_lines(x_shape, kernel, options):
    rng, groups = np.random.default_rng(0), x_shape[-1]
    check(rng, x_shape, (*kernel, 1, groups), "none", groups=groups, **options)


@pytest.mark.parametrize("channels", [1826, 1828])
def test_the_largest_3x3_sums_on_either_side_of_the_transforms_limit(channels):
    x, w = np.full((1, 8, 8, channels), -128, np.int8), np.full((3, 3, channels, 2), 127, np.int8)
    w[..., 1] = -128
    actual = run("native", lambda x, w: jb.qconv(x, w, w_zero_point=[-128, 127]), x, jb.prepack(w))
    assert_same(actual, np.tile(np.int32([-1, 1]) * 9 * channels * 128 * 255, (1, 6, 6, 1)))


def edge_stages(rng, acc):
    """Parameters for each column. Most bring it to within a byte, and many exactly to a tie."""
    count, magnitude = len(acc), np.maximum(np.abs(acc.astype(np.float64)), 1)
    near = np.log2(magnitude).astype(int) - rng.integers(0, 8, count)
    multipliers = rng.choice([0, 1, 2**29, 2**30, 3 * 2**29, 2**31 - 1], count)
    multipliers[::3] = rng.integers(2**30, 2**31, len(multipliers[::3]))
    # Whole vectors of shifts from 2 up take one path, and the rest another.
    shifts = np.where(np.arange(count) < count // 2, np.clip(near, 2, 31), near)
    shifts[-500:] = rng.integers(-30, 32, 500)
    scales = multipliers / 2.0 ** (31 + shifts)
    for rounding in ("double", "double_up", "single"):
        yield ("FixedPoint", multipliers, shifts), {"rounding": rounding}
    for rounding in ("floor", "nearest"):
        yield ("IntegerScale", multipliers % 7, np.clip(shifts, 0, 31)), {"rounding": rounding}
    for rounding in ("even", "away"):
        yield ("FloatScale", scales), {"rounding": rounding}
    yield ("Float64Scale", scales), {}


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
def test_the_kernels_roundings_at_ties_and_extremes(dtype):
    rng = np.random.default_rng(0)
    count, limits = 20_000, np.iinfo(dtype)
    centres = (rng.integers(-255, 256, count) << rng.integers(0, 25, count)).astype(np.int32)
    centres[::50] = -(2**31)
    # Each row moves the sums by one, so that they pass through every centre.
    a, b = np.arange(-4, 5, dtype=np.int8)[:, None], np.ones((1, count), np.int8)
    offset = rng.integers(limits.min, limits.max + 1, count) // rng.choice([1, 50], count)
    low = np.where(rng.random(count) < 0.2, offset, -(2**31))
    ending = {"min": low, "max": low // 2 + 2**30 + 70_000, "dtype": dtype}
    ending["max"][::7] = offset[::7] + 9
    pairs = [
        stage_and_oracle(*s, offset, **more, **ending) for s, more in edge_stages(rng, centres)
    ]
    stages, oracles = zip(*pairs, strict=True)

    def layers(a, b, bias, stages):
        return [jb.qmatmul(a, b, bias=bias, output=stage) for stage in stages]

    acc = reference.matmul(a, b, bias=centres)
    results = run("native", layers, a, jb.prepack(b), centres, stages)
    for actual, oracle in zip(results, oracles, strict=True):
        assert_same(actual, oracle(acc))


@pytest.mark.parametrize("rounding", ["double", "double_up", "single"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_rounding_in_registers_at_its_limits(rounding, dtype):
    """32 features round together, so all of those have one shift and like multipliers."""
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    shifts = np.repeat(rng.choice([0, 1, 2, 9, 21, 22, 23, 24], 300), 32)
    count = len(shifts)
    offset = rng.integers(limits.min, limits.max + 1, count)
    # The largest multiplier that leaves room in 32 bits for the offset and a half, and around it.
    largest = 2**31 - 2 - (np.abs(2 * offset + 1) << shifts) // 2
    choices = [0, 1, 2**30, 2**31 - 1, largest - 1, largest + 2, rng.integers(0, 2**31, count)]
    multipliers = np.choose(np.repeat(rng.integers(0, len(choices), 300), 32), choices)
    multipliers = np.clip(multipliers, 0, 2**31 - 1)
    ties = (rng.integers(limits.min, limits.max, count) - offset + 0.5) * 2.0 ** (31 + shifts)
    bias = np.clip(ties / np.maximum(multipliers, 1), -(2**31), 2**31 - 1).astype(np.int32)
    bias[::9] = -(2**31)  # The rows below it wrap to the largest sums.
    stage, oracle = stage_and_oracle(
        "FixedPoint", multipliers, shifts, offset, rounding=rounding, dtype=dtype
    )
    a, b = np.arange(-5, 6, dtype=np.int8)[:, None], np.ones((1, count), np.int8)

    def layers(a, b, bias, stage):
        ending, image = {"bias": bias, "output": stage}, jnp.tile(a, (1, 1, count))
        return jb.qmatmul(a, b, **ending), jb.qconv(image, b[None], groups=count, **ending)[0]

    for actual in run("native", layers, a, b, bias, stage):
        assert_same(actual, oracle(reference.matmul(a, b, bias=bias)))


def test_pairs_of_extreme_products_do_not_saturate():
    x = np.repeat(np.int8([-128, 127]), 9 * 64).reshape(2, 3, 3, 64)
    w = np.broadcast_to(np.tile(np.int8([-128, 127]), 32), (3, 3, 64, 64))

    def layers(x, w):
        return jb.qconv(x, w), jb.qconv(x, w[:, :, :1], groups=64, w_zero_point=127)

    dense, depthwise = run("native", layers, x, w)
    assert_same(dense, reference.conv(x, w))
    assert_same(depthwise, reference.conv(x, w[:, :, :1], groups=64, w_zero_point=127))


def test_vmap_over_images_is_one_call():
    mapped = jax.jit(jax.vmap(jax.vmap(jb.qconv, (1, None)), (0, None)))
    images = np.stack([np.stack([X, -X, X // 2], 1)] * 2)
    program = mapped.lower(images, W).as_text()
    assert (program.count(KERNEL), "stablehlo.while" in program) == (1, False)
    assert_same(mapped(images, W)[1, 2], reference.conv(X // 2, W))


def test_auto_leaves_the_kernel_out_of_programs_for_other_machines():
    jitted, packed = jax.jit(jb.qconv), jb.prepack(W)
    traced = jitted.trace(X, packed)
    exported = jax.export.export(jitted)(X, packed)
    assert KERNEL in traced.lower().as_text()
    assert KERNEL not in exported.mlir_module()
    assert KERNEL not in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert KERNEL in jitted.lower(X, packed).as_text()
    assert_same(jax.export.deserialize(exported.serialize()).call(X, packed), reference.conv(X, W))


def test_asked_for_by_name_it_is_never_replaced():
    with jb.use_backend("native"):
        with pytest.raises(ValueError, match="jaxblock_native"):
            jax.export.export(jax.jit(jb.qconv))(X, W)
        with pytest.raises(ValueError, match="it has no im2col kernel"):
            jb.im2col(X, 3)


def test_dequantizing_is_differentiable_in_the_scales():
    def total(scale):
        return jnp.sum(jb.qconv(X[:, :3, :3], W, output=jb.Dequantize(scale), backend="native"))

    expected = reference.conv(X[:, :3, :3], W).sum((0, 1, 2)).astype(np.float32)
    assert_same(jax.grad(total)(np.ones(16, np.float32)), expected)


def test_it_runs_with_jit_disabled():
    with jax.disable_jit():
        assert_same(jb.qmatmul(X, W[0, 0], backend="native"), reference.matmul(X, W[0, 0]))
