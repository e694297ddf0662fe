"""The window whose tiles are a layout's blocks."""

from jaxblock.layout import BlockedArray, MemoryDesc
from jaxblock.window import Window


def block_window(b: BlockedArray | MemoryDesc, *, physical: bool = False) -> Window:
    """The window that visits one block per iteration.

    Args:
        b: A packed array, or a descriptor.
        physical: By default the window indexes the logical array, and is ragged where a block
            has padding. With this it indexes `b.data`, and visits the blocks in memory order.
    """
    if isinstance(b, MemoryDesc) and not physical:
        return Window.over(b.dims, b.block_shape)
    if not isinstance(b, BlockedArray):
        wanted = "a BlockedArray" if physical else "a BlockedArray or Layout(tag).describe(dims)"
        raise TypeError(f"this block window needs {wanted}, not {type(b).__name__}")
    if physical:
        shape, block = b.data.shape, b.desc.inner_blks
    else:
        shape, block = b.shape, b.layout.block_shape
    return Window.over(shape, (1,) * (len(shape) - len(block)) + block)
