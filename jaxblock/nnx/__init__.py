"""Int8 counterparts of Flax's `nnx.Linear` and `nnx.Conv`, and a call that swaps them in."""

try:
    import flax  # noqa: F401
except ImportError as error:
    raise ImportError("jaxblock.nnx needs Flax: pip install flax") from error

from jaxblock.nnx.layers import QConv, QLinear
from jaxblock.nnx.models import quantize_model

__all__ = ["QConv", "QLinear", "quantize_model"]
