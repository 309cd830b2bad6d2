"""Running one op for an experiment: the watcher is told of it, and may replace what it gets or gives."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, Literal

import tensorflow as tf

from ....agent.contract import Op, Operand, OpWatcher
from ...common.identity import IdentityMap
from .. import private
from ..graphs.functions import READ_NO_NUMBERS
from ..recording.records import RecordedOp
from ..replay.provenance import stack_of
from ..replay.training_passes import PARAMETERS
from ..values import TensorValue, has_numbers

Execute = Callable[[list[Any]], list[Any]]

_REDUCTIONS = ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm")


class OpReporter:
    """The watcher's view of one run. A list or an optional has no numbers, so what was put into it stands for it."""

    def __init__(self, watcher: OpWatcher | None, batch: Iterable[Any]) -> None:
        self._watcher = watcher
        self._known: IdentityMap[tuple[int, Literal["", "weight", "batch"]]] = IdentityMap()
        self._contents: IdentityMap[Sequence[Any]] = IdentityMap()
        self._keys = itertools.count()
        for tensor in batch:
            self._known[tensor] = next(self._keys), "batch"

    def note_weight(self, tensor: Any) -> None:
        if not self._known.get(tensor):
            self._known[tensor] = next(self._keys), "weight"

    def operand(self, tensor: Any) -> Operand:
        if not (known := self._known.get(tensor)):
            known = self._known[tensor] = next(self._keys), ""
        return Operand(known[0], TensorValue(tensor), known[1])

    def run(self, op: RecordedOp, inputs: list[Any], execute: Execute) -> list[Any]:
        # A gradient penalty is part of a loss, and so is computed, but its ops are no model's.
        if not self._watcher or op.context.phase != "forward" or op.type in READ_NO_NUMBERS:
            return execute(inputs)
        if op.type.startswith("FusedBatchNorm") and attribute(op, "is_training"):
            return self._normalize(op, inputs)
        places = _data_places(op.type, len(inputs))
        carried = [it for each in inputs if each.dtype is tf.variant for it in self._contents.get(each) or ()]
        places = [place for place in places if has_numbers(inputs[place].dtype)]
        if any(each.dtype is tf.variant for each in op.outputs[:1]):
            outputs = execute(inputs)
            self._contents[outputs[0]] = [*carried, *(inputs[place] for place in places)]
            return outputs
        rank = private.rank_of(inputs[0]) if op.type in _REDUCTIONS else 0
        axes = tuple(int(each) % rank for each in private.host_view(inputs[1]).flat) if rank else ()
        return self._report(op, inputs, places, execute, axes, carried)

    def _report(
        self,
        op: RecordedOp,
        inputs: list[Any],
        places: Sequence[int],
        execute: Execute,
        axes: tuple[int, ...] = (),
        carried: Sequence[Any] = (),
    ) -> list[Any]:
        assert self._watcher
        operands = [self.operand(each) for each in (*(inputs[place] for place in places), *carried)]
        drops, context = is_dropout(op), op.context
        name = "dropout" if drops else op.type
        told = Op(name, operands, partial(stack_of, op), context.layer, context.in_model, axes, drops)
        for place, array in self._watcher.before(told).items():
            if place < len(places):
                inputs[places[place]] = tf.constant(array, inputs[places[place]].dtype)
        outputs = execute(inputs)
        shown = [place for place, each in enumerate(outputs) if has_numbers(each.dtype)]
        made = [self.operand(outputs[place]) for place in shown]
        for place, array in self._watcher.after(told, made).items():
            outputs[shown[place]] = held = tf.constant(array, outputs[shown[place]].dtype)
            self._known[held] = made[place].key, ""  # type: ignore[assignment]
        return outputs

    def _normalize(self, op: RecordedOp, inputs: list[Any]) -> list[Any]:
        """Run a fused batch norm in training as two ops."""
        rank, layout = private.rank_of(inputs[0]), tf.compat.as_str(attribute(op, "data_format"))
        axes = tuple(each for each in range(rank) if each != layout.index("C"))

        def measure(given: list[Any]) -> list[Any]:
            return list(tf.nn.moments(tf.cast(given[0], inputs[1].dtype), axes))

        statistics = self._report(op, inputs[:1], [0], measure, axes)
        return self._report(op, [*inputs[:3], *statistics], range(5), changed_op(op, is_training=False))


def is_dropout(op: RecordedOp) -> bool:
    """Return whether it draws for a function or a library's layer of that name. Only a graph's op has their frames."""
    if "Random" not in op.type:
        return False
    names = (line.function + line.file.rpartition("/")[2] * line.library for line in stack_of(op))
    return any("dropout" in each.lower() for each in names)


def attribute(op: RecordedOp, name: str) -> Any:
    return dict(zip(op.attributes[::2], op.attributes[1::2], strict=True)).get(name) if op.attributes else None


def changed_op(op: RecordedOp, **changes: Any) -> Execute:
    """Return a way to run the op eagerly, with these attributes in the place of its own."""
    flat = op.attributes or ()
    if changes:
        flat = [it for each in (dict(zip(flat[::2], flat[1::2], strict=True)) | changes).items() for it in each]
    return lambda inputs: private.run_op(op.type, inputs, flat, len(op.outputs))


@cache
def _data_places(kind: str, count: int) -> list[int]:
    names = [each.name for each in private.op_definition(kind).input_arg]
    return [place for place in range(count) if len(names) != count or names[place] not in PARAMETERS]
