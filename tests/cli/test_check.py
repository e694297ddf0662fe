import functools
import itertools

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.backends import choice
from jaxblock.backends.xla import products
from jaxblock.cli import check
from jaxblock.cli.check.cases import cases
from tests.support import assert_same
from tests.targets import HAS_NATIVE, ON_HOPPER, lower_for_gpu, needs_gpu_kernels, pretend


def only(monkeypatch, change, count=1):
    """The first cases, changed."""
    monkeypatch.setattr(
        check, "cases", lambda rng: map(change, itertools.islice(cases(rng), count))
    )


def named(name):
    (case,) = (case for case in cases(np.random.default_rng(0)) if case.name == name)
    return case


def test_every_case_is_equal_on_this_device(command):
    lines = command("check").splitlines()
    assert lines[0].startswith("Device: ")
    assert lines[-1].startswith("PASSED: all ")
    assert ("native" in lines[1]) == HAS_NATIVE
    rows = [line for line in lines if " equal" in line]
    assert all(row.endswith("equal") or row.startswith("fused") for row in rows)  # Last is xla.
    backends = [case.backend for case in cases(np.random.default_rng(0))]
    assert len(rows) == len(backends) - backends.count("mosaic_gpu") * (not ON_HOPPER)
    assert any(line.startswith("fused") for line in lines) == ON_HOPPER


def test_a_backend_that_is_off_by_one_fails(command, monkeypatch):
    for name in ("on_cpu", "on_gpu"):
        right = getattr(products, name)
        monkeypatch.setattr(products, name, lambda *a, right=right, **k: right(*a, **k) + 1)
    # With a shape of its own, so that no other test has compiled it or will reuse it.
    only(
        monkeypatch,
        lambda c: c._replace(arrays=(c.arrays[0][:701], c.arrays[1]), expected=c.expected[:701]),
    )
    printed = command("check --seed 5", status=1)
    assert "matmul, on xla: " in printed
    assert "values differ, first " in printed
    assert printed.splitlines()[-1].startswith("FAILED: 1 of ")


def test_a_kernel_that_does_not_compile_fails_and_the_rest_go_on(command, monkeypatch):
    def refuse(_):
        raise RuntimeError("ptxas failed")

    only(monkeypatch, lambda case: case, count=2)
    monkeypatch.setattr(check, "jax", type("Jax", (), {**vars(check.jax), "jit": refuse}))
    printed = command("check", status=1)
    assert printed.count("on xla: RuntimeError: ptxas failed") == 2


def test_a_device_that_a_kernel_has_crashed_still_gets_its_verdict(command, monkeypatch):
    def crashed(_):
        raise jax.errors.JaxRuntimeError("CUDA_ERROR_ILLEGAL_ADDRESS")

    only(monkeypatch, lambda case: case)
    monkeypatch.setattr(check, "jax", type("Jax", (), {**vars(jax), "device_put": crashed}))
    *_, fault, verdict = command("check", status=1).splitlines()
    assert fault == "matmul, on xla: JaxRuntimeError: CUDA_ERROR_ILLEGAL_ADDRESS"
    assert verdict.startswith("FAILED: ")


@pytest.mark.parametrize("kind", [ValueError, NotImplementedError])
def test_an_error_while_tracing_is_a_failure_on_every_backend(command, monkeypatch, kind):
    def broken(*_):
        raise kind("no such layout")

    only(monkeypatch, lambda case: case._replace(function=broken))
    lines = command("check", status=1).splitlines()
    count = len(lines[1].split(","))
    assert lines[-1] == f"FAILED: {count} of {count} runs."


def test_a_case_that_a_backend_declines_is_no_failure():
    grouped = named("grouped")
    with pretend("NVIDIA L4", capability="8.9"):
        assert check._outcome(grouped, "mosaic_mma") == ("-", None)


def test_a_case_for_one_backend_is_left_out_on_others_and_must_run_on_its_own():
    grouped = named("grouped")._replace(backend="mosaic_mma")
    assert check._outcome(grouped, "xla") == ("-", None)
    with pretend("NVIDIA L4", capability="8.9"):
        word, why = check._outcome(grouped, "mosaic_mma")
    assert word == "FAILS" and "cannot run qconv" in why


@needs_gpu_kernels
@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("fused: 1x1s around a sum", "int8_chain"),
        ("fused: 1x1, depthwise", "int8_conv_depthwise"),
        ("fused: 7x7, max pool", "int8_sliding_conv_max_pool"),
    ],
)
def test_hoppers_fused_kernels_are_run(name, kernel, monkeypatch):
    case = named(name)
    assert len(np.unique(case.expected)) > 100
    with jb.use_backend("mosaic_gpu"):
        assert kernel in lower_for_gpu(case.function, *case.arrays)
    use_backend = functools.partial(choice.use_backend, interpret=not ON_HOPPER)
    monkeypatch.setattr(choice, "use_backend", use_backend)
    assert check._outcome(case, "mosaic_gpu") == ("equal", None)


def test_cudnn_is_given_a_matmul_at_the_bound_on_its_sums():
    case = named("matmul, sums up to 2**24")
    assert case.expected.max() == 2**24
    program = lower_for_gpu(case.function, *case.arrays, device_kind="Tesla T4")
    assert "stablehlo.convolution" in program


def test_the_models_answers_are_literts():
    pytest.importorskip("ai_edge_litert")
    from jaxblock.cli.job import DIGITS_MODEL
    from tests.tflite import live

    *_, case = cases(np.random.default_rng(0))
    assert_same(case.expected, live.run("reference", DIGITS_MODEL.read_bytes(), *case.arrays)[0])
