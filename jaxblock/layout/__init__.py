"""Blocked memory layouts, as oneDNN defines them, and arrays that are stored in one."""

from jaxblock.layout.array import BlockedArray
from jaxblock.layout.convert import pack, reorder, reshape, unpack
from jaxblock.layout.descriptor import MemoryDesc
from jaxblock.layout.tags import Layout

__all__ = ["BlockedArray", "Layout", "MemoryDesc", "pack", "reorder", "reshape", "unpack"]
