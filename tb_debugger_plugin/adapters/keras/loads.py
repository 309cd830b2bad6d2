"""What `load_weights` has loaded. Keras does not say, so the variables that it assigns are noted."""

from collections.abc import Callable
from typing import Any

import keras

from ...agent.contract import Agent, Load
from ..common.loads import line_of_load
from ..common.patches import Patches
from . import private


def watch_loads(agent: Agent, patches: Patches) -> None:
    def load(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
        is_lenient = bool(args[1] if args[1:] else kwargs.get("skip_mismatch") or kwargs.get("by_name"))
        assigned: set[int] = set()

        def assign(original: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(variable, *args, **kwargs)
            assigned.add(id(variable))
            return result

        def describe() -> Load:
            weights = {each.path: id(each) for each in model.weights}
            matched = {path: each for path, each in weights.items() if each in assigned or not is_lenient}
            missing = {path: each for path, each in weights.items() if path not in matched}
            return Load(matched, missing, None, line_of_load("load_weights") if is_lenient else None)

        watching = Patches()
        if is_lenient:
            watching.wrap(private.Variable, "assign", assign)
        try:
            result = original(model, *args, **kwargs)
        finally:
            watching.undo()
        with agent.attempt("look at a checkpoint's keys"):
            agent.health.data.checkpoint_loaded(is_lenient, describe)
        return result

    for owner in (keras.Model, keras.saving):
        patches.wrap(owner, "load_weights", load)
