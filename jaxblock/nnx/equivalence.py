"""Watchers still compute in float, so putting them in must leave a model's result as it was.

It does not if a fold is wrong, or if the model looks inside a layer that a watcher stands for.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxblock.nnx.paths import Path, name_of, refusal
from jaxblock.quantization import checks

# The model's result on one batch, with these layers watched and these batch norms folded.
Run = Callable[[set[Path], dict[Path, Path]], Any]

_FOLD_TOLERANCE = 1e-3
# A watcher can change what XLA fuses, and so how a bfloat16 model rounds.
_WATCH_TOLERANCE = 3e-2


def check(run: Run, layers: set[Path], norms: dict[Path, Path], original: Any, final: Any) -> None:
    """`original` is the result with no watcher, and `final` with all of them and all folds."""

    def blame_layers() -> ValueError | None:
        if _differs(run(set(), {}), original, _WATCH_TOLERANCE):
            return None  # The result is random, and tells nothing.
        alone = {path for path in layers if _differs(run({path}, {}), original, _WATCH_TOLERANCE)}
        reason = (
            "the model needs more than its result, such as its class, its weights or a gradient"
        )
        return refusal(reason, sorted(map(name_of, alone or layers)))

    def blame_fold() -> ValueError:
        pairs = norms.items()
        alone = (p for p in pairs if _differs(run(layers, dict([p])), unfolded, _FOLD_TOLERANCE))
        layer, norm = map(name_of, next(alone, next(iter(pairs))))
        return ValueError(
            f"folding {norm} into {layer} changes the model's result. A batch norm folds only if "
            "it uses its running averages and is the one reader of the layer's result"
        )

    unfolded = run(layers, {}) if norms else final
    if checks.is_traced(results := [_numbers(each) for each in (original, unfolded, final)]):
        jax.debug.callback(_check_when_run, *results)
    elif _differs(final, unfolded, _FOLD_TOLERANCE):
        raise blame_fold()
    elif _differs(unfolded, original, _WATCH_TOLERANCE) and (error := blame_layers()):
        raise error


def _check_when_run(original: Any, unfolded: Any, final: Any) -> None:
    if _differs(final, unfolded, _FOLD_TOLERANCE) or _differs(unfolded, original, _WATCH_TOLERANCE):
        raise ValueError(
            "replacing the layers changes the model's result; call quantize_model outside jit to "
            "learn which layer or fold does"
        )


def _numbers(result: Any) -> list[Any]:
    """The arrays of a model's result, but for random keys."""
    arrays = (x for x in jax.tree.leaves(result) if isinstance(x, jax.Array | np.ndarray))
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool]


def _differs(result: Any, expected: Any, tolerance: float) -> bool:
    def far(a: Any, b: Any) -> bool:
        if a.shape != b.shape:
            return True
        # Masked logits are infinite, and must not hide the other values.
        a, b = (np.nan_to_num(np.asarray(x).astype(complex), posinf=0, neginf=0) for x in (a, b))
        return bool(np.linalg.norm(a - b) > tolerance * np.linalg.norm(b))

    ours, theirs = _numbers(result), _numbers(expected)
    return len(ours) != len(theirs) or any(map(far, ours, theirs))
