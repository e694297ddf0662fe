"""Measures the range of a layer's inputs, through whichever transforms the model applies."""

import contextlib
import threading
from typing import Any

import flax.errors
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

from jaxblock.nnx import settings
from jaxblock.nnx.layers import check_sliced
from jaxblock.nnx.paths import refusal
from jaxblock.quantization import checks


class Watcher(nnx.Module):
    """A float layer and its batch norm, with the range of its inputs so far.

    Args:
        name: The layer's path, for errors.
        layer: One layer, or a stack of them.
        norm: The batch norm to be folded in, if any.
        on_host: Keeps the range outside JAX, where it can be sent from inside any transform.
            Otherwise it is the module's state, which only Flax's transforms carry out, but which
            can be read while `quantize_model` is itself being traced.
    """

    def __init__(self, name: str, layer: Any, norm: nnx.BatchNorm | None, on_host: bool) -> None:
        self._name, self._layer, self._norm = name, layer, nnx.data(norm)
        self.in_features, self.out_features = layer.in_features, layer.out_features
        stack = settings.stack_shape(layer)
        self._tally = _Tally(stack) if on_host else None
        # These have a stack's axes and the int8 layer's type of variable, so they are sliced alike.
        self._place = nnx.Variable(jnp.asarray(np.arange(np.prod(stack, dtype=int)).reshape(stack)))
        self._ends = nnx.Variable(jnp.asarray(_no_range(stack)))

    def __call__(self, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        try:
            check_sliced(self._place.shape)
            if self._norm is not None:
                settings.check_norm_axis(settings.norm_axis(self._layer, self._norm), inputs.ndim)
        except ValueError as error:
            raise ValueError(f"cannot quantize {self._name}: {error}") from None
        # An int8 layer has no gradient, so a model that needs one must not pass as unchanged.
        y = self._layer(lax.stop_gradient(inputs), *args, **kwargs)
        if hook := settings.hook_that_acts_on(self._layer, inputs.shape):
            reason = f"its {hook} hook is not Flax's default on an input of shape {inputs.shape}"
            raise refusal(reason, [self._name])
        ends = _range(inputs)
        if self._tally is not None:
            self._tally.send(self._place[...], ends)
        else:
            # A layer that stays unseen for this reason is reported with the others.
            with contextlib.suppress(flax.errors.TraceContextError):
                self._ends[...] = _joined(self._ends[...], ends)
        return y if self._norm is None else self._norm(y, use_running_average=True)


def measured(watcher: Watcher) -> Any:
    """The least and greatest input, on the last axis. They are (inf, -inf) if there was none."""
    return watcher._ends[...] if watcher._tally is None else watcher._tally.settled()


@jax.jit
def _call_nothing() -> None:
    jax.debug.callback(lambda: None)


class _Tally:
    """The ranges of a stack of layers, in NumPy."""

    def __init__(self, stack: tuple[int, ...]) -> None:
        self._ends, self._lock, self._calls_back = _no_range(stack), threading.Lock(), False

    def settled(self) -> np.ndarray:
        if self._calls_back:
            # On a GPU the barrier raises the error of the last program that called back, again
            # and again. An unjitted `vmap` calls back with no program, so one of ours goes last.
            _call_nothing()
            jax.effects_barrier()
        return self._ends

    def send(self, place: jax.Array, ends: jax.Array) -> None:
        if not checks.is_traced((place, ends)):
            return self._add(place, ends)
        self._calls_back = True

        @jax.custom_batching.custom_vmap
        def call_back(place: jax.Array, ends: jax.Array) -> None:
            jax.debug.callback(self._add, place, ends)

        # JAX's own rule would make a callback for each element of the batch.
        @call_back.def_vmap
        def _(size: int, mapped: list[bool], *arrays: jax.Array) -> tuple[None, None]:
            pairs = zip(arrays, mapped, strict=True)
            call_back(*(a if is_mapped else lax.broadcast(a, (size,)) for a, is_mapped in pairs))
            return None, None

        call_back(place, ends)

    def _add(self, place: Any, ends: Any) -> None:
        place, ends, so_far = np.asarray(place), np.asarray(ends), self._ends.reshape(-1, 2)
        with self._lock:  # Each device calls back from a thread of its own.
            np.minimum.at(so_far[:, 0], place, ends[..., 0])
            np.maximum.at(so_far[:, 1], place, ends[..., 1])


def _no_range(stack: tuple[int, ...]) -> np.ndarray:
    return np.full((*stack, 2), [np.inf, -np.inf], np.float32)


@jax.jit
def _range(x: jax.Array) -> jax.Array:
    # Every fault shows as an infinite upper end, since XLA's reductions may drop a NaN.
    x = lax.stop_gradient(jnp.where(jnp.isfinite(x), x.astype(jnp.float32), jnp.inf))
    return jnp.stack([x.min(initial=jnp.inf), x.max(initial=-jnp.inf)])


@jax.custom_batching.custom_vmap
def _joined(so_far: jax.Array, ends: jax.Array) -> jax.Array:
    lows, highs = jnp.stack([so_far, ends], axis=1)
    return jnp.stack([lows.min(), highs.max()])


@_joined.def_vmap
def _(size: int, mapped: list[bool], so_far: jax.Array, ends: jax.Array) -> tuple[jax.Array, bool]:
    """A layer that is mapped over its inputs alone still has one range."""
    if not mapped[0]:
        return _joined(so_far, jnp.stack([ends[:, 0].min(), ends[:, 1].max()])), False
    return jax.vmap(_joined.fun, (0, 0 if mapped[1] else None))(so_far, ends), True
