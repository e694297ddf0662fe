"""From a file to a model."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxblock.ops.prepack import prepack
from jaxblock.quantization import checks
from jaxblock.tflite import kernels, profiles
from jaxblock.tflite.graph import BYTES, FileTensor, Graph, Operator, checked_shape
from jaxblock.tflite.kernels import Kernel
from jaxblock.tflite.lowering import LOWERINGS
from jaxblock.tflite.model import Layer, Model, Tensor, rows_per_run

_EDGE_DTYPES = (*BYTES, "float32", "int32")
# Sizes in the file may be placeholders, but disagreeing about this many elements means damage.
_LARGE = 2**26


def load(source: str | os.PathLike[str] | bytes, runtime: str = "reference") -> Model:
    """Reads a quantized .tflite model, and packs its weights for the default device.

    Args:
        source: The file's path, or its bytes.
        runtime: Whose integers to give: "reference" (LiteRT's BUILTIN_REF kernels), "micro"
            (TFLite Micro) or "xnnpack" (LiteRT's default, on x86-64).

    Raises:
        ValueError: If the file is no model, is damaged, or needs what is not supported.

    Warns:
        UserWarning: If a layer may not give the runtime's integers.
    """
    from jaxblock.tflite import reader  # The schema is many modules, needed only here.

    checks.choice("runtime", runtime, profiles.RUNTIMES)
    if not isinstance(source, str | os.PathLike | bytes | bytearray | memoryview):
        raise TypeError(f"source must be a path or a model's bytes, not {type(source).__name__}")
    name = "the model"
    try:
        if isinstance(source, str | os.PathLike):
            name = os.fspath(source)
            with open(source, "rb") as file:
                reader.check_header(head := file.read(64))
                source = head + file.read()
        graph = reader.read(bytes(source))
        _check_support(graph)
        # Extreme scales overflow on the way to results that saturate, or that are refused.
        # Tables are worked out now, even if the caller is being traced.
        with np.errstate(all="ignore"), jax.core.eval_context():
            return _build(graph, runtime, len(source))
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None


def _check_support(graph: Graph) -> None:
    """Names all that is missing at once."""
    missing, mistyped = set(), set()
    for op in graph.operators:
        if op.kind not in LOWERINGS:
            others = {t.dtype for t in (*op.inputs, *op.outputs) if t} - {*BYTES, "int32"}
            missing.add(op.kind + (f" ({', '.join(sorted(others))})" if others else ""))
            continue
        with _blaming(op):
            if dtypes := LOWERINGS[op.kind].unsupported(op):
                mistyped.add(f"{op.kind} on {dtypes}")
    mistyped |= {f"an input of {t.dtype}" for t in graph.inputs if t.dtype not in _EDGE_DTYPES}
    lists = {"unsupported operators": missing, "unsupported dtypes": mistyped}
    if parts := [f"{title}: {', '.join(sorted(names))}" for title, names in lists.items() if names]:
        fix = ". Convert it with full-integer int8 quantization" if mistyped else ""
        raise ValueError(f"it has {'; and '.join(parts)}{fix}")
    if not graph.inputs or not graph.outputs:
        raise ValueError(f"it has no {'outputs' if graph.inputs else 'inputs'}")


def _build(graph: Graph, runtime: str, file_size: int) -> Model:
    # The tensors written so far, with their true shapes: those in the file may be placeholders.
    known = {t.index: dataclasses.replace(t, data=None) for t in graph.inputs}
    if len(known) < len(graph.inputs) or not all(t.size for t in graph.inputs):
        raise ValueError("one of its inputs is empty, or is listed twice")
    constants: dict[int, FileTensor] = {}
    doubts: dict[str, list[int]] = {}
    layers = []
    for op in graph.operators:
        with _blaming(op):
            op = dataclasses.replace(op, inputs=tuple(_current(t, known) for t in op.inputs))
            if op.output.index in known or op.output.data is not None:
                raise ValueError(f"it overwrites {op.output}")
            lowering = LOWERINGS[op.kind]
            operands = lowering.operands(op)
            rule = profiles.rule(runtime, op, operands[0].dtype)
            kernel = lowering.lower(op, rule.rounding or "")
            operands = [] if op.kind == "SHAPE" else operands
            y = _result(op, kernel, operands, file_size)
            if y.data is not None:
                kernel, operands = kernels.bind(kernels.constant).with_arrays(value=y.data), []
            constants |= {t.index: t for t in operands if t.index not in known}
            known[y.index] = y
            inputs = tuple(map(_public, operands))
            layers.append(Layer(op.kind, rule.rounding, inputs, _public(y), kernel))
        if rule.doubt:
            doubts.setdefault(rule.doubt, []).append(op.index)
    if unwritten := [t for t in graph.outputs if t.index not in known]:
        raise ValueError(f"no operator writes its output, {unwritten[0]}")

    inputs, outputs = (
        tuple(_public(known[t.index]) for t in edge) for edge in (graph.inputs, graph.outputs)
    )
    for doubt, indices in doubts.items():
        warnings.warn(f"layers {indices} may not match {runtime!r}: {doubt}", stacklevel=3)
    values = tuple((_public(t), t.data) for t in constants.values())
    independent = _samples_are_independent(inputs, layers)
    return jax.device_put(Model(runtime, inputs, outputs, _packed(layers), values, independent))


@contextlib.contextmanager
def _blaming(op: Operator) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ValueError(f"{op}: {error}") from None


def _current(tensor: FileTensor | None, known: Mapping[int, FileTensor]) -> FileTensor | None:
    if tensor is None or tensor.index in known:
        return tensor and known[tensor.index]
    if tensor.data is not None:
        return tensor
    if tensor.size == 0 and tensor.dtype in ("int32", "int64"):  # Such as a list of no axes.
        return dataclasses.replace(tensor, data=np.zeros(tensor.shape, tensor.dtype))
    raise ValueError(f"it reads {tensor}, which holds no data and which no earlier operator writes")


def _result(op: Operator, kernel: Kernel, operands: Sequence[FileTensor], limit: int) -> FileTensor:
    """The output with its true shape, and with its values if no input of the model changes them.

    Tracing a kernel runs the ops' own checks, so that a model which loads also runs.
    """
    if (shape := kernel.setting("shape")) is None:
        arrays = [jax.ShapeDtypeStruct((1, *t.shape), t.dtype) for t in operands]
        shape = jax.eval_shape(Kernel.__call__, kernel, *arrays).shape[1:]
    y = dataclasses.replace(op.output, shape=checked_shape("its output", shape))
    if y.size != op.output.size and max(y.size, op.output.size) > _LARGE:
        raise ValueError(f"it gives the shape {shape}, but the file says {op.output.shape}")
    if y.size > limit or any(t.data is None for t in operands):
        return y
    value = jax.jit(Kernel.__call__)(kernel, *(t.constant("operands")[None] for t in operands))
    return dataclasses.replace(y, data=np.asarray(value, y.dtype)[0, ...])


def _public(t: FileTensor) -> Tensor:
    quantized = t.dtype in BYTES and t.scales.size == 1 and t.scales[0] != 0
    scale, zero_point = (float(t.scale), t.zero_point) if quantized else (None, None)
    return Tensor(t.index, t.name, t.shape, np.dtype(t.dtype), scale, zero_point)


def _samples_are_independent(inputs: Sequence[Tensor], layers: Sequence[Layer]) -> bool:
    """Whether row i of every tensor is sure to depend on row i of the inputs alone.

    If so, a file whose batch size is above 1 can take any number of samples, by filling up.
    """
    batch, varying = rows_per_run(inputs[0]), {t.index for t in inputs}
    if any(t.shape[:1] != (batch,) for t in inputs):
        return False
    for layer in layers:
        if not any(t.index in varying for t in layer.inputs):
            continue
        y = layer.output
        if y.shape[:1] != (batch,) or 0 in layer._kernel.setting("axes", ()):
            return False
        for x in layer.inputs:
            broadcast = len(layer.inputs) > 1 and len(x.shape) < len(y.shape)
            spans_batch = x.shape[:1] == (batch,) and not (broadcast and layer.kind != "PACK")
            if spans_batch != (x.index in varying):
                return False
        varying.add(y.index)
    return True


def _packed(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """One program packs all the weights, since compiling one per shape takes seconds."""
    weighted = {i: x._kernel for i, x in enumerate(layers) if "weights" in x._kernel.arrays}
    groups = tuple(kernel.setting("groups", 1) for kernel in weighted.values())
    packed = _prepack_all([kernel.arrays["weights"] for kernel in weighted.values()], groups)
    result = list(layers)
    for (i, kernel), weights in zip(weighted.items(), packed, strict=True):
        result[i] = dataclasses.replace(layers[i], _kernel=kernel.with_arrays(weights=weights))
    return tuple(result)


@functools.partial(jax.jit, static_argnums=1)
def _prepack_all(weights: Sequence[jax.Array], groups: tuple[int, ...]) -> list[object]:
    return [prepack(w, groups=count) for w, count in zip(weights, groups, strict=True)]
