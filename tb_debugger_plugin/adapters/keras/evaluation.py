"""Calling a model as an evaluation would, for an experiment."""

import inspect
import itertools
import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import keras
import numpy as np

from . import private

_calls = itertools.count(1)


def evaluate(model: Any, args: Any, kwargs: Any, values: Sequence[tuple[Any, Any]] = ()) -> Any:
    """Call it with `training=False` and new seeds, and leave its variables, layers and generators as they were.

    The variables in `values` are taken to hold those, as on JAX, where `fit` has emptied them.
    """
    place = [*inspect.signature(model.call).parameters, "training"].index("training")
    if place < len(args) and private.takes_training(model):
        args = (*args[:place], False, *args[place + 1 :])
    else:
        kwargs = {**kwargs, "training": False}
    layers = list(private.with_inner_layers(model))
    seeds = [*private.global_seed_states(), *(each for layer in layers for each in private.seed_states(layer))]
    held = {id(variable): value for variable, value in values}
    values = [*values, *((each, held.get(id(each), each) + next(_calls)) for each in seeds)]
    with ExitStack() as undo, keras.StatelessScope(values):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for layer in layers:
            undo.callback(_put_back, layer, dict(vars(layer)), list(private.added_losses(layer)))
        return model(*args, **kwargs)


def _put_back(layer: Any, attributes: dict[str, Any], losses: list[Any]) -> None:
    vars(layer).clear()
    vars(layer).update(attributes)
    private.added_losses(layer)[:] = losses
