"""Matching a program's variables with those of a saved stop, for every framework's `restore`.

A framework lists its candidates and pairs their tensors, by path or by order. What fits, which candidate is meant and
what the user is told are settled here. Nothing changes until all is known to fit and to be readable.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from ...saved.folder import Unreadable
from ...saved.reading import StoredStop
from ...tensors.dtypes import Array

_Saved = TypeVar("_Saved")
_Fit = TypeVar("_Fit")


class Misfit(ValueError):
    """The model or the optimizer is not built as the saved one was."""


def check_alike(stop: StoredStop, name: str, own_name: str, dtype: str, shape: Sequence[int]) -> None:
    """Raise `Misfit` unless the saved tensor of this name could be the value of the program's own."""
    if (saved := stop.tensors.get(name)) is None:
        raise Misfit(f"{own_name} was not saved")
    if (dtype, tuple(shape)) != (saved.dtype, saved.shape):
        other = "and was saved as" if name == own_name else f"but the saved {name} is"
        raise Misfit(f"{own_name} is {dtype} {list(shape)}, {other} {saved.dtype} {list(saved.shape)}")


def check_in_order(stop: StoredStop, names: Sequence[str], variables: Sequence[Any]) -> None:
    """Pair Keras's or TensorFlow's variables by their order, since each process numbers their names anew."""
    for name, variable in zip(names, variables, strict=False):
        dtype = getattr(variable.dtype, "name", variable.dtype)
        check_alike(stop, name, getattr(variable, "path", variable.name), dtype, variable.shape)
    if len(names) != len(variables):
        raise Misfit(f"it has {len(variables)} variables, but the saved one has {len(names)}")


def the_one_that_fits(
    candidates: Sequence[tuple[str, _Saved]],
    fit: Callable[[_Saved], _Fit],
    noun: str,
    is_preferred: Callable[[_Fit], bool] = lambda _: False,
) -> _Fit:
    """Return the fit of the only candidate for which `fit` raises no `Misfit`, or of the only preferred one.

    Each comes with what the user would pass as `prefix`, and `noun` is what the program's own object is called.
    """
    fits, reasons = [], []
    for prefix, each in candidates:
        try:
            fits.append((prefix, fit(each)))
        except Misfit as error:
            reasons.append(f"as {prefix!r}, {error}" if len(candidates) > 1 else str(error))
    fits = [each for each in fits if is_preferred(each[1])] or fits
    if len(fits) > 1:
        choices = " or ".join(f"prefix={prefix!r}" for prefix, _ in fits)
        raise Misfit(f"several saved models fit this {noun}: choose one with {choices}")
    if not fits:
        raise Misfit(f"this {noun} does not fit the saved stop: {'; '.join(reasons)}")
    return fits[0][1]


def no_such_prefix(prefix: str, known: Iterable[str]) -> Misfit:
    return Misfit(f"no saved weight starts with {prefix!r}; the models' prefixes are {', '.join(map(repr, known))}")


def model_in_order(
    stop: StoredStop, models: Sequence[Mapping[str, Any]], variables: Sequence[Any], prefix: str | None, noun: str
) -> Mapping[str, Any]:
    """Return the saved model that the variables fit in order. Each has a `name`, and the names of its `weights`."""
    if not models:
        raise Misfit(f"this stop holds no {noun}")
    # A wrapper and the model inside it have the same weights, and so are one candidate.
    named = {tuple(each["weights"]): each for each in models[::-1] if prefix is None or _has_prefix(each, prefix)}
    if not named:
        raise no_such_prefix(prefix or "", (each["name"] for each in models))

    def fit(saved: Mapping[str, Any]) -> Mapping[str, Any]:
        check_in_order(stop, saved["weights"], variables)
        return saved

    return the_one_that_fits([(each["name"], each) for each in named.values()], fit, noun)


def _has_prefix(model: Mapping[str, Any], prefix: str) -> bool:
    """A prefix ends where a part of the name does, so that `sequential` is not taken for `sequential_1`."""
    start = prefix.rstrip("/")
    return model["name"] == start or all(f"{each}/".startswith(f"{start}/") for each in model["weights"])


def check_readable(stop: StoredStop, names: Iterable[str]) -> None:
    """Read each tensor ahead, which costs less than a second copy of the model, or than one that is half restored."""
    for name in names:
        if name not in stop.tensors:
            raise Unreadable(f"the saved stop {stop.path} lacks {name}")
        stop.read(name)


class Assignments:
    """The values that variables with an `assign` method are to be given, once all are known to fit."""

    def __init__(self, stop: StoredStop) -> None:
        self.stop = stop
        self._planned: list[tuple[Any, str, Array | None]] = []

    def add(self, variable: Any, name: str, value: Array | None = None) -> None:
        """Plan an assignment. Without a `value`, the stop's tensor of that name is read when its turn comes."""
        self._planned.append((variable, name, value))

    def carry_out(self) -> None:
        check_readable(self.stop, (name for _, name, value in self._planned if value is None))
        for variable, name, value in self._planned:
            variable.assign(self.stop.read(name) if value is None else value)
