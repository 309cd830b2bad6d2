"""The sets of weights that are trained. JAX has no model object, so each is known by its weights' names."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any, Literal, TypeAlias

import numpy as np

from ...common.identity import free_name
from ..analysis.optimizer_scalars import OptimizerScalars

Reference: TypeAlias = Callable[[], Any]

_MOST_MODELS = 64


def references_to(arrays: Sequence[Any]) -> list[Reference]:
    """Return weak references. A Python number can have none, so it is simply held."""
    return [weakref.ref(each) if type(each).__weakrefoffset__ else repeat(each).__next__ for each in arrays]


class Model:
    """One set of weights, and how far its update has come. To the agent it is also the optimizer that updates them."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names
        self.weights: list[Reference] = []  # The arrays that they are now.
        self.updated_by = ""  # The role of the function that updates it, once one has been seen.
        self.scalars = OptimizerScalars()  # Of that function.
        self.awaits_update = False
        self.is_skipping = False  # The update that it awaits is to be skipped.
        # A skip can leave this out: a jitted `call` that makes the whole update, or an `optimizer` that runs apart.
        self.updater: Literal["", "call", "optimizer"] = ""
        self.trials = 0  # So many of its updates have been looked at, to see whether they are plain descent.
        self.no_skip = ""  # Why its updates cannot be skipped.
        self.passes_in_a_row = 0  # So many passes have each been given the weights that the last call left.

    def has(self, weights: Sequence[Any]) -> bool:
        """Return whether these are its very arrays. A NumPy array may have been changed in place, so it never is."""
        return 0 < len(weights) == len(self.weights) and all(
            held() is each and not isinstance(each, np.ndarray)
            for held, each in zip(self.weights, weights, strict=True)
        )

    def why_no_skip(self) -> str:
        return self.no_skip

    def set_weights(self, weights: list[Reference]) -> None:
        self.weights = weights

    def set_updater(self, role: str, scalars: OptimizerScalars) -> None:
        self.updated_by = role
        self.scalars = scalars

    def pass_began(self, has_same_weights: bool) -> None:
        self.passes_in_a_row = self.passes_in_a_row + 1 if has_same_weights else 0

    def gradients_computed(self, are_skipped: bool = False) -> None:
        self.awaits_update = True
        self.is_skipping |= are_skipped

    def gradients_consumed(self) -> None:
        self.awaits_update = self.is_skipping = False


class Models:
    """The latest models of the program, and the names that their weights have taken."""

    def __init__(self) -> None:
        self._models: dict[tuple[str, ...], Model] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.values())

    def named(self, names: tuple[str, ...]) -> Model | None:
        return self._models.get(names)

    def add(self, names: tuple[str, ...]) -> Model:
        if len(self._models) == _MOST_MODELS:
            del self._models[next(iter(self._models))]
        return self._models.setdefault(names, Model(names))

    def among(self, arguments: Sequence[Any]) -> tuple[Model | None, dict[int, str]]:
        """Return the model whose weights a call is given, and their names by their places."""
        places = {id(each): place for place, each in enumerate(arguments)} if self._models else {}
        for model in sorted(self, key=lambda each: not each.awaits_update):
            held = zip(model.names, (each() for each in model.weights), strict=False)
            if found := {places[id(array)]: name for name, array in held if array is not None and id(array) in places}:
                return model, found
        return None, {}

    def claim_prefix(self, shapes: Mapping[str, tuple[int, ...]], out: Collection[str], word: str) -> str:
        """Claim names for a model's weights, with a prefix if their paths are taken, as `Dense_0/kernel` often is."""

        def is_taken(prefix: str) -> bool:
            return any(
                prefix + name in out or self._shapes.get(prefix + name, shape) != shape
                for name, shape in shapes.items()
            )

        prefix = ""
        if word or is_taken(""):
            prefix = free_name(word or "model", lambda name: name == "model" or is_taken(f"{name}/")) + "/"
        self._shapes.update({prefix + name: shape for name, shape in shapes.items()})
        return prefix
