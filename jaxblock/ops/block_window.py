"""The window whose tiles are a layout's blocks."""

from jaxblock.layout import BlockedArray, MemoryDesc
from jaxblock.window import Window


def block_window(x: BlockedArray | MemoryDesc, *, physical: bool = False) -> Window:
    """The window that visits one block per iteration.

    Args:
        x: A packed array, or a descriptor.
        physical: By default the window indexes the logical array, and is ragged where a block
            has padding. With this it indexes `x.data`, and visits the blocks in memory order.
    """
    if isinstance(x, MemoryDesc) and not physical:
        return Window.over(x.dims, x.block_shape)
    if not isinstance(x, BlockedArray):
        wanted = "a BlockedArray" if physical else "a BlockedArray or Layout(tag).describe(dims)"
        raise TypeError(f"this block window needs {wanted}, not {type(x).__name__}")
    if physical:
        shape, block = x.data.shape, x.desc.inner_blks
    else:
        shape, block = x.shape, x.layout.block_shape
    return Window.over(shape, (1,) * (len(shape) - len(block)) + block)
