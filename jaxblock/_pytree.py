"""Makes a frozen dataclass a pytree that validates in its constructor and never in unflatten."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

T = TypeVar("T")


def register(*static: str) -> Callable[[type[T]], type[T]]:
    """A class decorator. `static` names the fields that are no leaves.

    They hold numbers, text or tuples of them, or are called `dtype`.
    """

    def decorate(cls: Any) -> Any:
        dynamic = [field.name for field in dataclasses.fields(cls) if field.name not in static]

        def flatten(value: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
            children = [(jax.tree_util.GetAttrKey(name), getattr(value, name)) for name in dynamic]
            return children, tuple(getattr(value, name) for name in static)

        def unflatten(settings: tuple[Any, ...], children: Iterable[Any]) -> Any:
            value = object.__new__(cls)
            fields = zip((*static, *dynamic), (*settings, *children), strict=True)
            assign(value, **dict(fields))
            return value

        def serialize(settings: tuple[Any, ...]) -> bytes:
            return json.dumps(dict(zip(static, settings, strict=True)), default=str).encode()

        def deserialize(text: bytes) -> tuple[Any, ...]:
            saved = json.loads(text)
            return tuple(np.dtype(saved[n]) if n == "dtype" else _frozen(saved[n]) for n in static)

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
        return jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jaxblock.{cls.__name__}",
            serialize_auxdata=serialize,
            deserialize_auxdata=deserialize,
        )

    return decorate


def assign(value: object, **fields: Any) -> None:
    """Sets fields of a frozen value that is still being built."""
    vars(value).update(fields)


def _frozen(value: Any) -> Any:
    """JSON gives tuples back as lists."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
