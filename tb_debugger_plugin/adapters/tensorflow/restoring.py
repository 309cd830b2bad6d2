"""Giving a `tf.Module` the state of a saved stop."""

from typing import Any

import tensorflow as tf

from ...saved.reading import StoredStop
from ..common.saved_state import Assignments, Misfit, model_in_order
from .modules import variables_of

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
