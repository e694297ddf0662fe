"""The device that a call is being traced for."""

import dataclasses
from typing import Any

import jax
from jax.extend.backend import get_default_device


@dataclasses.dataclass(frozen=True)
class Target:
    """A kind of device, and whether XLA might spread the operands over several of them."""

    kind: str
    cores: int | None
    may_be_sharded: bool


def current(*operands: Any) -> Target:
    """An abstract mesh's device comes first, so that cross-lowering sees its real target."""
    mesh = jax.sharding.get_abstract_mesh()
    leaves = jax.tree.leaves(operands)
    if (abstract := mesh.abstract_device) is not None:
        split = any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)
        return Target(abstract.device_kind, abstract.num_cores, split)

    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    placed = (
        set()
        if traced
        else {
            device
            for leaf in leaves
            if isinstance(leaf, jax.Array) and leaf.committed
            for device in leaf.sharding.device_set
        }
    )
    device = next(iter(placed), None) or get_default_device()
    if mesh.axis_names:
        split = not mesh.are_all_axes_manual and mesh.size > 1
    else:
        # A jit's shardings cannot be seen while it is traced.
        split = len(jax.devices(device.platform)) > 1 if traced else len(placed) > 1
    return Target(device.device_kind, getattr(device, "core_count", None), split)
