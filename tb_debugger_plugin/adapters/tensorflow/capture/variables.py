"""This names TensorFlow's variables, and lists the plain ones that no Keras layer owns."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent
from ....agent.values import State
from ....schema.catalog import TensorInfo
from ...identity import IdentityMap, NameMap, free_name
from .. import private
from ..values import components_of, overwrite, value_of_tensor
from .tensors import described


class Variables:
    """It knows a variable's name both by the variable and by its handle, which is all that a graph has."""

    def __init__(self, agent: Agent) -> None:
        self.handle_names: IdentityMap[str] = IdentityMap()
        self._agent = agent
        self.names = NameMap()
        self._plain: IdentityMap[str] = IdentityMap()

    def name(self, variable: Any, name: str) -> None:
        if self.names.get(variable) != name:
            self.names[variable] = name
            with private.unobserved():
                for component in components_of(variable):
                    self.handle_names[component.handle] = name

    @staticmethod
    def variable_of(source: object) -> Any:
        """The variable behind a source of a gradient, or None if it is only a tensor."""
        variable = source if isinstance(source, tf.Variable) else private.wrapped_variable(source)
        return variable if isinstance(variable, tf.Variable) else None

    def name_of(self, variable: Any) -> str:
        if name := self.names.get(variable):
            return name
        name = free_name(variable.name.removesuffix(":0"), self.names.is_taken)
        self.name(variable, name)
        self._plain[variable] = name
        self._agent.listing.declare(described(TensorInfo(name, "weight", "Variable"), variable))
        return name

    def state(self) -> Iterator[State]:
        for variable, name in self._plain.items():
            read, write = partial(value_of_tensor, variable), partial(overwrite, variable)
            yield State(name, "weight", read, write, name, variable.trainable)
