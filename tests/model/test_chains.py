"""Pointwise layers around a sum as one Hopper kernel, held to LiteRT's results."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.backends import choice
from jaxblock.model import profiling
from pallas_kernels.gpu.hopper import chain_tiles
from tests.bounds import within_bounds
from tests.model.networks import Network
from tests.support import assert_same
from tests.targets import (
    ON_HOPPER,
    needs_gpu_kernels,
    not_on_gpu,
    pretend,
    run,
    sampled,
)
from tests.tflite import live

pytestmark = needs_gpu_kernels


@pytest.fixture
def always(monkeypatch):
    """Every chain pays, and the more for each layer that it has."""
    with_saving(monkeypatch, lambda sizes: len(sizes.layers))


def with_saving(monkeypatch, saving):
    choose = chain_tiles.choose
    monkeypatch.setattr(chain_tiles, "choose", lambda s, *rest: (choose(s, *rest)[0], saving(s)))


def force(monkeypatch, consumers):
    """On two blocks, so that every warpgroup has several turns."""
    tiles = chain_tiles.Tiles(64, consumers, 2)
    monkeypatch.setattr(chain_tiles, "choose", lambda sizes, *_: (tiles, len(sizes.layers)))


def block(channels, features, shortcut, following, side=5, activation="relu"):
    """The network and its outputs. A layer whose size is 0 is left out."""
    n = Network(batch=3)
    x, b = n.random((side, side, channels)), n.random((side, side, shortcut or features))
    b = n.conv(b, features) if shortcut else b
    y = n.binary("ADD", n.conv(x, features), b, activation)
    return n, [y, *([n.conv(y, following, activation=activation)] if following else [])]


def loaded(n, outputs, runtime="reference"):
    content = n.build(outputs)
    expected = live.run(runtime, content, *n.samples)
    assert all(len(np.unique(y)) > 20 for y in expected), "equal constants would prove nothing"
    return jb.tflite.load(content, runtime), expected


def ops(model, *samples):
    with jb.use_backend("mosaic_gpu", interpret=True):
        return [plan.op for plan in jb.explain(model, *samples)]


def assert_all_same(results, expected):
    for actual, values in zip(jax.tree.leaves(results), expected, strict=True):
        assert_same(actual, values)


# (channels, features, shortcut, following), then the warpgroups on a card, then the runtime.
CASES = [
    ((48, 80, 16, 48), 3, "reference"),
    ((64, 256, 64, 64), 3, "xnnpack"),
    ((64, 256, 0, 128), 3, "reference"),
    ((144, 144, 0, 16), 2, "micro"),
    ((144, 32, 0, 96), 2, "reference"),
    ((16, 128, 0, 32), 4, "xnnpack"),
    ((64, 256, 0, 64), 4, "reference"),
    ((32, 128, 160, 0), 2, "xnnpack"),
]


@pytest.mark.parametrize("case", CASES if ON_HOPPER else sampled(CASES, 3), ids=str)
def test_a_chain_gives_what_its_layers_do(case, always, monkeypatch):
    sizes, consumers, runtime = case
    force(monkeypatch, consumers)
    n, outputs = block(*sizes, side=29 if ON_HOPPER else 9, activation=(None, "relu")[sizes[2] > 0])
    model, expected = loaded(n, outputs, runtime)
    assert ops(model, *n.samples) == ["chain"]
    with within_bounds(monkeypatch):
        assert_all_same(run("mosaic_gpu", model, *n.samples), expected)


def test_a_chain_is_called_at_once_and_under_vmap(always):
    n, outputs = block(16, 32, 16, 16, side=3)
    model, expected = loaded(n, outputs)
    with jb.use_backend("mosaic_gpu", interpret=not ON_HOPPER):
        assert_all_same(model(*n.samples), expected)
        mapped = jax.vmap(model)(*(x[:, None] for x in n.samples))
    assert_all_same(mapped, [y[:, None] for y in expected])


@not_on_gpu
def test_a_chain_that_was_planned_for_a_gpu_runs_on_a_cpu(always):
    n, outputs = block(16, 32, 16, 16)
    model, expected = loaded(n, outputs)
    with pretend("NVIDIA H100 80GB HBM3"):
        (plan,) = jb.explain(model, *n.samples)
        traced = jax.jit(model).trace(*n.samples)
    assert (plan.op, plan.backend) == ("chain", "mosaic_gpu")
    assert_all_same(traced.lower().compile()(*n.samples), expected)


def test_a_layer_that_is_read_twice_or_is_not_pointwise_stays_out(always):
    n = Network()
    x = n.random((6, 6, 16))
    kept = n.conv(x, 32)
    first = n.binary("ADD", n.conv(x, 32), kept)
    strided = n.conv(first, 16, stride=2)
    second = n.binary("ADD", n.conv(n.conv(x, 16, 3, 2), 32), n.conv(strided, 32, 3))
    outputs = [kept, first, n.swish(n.conv(second, 16)), n.conv(second, 24), n.conv(second, 144)]
    assert set(ops(jb.tflite.load(n.build(outputs)), *n.samples)) == {"qconv"}


def test_a_strided_shortcut_leaves_the_sum_to_a_layer_that_can_chain(always):
    n = Network()
    x = n.random((6, 6, 16))
    y = n.binary("ADD", n.conv(n.conv(x, 16, 3, 2), 32), n.conv(x, 32, stride=2))
    model = jb.tflite.load(n.build([y, n.conv(y, 16)]))
    assert ops(model, *n.samples) == ["qconv", "qconv", "chain"]


def test_a_layer_belongs_to_one_chain(always):
    n = Network()
    x = n.random((4, 4, 32))
    for _ in range(2):
        x = n.binary("ADD", n.conv(n.conv(x, 32), 32), n.conv(x, 32))
    model, expected = loaded(n, [x])
    with jb.use_backend("mosaic_gpu", interpret=not ON_HOPPER):
        planned = profiling.steps(model, 3)
        assert_all_same(model(*n.samples), expected)
    assert [step.plans[0].op for step in planned].count("chain") == 2
    assert sorted(i for step in planned for i in step.call.layers) == list(range(8))


def test_models_chain_only_where_it_pays(monkeypatch):
    def kinds(saving, side):
        with_saving(monkeypatch, lambda _: saving)
        n, outputs = block(16, 32, 16, 16, side)  # Each side is traced anew.
        return ops(jb.tflite.load(n.build(outputs)), *n.samples)

    assert kinds(1, 2) == ["chain"]
    assert kinds(-1, 4) == ["qconv"] * 3
    with choice.unfused():
        assert kinds(1, 6) == ["qconv"] * 3


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"channels": 24}, "multiples of 16"),
        ({"following": 144}, "at most 128 features"),
        ({"channels": 512, "features": 2048}, "shared memory"),
        ({"channels": 1536, "features": 64}, "registers"),
        ({"rows": 2**25}, "31 bits"),
    ],
)
def test_a_chain_says_what_it_cannot_take(change, reason):
    sizes = chain_tiles.Sizes(2**16, 64, 256, 64, 64)
    assert chain_tiles.why_not(sizes) is None
    assert reason in chain_tiles.why_not(dataclasses.replace(sizes, **change))
