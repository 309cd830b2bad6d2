"""Keras's variables as the audit needs them: also those that no called layer owns, and those that are being freed."""

from collections.abc import Callable
from typing import Any

import keras

from ...agent.contract import Agent
from ...agent.values import Value
from ..common.identity import existing
from ..common.patches import Patches
from ..common.variable_lives import VariableLives, audit_saves
from ..registry import value_of
from . import private


class KerasVariables(VariableLives):
    """Every floating-point variable but a metric's and an optimizer's, of which only the weights' averages count."""

    def __init__(self, agent: Agent, patches: Patches, is_untouchable: Callable[[], bool]) -> None:
        super().__init__(agent, patches, _value_of, private.Variable)
        patches.wrap(private.Variable, "__init__", self._made)
        for owner in (keras.Metric, private.BaseOptimizer):
            patches.wrap(owner, "add_variable", self._added)
        ways = [(keras.Model, name) for name in ("save", "save_weights", "export")]
        ways += [(keras.saving, "save_model"), (keras.saving, "save_weights"), (keras.models, "save_model")]
        audit_saves(agent, patches, lambda: not is_untouchable(), *ways)
        earlier = existing((private.Variable, keras.Metric, private.BaseOptimizer))
        for variable in (each for each in earlier if isinstance(each, private.Variable)):
            self._meet(variable)
        for owner in (each for each in earlier if not isinstance(each, private.Variable)):
            for variable in private.own_variables(owner):
                self._disown(variable)

    def _made(self, original: Callable[..., None], variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        with self._agent.error_boundary:
            self._meet(variable)

    def _meet(self, variable: Any) -> None:
        if private.is_made(variable) and "float" in variable.dtype:
            is_weight = variable.trainable or variable.name.endswith(private.AVERAGE)
            self.add(variable, variable.path, is_weight, may_be_blank=not (is_weight and variable.shape))

    def _added(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._disown(variable := original(*args, **kwargs))
        return variable

    def _disown(self, variable: Any) -> None:
        if not variable.name.endswith(private.AVERAGE):
            self.discard(variable)


def has_value(variable: Any) -> bool:
    """Return False before it is initialized, and while a JAX step has taken its array."""
    raw = private.backend_variable(variable)
    return raw is not None and not (hasattr(raw, "is_deleted") and raw.is_deleted())


def _value_of(variable: Any) -> Value | None:
    return value_of(private.backend_variable(variable)) if has_value(variable) else None
