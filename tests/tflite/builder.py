"""Writes small .tflite files."""

import flatbuffers
import numpy as np
import tflite

ACTIVATIONS = {None: 0, "relu": 1, "relu_n1_to_1": 2, "relu6": 3, "tanh": 4}
SAME, VALID = 0, 1

OPTIONS = {
    "ADD": "AddOptions",
    "ARG_MAX": "ArgMaxOptions",
    "AVERAGE_POOL_2D": "Pool2DOptions",
    "CONCATENATION": "ConcatenationOptions",
    "CONV_2D": "Conv2DOptions",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2DOptions",
    "FULLY_CONNECTED": "FullyConnectedOptions",
    "LEAKY_RELU": "LeakyReluOptions",
    "MAX_POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "MUL": "MulOptions",
    "PACK": "PackOptions",
    "RESHAPE": "ReshapeOptions",
    "RESIZE_BILINEAR": "ResizeBilinearOptions",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighborOptions",
    "SHAPE": "ShapeOptions",
    "SOFTMAX": "SoftmaxOptions",
    "SQUEEZE": "SqueezeOptions",
    "STRIDED_SLICE": "StridedSliceOptions",
    "SUB": "SubOptions",
    "TRANSPOSE_CONV": "TransposeConvOptions",
}


class Builder:
    """A graph under construction. Tensors are known by their indices.

    The outputs are the operators' results that nothing reads, unless `build` is given others.
    """

    def __init__(self):
        self.tensors, self.operators, self.inputs = [], [], []

    def tensor(self, shape, dtype, scale=None, zero_point=0, *, axis=0, data=None, name=None):
        self.tensors.append(
            {
                "shape": tuple(shape),
                "dtype": np.dtype(dtype),
                "scale": scale,
                "zero_point": zero_point,
                "axis": axis,
                "data": data,
                "name": name or f"t{len(self.tensors)}",
            }
        )
        return len(self.tensors) - 1

    def input(self, *args, **kwargs):
        self.inputs.append(self.tensor(*args, **kwargs))
        return self.inputs[-1]

    def constant(self, data, *args, **kwargs):
        data = data if isinstance(data, np.ndarray) else np.array(data, np.int32)
        return self.tensor(data.shape, data.dtype, *args, data=data, **kwargs)

    def like(self, index, shape=None):
        """A new tensor with another's dtype and quantization."""
        t = self.tensors[index]
        shape = t["shape"] if shape is None else shape
        return self.tensor(shape, t["dtype"], t["scale"], t["zero_point"])

    def op(self, kind, inputs, output, **options):
        """Options go by the schema's names, such as StrideW. A kind it lacks is a custom one."""
        self.operators.append((kind, list(inputs), output, options))
        return output

    def build(self, outputs=None):
        if outputs is None:
            read = {index for _, inputs, _, _ in self.operators for index in inputs}
            outputs = [output for _, _, output, _ in self.operators if output not in read]
        b = flatbuffers.Builder()
        buffers, tensors = [_table(b, "Buffer")], []
        for t in self.tensors:
            if t["data"] is not None:
                b.Prep(16, t["data"].nbytes)
                buffers.append(_table(b, "Buffer", Data=np.frombuffer(t["data"].tobytes(), "u1")))
            tensors.append(_tensor(b, t, 0 if t["data"] is None else len(buffers) - 1))
        kinds = sorted({kind for kind, *_ in self.operators})
        operators = [_operator(b, kinds, *operator) for operator in self.operators]
        subgraph = _table(
            b,
            "SubGraph",
            Tensors=_tables(b, tensors),
            Operators=_tables(b, operators),
            Inputs=np.int32(self.inputs),
            Outputs=np.int32(outputs),
        )
        model = _table(
            b,
            "Model",
            Version=3,
            OperatorCodes=_tables(b, [_operator_code(b, kind) for kind in kinds]),
            Subgraphs=_tables(b, [subgraph]),
            Buffers=_tables(b, buffers),
        )
        b.Finish(model, b"TFL3")
        return bytes(b.Output())


def _tensor(b, t, buffer):
    fields = {}
    if t["scale"] is not None:
        scale = np.atleast_1d(np.float32(t["scale"]))
        fields["Quantization"] = _table(
            b,
            "QuantizationParameters",
            Scale=scale,
            ZeroPoint=np.broadcast_to(np.int64(t["zero_point"]), scale.shape).copy(),
            QuantizedDimension=t["axis"],
        )
    return _table(
        b,
        "Tensor",
        Shape=np.int32(t["shape"]),
        Type=getattr(tflite.TensorType, t["dtype"].name.upper()),
        Buffer=buffer,
        Name=b.CreateString(t["name"]),
        **fields,
    )


def _operator(b, kinds, kind, inputs, output, options):
    fields = {}
    if kind in OPTIONS:
        fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, OPTIONS[kind])
        fields["BuiltinOptions"] = _table(b, OPTIONS[kind], **options)
    return _table(
        b,
        "Operator",
        OpcodeIndex=kinds.index(kind),
        Inputs=np.int32(inputs),
        Outputs=np.int32([output]),
        **fields,
    )


def _operator_code(b, kind):
    code = getattr(tflite.BuiltinOperator, kind, tflite.BuiltinOperator.CUSTOM)
    custom = {"CustomCode": b.CreateString(kind)} if code == tflite.BuiltinOperator.CUSTOM else {}
    return _table(
        b, "OperatorCode", DeprecatedBuiltinCode=min(code, 127), BuiltinCode=code, **custom
    )


def _table(b, name, **fields):
    fields = {
        key: b.CreateNumpyVector(value) if isinstance(value, np.ndarray) else value
        for key, value in fields.items()
    }
    getattr(tflite, f"{name}Start")(b)
    for key, value in fields.items():
        getattr(tflite, f"{name}Add{key}")(b, value)
    return getattr(tflite, f"{name}End")(b)


def _tables(b, offsets):
    b.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        b.PrependUOffsetTRelative(offset)
    return b.EndVector()
