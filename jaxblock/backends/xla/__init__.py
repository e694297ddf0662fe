"""The backend that is always there: any problem, on any device."""

from jaxblock.backends import problems
from jaxblock.backends.interface import Backend, Operation
from jaxblock.backends.xla import contraction, elementwise, fused, patches, pooling

BACKEND = Backend(
    name="xla",
    operations={
        problems.Contraction: Operation(configure=contraction.configure, run=contraction.run),
        problems.Chain: Operation(configure=fused.configure, run=fused.chain),
        problems.ConvStencil: Operation(configure=fused.configure, run=fused.conv_stencil),
        problems.Im2col: Operation(configure=lambda problem, *_: problem.tiles, run=patches.im2col),
        problems.MaxPool: Operation(run=pooling.max_pool),
        problems.AveragePool: Operation(run=pooling.average_pool),
        problems.SumPixels: Operation(run=pooling.sum_pixels),
        problems.MapBytes: Operation(run=elementwise.map_bytes),
        problems.Binary: Operation(run=elementwise.binary),
    },
    weight_layout=contraction.weight_layout,
)
