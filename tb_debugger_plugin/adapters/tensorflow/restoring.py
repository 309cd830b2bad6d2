"""Giving a `tf.Module` the state of a saved stop, whose variables are in an order that another process finds again."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from ...agent.containers import parts_of
from ...saved.reading import StoredStop
from ..common.saved_state import Assignments, Misfit, model_in_order
from . import private

GLOBAL_GENERATOR = "generator.tensorflow"


def restore_module(stop: StoredStop, module: Any, optimizer: Any, prefix: str | None) -> dict[str, Any]:
    variables = variables_of(module)
    saved = stop.contents.settings.get("tensorflow.modules", [])
    by_path = [each for each in saved if each["paths"] == list(variables)]
    if saved and not by_path:
        missing = sorted(min((variables.keys() ^ each["paths"] for each in saved), key=len))
        raise Misfit(f"the module does not fit the saved one: only one of them has {', '.join(missing[:4])}")
    names = model_in_order(stop, by_path, list(variables.values()), prefix, "tf.Module")["weights"]
    plan = Assignments(stop)
    generators = stop.generators()
    for name, variable in zip(names, variables.values(), strict=True):
        plan.add(variable, name, generators.get(f"tensorflow/{name}"))
    if optimizer is not None:
        from ..keras.restoring import plan_optimizer

        plan_optimizer(plan, optimizer, dict(zip(names, variables.values(), strict=True)))
    plan.carry_out()
    return finish(stop)


def finish(stop: StoredStop) -> dict[str, Any]:
    """Restore the global generator, and return the batch."""
    if (state := stop.generators().get(GLOBAL_GENERATOR)) is not None:
        tf.random.get_global_generator().reset(state)
    return {name: tf.constant(stop.read(name)) for name in stop.contents.batch}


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
