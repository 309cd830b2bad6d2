"""Picking one forward and backward pass out of a recording, and naming the tensors that it was given."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ....agent.call_names import CallNames
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ....tensors.dtypes import Array
from ...common.identity import NameMap
from ...common.layers import named_inputs
from .. import private
from ..recording.calls import Call, HeldTensor, MadeTensor, makers_of_inputs
from ..recording.recording import Recording
from ..replay.replay import mean_of
from ..values import TorchValue, is_readable


class Pass:
    """The calls that led to `last`, and those beside them that may have changed a tensor on the way."""

    def __init__(self, recording: Recording, last: Call, weights: NameMap, is_cut_short: bool = False) -> None:
        """In a pass that an exception has cut short, any call may have been meant for the loss."""
        self.is_cut_short = is_cut_short
        self._classes, self._weights = recording.classes, weights
        calls = recording.calls[: recording.calls.index(last) + 1]
        alongside = {each for each in calls if each.moment == last.moment}
        needed = _leading_to(calls, alongside if is_cut_short else {last})
        first = next(place for place, each in enumerate(calls) if each in needed)
        self.calls = [each for each in calls[first:] if each in needed or each in alongside]
        # What looked like an evaluation batch was the step's own pass, if it has been differentiated.
        self.moment = Moment(last.moment.step, None, last.moment.part) if last.losses else last.moment
        self.model_calls = [each for each in self.calls if each in needed and (each.input_name or each.is_compiled)]
        ahead = _leading_to(calls, set(self.model_calls))
        # These came from outside. The `inputs` went into a model, and the `labels` only into the loss.
        self.inputs = dict.fromkeys(self._data_of([each for each in self.calls if each in ahead]))
        later = [each for each in self.calls if each in needed and each not in ahead]
        self._targets = self._data_of(sorted(later, key=lambda each: not _is_loss_function(each)))
        self.labels = [each for each in self._targets if each not in self.inputs]
        if not self.model_calls:
            self.inputs, self.labels, self._targets = dict.fromkeys(self.labels), [], []

    def _data_of(self, calls: Sequence[Call]) -> list[HeldTensor]:
        """Leave out weights, single numbers, and what a module has computed."""
        held = dict.fromkeys(each for call in calls for each in call.inputs if isinstance(each, HeldTensor))
        dense = (
            each for each in held if is_readable(each.tensor) and private.is_dense(each.tensor) and each.tensor.ndim
        )
        given = (each for each in dense if not (isinstance(each.tensor, torch.nn.Parameter) or each.maker))
        return [each for each in given if not self._weights.get(each.tensor)]

    def tensors(self, replayed: Mapping[str, Value]) -> dict[str, Value]:
        """Name what it was given. `replayed` is what a replay met in it: only that sees inside compiled code."""
        found: dict[str, Value] = {}
        names = CallNames()
        for call in self.model_calls:
            if call.input_name:
                args, kwargs = call.arguments(lambda reference: reference)
                for name, item in named_inputs(args, kwargs, names.name(call.input_name), _is_reference).items():
                    if isinstance(item, HeldTensor) or call is self.model_calls[0]:
                        found |= {name: value} if (value := as_given(item) or replayed.get(name)) else {}
            else:
                found |= {name: each for name, each in replayed.items() if name.split(".")[0] in ("input", LABELS)}
        targets = list(filter(None, map(as_given, self._targets))) if LABELS not in found else []
        if targets and not any(_is_loss_function(each) and self._targets[0] in each.inputs for each in self.calls):
            targets[:0] = [each for each in map(TorchValue, self._classes) if _is_one_hot(targets[0], each)][-1:]
        found |= {f"{LABELS}.{place}" if place else LABELS: each for place, each in enumerate(targets)}
        # These went into a compiled function or through a transform, so they are no model's arguments.
        known = names_by_content(found)
        others = [value for each in self.inputs if (value := as_given(each)) and content_of(value) not in known]
        return found | {f"given.{place}": each for place, each in enumerate(others)}

    @property
    def has_side_door(self) -> bool:
        """Whether a hook or an attribute took a tensor out of a module. Only its values identify such a one."""
        return any(type(each) is HeldTensor and each.maker for call in self.calls for each in call.inputs)

    def inputs_by_call(self) -> list[list[HeldTensor]]:
        return [self._data_of([each]) for each in self.model_calls]

    def list_length(self) -> int | None:
        """Return the length of a first argument that lists a tensor for each example, as a detection model's does."""
        first = next(iter(self.model_calls[0].args), None) if self.model_calls else None
        return len(first) if isinstance(first, list) and all(isinstance(each, HeldTensor) for each in first) else None

    def loss(self) -> float:
        return sum(mean_of(each) for each in self.calls[-1].losses if each is not None)

    def autocast(self) -> dict[str, Any]:
        return next((each.context.autocast for each in self.model_calls if each.context.autocast), {})

    def generators(self) -> dict[str, Array]:
        """Return their state as the first model found it. What was drawn ahead of that is in its inputs."""
        calls = self.calls[self.calls.index(self.model_calls[0]) :] if self.model_calls else self.calls
        noted = next(filter(None, (each.context.generators for each in calls)), None)
        return noted.as_arrays() if noted else {}


def as_given(item: MadeTensor | HeldTensor) -> Value | None:
    """Return the tensor as the call got it, or None if it is gone or has been overwritten since."""
    tensor = item.real()
    if tensor is None or not is_readable(tensor):
        return None
    is_copy = isinstance(item, HeldTensor) and item.copy is not None
    return TorchValue(tensor) if is_copy or item.version == private.version(tensor) else None


def names_by_content(tensors: Mapping[str, Value]) -> dict[Hashable, str]:
    """Return the first name for each result of `content_of`."""
    return {content_of(each): name for name, each in reversed(list(tensors.items()))}


def content_of(value: Value) -> Hashable:
    return value.dtype, value.shape, hashlib.sha256(np.ascontiguousarray(value.numpy()).view(np.uint8).data).digest()


def _leading_to(calls: Sequence[Call], ends: set[Call]) -> set[Call]:
    found = set(ends)
    for call in reversed(calls):
        if call in found:
            found.update(makers_of_inputs(call))
    return found


def _is_loss_function(call: Call) -> bool:
    return any(word in call.name.lower() for word in ("loss", "entropy", "kl_div"))


def _is_one_hot(encoded: Value, classes: Value) -> bool:
    """Return whether it encodes these classes. A hand-written loss often does so itself, and needs the numbers."""
    return encoded.shape[:-1] == classes.shape and np.array_equal(encoded.numbers().argmax(-1), classes.numpy())


def _is_reference(item: object) -> bool:
    return isinstance(item, MadeTensor | HeldTensor)
