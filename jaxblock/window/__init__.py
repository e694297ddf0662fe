"""Execution windows, as Arm Compute Library defines them, in NumPy's axis order."""

from jaxblock.window.dimension import Dimension
from jaxblock.window.window import Window

__all__ = ["Dimension", "Window"]
