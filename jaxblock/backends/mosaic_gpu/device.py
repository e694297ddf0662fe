"""Which targets can run the Hopper kernels, and how large they are."""

import re

import jax

from jaxblock.backends import adapters
from jaxblock.backends.target import Target

_HOPPER = re.compile(r"\bG?H\d{2,3}\b")  # H20, H100, H200, H800, GH200.
_LEAST_JAX = (0, 11, 2)
_H100_CORES = 132
_INTERPRETED_CORES = 2  # Few, so that small tests loop over tiles as large problems do.


def why_not(target: Target, interpret: bool) -> str | None:
    if not interpret and not _HOPPER.search(target.kind):
        return f"it needs a Hopper GPU, but the target is {target.kind}"
    if jax.__version_info__ < _LEAST_JAX:
        return f"it needs JAX {'.'.join(map(str, _LEAST_JAX))} or later, not {jax.__version__}"
    return adapters.MAY_BE_SHARDED if target.may_be_sharded else None


def cores(target: Target, interpret: bool) -> int:
    return _INTERPRETED_CORES if interpret else target.cores or _H100_CORES
