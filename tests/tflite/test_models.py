"""Six public models, against the outputs that the runtimes gave. Set JAXBLOCK_MODELS to run these.

The folder holds NAME.tflite and NAME.npz for each name below. The .npz has `input`, the outputs
`output_ref`, `output_xnnpack` and `output_tflm`, and `op_crc32_ref`: for each sample, the CRC-32
of each operator's output under the reference kernels.
"""

import os
import pathlib
import zlib

import numpy as np
import pytest

import jaxblock as jb
from tests.support import assert_same

MLPERF_TINY = ["ad01_int8", "kws_ref_model", "pretrainedResnet_quant", "vww_96_int8"]
MODELS = [*MLPERF_TINY, "mobilenet_v1_0.25_128_quant", "tf2_mobilenet_v2_1.0_224_ptq"]

pytestmark = [
    pytest.mark.skipif(not os.environ.get("JAXBLOCK_MODELS"), reason="JAXBLOCK_MODELS is not set"),
    pytest.mark.filterwarnings("error::UserWarning"),
]


def load(name, runtime):
    folder = pathlib.Path(os.environ["JAXBLOCK_MODELS"])
    with np.load(folder / f"{name}.npz") as expected:
        return jb.tflite.load(folder / f"{name}.tflite", runtime), dict(expected)


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_equals_the_reference_kernels(name):
    model, expected = load(name, "reference")
    trace = [np.asarray(y) for y in model.trace(expected["input"])]
    checksums = np.uint32([[zlib.crc32(sample.tobytes()) for sample in y] for y in trace])
    for index, layer in enumerate(model.layers):
        assert checksums[index].tolist() == expected["op_crc32_ref"][:, index].tolist(), layer
    assert len(trace) == expected["op_crc32_ref"].shape[1]
    assert model.layers[-1].output == model.outputs[0]
    assert_same(trace[-1], expected["output_ref"])


@pytest.mark.parametrize("name", MLPERF_TINY)
def test_output_equals_tflite_micro(name):
    model, expected = load(name, "micro")
    assert_same(model(expected["input"]), expected["output_tflm"])


@pytest.mark.parametrize("name", MODELS)
def test_output_equals_xnnpack(name):
    model, expected = load(name, "xnnpack")
    assert_same(model(expected["input"]), expected["output_xnnpack"])
