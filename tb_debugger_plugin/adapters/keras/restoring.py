"""Giving a Keras model and its optimizer the state of a saved stop."""

from collections.abc import Mapping
from typing import Any

import keras

from ...saved.reading import StoredStop
from ..common.saved_state import Assignments, Misfit, check_in_order, model_in_order
from . import private
from .seeds import GLOBAL_SEED, seeds_in


def restore_model(stop: StoredStop, model: Any, optimizer: Any, prefix: str | None) -> dict[str, Any]:
    if not (model.built or model.weights):
        raise ValueError(f"{model.name} has no weights yet: build it first, for example by calling it on stop.batch")
    plan = Assignments(stop)
    generators = stop.generators()
    saved = model_in_order(stop, stop.contents.settings.get("keras.models", []), model.weights, prefix, "Keras model")
    if len(seeds := seeds_in(model)) != len(saved["seeds"]):
        counts = f"{len(seeds)} random generators, such as a Dropout's, but the saved one has {len(saved['seeds'])}"
        raise Misfit(f"the model does not fit the saved {saved['name']}: it has {counts}")
    for name, weight in zip(saved["weights"], model.weights, strict=True):
        plan.add(weight, name)
    for name, seed in zip(saved["seeds"], seeds, strict=True):
        if name in generators:
            plan.add(seed, name, generators[name])
    if GLOBAL_SEED in generators:
        plan.add(private.global_seed_generator().state, GLOBAL_SEED, generators[GLOBAL_SEED])
    if optimizer is not None:
        plan_optimizer(plan, optimizer, dict(zip(saved["weights"], model.weights, strict=True)))
    plan.carry_out()
    if keras.backend.backend() == "tensorflow":
        from ..tensorflow.restoring import finish

        return finish(stop)
    if keras.backend.backend() == "torch":
        from ..pytorch.generators import restore_generators

        restore_generators(generators)
    return {name: keras.ops.convert_to_tensor(stop.read(name).copy()) for name in stop.contents.batch}


def plan_optimizer(plan: Assignments, optimizer: Any, weights: Mapping[str, Any]) -> None:
    """Plan the optimizer's state, and build it if need be. `weights` has the model's under their saved names."""
    if not isinstance(optimizer, private.BaseOptimizer):
        raise ValueError(f"the optimizer must be one of Keras's, not {type(optimizer).__name__}")
    every = plan.stop.contents.settings.get("keras.optimizers", [])
    own = [each for each in every if weights.keys() >= set(each["weights"])]
    alike = [each for each in own if each["type"] == type(optimizer).__name__]
    if not alike:
        had = f"the saved one is {own[0]['type']}" if own else "none that was saved had trained just this model"
        raise Misfit(f"the optimizer does not fit: it is {type(optimizer).__name__}, but {had}")
    if optimizer.built:
        trained = [id(each) for each in private.built_for(optimizer)]
        alike = [each for each in alike if [id(weights[name]) for name in each["weights"]] == trained]
        if not alike:
            raise Misfit("the optimizer does not fit: it is built for other weights than the saved one was")
    if len(alike) > 1:
        raise ValueError("several saved optimizers fit this one: build it for its weights first")
    saved = alike[0]
    if saved["is_built"] and not optimizer.built:
        optimizer.build([weights[name] for name in saved["weights"]])
    # One that had not made its first update has only its counter and its rate. Its other state is as it is built.
    variables = optimizer.variables if saved["is_built"] else optimizer.variables[: len(saved["variables"])]
    try:
        check_in_order(plan.stop, saved["variables"], variables)
    except Misfit as reason:
        raise Misfit(f"the optimizer does not fit the saved one: {reason}") from None
    for name, variable in zip(saved["variables"], variables, strict=True):
        plan.add(variable, name)
