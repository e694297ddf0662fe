"""The backend that is always there: any shape, on any device."""

from jaxblock.backends.xla.contraction import Config, configure, run, weight_layout, why_not
from jaxblock.backends.xla.patches import im2col, why_not_im2col
from jaxblock.backends.xla.pooling import configure_pool, max_pool, why_not_pool

PLATFORM = None

__all__ = [
    "PLATFORM",
    "Config",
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
