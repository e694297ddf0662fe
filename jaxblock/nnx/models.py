"""Measures what each layer of a model is given, and swaps in the int8 layers."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxblock.nnx.layers import QConv, QLinear, acts_as, check_norm, stack_shape
from jaxblock.quantization import checks

Model = TypeVar("Model", bound=nnx.Module)
Path = tuple[Any, ...]


def quantize_model(
    model: Model,
    *batches: Any,
    fold: Iterable[tuple[nnx.Module, nnx.Module]] = (),
    skip: nnx.Module | Iterable[nnx.Module] = (),
    call: Callable[[Model, Any], Any] = lambda model, batch: model(jnp.asarray(batch)),
) -> Model:
    """A copy of `model`, in eval mode, whose `nnx.Linear` and `nnx.Conv` layers are int8.

    Args:
        model: The trained model, which is left as it is.
        batches: Sample inputs. The range that each layer's input reaches on them is spread over
            int8, so they must reach every layer that is not skipped.
        fold: Pairs such as `(model.conv, model.norm)`: a layer, and the `nnx.BatchNorm` that alone
            reads its result. Other batch norms stay in float.
        skip: Layers, or whole parts of the model, to leave in float.
        call: Runs the model on a batch, if `model(batch)` is not the way.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an nnx.Module, not {type(model).__name__}")
    if not batches:
        raise ValueError("give a batch of sample inputs, as in quantize_model(model, x)")
    layers, norms = _choose(model, fold, [skip] if isinstance(skip, nnx.Module) else skip)
    watched = _watched(model, layers, norms)
    try:
        first = call(watched, batches[0])
    except AttributeError as error:
        if not isinstance(error.obj, _Watcher):
            raise
        raise ValueError(
            f"the model reads {error.obj.name}.{error.name}, which an int8 layer lacks; leave "
            f"that layer in float with skip=[{error.obj.name}]"
        ) from None
    if norms and not checks.is_traced(first):
        _check_folds(lambda norms: call(_watched(model, layers, norms), batches[0]), first, norms)
    for batch in batches[1:]:
        call(watched, batch)
    _check_ranges(watched)

    def replacement(path: Path, node: Any) -> Any:
        return _int8(node) if isinstance(node, _Watcher) else node

    return nnx.recursive_map(replacement, watched, graph=True)


class Folded(nnx.Module):
    """Stands where a batch norm was."""

    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        return x


class _Watcher(nnx.Module):
    """A float layer and its batch norm, with the range of its inputs so far."""

    def __init__(self, name: str, layer: Any, norm: nnx.BatchNorm | None) -> None:
        self.name, self.layer, self.norm = name, layer, norm
        self.in_features, self.out_features = layer.in_features, layer.out_features
        # As state, with a stack's axes, the range comes back out of nnx.jit and nnx.scan.
        self.low = nnx.BatchStat(jnp.full(stack_shape(layer), jnp.inf, jnp.float32))
        self.high = nnx.BatchStat(-self.low[...])

    def __call__(self, inputs: jax.Array) -> jax.Array:
        self.low[...], self.high[...] = _widened(self.low[...], self.high[...], inputs)
        y = self.layer(inputs)
        return y if self.norm is None else self.norm(y, use_running_average=True)


@jax.jit
def _widened(low: jax.Array, high: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    # Every fault shows as an infinite `high`, since XLA's reductions may drop a NaN.
    x = jnp.where(jnp.isfinite(x), x.astype(jnp.float32), jnp.inf)
    return jnp.minimum(low, x.min(initial=jnp.inf)), jnp.maximum(high, x.max(initial=-jnp.inf))


def _choose(
    model: nnx.Module, fold: Iterable[Any], skip: Iterable[Any]
) -> tuple[set[Path], dict[Path, Path]]:
    """The layers to swap, and the batch norm of each that has one."""
    modules = dict(nnx.iter_modules(model, graph=True))
    paths = {id(module): path for path, module in modules.items()}

    def path_of(argument: str, module: Any) -> Path:
        if id(module) not in paths:
            raise ValueError(
                f"{argument} takes the model's own modules, such as model.conv, but this "
                f"{type(module).__name__} is not one of them"
            )
        return paths[id(module)]

    skipped = {
        path_of("skip", inner)
        for part in skip
        for _, inner in nnx.iter_modules(modules[path_of("skip", part)], graph=True)
    }
    layers = {path for path, module in modules.items() if _counterpart(module)} - skipped
    if not layers:
        raise ValueError("the model has no nnx.Linear or nnx.Conv to quantize, or all are skipped")
    norms: dict[Path, Path] = {}
    for pair in fold:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("fold takes a list of pairs, as in fold=[(model.conv, model.norm)]")
        layer, norm = (path_of("fold", module) for module in pair)
        if layer not in layers:
            raise ValueError(
                f"fold's pairs start with an nnx.Linear or nnx.Conv that is not skipped, but "
                f"one starts with {_name(layer)}"
            )
        check_norm(*pair)
        norms[layer] = norm
    return layers, norms


def _watched(model: Model, layers: set[Path], norms: dict[Path, Path]) -> Model:
    model = nnx.clone(model, graph=True)
    model.eval()
    modules: dict[Path, Any] = dict(nnx.iter_modules(model, graph=True))

    def replacement(path: Path, node: Any) -> Any:
        if path in layers:
            return _Watcher(_name(path), node, modules[norms[path]] if path in norms else None)
        return Folded() if path in norms.values() else node

    return nnx.recursive_map(replacement, model, graph=True)


def _check_folds(
    run: Callable[[dict[Path, Path]], Any], folded: Any, norms: dict[Path, Path]
) -> None:
    """Moving each batch norm up to its layer must leave the float result as it was."""
    expected = jax.tree.leaves(run({}))

    def differs(result: Any) -> bool:
        pairs = zip(jax.tree.leaves(result), expected, strict=True)
        wide = [(np.asarray(a, np.float64), np.asarray(b, np.float64)) for a, b in pairs]
        return any(np.linalg.norm(a - b) > 1e-3 * np.linalg.norm(b) for a, b in wide)

    if differs(folded):
        alone = (pair for pair in norms.items() if differs(run(dict([pair]))))
        layer, norm = map(_name, next(alone, next(iter(norms.items()))))
        raise ValueError(
            f"folding {norm} into {layer} changes the model's result. A batch norm folds only if "
            "it uses its running averages and is the one reader of the layer's result"
        )


def _check_ranges(watched: nnx.Module) -> None:
    watchers = [m for _, m in nnx.iter_modules(watched, graph=True) if isinstance(m, _Watcher)]
    ranges = {watcher.name: (watcher.low[...], watcher.high[...]) for watcher in watchers}
    if checks.is_traced(ranges):
        return
    ranges = jax.device_get(ranges)
    if faulty := [name for name, (_, high) in ranges.items() if np.any(high == np.inf)]:
        raise ValueError(f"on the samples, NaN or infinity enters {', '.join(faulty)}")
    if unseen := ", ".join(name for name, (low, high) in ranges.items() if np.any(low > high)):
        raise ValueError(
            f"the samples never reach {unseen}; give some that do, or pass skip=[{unseen}]. "
            "Layers in a loop are seen through nnx.scan, but not through jax.lax.scan"
        )


def _int8(watcher: _Watcher) -> nnx.Module:
    ends = jnp.stack([watcher.low[...], watcher.high[...]], axis=-1)

    def make(layer: Any, ends: jax.Array, norm: nnx.BatchNorm | None) -> nnx.Module:
        return _counterpart(layer)(layer, ends, norm=norm)

    for _ in stack_shape(watcher.layer):
        make = nnx.vmap(make)
    try:
        return make(watcher.layer, ends, watcher.norm)
    except ValueError as error:
        raise ValueError(f"cannot quantize {watcher.name}: {error}") from None


def _counterpart(module: Any) -> Any:
    return next((kind for kind in (QLinear, QConv) if acts_as(module, kind._replaces)), None)


def _name(path: Path) -> str:
    return "model" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
