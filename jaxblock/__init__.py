"""Exact int8 inference and blocked memory layouts for JAX."""

from jaxblock.layout import BlockedArray, Layout, MemoryDesc, pack, reorder, reshape, unpack
from jaxblock.window import Dimension, Window

__all__ = [
    "BlockedArray",
    "Dimension",
    "Layout",
    "MemoryDesc",
    "Window",
    "pack",
    "reorder",
    "reshape",
    "unpack",
]
