"""Listing the variables of a `tf.Module` in an order that another process finds again."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ...agent.containers import parts_of
from . import private


def variables_of(module: Any) -> dict[str, Any]:
    """Return each under its path of attributes. Those of its generators and Keras layers count, but no optimizer's."""
    return dict(_beneath(module, "", set()))


def _beneath(item: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(item) in seen or hasattr(type(item), "apply_gradients"):
        return
    seen.add(id(item))
    if isinstance(item, tf.Variable):
        yield path, item
    elif isinstance(item, private.Trackable) and isinstance(variable := private.wrapped_variable(item), tf.Variable):
        yield from _beneath(variable, path, seen)
    for key, part in _parts(item):
        yield from _beneath(part, f"{path}.{key}".removeprefix("."), seen)


def _parts(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, tf.random.Generator):
        return [("state", item.state)]
    if isinstance(item, Mapping):
        return [(key, item[key]) for key in sorted((each for each in item if isinstance(each, str | int)), key=str)]
    if isinstance(item, tf.Module):
        return sorted((key, each) for key, each in vars(item).items() if not key.startswith(private.MODULE_FIELDS))
    is_keras_layer = hasattr(type(item), "stateless_call")
    return list(parts_of(item.variables if is_keras_layer else item))
