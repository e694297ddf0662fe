"""The backend that is always there: any shape, on any device."""

from jaxblock.backends.xla.contraction import Config, configure, run, weight_layout, why_not

PLATFORM = None

__all__ = ["PLATFORM", "Config", "configure", "run", "weight_layout", "why_not"]
