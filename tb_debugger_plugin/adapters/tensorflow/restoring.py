"""This gives a `tf.Module` the state of a saved stop."""

from typing import Any

import tensorflow as tf

from ...saved.reading import StoredStop
from ..common.fitting import Assignments, chosen_model
from .modules import variables_of

GLOBAL_GENERATOR = "generator.tensorflow"


def restore_module(stop: StoredStop, module: Any, optimizer: Any, prefix: str | None) -> dict[str, Any]:
    variables, plan = variables_of(module), Assignments(stop)
    saved = stop.contents.settings.get("tensorflow.modules", [])
    by_path = [each for each in saved if each["paths"] == list(variables)]
    if saved and not by_path:
        missing = sorted(min((variables.keys() ^ each["paths"] for each in saved), key=len))
        raise ValueError(f"the module does not fit the saved one: only one of them has {', '.join(missing[:4])}")
    names = chosen_model(stop, by_path, list(variables.values()), prefix, "tf.Module")["weights"]
    generators = stop.generators()
    for name, variable in zip(names, variables.values(), strict=True):
        plan.add(variable, name, generators.get(f"tensorflow/{name}"))
    if optimizer is not None:
        from ..keras.restoring import plan_optimizer

        plan_optimizer(plan, optimizer, dict(zip(names, variables.values(), strict=True)))
    plan.carry_out()
    return finish(stop)


def finish(stop: StoredStop) -> dict[str, Any]:
    """Restores the global generator, and gives the batch."""
    if (state := stop.generators().get(GLOBAL_GENERATOR)) is not None:
        tf.random.get_global_generator().reset(state)
    return {name: tf.constant(stop.read(name)) for name in stop.contents.batch}
