"""The adapters to the Hopper kernels."""

from jaxblock.backends.mosaic_gpu.contraction import configure, run, weight_layout, why_not
from jaxblock.backends.mosaic_gpu.patches import im2col, why_not_im2col
from jaxblock.backends.mosaic_gpu.stencils import configure_pool, max_pool, why_not_pool

PLATFORM = "cuda"
FUSES_RESIDUAL = True

__all__ = [
    "FUSES_RESIDUAL",
    "PLATFORM",
    "configure",
    "configure_pool",
    "im2col",
    "max_pool",
    "run",
    "weight_layout",
    "why_not",
    "why_not_im2col",
    "why_not_pool",
]
