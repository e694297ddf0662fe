"""What a file needs that jaxblock lacks."""

from typing import NamedTuple

import jax

from jaxblock.graph import BYTES, QUANTIZED, Tensor
from jaxblock.graph import operations as ops
from jaxblock.graph.graph import blaming
from jaxblock.model import lowering
from jaxblock.tflite import loops, variables
from jaxblock.tflite.file import Operator, Subgraph
from jaxblock.tflite.operators import IMPORTS, import_of

EDGE_DTYPES = (*QUANTIZED, "int32", "float32", "bool")
# The operators whose int4 weights the runtimes unpack, each with its input's dtype.
_WITH_INT4 = {
    *((kind, "int8") for kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")),
    *((kind, "int16") for kind in ("CONV_2D", "FULLY_CONNECTED")),
}
_COMPILERS = {
    "custom operator 'edgetpu-custom-op'": "for an Edge TPU",
    "custom operator 'ethos-u'": "by Vela for an Ethos-U",
}


class Gap(NamedTuple):
    """`kind` is "operators", "features" or "dtypes"."""

    kind: str
    name: str


def check(file: Subgraph) -> None:
    """Names all that is missing at once."""
    for op in file.operators:
        if op.kind in _COMPILERS:
            raise ValueError(
                f"it was compiled {_COMPILERS[op.kind]}, so its layers are machine code for that "
                "device. Load the quantized .tflite file that the compiler was given"
            )
    operators = [each for op in file.operators for each in _with_inner(op, file)]
    found = {gap for op in operators for gap in gaps(op) if gap.kind != "features"}
    unread = {what: where for op in operators[::-1] for what, where in op.unread.items()}
    found |= {Gap("features", f"{what} (in {where})") for what, where in unread.items()}
    found |= {Gap("dtypes", f"an input of {x.dtype}") for x in file.inputs if not can_feed(x)}
    parts = [
        f"unsupported {kind}: {', '.join(names)}"
        for kind in ("operators", "features", "dtypes")
        if (names := sorted(gap.name for gap in found if gap.kind == kind))
    ]
    if parts:
        names = [gap.name for gap in found if gap.kind == "dtypes" and "sparse" not in gap.name]
        can_convert = any(wide in name for name in names for wide in ("float", "int16", "int64"))
        fix = ". Convert it with full-integer int8 quantization" if can_convert else ""
        if found == {Gap("dtypes", "an input of int64")}:
            fix = ". Turn on jax_enable_x64, as JAX_ENABLE_X64=1 does"
        raise ValueError(f"it has {'; and '.join(parts)}{fix}")


def _with_inner(op: Operator, file: Subgraph) -> list[Operator]:
    with blaming(op.index, op.kind):
        parts = loops.parts(op, file) if op.kind == loops.KIND else []
    return [op, *(each for part in parts for each in part.operators)]


def can_feed(x: Tensor) -> bool:
    return x.dtype in EDGE_DTYPES or (x.dtype == "int64" and jax.config.jax_enable_x64)


def gaps(op: Operator) -> list[Gap]:
    found = [Gap("features", what) for what in op.unread]
    if op.kind == loops.KIND:
        return found
    if op.kind in variables.KINDS:
        values = op.outputs if op.kind == "READ_VARIABLE" else op.inputs[1:]
        dtypes = [x.dtype for x in values if x and x.dtype not in EDGE_DTYPES]
        return found + [Gap("dtypes", f"a variable of {dtype}") for dtype in dtypes]
    if op.kind not in IMPORTS:
        others = {t.dtype for t in (*op.inputs, *op.outputs) if t} - {*BYTES, "int32"}
        name = op.kind + (f" ({', '.join(sorted(others))})" if others else "")
        return [*found, Gap("operators", name)]
    with blaming(op.index, op.kind):
        # Weights that an operator writes may yet turn out to be constant.
        how = IMPORTS[op.kind] if IMPORTS[op.kind].weights else import_of(op)
        sources = [t.dtype for t in (*how.operands(op), *([op.input(1)] if how.weights else []))]
        if not (targets := [y.dtype for y in op.outputs]):
            raise ValueError("it has no output")
    if any(x and x.bits for x in op.inputs) and (op.kind, sources[0]) not in _WITH_INT4:
        return [*found, Gap("dtypes", f"{op.kind} on {sources[0]} and int4")]
    if how.operation is ops.Constant:  # It reads only shapes and constants.
        is_known = set(targets) <= {"int32", "int64", "float32"}
    else:
        is_known = lowering.find(how.operation, sources, targets) is not None
    name = f"{op.kind} on {lowering.described(sources, targets)}"
    return found if is_known else [*found, Gap("dtypes", name)]
