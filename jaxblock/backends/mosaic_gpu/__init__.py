"""The adapters to the Hopper kernels."""

from jaxblock.backends.mosaic_gpu.contraction import configure, run, weight_layout, why_not
from jaxblock.backends.mosaic_gpu.patches import im2col, why_not_im2col
from jaxblock.backends.mosaic_gpu.stencils import max_pool, pool_rows, why_not_pool

PLATFORM = "cuda"
FUSES_RESIDUAL = True

__all__ = [
    "FUSES_RESIDUAL",
    "PLATFORM",
    "configure",
    "im2col",
    "max_pool",
    "pool_rows",
    "run",
    "weight_layout",
    "why_not",
    "why_not_im2col",
    "why_not_pool",
]
