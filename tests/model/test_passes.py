"""Each pass on a graph that it must rewrite and on one that it must leave. No value changes."""

import itertools
import sys

import jax
import numpy as np
import pytest

import jaxblock as jb
from jaxblock.model import passes
from jaxblock.model.lowering.contractions import Contraction
from jaxblock.model.lowering.movement import Reshape
from jaxblock.model.lowering.reductions import MaxPool
from jaxblock.model.program import Constant
from tests.model.networks import TO_NCHW, TO_NHWC, Network, random_network
from tests.support import assert_same
from tests.targets import ALL_CASES, IS_REAL, MARKS, run
from tests.tflite import live
from tests.tflite.builder import VALID


def steps(model):
    """The fused program's steps, such as "Convolve+table", less those that take no work."""
    names = []
    for call in model._programs.fused.calls:
        step, name = call.step, type(call.step).__name__
        if isinstance(step, Contraction) and step.product.table is not None:
            name += "+table"
        if (addition := getattr(step, "addition", None)) is not None:
            name += f"+{type(addition).__name__}"
        if not isinstance(step, Constant | Reshape):
            names.append(name)
    return names


def checked(n, outputs=None, runtime="reference"):
    """The model, once its outputs have been found equal to the runtime's."""
    content = n.build(outputs)
    model = jb.tflite.load(content, runtime)
    expected = live.run(runtime, content, *n.samples)
    for actual, values in zip(jax.tree.leaves(model(*n.samples)), expected, strict=True):
        assert len(np.unique(values)) > 1, "equal constants would prove nothing"
        assert_same(actual, values)
    return model


@pytest.mark.parametrize("runtime", ["reference", "xnnpack"])
def test_a_uint8_model_is_converted_at_its_edges_only(runtime):
    n = Network("uint8")
    x = n.pool("AVERAGE_POOL_2D", n.conv(n.pad(n.random((8, 8, 3))), 8, 3, 1, VALID), 2, 1)
    x = n.pool("MAX_POOL_2D", n.binary("ADD", x, n.conv(x, None, 3)))
    n.mean(n.binary("MUL", x, n.conv(x)))
    model = checked(n, runtime=runtime)
    unsigned = [c.output.dtype == "uint8" for c in model._programs.fused.calls]
    assert unsigned == [False] * (len(unsigned) - 1) + [True]
    assert steps(model).count("ShiftAndClamp") == 2
    assert "AsUnsigned" not in steps(model)


def test_a_step_with_no_signed_form_keeps_its_own_arithmetic():
    n = Network("uint8")
    x = n.random((3, 4, 2))
    for size in ((7, 9), (8, 5)):
        x = n.resize(x, *size)
    assert steps(checked(n)) == ["ShiftAndClamp", "AsUnsigned", "AsUnsigned"]


def test_pads_fold_into_convolutions_and_into_a_max_pool_after_a_relu():
    n = Network()
    x = n.conv(n.pad(n.random((8, 8, 3))), 8, 3, 2, activation="relu")
    n.conv(n.pad(n.pad(n.pool("MAX_POOL_2D", n.pad(x)))), None, 3)
    assert steps(checked(n)) == ["Convolve", "MaxPool", "Convolve"]


def test_the_pad_of_a_sequence_folds_unless_the_reshape_moves_it():
    n = Network()
    x, widths = n.random((7, 4)), [(0, 0), (2, 0), (0, 0)]
    for shape in ((1, 9), (9, 1), (3, 3)):
        n.conv(n.reshape(n.pad(x, widths), 1, *shape, 4), 8, 3)
    assert steps(checked(n)) == ["Convolve", "Convolve", "Pad", "Convolve"]


def test_pads_stay_where_folding_would_change_a_value():
    n = Network()
    x = n.random((6, 6, 4))
    n.pool("MAX_POOL_2D", n.pad(x))  # Pixels may lie below the zero point.
    n.pool("AVERAGE_POOL_2D", n.pad(x))
    n.conv(n.pad(x, [(0, 0), (1, 1), (1, 1), (0, 4)]))
    rectified = n.conv(x, activation="relu")
    n.pool("MAX_POOL_2D", n.pad(rectified), 2)  # The first windows hold only padding.
    n.conv(padded := n.pad(x))
    n.operators[-2][1].append(n.constant(np.int8(77)[None], *n.quantization_of(padded)))
    assert steps(checked(n)).count("Pad") == 5


def sides(model):
    return [call.output.shape[1] for call in model._programs.fused.calls]


@pytest.mark.parametrize(("side", "runtime"), [(8, "reference"), (7, "xnnpack")])
def test_pixels_that_every_reader_skips_are_not_computed(side, runtime):
    n = Network()
    x = n.random((side, side, 8))
    y = n.binary("ADD", n.conv(n.conv(n.conv(x), 8, 3)), x, "relu")
    n.conv(y, 4, 1, 2), n.pool("MAX_POOL_2D", y, 1, 2)
    z = n.binary("ADD", n.conv(x, 8, 1), n.conv(x, 8, 3))
    n.conv(z, 4, 1, 3)
    model = checked(n, runtime=runtime)
    assert sides(model) == [side, 4, 4, 4, 4, 3, 3, 3]
    (pick,) = (c for c in model._programs.fused.calls if isinstance(c.step, MaxPool))
    assert [model.layers[i].kind for i in pick.layers] == ["ADD"]  # It thins the residual.


def test_strides_do_not_multiply_beyond_the_image():
    n = Network()
    x = n.conv(n.random((8, 5, 8)), 8, 3)
    for _ in range(3):
        x = n.conv(x, 8, 1, 2**11)
    model = checked(n)
    assert [call.step.strides for call in model._programs.fused.calls] == [(8, 5)] + [(1, 1)] * 3


def test_pixels_are_kept_for_any_reader_that_needs_them():
    n = Network()
    x, outputs = n.random((8, 8, 8)), []
    for other in (
        lambda y: y,
        lambda y: n.conv(y, 8, 1, 3),
        lambda y: n.conv(y, 8, 3, 2),
        lambda y: n.conv(n.pad(y), 8, 1, 2),
        lambda y: n.binary("ADD", n.conv(n.random((16, 16, 8)), 8, 1, 2), y),
    ):
        outputs += [n.conv(y := n.conv(x), 8, 1, 2), other(y)]
    model = checked(n, outputs)
    first = model._programs.fused.inputs[0]
    assert [c.output.shape[1] for c in model._programs.fused.calls if first in c.inputs] == [8] * 5


def test_the_transposes_of_a_channels_first_export_cancel():
    n = Network()

    def conv(x):
        return n.transpose(n.conv(n.transpose(x, TO_NHWC), 8, 3), TO_NCHW)

    x = n.batch_norm(conv(n.random((3, 5, 6))), 1)
    y = n.binary("ADD", conv(n.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)])), n.values(8, 7, 1))
    gate = n.reshape(n.conv(n.reshape(n.mean(y, (2, 3), False), 1, 1, 1, 8)), 1, 8, 1, 1)
    n.mean(n.concatenate(y, n.binary("MUL", y, gate), axis=1), (2, 3), False)
    names = steps(checked(n))
    assert names[:4] == ["Transpose", "Convolve", "LookUp", "Convolve"]
    assert names.count("Transpose") == 1


def test_transposes_stay_that_do_not_undo_each_other():
    n = Network()
    x, y = n.random((4, 4, 4)), n.random((4, 4, 4))
    n.transpose(n.transpose(x, TO_NCHW), TO_NCHW)
    n.transpose(n.binary("ADD", n.transpose(x, TO_NCHW), y), TO_NHWC)
    assert steps(checked(n)) == ["Transpose", "Transpose", "Add+LinearSum", "Transpose"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_channels_first_shuffle_net_needs_no_transposes(dtype):
    n = Network(dtype)
    x = n.transpose(n.random((3, 5, 8)), TO_NCHW)
    for _ in range(2):
        kept, changed = n.split(x, 1)
        changed = n.transpose(n.conv(n.transpose(changed, TO_NHWC), 4, like=x), TO_NCHW)
        x = n.shuffle(n.concatenate(kept, changed, axis=1), 1)
    widths = n.constant([(0, 0), (0, 0), (1, 2), (0, 0)])
    x = n.op("MIRROR_PAD", [x, widths], n.like(x, (1, 8, 6, 5)), Mode=0)
    n.op("REDUCE_MAX", [x, n.constant([2, 3])], n.like(x, (1, 8)))
    names = steps(checked(n))
    assert "Transpose" not in names
    assert names.count("Pick") == 3


def test_a_chain_that_takes_every_other_channel_is_a_slice():
    n = Network()
    x = n.random((3, 5, 8))
    pairs = n.reshape(n.transpose(x, TO_NCHW), 4, 2, 15)
    halves = n.reshape(n.transpose(pairs, (1, 0, 2)), 2, 1, 4, 3, 5)
    for half in range(2):
        n.transpose(n.op("GATHER", [halves, n.constant(half)], n.like(x, (1, 4, 3, 5))), TO_NHWC)
    assert steps(checked(n)) == ["Slice", "Slice"]


def test_a_chain_that_moves_values_between_axes_is_no_pick():
    n = Network()
    x = n.random((4, 4, 4))
    n.reshape(n.transpose(n.reshape(x, 4, 2, 8), (0, 2, 1)), 1, 4, 4, 4)
    assert steps(checked(n)) == ["Transpose"]


def test_reshapes_merge_and_one_that_changes_the_shape_stays():
    n = Network()
    x = n.random((4, 6))
    n.unary("TANH", n.reshape(n.reshape(x, 1, 24), 1, 4, 6), like=n.result((), (1 / 128, 0)))
    n.reshape(n.reshape(x, 1, 24), 1, 6, 4)
    calls = checked(n)._programs.fused.calls
    assert [call.step.shape for call in calls if isinstance(call.step, Reshape)] == [(1, 6, 4)]


@pytest.mark.parametrize("runtime", live.RUNTIMES)
def test_chains_of_byte_functions_become_the_epilogue(runtime):
    n = Network()
    x = n.unary("QUANTIZE", n.swish(n.conv(n.random((6, 6, 4)))))
    x = n.conv(n.unary("HARD_SWISH", n.conv(x, None, 3)))
    x = n.conv(n.unary("RELU", x, like=x))
    n.unary("LOGISTIC", n.reshape(x, 1, 288))
    names = steps(checked(n, runtime=runtime))
    assert names == ["Convolve+table", "Convolve+table", "Convolve", "Convolve+table"]


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_table_reaches_its_convolution_past_copies_and_a_rising_one_past_a_max_pool(dtype):
    n = Network(dtype)
    x = n.pool("MAX_POOL_2D", n.swish(n.conv(n.random((6, 6, 4)))), 2, 1, activation="relu")
    x = n.resize(n.conv(n.unary("QUANTIZE", x)), 10, 10, "RESIZE_NEAREST_NEIGHBOR")
    x = n.pool("MAX_POOL_2D", n.conv(n.swish(n.transpose(x, (0, 2, 1, 3)))))
    x = n.pool("MAX_POOL_2D", n.conv(n.unary("RELU", x, like=x)), 2, 1)
    n.conv(n.swish(x))  # It falls before it rises.
    assert [name for name in steps(checked(n)) if name != "ShiftAndClamp"] == [
        *("Convolve+table", "MaxPool"),
        *("Convolve+table", "RepeatPixels", "Transpose"),
        *("Convolve", "MaxPool"),
        *("Convolve", "MaxPool", "LookUp", "Convolve"),
    ]


def test_a_table_stays_apart_from_a_result_that_others_read_or_that_varies_by_channel():
    n = Network()
    shared = n.conv(x := n.random((6, 6, 4)))
    outputs = [shared, n.swish(shared), n.batch_norm(n.conv(x))]
    assert steps(checked(n, outputs)) == ["Convolve", "LookUp", "Convolve", "LookUp"]


def test_a_function_of_more_than_one_byte_and_its_channel_is_no_table():
    n = Network()
    x = n.random((6, 6, 4))
    n.binary("MUL", x, n.values(6, 4))
    n.binary("MUL", x, n.unary("LOGISTIC", n.random((6, 6, 4))))
    n.binary("MUL", n.random((6, 6, 1)), n.values(4))
    assert steps(checked(n)) == ["Multiply", "LookUp", "Multiply", "Multiply"]


@pytest.mark.parametrize("runtime", live.RUNTIMES)
def test_sums_are_cheap_and_fused(runtime):
    n = Network()
    x = n.random((4, 4, 16))
    x = n.binary("ADD", n.swish(n.conv(x, 16)), x)
    x = n.binary("SUB", x, n.conv(x, 16), "relu6")
    x = n.binary("ADD", n.conv(x, 16), n.conv(x, 16))
    n.unary("RELU", x, like=x)
    fused = "Convolve+LinearSum"
    names = steps(checked(n, runtime=runtime))
    assert names == ["Convolve+table+LinearSum", fused, "Convolve", fused]


def test_a_sum_with_no_linear_form_keeps_its_own():
    n = Network()
    x = n.random((16, 16, 8), (0.02, 9))
    for order in (1, -1):  # One sum in ten is all but a tie, and the first roundings decide it.
        terms = [x, n.conv(x, like=n.result((), (0.05, -20)))][::order]
        n.op("ADD", terms, n.result((16, 16, 8), (0.1, 5)))
    n.op("SUB", [x, n.conv(x, like=terms[0])], n.result((16, 16, 8), (0.1, 5)))
    assert steps(checked(n)) == [*["Convolve+Addition"] * 2, "Convolve", "Add+Addition"]


def test_a_sum_stays_apart_from_a_result_that_others_read_or_that_is_broadcast():
    n = Network()
    shared = n.conv(x := n.random((4, 4, 8)))
    outputs = [shared, n.binary("ADD", shared, x), n.binary("ADD", n.conv(x), n.random((1, 1, 8)))]
    outputs.append(n.binary("ADD", n.conv(x), n.values(1, 4, 4, 8)))
    assert steps(checked(n, outputs)) == ["Convolve", "Add+LinearSum"] * 3


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_dense_block_stores_no_concatenation(dtype):
    n = Network(dtype)
    x = n.random((4, 4, 8))
    for _ in range(3):
        x = n.concatenate(x, n.conv(n.batch_norm(x), 4))
    n.conv(n.batch_norm(x))
    calls = checked(n)._programs.fused.calls
    joins = [call for call in calls if type(call.step).__name__ == "Join"]
    assert [(len(call.inputs), call.step.table.ndim) for call in joins] == [(2, 2), (3, 2), (4, 2)]


def test_other_axes_and_too_many_pieces_are_concatenated_as_they_are(monkeypatch):
    monkeypatch.setattr(passes.joins, "_MOST_PIECES", 3)
    n = Network()
    x = n.random((2, 2, 4))
    n.batch_norm(n.concatenate(x, x, axis=1))
    n.concatenate(n.concatenate(x, x, x), x)
    assert steps(checked(n)) == ["Concatenate", "LookUp", "Join", "Join"]


def test_chains_may_be_longer_than_pythons_stack_is_deep():
    n = Network()
    copies = [n.random((2, 2, 1))]
    for _ in range(sys.getrecursionlimit()):
        copies.append(n.unary("QUANTIZE", copies[-1], like=copies[0]))
    x = n.unary("RELU", copies[-1], like=copies[0])
    for _ in copies:
        x = n.pool("MAX_POOL_2D", x, 1, 1)
    model = jb.tflite.load(n.build([*copies[1:], n.pool("MAX_POOL_2D", n.pad(x))]))
    assert set(steps(model)) == {"ShiftAndClamp", "MaxPool"}


@pytest.mark.parametrize(
    ("dtype", "runtime"), [("int8", "reference"), ("uint8", "reference"), ("int8", "xnnpack")]
)
def test_a_bilinear_resize_that_blends_nothing_copies(dtype, runtime):
    n = Network(dtype)
    pixel, image = n.every_value(axis=1), n.random((5, 5, 4))
    n.resize(n.reshape(pixel, 1, 1, 1, 256), 7, 5, HalfPixelCenters=True)
    n.resize(image, 5, 5, AlignCorners=True)
    n.resize(image, 3, 3, AlignCorners=True)
    n.resize(image, 5, 4)
    *copies, blend = (
        name for name in steps(checked(n, runtime=runtime)) if name != "ShiftAndClamp"
    )
    assert copies == ["RepeatPixels", "RepeatPixels", "ResizeNearest"]
    assert blend in ("ResizeBilinear", "AsUnsigned")


def seeds(backend):
    """A few graphs for the interpreters, and more where the backend is real."""
    is_real = IS_REAL[backend]
    count = (32 if is_real else 16) if ALL_CASES else (4 if is_real else 1)
    first = 100 * list(MARKS).index(backend)
    return [pytest.param(backend, first + i, marks=MARKS[backend]) for i in range(count)]


def lively_network(seed, dtype, runtime, blocks, depthwise):
    """The seed's first draw whose outputs all vary, since equal constants would prove nothing."""
    for draw in itertools.count():
        n, outputs = random_network([seed, draw], dtype, blocks, depthwise=depthwise)
        outputs.append(n.conv(outputs[-1]))  # So that every backend has a kernel to run.
        content = n.build(outputs)
        if all(len(np.unique(y)) >= 12 for y in live.run(runtime, content, *n.samples)):
            return content, n.samples


@pytest.mark.parametrize(("backend", "seed"), [case for name in MARKS for case in seeds(name)])
def test_random_graphs_give_the_same_with_passes_as_without(backend, seed):
    dtype, runtime = ("int8", "uint8")[seed % 2], ("reference", "xnnpack", "reference")[seed % 3]
    blocks = 6 if backend in ("xla", "native") else 4
    content, samples = lively_network(seed, dtype, runtime, blocks, backend != "mosaic_tpu")
    model = jb.tflite.load(content, runtime)
    with jb.use_backend("xla"):
        trace = model.trace(*samples)
    pairs = zip(model.layers, map(jax.tree.leaves, trace), strict=True)
    plain = {t: y for layer, ys in pairs for t, y in zip(layer.outputs, ys, strict=True)}
    for tensor, fused in zip(model.outputs, run(backend, model, *samples), strict=True):
        assert_same(fused, plain[tensor])
