"""ONNX Runtime's quantized matmul and channels-last convolution, as a peer on CPUs."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

VERSION = onnxruntime.__version__


def layer(
    x: np.ndarray, w: np.ndarray, scale: np.ndarray, bias: np.ndarray, zero_point: int, stride: int
) -> Callable[[], np.ndarray]:
    """`uint8((x @ w + bias) * scale + zero_point)`, always into the same buffer.

    With an NHWC x it is a convolution, padded by half its filter.
    """
    constants = {
        "one": np.float32(1),
        "x_zero": np.uint8(0),
        "w": w if x.ndim == 2 else w.transpose(3, 2, 0, 1),
        "scale": scale,
        "w_zero": np.zeros(scale.shape, np.int8),
        "y_zero": np.uint8(zero_point),
        "bias": bias,
    }
    operands = ["x", "one", "x_zero", "w", "scale", "w_zero"]
    settings: dict[str, Any] = {"domain": "com.microsoft"}
    if x.ndim == 2:
        node = helper.make_node("QGemm", [*operands, "bias", "one", "y_zero"], ["y"], **settings)
    else:
        settings |= {"channels_last": 1, "group": x.shape[-1] // w.shape[2]}
        settings |= {"strides": [stride] * 2, "pads": [len(w) // 2] * 4}
        operands += ["one", "y_zero", "bias"]
        node = helper.make_node("QLinearConv", operands, ["y"], **settings)
    y = np.empty((len(x), *(-(-n // stride) for n in x.shape[1:-1]), w.shape[-1]), np.uint8)
    graph = helper.make_graph(
        [node],
        "layer",
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, x.shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.UINT8, y.shape)],
        [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_numpy(y))

    def run() -> np.ndarray:
        session.run_with_iobinding(binding)
        return y

    return run
