import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxblock as jb
from tests import peers, reference, targets
from tests.support import assert_same, random_integers
from tests.targets import IM2COL_BACKENDS, needs_hopper, run

on_backends = functools.partial(targets.on_backends, native=False)

DTYPES = [jnp.dtype(name) for name in ("int8", "uint8", "int32", "float16", "bfloat16", "float32")]


def expected_patches(x, kernel, *, groups=1, channels_first=False, **options):
    taps = reference.patches(x, kernel, **options)
    rows = taps.shape[: x.ndim - 1]
    split = taps.reshape(*rows, np.prod(kernel), groups, x.shape[-1] // groups)
    ordered = np.moveaxis(split, -3, -1 if channels_first else -2)
    depth = np.prod(kernel) * x.shape[-1] // groups
    return ordered.reshape(*rows, *([groups] if groups > 1 else []), depth)


def draw(seed):
    """An image's shape, a filter's, and the arguments that im2col and col2im share."""
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel, strides, dilation = (rng.integers(1, high, rank) for high in (5 - rank // 3, 4, 3))
    padding = rng.integers(0, 4, (rank, 2))
    image = np.maximum((kernel - 1) * dilation + 1 - padding.sum(1), 1) + rng.integers(
        0, 9 // rank, rank
    )
    groups, channels = int(rng.choice([1, 1, 2, 3])), rng.choice([1, 3, 4, 6, 16, 24])
    options = {
        "strides": strides.tolist(),
        "dilation": dilation.tolist(),
        "padding": padding.tolist(),
    }
    options |= {"groups": groups, "channels_first": rng.random() < 0.3}
    return rng, (rng.integers(1, 4), *image, groups * channels), kernel.tolist(), options


@on_backends(
    [case for case in peers.load("acl_rearrange") if case["op"] == "im2col"],
    interpreted=2,
    ids=lambda case: case["id"],
)
def test_arm(backend, case):
    options = {"strides": case["strides"], "dilation": case["dilations"], "padding": case["pads"]}
    actual = run(
        backend,
        lambda x: jb.im2col(x, case["kernel"], pad_value=case["zero_point"], **options),
        case["x"],
    )
    assert_same(actual.reshape(-1, actual.shape[-1]), case["y"])


@on_backends(range(36), interpreted=8)
def test_drawn_geometry_for_every_pair_of_dtypes(backend, case):
    rng, shape, kernel, options = draw(case + case // 6)
    source, dtype = DTYPES[case // 6], DTYPES[case % 6]
    x = rng.uniform(0, 127, shape).astype(source)
    patches = functools.partial(jb.im2col, kernel_shape=kernel, dtype=dtype, **options)
    actual = run(backend, lambda x, fill: patches(x, pad_value=fill), x, np.int32(77))
    assert_same(actual, expected_patches(x.astype(dtype), kernel, pad_value=77, **options))


@pytest.mark.parametrize("backend", IM2COL_BACKENDS)
def test_values_are_moved_not_multiplied(backend):
    ones, large = np.ones((1, 4, 4, 1), np.float32), 2**24 + np.arange(1, 17, dtype=np.int32)
    ones[0, 0, 0] = np.inf
    floats, integers = run(
        backend, lambda *xs: [jb.im2col(x, 3) for x in xs], ones, large.reshape(ones.shape)
    )
    assert (np.isinf(floats).sum(), np.isnan(floats).sum()) == (1, 0)
    assert_same(integers, expected_patches(large.reshape(ones.shape), (3, 3)))


def test_composable_kernels_example_and_its_adjoint():
    options = {"kernel_shape": 2, "padding": [(1, 0)]}
    patches = jb.im2col([[[1, 2], [3, 4], [5, 6]]], **options)
    assert patches.tolist() == [[[0, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 6]]]
    assert jb.col2im(patches, (1, 3, 2), **options).tolist() == [[[2, 4], [6, 8], [5, 6]]]


def test_channels_first_is_jaxs_order():
    x = np.arange(2 * 5 * 6 * 3, dtype=np.float32).reshape(2, 5, 6, 3)
    theirs = jax.lax.conv_general_dilated_patches(
        x, (3, 2), (2, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    assert_same(jb.im2col(x, (3, 2), strides=(2, 1), padding="SAME", channels_first=True), theirs)


def test_a_blocked_image_and_a_large_filter():
    x = random_integers(np.random.default_rng(0), (1, 12, 11, 5))
    actual = jb.im2col(
        jb.pack(x, "nChw8c", source="nhwc"), (9, 8), strides=(2, 1), padding=1, backend="xla"
    )
    assert_same(actual, expected_patches(x, (9, 8), strides=(2, 1), padding=1))


@pytest.mark.parametrize("seed", [*range(9), "large"])
def test_col2im_is_the_exact_adjoint(seed):
    rng, shape, kernel, options = draw(1 if seed == "large" else seed)
    if seed == "large":
        shape, kernel = (1, 20, 20, shape[-1]), (9, 9)
    x = random_integers(rng, shape)
    patches = expected_patches(x, kernel, **options)
    y = random_integers(rng, patches.shape)
    image = jb.col2im(y, shape, kernel, **options)
    assert image.dtype == jnp.int32
    assert (reference.wide(patches) * y).sum() == (reference.wide(image) * x).sum()
    # Patches of pixel numbers say where each entry belongs; 0 is the padding.
    numbers = expected_patches(np.arange(1, x.size + 1).reshape(shape), kernel, **options)
    assert_same(
        image.ravel(), np.bincount(numbers.ravel(), y.ravel(), x.size + 1)[1:].astype(np.int32)
    )


@pytest.mark.parametrize("backend", IM2COL_BACKENDS)
def test_each_is_the_others_transpose_under_jvp_and_grad(backend):
    rng, options = np.random.default_rng(1), {"kernel_shape": 3, "padding": 1, "groups": 2}
    x, y = (rng.normal(size=s).astype(jnp.bfloat16) for s in [(1, 4, 3, 8), (1, 4, 3, 2, 36)])
    forward, backward = (
        functools.partial(jb.im2col, **options),
        functools.partial(jb.col2im, input_shape=x.shape, **options),
    )

    def derivatives(x, y):
        patches, tangent = jax.jvp(forward, (x,), (2 * x,))
        pulled = jax.grad(lambda x: (forward(x) * y).sum())(x)
        return (
            patches,
            tangent,
            pulled,
            jax.vjp(backward, y)[1](x)[0],
            jax.jvp(backward, (y,), (y,))[1],
        )

    patches = expected_patches(x, (3, 3), padding=1, groups=2)
    expected = patches, 2 * patches, backward(y), patches, backward(y)
    jax.tree.map(assert_same, run(backend, derivatives, x, y), expected)


@pytest.mark.parametrize("backend", IM2COL_BACKENDS)
def test_vmap_over_images_and_pad_values(backend):
    x, fills = random_integers(np.random.default_rng(2), (2, 2, 5, 4)), np.int8([-3, 9])
    mapped = jax.vmap(lambda x, fill: jb.im2col(x, 3, padding=2, pad_value=fill))
    expected = [
        expected_patches(i, (3,), padding=2, pad_value=f) for i, f in zip(x, fills, strict=True)
    ]
    assert_same(run(backend, mapped, x, fills), np.stack(expected))


@pytest.mark.parametrize("backend", IM2COL_BACKENDS)
def test_a_window_gives_its_region(backend):
    x = random_integers(np.random.default_rng(3), (3, 9, 7, 4))
    options = {"strides": (2, 1), "dilation": (1, 2), "padding": 4, "pad_value": 5}
    window = jb.Window([(1, 3), (2, 7), (0, 4)])
    actual = run(backend, lambda x: jb.im2col(x, (3, 2), window=window, **options), x)
    assert_same(actual, expected_patches(x, (3, 2), **options)[window.region()])


def test_windows_stream_the_whole_matrix_padding_and_empty_parts_included():
    x = random_integers(np.random.default_rng(4), (1, 7, 2))
    options = {"strides": 2, "padding": 5, "pad_value": -1, "groups": 2}
    whole = expected_patches(x, (3,), **options)
    parts = jb.Window.over(whole.shape[:2]).split(1, whole.shape[1] + 1)
    assert_same(np.concatenate([jb.im2col(x, 3, window=w, **options) for w in parts], 1), whole)


@on_backends(
    [((5, 8), 4, 8), ((1000, 1000), 1, 2), ((1, 24), 12, 3), ((3, 48), 2, 16)], interpreted=2
)
def test_tiles_and_alignments_change_no_value(backend, case):
    x = random_integers(np.random.default_rng(5), (1, 5, 4, 12))
    block, loads, stores = case
    problem = dataclasses.replace(
        jb.im2col_problem(x, 2), block_shape=block, in_alignment=loads, out_alignment=stores
    )
    actual = run(backend, lambda x: jb.im2col(x, 2, padding=1, problem=problem), x)
    assert_same(actual, expected_patches(x, (2, 2), padding=1))


@pytest.mark.parametrize("shape", [(0, 4, 2), (2, 4, 0), (2, 0, 2)])
def test_empty_dimensions(shape):
    x = np.ones(shape, np.float32)
    patches = jb.im2col(x, 2, padding=1, pad_value=3)
    assert_same(patches, expected_patches(x, (2,), padding=1, pad_value=3))
    assert_same(jb.col2im(patches, shape, 2, padding=1), x)


@needs_hopper
def test_more_than_two_billion_elements():
    x = jax.random.bits(jax.random.key(0), (5, 1000, 1000, 64), jnp.uint8)
    patches = jb.im2col(x, 3, padding=1, pad_value=9, backend="mosaic_gpu")
    assert patches.size > 2**31
    expected = expected_patches(np.asarray(x[-1:, -3:]), (3, 3), padding=1, pad_value=9)
    assert_same(jax.jit(lambda p: p[-1:, -2:])(patches), expected[:, 1:])


X = np.ones((1, 4, 4, 6), np.int8)
PROBLEM = jb.im2col_problem(X, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel_shape": 5}, "larger than the padded image"),
        ({"kernel_shape": (3, 0)}, "the filter's shape must be"),
        ({"groups": 4}, "groups=4 does not divide the 6 channels"),
        ({"pad_value": 128}, "pad_value 128 is not a value of .* int8"),
        ({"pad_value": -np.inf}, "pad_value -inf is not"),
        ({"pad_value": [1, 2]}, "pad_value must be one value"),
        ({"window": jb.Window.over((1, 3, 2))}, r"within the output pixels, .* \(1, 2, 2\)"),
        ({"window": jb.Window.over((2, 2))}, "within the output pixels"),
        (
            {"problem": dataclasses.replace(PROBLEM, in_alignment=4)},
            "in_alignment=4 does not divide 6",
        ),
        ({"problem": PROBLEM, "channels_first": True}, "in_alignment=2 does not divide 1"),
        (
            {"problem": dataclasses.replace(PROBLEM, out_alignment=8, block_shape=(8, 8))},
            "out_alignment=8 does not divide the patch matrix's 54 columns",
        ),
        ({"problem": PROBLEM, "dtype": np.int32}, "out_dtype is int8, but this call's is int32"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        jb.im2col(**{"x": X, "kernel_shape": 3} | changes)


def test_bad_descriptions_and_patches_are_named():
    with pytest.raises(ValueError, match="out_alignment=2 does not divide a block's 7 columns"):
        dataclasses.replace(PROBLEM, block_shape=(4, 7))
    with pytest.raises(ValueError, match=r"patches of shape \(1, 2, 2, 54\) .* got \(1, 4, 4, 6\)"):
        jb.col2im(X, X.shape, 3)
