"""A convolution and the stencil after it as one Hopper kernel, held to LiteRT's results."""

import dataclasses

import jax
import pytest

import jaxblock as jb
from pallas_kernels.gpu import forms
from pallas_kernels.gpu.hopper import conv_stencil_tiles as tiling
from tests.model.networks import Network
from tests.model.test_chains import assert_all_same, loaded, ops
from tests.targets import ON_HOPPER, needs_gpu_kernels, not_on_gpu, pretend, run, sampled
from tests.tflite.builder import SAME, VALID

pytestmark = needs_gpu_kernels


def force(monkeypatch, **wanted):
    """Fuses wherever it can, on two blocks, so that every consumer has several turns."""

    def choose(layers, cores, _):
        form, tiles = forms.first_with(list(wanted.items()), list(tiling.ranked(layers, cores)))
        ring = {} if form.slides else {"stages": 2}
        return forms.Choice(form, dataclasses.replace(tiles, blocks=2, **ring)), 1

    monkeypatch.setattr(tiling, "choose", choose)


def expanded(n, x):
    return n.conv(n.conv(x, 96, activation="relu"), None, 3, activation="relu")


def halved(n, x):
    return n.conv(n.conv(x, 36), None, 3, 2)


def swished(n, x):
    return n.swish(n.conv(n.swish(n.conv(x, 80)), None, 5))


def dilated(n, x):
    return n.conv(n.conv(x, 40), None, 2, padding=VALID, dilation=2)


def pooled_stem(n, x):
    return n.pool("MAX_POOL_2D", n.conv(x, 64, 7, 2, activation="relu"), 3, 2, SAME)


def mobile_stem(n, x):
    return n.conv(n.conv(x, 32, 3, 2, activation="relu"), None, 3)


# The layers, their image, their dtype and runtime, and the settings of the kernel.
CASES = [
    (expanded, (7, 9, 32), "int8", "reference", {"strip": 4, "n": 64, "m": 64, "team": 2}),
    (halved, (9, 10, 24), "int8", "xnnpack", {"strip": 2, "widened": 2, "n": 32, "consumers": 3}),
    (pooled_stem, (18, 16, 3), "int8", "reference", {"sliding": 0, "strip": 3, "unfolded": 2}),
    (swished, (6, 5, 48), "int8", "reference", {"strip": 3, "k": 32, "n": 96, "team": 1}),
    (mobile_stem, (11, 16, 3), "uint8", "reference", {"strip": 6, "unfolded": 3}),
    (dilated, (8, 30, 16), "int8", "micro", {"strip": 1, "consumers": 4, "team": 2}),
    (expanded, (14, 14, 144), "uint8", "reference", {"strip": 14, "m": 256, "k": 64}),
    (pooled_stem, (40, 48, 3), "uint8", "xnnpack", {"consumers": 4, "team": 4}),
    (pooled_stem, (14, 16, 3), "uint8", "reference", {"sliding": 1, "strip": 2}),
]


def network(layers, image, dtype="int8"):
    n = Network(dtype, batch=5 if ON_HOPPER else 2)
    return n, [layers(n, n.random(image))]


@pytest.mark.parametrize(
    "case", CASES if ON_HOPPER else sampled(CASES, 4), ids=lambda c: f"{c[0].__name__}-{c[2]}"
)
def test_the_kernel_gives_what_its_layers_do(case, monkeypatch):
    *layers, runtime, settings = case
    force(monkeypatch, **settings)
    n, outputs = network(*layers)
    model, expected = loaded(n, outputs, runtime)
    assert ops(model, *n.samples).count("conv_stencil") == 1
    assert_all_same(run("mosaic_gpu", model, *n.samples), expected)


def test_it_is_called_at_once_and_under_vmap(monkeypatch):
    force(monkeypatch)
    n, outputs = network(halved, (3, 4, 16))
    model, expected = loaded(n, outputs)
    with jb.use_backend("mosaic_gpu", interpret=not ON_HOPPER):
        assert_all_same(model(*n.samples), expected)
        mapped = jax.vmap(model)(*(x[:, None] for x in n.samples))
    assert_all_same(mapped, [y[:, None] for y in expected])


@not_on_gpu
@pytest.mark.parametrize("case", [(expanded, (4, 4, 16)), (pooled_stem, (8, 8, 3))])
def test_layers_that_were_planned_for_a_gpu_run_on_a_cpu(case, monkeypatch):
    force(monkeypatch)
    n, outputs = network(*case)
    model, expected = loaded(n, outputs)
    with pretend("NVIDIA H100 80GB HBM3"):
        (plan,) = jb.explain(model, *n.samples)
        traced = jax.jit(model).trace(*n.samples)
    assert (plan.op, plan.backend) == ("conv_stencil", "mosaic_gpu")
    assert_all_same(traced.lower().compile()(*n.samples), expected)


def test_what_does_not_fit_stays_apart(monkeypatch):
    force(monkeypatch)
    n = Network()
    x, wide = n.random((6, 5, 16)), n.random((6, 6, 64))
    kept = n.conv(x, 32)
    firsts = [kept, n.conv(x, 6), n.conv(wide, 32, 3), n.binary("ADD", n.conv(x, 16), x)]
    outputs = [kept, *(n.conv(y, None, 3) for y in firsts)]
    outputs += [n.pool("MAX_POOL_2D", n.conv(x, 32), activation="relu")]
    outputs += [n.pool("AVERAGE_POOL_2D", n.conv(x, 32))]
    assert "conv_stencil" not in ops(jb.tflite.load(n.build(outputs)), *n.samples)
