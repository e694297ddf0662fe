"""Packs weights once, ahead of the calls that use them."""

import jax

from jaxblock.backends import choice, target
from jaxblock.backends.problem import Sizes
from jaxblock.backends.weights import PackedWeights, pack_weights
from jaxblock.ops import operands
from pallas_kernels.geometry import Axis

_pack = jax.jit(pack_weights, static_argnums=1)


def prepack(w: operands.Weights, *, groups: int = 1, backend: str = "auto") -> PackedWeights:
    """Stores weights in a backend's layout, with the sums that zero points need.

    The result serves wherever `w` would, on any backend and with any zero points.

    Args:
        w: int8 or uint8: (K, N) for `qmatmul`, or (*kernel, C / groups, O) for `qconv`.
        groups: The convolution's groups.
        backend: The backend to pack for, whose device need not be present. "auto" is the one that
            would run these weights here.
    """
    operands.check_unstacked(w)
    w = operands.weights("w", w, groups)
    w = w.unpack() if isinstance(w, PackedWeights) else w
    if not 2 <= w.ndim <= 5:
        raise ValueError(
            f"w must be (K, N) or (*kernel, C / groups, O) with 1 to 3 spatial axes, but has shape "
            f"{w.shape}; jax.vmap(jb.prepack) packs a stack of weights"
        )
    *kernel, channels, features = w.shape
    groups = operands.group_count(groups, output_channels=features)
    name, interpret = choice.requested(backend, None)
    if name == "auto":
        sizes = Sizes(1, channels * groups, features, groups, tuple(Axis(n, n) for n in kernel))
        device = target.current(w)
        name = next(
            n for n, b in choice.BACKENDS.items() if not b.why_not(sizes, device, interpret)
        )
    return _pack(w, choice.BACKENDS[name].weight_layout(len(kernel)))
