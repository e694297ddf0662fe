"""The backend that is always there: any shape, on any device."""

from jaxblock.backends.xla.contraction import configure, run, weight_layout, why_not

PLATFORM = None

__all__ = ["PLATFORM", "configure", "run", "weight_layout", "why_not"]
