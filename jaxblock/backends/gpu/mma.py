"""The backend for every NVIDIA GPU from Ampere on."""

import dataclasses

import jax

from jaxblock.backends.gpu import dense, device, shared
from jaxblock.backends.target import Target
from pallas_kernels.gpu.mma.tiles import Card, Tiles


def why_not(target: Target, interpret: bool) -> str | None:
    if not interpret and (device.capability(target) or (0, 0)) < device.AMPERE:
        return (
            "it needs a GPU in this machine with compute capability 8.0 or later, but the target "
            f"is {target.kind}"
        )
    return device.why_not(target)


def _card(target: Target, interpret: bool) -> Card:
    return Card(device.cores(target, interpret), device.shared_bytes(target))


def _launch(call: dense.Call, tiles: Tiles, interpret: bool) -> jax.Array:
    from pallas_kernels.gpu.mma.gemm import implicit_gemm

    if interpret:  # Its warpgroups would only take turns on the CPU.
        tiles = dataclasses.replace(tiles, warpgroups=1)
    arrays = call.x, call.w, call.bias, call.residual
    how = call.gemm.geometry, call.epilogue, tiles
    return implicit_gemm(*arrays, *how, interpret, call.w_zero_point, call.pad_value)


_GEMM = dense.Kernel(_card, _launch, "it takes operands of less than 32 GiB; split the batch")

# It is local because its tiles fit this card's shared memory, and an export may go to any card.
BACKEND = shared.backend(
    _GEMM, in_halves=False, operations={}, name="mosaic_mma", why_not=why_not, is_local=True
)
