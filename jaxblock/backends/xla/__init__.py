"""The backend that is always there: any shape, on any device."""

from jaxblock.backends.xla.contraction import Config, configure, run, weight_layout, why_not
from jaxblock.backends.xla.patches import im2col, why_not_im2col

PLATFORM = None

__all__ = [
    "PLATFORM",
    "Config",
    "configure",
    "im2col",
    "run",
    "weight_layout",
    "why_not",
    "why_not_im2col",
]
