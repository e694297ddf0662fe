"""A twin of `FixedPoint` for shifts of at least 2, which takes a CPU half the time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxblock.quantization import FixedPoint, OutputStage, checks
from pallas_kernels.fixed_point import mul_high_under_xla


def shifts_far(stage: OutputStage | None) -> bool:
    """Whether `scale_down` is known to serve for this stage."""
    if not isinstance(stage, FixedPoint) or checks.is_traced(stage.shift):
        return False
    return bool((np.asarray(stage.shift) >= 2).all())


def scale_down(stage: FixedPoint, acc: jax.Array) -> jax.Array:
    """Both roundings are one addition to the 64-bit product.

    The last adds 2**(30 + shift), which lies in the high word. The first adds 2**30, or takes it
    from a negative product if ties go away from zero, and at most carries into the high word.
    """
    stage = jax.tree.map(lambda p: jnp.broadcast_to(p, acc.shape), stage)
    high = mul_high_under_xla(acc, stage.multiplier) + (1 << (stage.shift - 2))
    if stage.rounding != "single":
        quarters = lax.shift_right_logical(acc * stage.multiplier, jnp.full_like(acc, 30))
        high += (quarters + ((acc >> 31) | 1 if stage.rounding == "double" else 1)) >> 2
    return stage._finish(high >> (stage.shift - 1), stage.offset)
