"""From an operator of the file and a rounding to a kernel. All of it runs once, on the host."""

from collections.abc import Callable
from typing import NamedTuple

from jaxblock.tflite.graph import BYTES, FileTensor, Operator
from jaxblock.tflite.kernels import Kernel
from jaxblock.tflite.lowering import arithmetic, contractions, movement, resizing, tables

_MOVABLE = (*BYTES, "int32", "int64", "float32")
_INDICES = ("int32", "int64")


class Lowering(NamedTuple):
    """How one kind of operator is run.

    Attributes:
        lower: Makes the kernel, given the operator and its rounding.
        takes: Which inputs the kernel is called with. The others are constants that it holds.
        sources: The dtypes that those may have.
        targets: The dtypes that the output may have. None means the same as the operands.
        weights: The position of an input that must have the operands' dtype too.
    """

    lower: Callable[[Operator, str], Kernel]
    takes: slice = slice(1)
    sources: tuple[str, ...] = BYTES
    targets: tuple[str, ...] | None = None
    weights: int | None = None

    def operands(self, op: Operator) -> list[FileTensor]:
        positions = range(max(len(op.inputs), self.takes.stop or 1))[self.takes]
        return [op.input(position) for position in positions]

    def unsupported(self, op: Operator) -> str | None:
        """The operator's dtypes, if they are not supported."""
        weights = [] if self.weights is None else [op.input(self.weights)]
        first, *others = dict.fromkeys(t.dtype for t in (*self.operands(op), *weights))
        result = op.output.dtype
        if not others and first in self.sources and result in (self.targets or (first,)):
            return None
        return " and ".join((first, *others)) + ("" if result == first else f" to {result}")


LOWERINGS = {
    "CONV_2D": Lowering(contractions.conv, weights=1),
    "DEPTHWISE_CONV_2D": Lowering(contractions.depthwise_conv, weights=1),
    "FULLY_CONNECTED": Lowering(contractions.fully_connected, weights=1),
    "TRANSPOSE_CONV": Lowering(contractions.transpose_conv, slice(2, 3), weights=1),
    "ADD": Lowering(arithmetic.add, slice(2)),
    "SUB": Lowering(arithmetic.add, slice(2)),
    "MUL": Lowering(arithmetic.multiply, slice(2)),
    "AVERAGE_POOL_2D": Lowering(arithmetic.pool),
    "MAX_POOL_2D": Lowering(arithmetic.pool),
    "MEAN": Lowering(arithmetic.mean),
    "SOFTMAX": Lowering(arithmetic.softmax),
    "ARG_MAX": Lowering(arithmetic.arg_max, sources=(*BYTES, "float32"), targets=_INDICES),
    "QUANTIZE": Lowering(arithmetic.quantize, sources=(*BYTES, "float32"), targets=BYTES),
    "DEQUANTIZE": Lowering(arithmetic.dequantize, targets=("float32",)),
    "LOGISTIC": Lowering(tables.logistic),
    "TANH": Lowering(tables.tanh),
    "HARD_SWISH": Lowering(tables.hard_swish),
    "RELU": Lowering(tables.relu),
    "RELU6": Lowering(tables.relu),
    "LEAKY_RELU": Lowering(tables.leaky_relu),
    "RESHAPE": Lowering(movement.reshape, sources=_MOVABLE),
    "SQUEEZE": Lowering(movement.squeeze, sources=_MOVABLE),
    "EXPAND_DIMS": Lowering(movement.expand_dims, sources=_MOVABLE),
    "TRANSPOSE": Lowering(movement.transpose, sources=_MOVABLE),
    "PAD": Lowering(movement.pad, sources=_MOVABLE),
    "STRIDED_SLICE": Lowering(movement.strided_slice, sources=_MOVABLE),
    "CONCATENATION": Lowering(movement.concatenate, slice(None), _MOVABLE),
    "PACK": Lowering(movement.pack, slice(None), _MOVABLE),
    "SHAPE": Lowering(movement.shape, sources=_MOVABLE, targets=_INDICES),
    "RESIZE_NEAREST_NEIGHBOR": Lowering(resizing.nearest),
    "RESIZE_BILINEAR": Lowering(resizing.bilinear),
}
