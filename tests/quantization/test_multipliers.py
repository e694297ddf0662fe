import jax
import numpy as np
import pytest

import jaxblock as jb
from tests import peers, reference
from tests.support import assert_same


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        (0, (0, 0)),
        (1, (2**30, -1)),
        (3, (1610612736, -2)),
        (0.1, (1717986918, 3)),
        (np.float32(0.1), (1717986944, 3)),
        (1 - 2**-33, (2**30, -1)),
        (0.5 + 2**-32, (2**30 + 1, 0)),
        (2**-32, (2**30, 31)),
        (2**-33, (0, 0)),
    ],
)
def test_quantize_multiplier(scale, expected):
    assert jb.quantize_multiplier(scale) == expected


def test_float32_scales_give_arms_multipliers():
    for case in peers.load("acl_multiplier"):
        scale = np.float32(case["scale"])
        if scale < 0:
            with pytest.raises(ValueError, match="not negative"):
                jb.quantize_multiplier(scale)
        elif 2**-32 <= scale < 1e-5:
            # Arm 20.08 flushes these to zero. Its later releases do not, and nor do we.
            multiplier, shift = jb.quantize_multiplier(scale)
            assert (case["multiplier"], multiplier * 2.0 ** (-31 - shift)) == (0, scale)
        else:
            assert jb.quantize_multiplier(scale) == (case["multiplier"], case["shift"])


def test_activations_become_bounds():
    acc = np.arange(-300, 300)
    assert jb.output_stage(1, 1, 1, -5, activation="relu")(acc).min() == -5
    relu6 = jb.output_stage(1, 0.8, 0.8, -5, activation="relu6")(acc)
    assert (relu6.min(), relu6.max()) == (-5, 3), "6 / 0.8 is a tie, which goes away from zero"
    assert jb.output_stage(1e-20, 1e-18, 2e-38, activation="relu6")(acc).max() == 127


def test_a_channel_of_zero_weights_may_have_scale_zero():
    assert jb.output_stage(1, [0, 1], 1, 3)([50, 50]).tolist() == [3, 53]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: jb.output_stage(np.nan, 1, 1), ValueError, "x_scale must be finite.* nan"),
        (lambda: jb.output_stage(1, [1, -1], 1), ValueError, "w_scale .* has -1"),
        (lambda: jb.output_stage(1, 1, 0), ValueError, "y_scale must be finite and positive"),
        (lambda: jb.output_stage(1, 1, 1e-12), ValueError, "reaches 1e\\+12"),
        (
            lambda: jb.output_stage(1, [1, 1], [1] * 3),
            ValueError,
            r"w_scale \(2,\), y_scale \(3,\)",
        ),
        (lambda: jb.output_stage(1, 1, 1, -1, dtype=np.uint8), ValueError, "outside uint8"),
        (lambda: jb.output_stage(1, 1, 1, activation="gelu"), ValueError, "not 'gelu'"),
        (lambda: jax.jit(jb.output_stage)(1.0, 1.0, 1.0), TypeError, "needs concrete values"),
        (lambda: jb.arm_output_stage("DOWN"), ValueError, "QUANTIZE_DOWN_FIXEDPOINT"),
        (lambda: jb.arm_output_stage("QUANTIZE_DOWN_FLOAT"), ValueError, "real_multiplier"),
        (
            lambda: jb.arm_output_stage("QUANTIZE_DOWN", gemmlowp_multipliers=[1, 2]),
            ValueError,
            "got 0 and 2",
        ),
    ],
)
def test_bad_arguments_are_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_arms_float_stage_adds_its_offset_before_rounding():
    acc = np.arange(-40, 40)
    stage = jb.arm_output_stage(
        "QUANTIZE_DOWN_FLOAT", gemmlowp_real_multiplier=0.25, gemmlowp_offset=20
    )
    assert_same(stage(acc), reference.float_scale(acc, 0.25, 20, rounding="away", dtype=np.uint8))
    assert stage(-2) == 20


def test_arms_int16_stage_ignores_its_offset():
    fields = {"gemmlowp_multiplier": 2**30, "gemmlowp_offset": 9, "output_data_type": "QSYMM16"}
    assert_same(jb.arm_output_stage("QUANTIZE_DOWN_FIXEDPOINT", **fields)(2000), np.int16(1000))


def test_arms_per_channel_lists_apply_only_when_its_flag_allows():
    fields = {"gemmlowp_multiplier": 1, "gemmlowp_multipliers": [2, 3], "gemmlowp_shifts": [0, 0]}
    assert jb.arm_output_stage("QUANTIZE_DOWN", **fields)([1, 1]).tolist() == [2, 3]
    stage = jb.arm_output_stage("QUANTIZE_DOWN", is_quantized_per_channel=False, **fields)
    assert stage([1, 1]).tolist() == [1, 1]
