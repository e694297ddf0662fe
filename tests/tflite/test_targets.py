"""The runtimes for other targets: LiteRT without its delegate, Arm, and microcontrollers."""

import pathlib

import numpy as np
import pytest

import jaxblock as jb
from tests import reference
from tests.support import assert_same
from tests.targets import ALL_CASES
from tests.tflite import arm_cases, cases, stateful_cases, ties
from tests.tflite.cases import Cases
from tests.tflite.test_operators import assert_matches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RECORDED = pathlib.Path(__file__).parent.parent / "vectors" / "litert_arm.npz"
ARM = [(runtime, name) for runtime, names in arm_cases.GRAPHS.items() for name in names]


@pytest.mark.parametrize(("runtime", "name"), ARM if ALL_CASES else [ARM[2], ARM[4], ARM[7]])
def test_arm_runtimes_equal_what_litert_gave_there(runtime, name):
    with np.load(RECORDED) as arrays:
        model = jb.tflite.load(arrays[f"{name}/file"].tobytes(), runtime)
        results = model(*(arrays[f"{name}/input/{i}"] for i in range(len(model.inputs))))
        for place, result in enumerate(results):
            assert_same(result, arrays[f"{name}/{runtime}/{place}"])


def global_means(c):
    for count, channels in ((2, 50), (3, 7), (7, 64)):
        x = c.random((count, 2, channels), c.centred(0.25, 21))
        y = c.result((1, 1, channels), c.centred(c.rng.choice([0.5, 0.3]), -9))
        c.op("MEAN", [x, c.constant([1, 2])], y, KeepDims=True)
    reals = np.float32(np.arange(-200, 203) / 2) * np.float32(0.3)
    for part in (reals, reals[:14:2] + 0.15, reals[301:315:2], reals[101:115:2]):
        x = c.feed(np.tile(part, (c.batch, 1)))
        c.op("QUANTIZE", [x], c.result(part.shape, c.centred(0.3, 3)))


FAMILIES = [global_means]
if ALL_CASES:
    FAMILIES += [cases.weighted, cases.binary, cases.reductions, cases.unary]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_builtin_equals_litert_without_its_delegate(family, dtype):
    family(c := Cases(dtype, seed=0))
    assert_matches(c, "builtin")


def test_cmsis_nn_is_micro_and_its_other_build_rounds_once():
    op = ties.dense(c := Cases("int8", seed=0))
    w, bias = (c.tensors[index]["data"] for index in op.inputs[1:])
    sums = reference.matmul(c.samples[0], w.T, a_zero_point=3, bias=bias)
    for runtime, rounding in (("cmsis-nn", "double"), ("micro-single", "single")):
        expected = reference.fixed_point(sums, 2**30, 3, 3, rounding=rounding)
        assert_same(jb.tflite.load(c.build(), runtime)(*c.samples), expected)


@pytest.mark.parametrize(
    ("runtime", "add", "cause"),
    [
        ("cmsis-nn", lambda c: ties.binary(c, "MUL"), "has not been compared"),
        ("micro-single", ties.binary, "single-rounding build is not known"),
        ("xnnpack-arm", lambda c: c.tensors[ties.mean(c).output].update(axis=1), "for Arm"),
        ("xnnpack-arm", lambda c: stateful_cases.lstm(c, c.random((1, 2)), "norms"), "for Arm"),
        ("xnnpack-a53", lambda c: stateful_cases.lstm(c, c.random((1, 2)), "projection"), "Arm"),
    ],
)
def test_an_unknown_rule_is_warned_of(runtime, add, cause):
    add(c := Cases("int8", seed=0))
    with pytest.warns(UserWarning, match=cause):
        jb.tflite.load(c.build(), runtime)
