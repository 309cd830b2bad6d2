"""This picks one forward and backward pass out of a recording, and names the tensors that it was given."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ....agent.call_names import CallNames
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ....tensors.dtypes import Array
from ...common.layers import named_inputs
from .. import private
from ..replay.entries import Entry, Held, Made, makers_of_inputs, unpack
from ..values import TorchValue, is_readable


class Pass:
    """It holds the entries that led to `last`, and those beside them that may have changed a tensor on the way."""

    def __init__(self, entries: Sequence[Entry], last: Entry, is_cut_short: bool = False) -> None:
        """In a pass that an exception has cut short, any entry may have been meant for the loss."""
        entries = entries[: entries.index(last) + 1]
        alongside = {each for each in entries if each.moment == last.moment}
        needed = _leading_to(entries, alongside if is_cut_short else {last})
        first = next(place for place, each in enumerate(entries) if each in needed)
        self.entries = [each for each in entries[first:] if each in needed or each in alongside]
        # What looked like an evaluation batch was the step's own pass, if it has been differentiated.
        self.moment = Moment(last.moment.step, None, last.moment.part) if last.losses else last.moment
        self.calls = [each for each in self.entries if each in needed and (each.input_name or each.is_compiled)]
        ahead = _leading_to(entries, set(self.calls))
        # These came from outside. The `inputs` went into a model, and the `labels` only into the loss.
        self.inputs = _data_of([each for each in self.entries if each in ahead])
        later = [each for each in self.entries if each in needed and each not in ahead]
        self._targets = _data_of(sorted(later, key=lambda each: not _is_loss_function(each)))
        self.labels = [each for each in self._targets if each not in self.inputs]
        if not self.calls:
            self.inputs, self.labels, self._targets = self.labels, [], []

    def tensors(self, replayed: Mapping[str, Value], classes: Iterable[Any]) -> dict[str, Value]:
        """`replayed` has the tensors that a replay met in this pass, which alone sees inside a compiled function."""
        found: dict[str, Value] = {}
        names = CallNames()
        for entry in self.calls:
            if entry.input_name:
                args, kwargs = unpack(entry.args, _itself), {k: unpack(v, _itself) for k, v in entry.kwargs.items()}
                for name, item in named_inputs(args, kwargs, names.name(entry.input_name), _is_reference).items():
                    if isinstance(item, Held) or entry is self.calls[0]:
                        found |= {name: value} if (value := as_given(item) or replayed.get(name)) else {}
            else:
                found |= {name: each for name, each in replayed.items() if name.split(".")[0] in ("input", LABELS)}
        targets = list(filter(None, map(as_given, self._targets))) if LABELS not in found else []
        if targets and not any(_is_loss_function(each) and self._targets[0] in each.inputs for each in self.entries):
            targets[:0] = [each for each in map(TorchValue, classes) if _is_one_hot(targets[0], each)][-1:]
        found |= {f"{LABELS}.{place}" if place else LABELS: each for place, each in enumerate(targets)}
        # These went into a compiled function or through a transform, so they are no model's arguments.
        others = [value for each in self.inputs if (value := as_given(each)) and not name_among(found, value)]
        return found | {f"given.{place}": each for place, each in enumerate(others)}

    @property
    def has_side_door(self) -> bool:
        """A tensor that left a module by a side door is known again only by its values, which a trial changes."""
        return any(type(each) is Held and each.maker for entry in self.entries for each in entry.inputs)

    def inputs_by_call(self) -> list[list[Held]]:
        return [_data_of([each]) for each in self.calls]

    def list_length(self) -> int | None:
        """A detection model takes a list with a tensor for each example. This gives the length of such an argument."""
        first = next(iter(self.calls[0].args), None) if self.calls else None
        return len(first) if isinstance(first, list) and all(isinstance(each, Held) for each in first) else None

    def autocast(self) -> dict[str, Any]:
        return next((each.surroundings.autocast for each in self.calls if each.surroundings.autocast), {})

    def generators(self) -> dict[str, Array]:
        """They are as the first model found them. What was drawn ahead of that is in its inputs."""
        entries = self.entries[self.entries.index(self.calls[0]) :] if self.calls else self.entries
        noted = next(filter(None, (each.surroundings.generators for each in entries)), None)
        return noted.as_arrays() if noted else {}


def as_given(item: Made | Held) -> Value | None:
    """Gives None if the tensor is gone, or has been overwritten since."""
    tensor = item.real()
    if tensor is None or not is_readable(tensor):
        return None
    is_copy = isinstance(item, Held) and item.copy is not None
    return TorchValue(tensor) if is_copy or item.version == private.version(tensor) else None


def name_among(tensors: Mapping[str, Value], value: Value | None) -> str:
    for name, each in tensors.items():
        is_alike = value is not None and (each.shape, each.dtype) == (value.shape, value.dtype)
        if value and is_alike and each.numpy().tobytes() == value.numpy().tobytes():
            return name
    return ""


def _leading_to(entries: Sequence[Entry], ends: set[Entry]) -> set[Entry]:
    found = set(ends)
    for entry in reversed(entries):
        if entry in found:
            found.update(makers_of_inputs(entry))
    return found


def _data_of(entries: Sequence[Entry]) -> list[Held]:
    """Leaves out weights, single numbers, and what a module has computed."""
    held = dict.fromkeys(each for entry in entries for each in entry.inputs if isinstance(each, Held))
    dense = (each for each in held if is_readable(each.tensor) and private.is_dense(each.tensor) and each.tensor.ndim)
    return [each for each in dense if not (isinstance(each.tensor, torch.nn.Parameter) or each.maker)]


def _is_loss_function(entry: Entry) -> bool:
    return any(word in entry.name.lower() for word in ("loss", "entropy", "kl_div"))


def _is_one_hot(encoded: Value, classes: Value) -> bool:
    """A loss that is written by hand often encodes its labels itself, and so has to be given the class numbers."""
    return encoded.shape[:-1] == classes.shape and np.array_equal(encoded.numbers().argmax(-1), classes.numpy())


def _itself(item: Any) -> Any:
    return item


def _is_reference(item: object) -> bool:
    return isinstance(item, Made | Held)
