"""Naming TensorFlow's variables, and listing the plain ones that no Keras layer owns."""

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Suspect
from ....agent.values import State, Value
from ....schema.catalog import Kind, TensorInfo
from ...common.identity import IdentityMap, NameMap, existing, free_name
from ...common.patches import Patches
from ...common.variable_lives import VariableLives
from .. import private
from ..recording.earlier_values import EarlierValue
from ..restoring import variables_of
from ..values import components_of, has_numbers, overwrite, value_of_tensor, variable_of
from .tensors import described


class Variables:
    """Each variable's name, both by the variable and by its handle, which is all that a graph has."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self.handle_names: IdentityMap[str] = IdentityMap()
        self._agent = agent
        self.names = NameMap()
        self._plain: IdentityMap[str] = IdentityMap()
        self._beside: IdentityMap[str] = IdentityMap()  # No gradient was taken for these, but their module has some.
        self._modules: IdentityMap[bool] = IdentityMap()
        self._has_new = False
        self._trained: IdentityMap[bool] = IdentityMap()  # Variables that a gradient was taken for, and their handles.
        self.is_trained = self._trained.get
        self._lives = VariableLives(agent, patches, _value_if_any, *private.VARIABLE_CLASSES)
        for kind in private.VARIABLE_CLASSES:
            patches.wrap(kind, "__init__", self._made)
        earlier = existing((*private.VARIABLE_CLASSES, getattr(sys.modules.get("keras"), "Variable", tf.Variable)))
        wrappers = (each for each in earlier if not isinstance(each, tf.Variable) and private.of_keras().is_made(each))
        of_keras = {id(part) for each in wrappers for part in components_of(variable_of(each))}
        for each in earlier:
            if isinstance(each, private.VARIABLE_CLASSES) and id(each) not in of_keras:
                self._meet(each)

    def _made(self, original: Callable[..., None], variable: Any, *args: Any, **kwargs: Any) -> None:
        original(variable, *args, **kwargs)
        with self._agent.error_boundary:
            if not (private.is_unobserved() or private.is_made_by_keras()):
                self._meet(variable)

    def _meet(self, variable: Any) -> None:
        if isinstance(handle := getattr(variable, "handle", None), private.EagerTensor) and variable.dtype.is_floating:
            name = variable.name.removesuffix(":0")
            self.handle_names[handle] = self._lives.add(variable, name, variable.trainable, may_be_blank=True)

    def note_trained(self, variables: Iterable[Any]) -> None:
        for variable in variables:
            if id(variable) not in self._trained.entries:
                with private.unobserved():
                    for each in (variable, *(part.handle for part in components_of(variable))):
                        self._trained[each] = True

    def is_watched(self, handle: Any) -> bool:
        """Return whether a write to it is looked at. A scalar that has no name is a metric's total."""
        is_float = (dtype := private.variable_dtype(handle)) is not None and tf.as_dtype(dtype).is_floating
        return is_float and bool(self.handle_names.get(handle) or private.variable_rank(handle))

    def is_weight(self, handle: Any) -> bool:
        """Return whether it is a model's weight. Of a plain variable that is not trained, only the rank can tell."""
        if self.is_trained(handle) or not (name := self.handle_names.get(handle)):
            return bool(self.is_trained(handle))
        if (info := self._agent.listing.known(name)) and info.op != "Variable":
            return info.kind == "weight" and "/moving_" not in name  # A frozen layer's statistics count as weights.
        return private.variable_rank(handle) > 1

    def name(self, variable: Any, name: str) -> None:
        if self.names.get(variable) != name:
            self.names[variable] = name
            with private.unobserved():
                for component in components_of(variable):
                    self.handle_names[component.handle] = name

    def suspect(self, handle: Any, earlier: Any) -> Suspect:
        return Suspect("weight", self.handle_names.get(handle) or "a weight", EarlierValue(handle, earlier))

    def name_of(self, variable: Any) -> str:
        """Return the name of a variable that a gradient is taken for, and list it if it is new."""
        name = self.names.get(variable)
        if name is None or self._beside.get(variable):
            name = self._plain[variable] = name or self._add(variable, "weight")
            self._beside.discard(variable)
            self._has_new = True
        return name

    def _add(self, variable: Any, kind: Kind) -> str:
        name = free_name(variable.name.removesuffix(":0"), self.names.is_taken)
        self.name(variable, name)
        self._agent.listing.declare(described(TensorInfo(name, kind, "Variable"), variable))
        return name

    def find_modules(self) -> None:
        """Look, once, for each `tf.Module` that owns a trained variable, since no hook sees one being called."""
        is_due, self._has_new = self._has_new, False
        for module in existing(tf.Module) if is_due else ():
            variables = variables_of(module).values()
            if any(map(self._plain.get, variables)):
                self._modules[module] = True
                for each in variables:
                    if not self.names.get(each) and has_numbers(each.dtype):
                        self._beside[each] = self._add(each, _kind_of(each))

    def modules(self) -> list[dict[str, Any]]:
        """Describe each `tf.Module` for `restoring`."""
        found, taken = [], set[str]()
        for module, _ in self._modules.items():
            variables = variables_of(module)
            taken.add(name := free_name(type(module).__name__, taken.__contains__))
            weights = [self.names.get(each) or path for path, each in variables.items()]
            found.append({"name": name, "paths": list(variables), "weights": weights})
        return found

    def listed(self) -> Iterator[tuple[str, Any]]:
        return ((name, variable) for variable, name in (*self._plain.items(), *self._beside.items()))

    def state(self) -> Iterator[State]:
        self.find_modules()
        for name, variable in self.listed():
            read, write = partial(value_of_tensor, variable), partial(overwrite, variable)
            is_plain = bool(self._plain.get(variable))
            kind = "weight" if is_plain else _kind_of(variable)
            yield self._lives.listed(variable, State(name, kind, read, write, name, is_plain and variable.trainable))

    def unlisted_state(self) -> Iterator[State]:
        listed = {id(part) for _, each in self.listed() for part in components_of(each)}
        return self._lives.unlisted(lambda variable: id(variable) in listed)


def _value_if_any(variable: Any) -> Value | None:
    try:
        return value_of_tensor(variable)
    except ValueError:  # It is not initialized yet.
        return None


def _kind_of(variable: Any) -> Kind:
    return "weight" if variable.trainable else "buffer"
