"""Models that keep a state, against the live runtimes."""

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.cli import main
from tests.support import assert_same
from tests.targets import ALL_CASES
from tests.tflite import live, stateful_cases
from tests.tflite.cases import Cases

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FRAMES, STREAMS = 1000 if ALL_CASES else 100, 2
RUNTIMES = live.RUNTIMES if ALL_CASES else ("micro", "xnnpack")


@pytest.mark.parametrize(
    ("family", "runtime"),
    [(family, runtime) for family in stateful_cases.STATEFUL for runtime in RUNTIMES]
    + [(stateful_cases.richer_lstms, "reference")],
)
def test_streams_under_scan_equal_the_runtime(family, runtime):
    family(c := Cases("int8", seed=0, batch=FRAMES * STREAMS), runtime)
    model = jb.tflite.load(c.build(), runtime)
    frames = [x.reshape(FRAMES, STREAMS, *x.shape[1:]) for x in c.samples]
    start = model.initial_state(STREAMS)
    _, results = jax.lax.scan(lambda state, xs: model.step(state, *xs)[::-1], start, frames)
    for stream in range(STREAMS):
        expected = live.run(runtime, c.build(), *(x[:, stream] for x in frames))
        for result, values in zip(results, expected, strict=True):
            assert len(np.unique(values)) > 30, "saturated results would prove little"
            assert_same(result[:, stream], values)


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_float_lstms_are_close(runtime):
    stateful_cases.float_lstms(c := Cases("int8", seed=0, batch=4), runtime)
    with pytest.warns(UserWarning, match="close, not exact"):
        model = jb.tflite.load(c.build(), runtime)
    results = model.trace(*c.samples, stream=True)
    for result, values in zip(results, live.run(runtime, c.build(), *c.samples), strict=True):
        np.testing.assert_allclose(result, values, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def buffered():
    stateful_cases.resources(c := Cases("int8", seed=0, batch=7))
    return c.build(), jb.tflite.load(c.build()), c.samples[0]


def test_a_call_starts_every_sample_afresh(buffered):
    content, model, x = buffered
    alone = [live.run("reference", content, sample[None]) for sample in x]
    stepped, _ = model.step(model.initial_state(len(x)), x)
    for called, once, *expected in zip(model(x), stepped, *alone, strict=True):
        assert_same(called, np.concatenate(expected))
        assert_same(once, called)


def test_each_device_runs_its_own_streams():
    stateful_cases.lstm(c := Cases("int8", seed=0, batch=4), c.random((3, 7), (0.02, -9)))
    model, split = jb.tflite.load(c.build()), jax.P("batch")
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), "batch")
    shared = jax.jit(jax.shard_map(model, mesh=mesh, in_specs=split, out_specs=split))
    alone = [live.run("reference", c.build(), x[None])[0] for x in c.samples[0]]
    assert_same(shared(*c.samples), np.concatenate(alone))


def test_a_model_with_no_state_steps_too():
    c = Cases("int8", seed=0)
    c.op("RELU", [c.random((3,))], c.result((3,)))
    model = jb.tflite.load(c.build())
    y, state = model.step(model.initial_state(2), *c.samples)
    assert state == ()
    assert_same(y, model(*c.samples))


def test_a_stream_is_traced_and_compared(buffered):
    content, model, x = buffered
    trace = model.trace(x, stream=True)
    assert [y is None for y in trace] == [layer.output is None for layer in model.layers]
    assert [layer.kind for layer in model.layers[:2]] == ["CALL_ONCE", "VAR_HANDLE"]
    dump = live.layers(content, model, x)
    assert jb.tflite.compare(model, dump, x, stream=True).first is None
    assert jb.tflite.compare(model, dump, x).first.position[0] == 1


def test_the_command_carries_a_stream_across_batches(buffered, tmp_path, capsys):
    content, _, x = buffered
    file, data, out = (str(tmp_path / name) for name in ("m.tflite", "x.npy", "y.npz"))
    (tmp_path / "m.tflite").write_bytes(content)
    np.save(data, x)
    assert not main(["run", file, data, "--stream", "--batch-size", "3", "-o", out])
    for key, values in zip(np.load(out), live.run("reference", content, x), strict=True):
        assert_same(np.load(out)[key], values)
    assert not main(["compare", file, data, "--stream", "--against", "micro", "--check"])
    assert not main(["inspect", file])
    assert "2 variable(s), 12 bytes" in capsys.readouterr().out
    assert not main(["run", file, data])
    assert "each sample starts afresh" in capsys.readouterr().err
    assert main(["run", "--stream"])
    assert "keeps no state" in capsys.readouterr().err


def test_a_wrong_state_is_refused(buffered):
    _, model, x = buffered
    for state in (model.initial_state(2), model.initial_state(7)[:1]):
        with pytest.raises(ValueError, match=r"like model.initial_state\(7\).*int8\[7, 2, 4\]"):
            model.step(state, x)
    with pytest.raises(ValueError, match="it comes before the inputs"):
        model.step(x, model.initial_state(7))


def test_part_of_a_model_keeps_the_variables_that_it_needs(buffered):
    content, whole, x = buffered
    part = jb.tflite.load(content, outputs=whole.outputs[0].name)
    assert len(part.initial_state()) == 1
    assert_same(part.trace(x, stream=True)[-1], live.run("reference", content, x)[0])


def test_variables_that_make_no_sense():
    def refused(change, cause):
        stateful_cases.resources(c := Cases("int8", seed=0))
        change(c)
        with pytest.raises(ValueError, match=cause):
            jb.tflite.load(c.build())

    refused(lambda c: c.operators.pop(0), "reads a variable that has not been assigned")
    refused(lambda c: c.subgraphs.pop(), "subgraph 1 is missing")
    refused(lambda c: c.op("ASSIGN_VARIABLE", [1, 0], []), "must keep its dtype and shape")
    refused(lambda c: c.op("READ_VARIABLE", [0], c.like(0)), "no earlier VAR_HANDLE")


@pytest.mark.parametrize(
    ("position", "tensor", "cause"),
    [(9, 1, "peephole"), (17, 1, "projection"), (21, 1, "norm"), (1, -1, "of_output")],
)
def test_an_lstm_with_half_of_a_feature_is_refused(position, tensor, cause):
    stateful_cases.lstms(c := Cases("int8", seed=0))
    c.operators[0][1][position] = tensor
    with pytest.raises(ValueError, match=f"it has {cause} parameters for"):
        jb.tflite.load(c.build())


def test_peepholes_that_litert_misreads_are_refused():
    c = Cases("int8", seed=0)
    stateful_cases.lstm(c, c.random((3, 7)), "peepholes", "projection")
    with pytest.raises(ValueError, match="peepholes beside a projection"):
        jb.tflite.load(c.build())
