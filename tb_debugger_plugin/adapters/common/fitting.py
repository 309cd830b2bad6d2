"""This matches the variables of a Keras model or a `tf.Module` with a saved stop's, by their order.

Their names cannot serve, since both frameworks number them anew in each process.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...saved.reading import StoredStop
from ...tensors.dtypes import Array


class Assignments:
    """It gathers what is to be assigned, so that nothing changes until all is known to fit."""

    def __init__(self, stop: StoredStop) -> None:
        self.stop = stop
        self._planned: list[tuple[Any, str, Array | None]] = []

    def add(self, variable: Any, name: str, value: Array | None = None) -> None:
        """Without a `value`, the stop's tensor of that name is read when its turn comes."""
        self._planned.append((variable, name, value))

    def carry_out(self) -> None:
        for _, name, value in self._planned:
            if value is None:
                self.stop.read(name)  # A damaged tensor is found out before any variable has changed.
        for variable, name, value in self._planned:
            variable.assign(self.stop.read(name) if value is None else value)


def misfit(stop: StoredStop, names: Sequence[str], variables: Sequence[Any]) -> str:
    """Say how the variables differ from the saved tensors of these names, and is empty if they do not."""
    for name, variable in zip(names, variables, strict=False):
        if (saved := stop.tensors.get(name)) is None:
            return f"the stop does not hold {name}"
        dtype, shape = getattr(variable.dtype, "name", variable.dtype), tuple(variable.shape)
        if (dtype, shape) != (saved.dtype, saved.shape):
            own = getattr(variable, "path", variable.name)
            return f"{own} is {dtype} {list(shape)}, but the saved {name} is {saved.dtype} {list(saved.shape)}"
    if len(names) != len(variables):
        return f"it has {len(variables)} variables, but the saved one has {len(names)}"
    return ""


def chosen_model(
    stop: StoredStop, models: Sequence[Mapping[str, Any]], variables: Sequence[Any], prefix: str | None, kind: str
) -> Mapping[str, Any]:
    """Return the saved model that the variables fit. Each has a `name`, and the names of its `weights`."""
    if not models:
        raise ValueError(f"this stop holds no {kind}")
    named = [each for each in models if prefix is None or _has_prefix(each, prefix)]
    if not named:
        raise ValueError(f"no saved model has the prefix {prefix!r}: there are {_listed(models)}")
    fitting = {tuple(each["weights"]): each for each in named[::-1] if not misfit(stop, each["weights"], variables)}
    if len(fitting) > 1:
        raise ValueError(f"several saved models fit this one, so pass one as prefix: {_listed(list(fitting.values()))}")
    if not fitting:
        nearest = min(named, key=lambda each: abs(len(each["weights"]) - len(variables)))
        reason = misfit(stop, nearest["weights"], variables)
        raise ValueError(f"the model does not fit the saved {nearest['name']}: {reason}")
    return next(iter(fitting.values()))


def _has_prefix(model: Mapping[str, Any], prefix: str) -> bool:
    """It must end where a part of the name does, so that `sequential` is not taken for `sequential_1`."""
    start = prefix.rstrip("/")
    return model["name"] == start or all(f"{each}/".startswith(f"{start}/") for each in model["weights"])


def _listed(models: Sequence[Mapping[str, Any]]) -> str:
    return ", ".join(repr(each["name"]) for each in models)
