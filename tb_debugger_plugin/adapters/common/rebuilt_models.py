"""Telling when a new model is the rebuilt form of an earlier one, as in a notebook or a sweep.

The earlier model is often still alive, held by a traceback or a reference cycle. Unless the new one takes over its
names, breakpoints never hit again.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...agent.stacks import user_variables
from .identity import IdentityMap

_Names = TypeVar("_Names")
Structure = Sequence[str]  # The names of the classes of a model's layers, in order.


@dataclass
class NamedModel(Generic[_Names]):
    """The model that last went by one of the user's variables."""

    model: weakref.ref[Any]
    structure: Structure
    names: _Names  # This is whatever the adapter needs to give a successor the same names.
    called_at: int  # This many layers had been made when it was last called.


class RebuiltModels(Generic[_Names]):
    """The models by variable. One succeeds another that had its variable, if it was built after its last call."""

    def __init__(self) -> None:
        self.layers_made = 0
        self._made_at: IdentityMap[int] = IdentityMap()
        self._named: dict[str, NamedModel[_Names]] = {}

    def layer_made(self, layer: object) -> None:
        self.layers_made += 1
        self._made_at[layer] = self.layers_made

    def model_called(self, named: NamedModel[_Names]) -> None:
        named.called_at = self.layers_made

    def predecessor(self, model: object, variable: str, structure: Structure) -> NamedModel[_Names] | None:
        """Return the model that this one replaces, if any. `variable` is empty if none holds the model.

        An earlier model of another structure may still be in use, as a teacher is. It is replaced only if the
        variable is known to have moved on, and no other holds it.
        """
        named = self._named.get(variable)
        if named is None or (self._made_at.get(model) or 0) <= named.called_at:
            return None
        earlier = named.model()
        may_be_in_use = not variable or (earlier is not None and any(item is earlier for _, item in user_variables()))
        return None if may_be_in_use and named.structure != structure else named

    def add(self, model: object, variable: str, structure: Structure, names: _Names) -> NamedModel[_Names]:
        named = self._named[variable] = NamedModel(weakref.ref(model), structure, names, self.layers_made)
        return named
