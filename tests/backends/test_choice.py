import functools

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.backends import target
from jaxblock.backends.gpu import hopper
from tests import reference
from tests.support import assert_same, random_integers
from tests.targets import HAS_GPU_KERNELS, lower_for_gpu, needs_gpu_kernels, needs_hopper, pretend

X, W = (random_integers(np.random.default_rng(0), s) for s in [(1, 6, 6, 16), (3, 3, 16, 16)])
GROUPED = W[:, :, :2]


def network(x):
    x = jb.qconv(x, W, output=jb.FixedPoint(2**30, 9))
    return jb.qconv(x, GROUPED, groups=8)


@needs_gpu_kernels
def test_explain_lists_each_call_and_the_reasons():
    with pretend("NVIDIA H100 80GB HBM3"):
        plans = jb.explain(jax.jit(network), jax.ShapeDtypeStruct(X.shape, X.dtype))
    assert str(plans) == (
        "qconv int8[1, 6, 6, 16] x int8[3, 3, 16, 16] -> int8[1, 4, 4, 16]: mosaic_gpu\n"
        "qconv int8[1, 4, 4, 16] x int8[3, 3, 2, 16] -> int32[1, 2, 2, 16]: xla\n"
        "    not mosaic_gpu: it has no grouped convolution but the depthwise one\n"
        "    not mosaic_mma: it has no grouped convolution but the depthwise one\n"
        "    not mosaic_tpu: it needs a TPU v5e, v5p, v6e or 7x, but the target is "
        "NVIDIA H100 80GB HBM3\n"
        "    not native: it needs a CPU, but the target is NVIDIA H100 80GB HBM3"
    )


def test_explain_sees_through_a_cached_trace():
    jitted = jax.jit(network)
    jitted.trace(X)
    assert [len(jb.explain(jitted, X)) for _ in range(2)] == [2, 2]


@pytest.mark.parametrize(
    ("kind", "is_hopper"),
    [
        *(("NVIDIA " + name, True) for name in ("H100L-94C", "H20", "GH200 480GB")),
        *(("NVIDIA " + name, False) for name in ("A100-SXM4-40GB", "L4", "B200", "GB200")),
        ("Tesla T4", False),
    ],
)
def test_of_absent_cards_only_a_hopper_takes_the_kernels(kind, is_hopper):
    program = lower_for_gpu(jb.qconv, X, W, device_kind=kind)
    assert ("mosaic_gpu" in program) == (is_hopper and HAS_GPU_KERNELS)


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("kind", "capability", "is_hopper"),
    [("GRID vGPU", "9.0", True), ("NVIDIA H100", "10.0", False)],
)
def test_a_compute_capability_counts_for_more_than_a_name(kind, capability, is_hopper):
    device = target.Target(kind, 132, False, capability)
    assert (hopper.BACKEND.why_not(device, False) is None) == is_hopper


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("capability", "backend"),
    [
        *((each, "mosaic_mma") for each in ("8.0", "8.6", "8.9", "10.0", "12.0")),
        *((each, "xla") for each in ("7.5", "gfx942")),
        ("9.0", "mosaic_gpu"),
    ],
)
def test_auto_goes_by_the_compute_capability(capability, backend):
    with pretend(f"card {capability}", capability=capability):
        assert jb.explain(jb.qconv, X, W)[0].backend == backend


def test_auto_still_runs_when_the_operands_are_not_on_the_gpu():
    with pretend("NVIDIA H100"):
        lowered = jax.jit(jb.qconv).trace(X, W).lower(lowering_platforms=("cpu",))
    assert "mosaic_gpu" not in lowered.as_text()


@needs_hopper
def test_one_function_runs_on_the_card_and_on_the_cpu():
    jitted = jax.jit(jb.qconv)
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        x = jax.device_put(X, device)
        assert ("mosaic_gpu" in jitted.lower(x, W).as_text()) == (device.platform == "gpu")
        assert_same(jitted(x, W), reference.conv(X, W))
        assert_same(jb.qconv(x, W), reference.conv(X, W))


@needs_gpu_kernels
def test_auto_avoids_kernels_where_xla_may_shard():
    device = jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
    mesh = jax.sharding.AbstractMesh((2,), ("x",), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        (outside,) = jb.explain(jb.qconv, X, W)
        mapped = jax.shard_map(jb.qconv, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
        sharded = jax.ShapeDtypeStruct(
            (4, *X.shape[1:]), X.dtype, sharding=jax.NamedSharding(mesh, jax.P("x"))
        )
        (inside,) = jb.explain(mapped, sharded, W)
    assert "shard_map" in outside.skipped["mosaic_gpu"]
    assert (outside.backend, inside.backend) == ("xla", "mosaic_gpu")


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("kind", "x", "w", "options", "reason"),
    [
        ("Tesla T4", X, W, {}, "needs a Hopper GPU, but the target is Tesla T4"),
        ("NVIDIA H100", X, GROUPED, {"groups": 8}, "no grouped convolution"),
        (
            "NVIDIA H100",
            np.tile(X[None], 4),
            np.tile(W[None], (4, 1)),
            {"strides": 2},
            "too few axes for a 3-D convolution",
        ),
    ],
)
def test_a_backend_asked_for_by_name_says_why_not(kind, x, w, options, reason):
    with (
        pretend(kind),
        pytest.raises(ValueError, match=f"'mosaic_gpu' cannot run qconv .*{reason}"),
    ):
        jb.explain(jb.qconv, x, w, backend="mosaic_gpu", **options)


@pytest.mark.skipif(HAS_GPU_KERNELS, reason="this JAX runs the kernels")
def test_an_older_jax_says_which_it_needs():
    with pytest.raises(ValueError, match=r"needs JAX 0\.11\.2 or later"):
        jb.qconv(X, W, backend="mosaic_gpu", interpret=True)


@needs_gpu_kernels
def test_use_backend_reaches_into_a_function_that_was_jitted_before():
    jitted = jax.jit(jb.qconv)
    with pretend("NVIDIA H100"):
        programs = [str(jitted.trace(X, W).jaxpr)]
        with jb.use_backend("xla"):
            programs.append(str(jitted.trace(X, W).jaxpr))
            assert jb.explain(jb.qconv, X, W, backend="mosaic_gpu")[0].backend == "mosaic_gpu"
        programs.append(str(jitted.trace(X, W).jaxpr))
    assert ["int8_conv" in program for program in programs] == [True, False, True]


def test_auto_interprets_only_when_asked_and_announces_xla():
    assert not jb.explain(jb.qconv, X, W)[0].interpret
    with jb.use_backend("auto", interpret=True):
        (plan,) = jb.explain(jb.qconv, X, W)
        assert (plan.backend, plan.interpret) == (
            "mosaic_gpu" if HAS_GPU_KERNELS else "mosaic_tpu",
            True,
        )
        assert not jb.explain(jb.qconv, X, W, interpret=False)[0].interpret
        with pytest.warns(UserWarning, match="no kernel can be interpreted"):
            jb.qconv(X, GROUPED, groups=8)


@needs_gpu_kernels
def test_prepack_follows_the_backend_that_would_run():
    with pretend("NVIDIA H100"):
        assert jax.eval_shape(jb.prepack, W).layout.tag == "ohwI16i"
        assert jax.eval_shape(lambda w: jb.prepack(w, groups=8), GROUPED).layout.tag == "hwio"


@needs_gpu_kernels
@pytest.mark.parametrize("backend", ["mosaic_gpu", "mosaic_mma"])
def test_a_caller_can_choose_tiles(backend):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (2, 70, 70), np.int8)
    layer = functools.partial(jb.qmatmul, backend=backend, interpret=True)
    best = jb.explain(layer, a, b)[0].tiles
    wanted = {"n": 32 if best["n"] > 32 else 64, "k": 64}
    settings = jb.explain(layer, a, b, tiles=wanted)[0].tiles
    assert settings == settings | wanted
    assert jb.explain(layer, a, b, tiles=settings)[0].tiles == settings
    assert_same(layer(a, b, tiles=wanted), reference.matmul(a, b))


@needs_gpu_kernels
def test_only_a_dense_layer_on_a_gpu_has_tiles():
    depthwise = np.ones((3, 3, 1, X.shape[-1]), np.int8)
    options = {"groups": X.shape[-1], "backend": "mosaic_gpu", "interpret": True}
    assert jb.explain(jb.qconv, X, depthwise, **options)[0].tiles is None
    assert jb.explain(jb.qconv, X, W, backend="xla")[0].tiles is None


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("sizes", "tiles"),
    [
        ((64, 8192, 32), {"splits": 2}),
        ((2**16 + 2**12, 2048, 32), {"thins": 1, "m": 64, "team": 2}),
        ((4096, 256, 1024), {"resident": 1, "n": 32}),
    ],
    ids=str,
)
def test_the_interpreter_takes_the_tiles_that_a_card_does(sizes, tiles):
    a, b = (jax.ShapeDtypeStruct(shape, np.int8) for shape in (sizes[:2], sizes[1:]))
    layer = functools.partial(jb.qmatmul, backend="mosaic_gpu", tiles=tiles)
    with pretend("NVIDIA H100 80GB HBM3"):
        (on_card,) = jb.explain(layer, a, b)
    assert jb.explain(layer, a, b, interpret=True)[0].tiles == on_card.tiles


@needs_gpu_kernels
@pytest.mark.parametrize("tiles", [{"splits": 1}, {"thins": 0}], ids=str)
def test_turning_off_what_the_sliding_kernel_lacks_keeps_that_kernel(tiles):
    x, w = jax.ShapeDtypeStruct((256, 224, 224, 3), np.int8), np.ones((7, 7, 3, 64), np.int8)
    options = {"strides": 2, "padding": 3, "output": jb.FixedPoint(2**30, 9), "tiles": tiles}
    with pretend("NVIDIA H100 80GB HBM3"):
        assert jb.explain(jb.qconv, x, w, backend="mosaic_gpu", **options)[0].tiles["sliding"]


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tiles": {"splits": 7}}, "allows .1.*; that depends on the batch, and on any vmap"),
        ({"tiles": {"sliding": 0, "strip": 4}, "output": jb.FixedPoint(2**30, 9)}, "no such set"),
        ({"tiles": {"rows": 64}}, "no setting 'rows'; there are m, n, k, consumers, "),
        ({"tiles": {"m": 256, "n": 256}}, r"n=256, but this layer with .*256. allows .32, 64."),
        ({"tiles": (64, 64)}, "must map names to integers"),
        ({"backend": "auto"}, "needs backend='mosaic_gpu' or 'mosaic_mma', not 'auto'"),
        ({"groups": 8}, "for dense layers, but this has 8 groups"),
    ],
)
def test_tiles_that_cannot_be_had_are_refused(options, cause):
    options = {"tiles": {"n": 64}, "backend": "mosaic_gpu", "interpret": True} | options
    with pytest.raises((ValueError, TypeError), match=cause):
        jb.qconv(X, GROUPED if "groups" in options else W, **options)
