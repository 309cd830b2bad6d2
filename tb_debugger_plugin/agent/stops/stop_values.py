"""A stop's values: sending them to the engine, and answering for those that are too large to travel."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np
from msgspec import structs

from ...schema import messages
from ...schema.catalog import AFTER_UPDATE, Kind
from ...schema.control import Stop
from ...schema.moment import Moment
from ...schema.value_report import Report
from ...tensors import evaluation, expressions, limits, slicing
from ...tensors.dtypes import Array
from ...tensors.limits import MIB
from ...tensors.names import COMPUTED
from ...tensors.packing import pack, unpack
from ...tensors.queries import answer, example_asked_about
from ..contract import Write
from ..uplink.publisher import TRAVELS_BYTES, Publisher
from ..values import State, Value
from ..variables.reading import FrameVariables
from .captures import Capture

_BYTES_SENT = 8 * MIB  # The most that one stop sends, so that it is on screen at once.
_BYTES_CARRIED = 256 * MIB  # This much of the weights that stayed behind is copied for the next stop to compare.
_ACTIVATION_CARRIED = 64 * MIB  # Any other tensor is copied only if it was looked at, and is no larger than this.
_STATE_ORDER: dict[Kind, int] = {"weight_gradient": 1, "optimizer": 2}
_RESULT_BYTES = 1024 * MIB  # Past this, the oldest of a stop's large results of expressions is let go.

_Request: TypeAlias = (
    messages.Ask | messages.Evaluate | messages.ListVariables | messages.ReadVariable | messages.Assign
)


@dataclass(eq=False)
class Shown:
    """A tensor that can be looked at during a stop."""

    value: Value
    moment: Moment
    write: Write | None = None
    capture: Capture | None = None  # Without one, the value is state, which the program will go on changing.
    kind: Kind = "activation"


class ValueHistory:
    """What the engine has been told across stops, so that no value enters a history twice."""

    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher
        self.handles = itertools.count(1)
        self.carried: dict[int, Value] = {}  # These are copies of the previous stop's large weights, by handle.
        self.viewed: set[str] = set()  # The first to be carried.
        # For each tensor, this has the capture that was reported last, and whether its value travelled.
        self.reported: dict[str, tuple[weakref.ref[Capture], bool]] = {}

    def note(self, name: str, capture: Capture, has_travelled: bool) -> None:
        self.reported[name] = weakref.ref(capture), has_travelled

    def forget(self) -> None:
        self.carried, self.reported = {}, {}


class StopValues:
    """The values of one stop, from the moment that the program pauses until it is released."""

    def __init__(
        self,
        history: ValueHistory,
        moment: Moment,
        captures: Iterable[tuple[str, Capture]],
        state: Iterable[State],
        first: Sequence[str],
        writes: Mapping[str, Write],
        frames: Sequence[FrameVariables],
    ) -> None:
        """The tensors named `first` are the first to travel, then the latest computed ones, then the weights."""
        shown: dict[str, Shown] = {}
        for name, capture in captures:
            shown.setdefault(name, Shown(capture.value, capture.moment, writes.get(name), capture))
        self.edited: set[str] = set()
        self.has_gradient: dict[str, bool] = {}
        for item in sorted(state, key=lambda each: _STATE_ORDER.get(each.kind, 0)):
            if item.has_gradient is not None:
                self.has_gradient[f"{item.name}.grad"] = item.has_gradient
            # A weight's gradient may have been captured too, but is better read where it lives.
            copy, write = shown.get(item.name), partial(_write_state, item) if callable(item.write) else item.write
            if copy and copy.capture and copy.moment == moment:
                history.note(item.name, copy.capture, has_travelled=True)
            shown[item.name] = Shown(item.read(), moment, write, kind=item.kind)
        self.shown = {name: shown[name] for name in (*first, *shown) if name in shown}
        self.frames = frames  # There is one for each line of the stop's stack.
        self._history, self._moment = history, moment
        self._results: dict[int, int] = {}  # This has the size of each result of an expression, by its handle.
        self._held: dict[int, Value] = dict(history.carried)
        self._handle_of: dict[str, int] = {}
        self._host_copy: tuple[tuple[int, int | None], Array] | None = None  # It is of what was last asked about.
        self._allowance = _BYTES_SENT

    @property
    def editable(self) -> tuple[str, ...]:
        return tuple(name for name, item in self.shown.items() if callable(item.write))

    @property
    def refusals(self) -> dict[str, str]:
        return {name: item.write for name, item in self.shown.items() if isinstance(item.write, str)}

    def refuse_idle_edits(self, stop: Stop, is_computed: bool) -> None:
        """Take away the edits that nothing would ever read. The update ahead may be one that `is_computed` already."""
        for item in self.shown.values():
            if not item.write:
                continue
            if stop.origin and stop.origin.ended_in:
                item.write = "The program is ending, so nothing would read it."
            elif is_computed:
                item.write = "Compiled code has computed this update already. Set it at the next stop."
            elif stop.origin and item.kind == "buffer" and stop.origin.can_skip:
                item.write = "Skipping the update puts the buffers back as they were, which would undo the edit."
            elif item.kind == "weight_gradient" and stop.tensor == AFTER_UPDATE:
                item.write = "The update has used this gradient already. Set it at optimizer.before_step."

    @property
    def handles(self) -> tuple[int, ...]:
        return tuple(self._held)

    def send(self, stays: bool = True) -> None:
        """Send the values. Unless the program `stays` to answer for them, large ones are left out."""
        self._history.publisher.flush()
        for name, item in self.shown.items():
            reported, has_travelled = self._history.reported.get(name, (None, False))
            is_repeat = item.capture is not None and reported is not None and reported() is item.capture
            if not (is_repeat and has_travelled):
                self._send(name, item, stays, is_repeat)

    def _send(self, name: str, item: Shown, stays: bool = True, is_repeat: bool = False) -> None:
        history = self._history
        is_wanted = not (is_repeat or (item.capture and item.capture.is_derived))
        travels = is_wanted and item.value.nbytes <= min(TRAVELS_BYTES, self._allowance)
        if travels:
            self._allowance -= item.value.nbytes
            history.publisher.send_value(name, item.moment, item.value, unless_same=item.kind == "weight_gradient")
        elif stays:
            handle = self._handle_of[name] = next(history.handles)
            self._held[handle] = item.value
            history.publisher.send_handle(name, item.moment, item.value, handle, is_repeat)
        if item.capture:
            history.note(name, item.capture, travels)

    def serve(self, request: _Request) -> messages.Reply:
        match request:
            case messages.Ask(handle=handle, slicing=text, query=query, earlier=earlier):
                example = example_asked_about(text, query)
                before = None if earlier is None else self._array(earlier, example)
                return messages.Reply(request.id, answer(self._array(handle, example), text, query, before))
            case messages.Evaluate(expression=python, operands=operands, infos=infos, keeps=keeps):
                arrays = [self._array(each) if isinstance(each, int) else unpack(each) for each in operands]
                parsed = expressions.parse_placeholders(python)
                result = evaluation.evaluate_with(parsed, arrays, infos, self._moment.step)
                if keeps:
                    return messages.Reply(request.id, report=self._report("", Value(result), is_result=True))
                return messages.Reply(request.id, evaluation.show(result))
            case messages.ListVariables(frame=frame, path=path, start=start):
                return messages.Reply(request.id, listing=self.frames[frame].listing(path, start))
            case messages.ReadVariable(frame=frame, path=path):
                return messages.Reply(request.id, report=self._variable(self.frames[frame], path))
        self._assign(request)
        return messages.Reply(request.id)

    def _variable(self, frame: FrameVariables, path: str) -> Report | None:
        if (found := frame.find(path)) is None:
            return None
        name = COMPUTED + found.path
        report = self._report(name, found.value) if found.value else Report(name, self._moment, "", ())
        return structs.replace(report, info=found.info)

    def _report(self, name: str, value: Value, is_result: bool = False) -> Report:
        if len(value.shape) > limits.RANK:
            raise ValueError(f"it has {len(value.shape)} axes, and the limit is {limits.RANK}")
        head = name, self._moment, value.dtype, value.shape
        if value.nbytes <= TRAVELS_BYTES:
            return Report(*head, value.summary(), pack(value.numpy()))
        self._held[handle := next(self._history.handles)] = value
        if is_result:
            while self._results and sum(self._results.values()) + value.nbytes > _RESULT_BYTES:
                del self._held[oldest := next(iter(self._results))], self._results[oldest]
            self._results[handle] = value.nbytes
        return Report(*head, handle=handle)

    def _array(self, handle: int, example: int | None = None) -> Array:
        """Return a handle's numbers. Of a lazy value only the `example` is computed, and stands in for the others."""
        if (value := self._held.get(handle)) is None:
            raise ValueError("that value is no longer kept")
        key = handle, example if value.is_lazy else None
        if self._host_copy is None or self._host_copy[0] != key:
            part = value if key[1] is None else value.element(key[1])
            self._host_copy = key, np.broadcast_to(part.numpy(), value.shape)
            self._history.viewed.update(name for name, each in self._handle_of.items() if each == handle)
        return self._host_copy[1]

    def _assign(self, request: messages.Assign) -> None:
        item = self.shown.get(request.name)
        if item is None or not callable(item.write):
            raise ValueError(f"{request.name} cannot be set at this stop")
        edited = slicing.assigned(item.value.numpy(), request.slicing, unpack(request.value))
        if (handle := self._handle_of.pop(request.name, None)) is not None:
            self._held[handle] = item.value.on_host()  # The earlier entry of the history must not change with it.
        item.value = item.write(edited)
        self.edited.add(request.name)
        if item.capture:
            item.capture.value, item.capture.original = item.value, None
        self._host_copy, self._allowance = None, _BYTES_SENT
        self._send(request.name, item)

    def release(self, carry: bool, copy: Callable[[Value], Value | None]) -> None:
        """Let the values go. With `carry`, weights that stayed behind are copied, for the next stop to compare with."""
        history, room = self._history, _BYTES_CARRIED if carry else 0
        history.carried = {}
        for name in sorted(self._handle_of, key=lambda name: name not in history.viewed):
            item = self.shown[name]
            is_wanted = item.capture is None or (name in history.viewed and item.value.nbytes <= _ACTIVATION_CARRIED)
            if is_wanted and item.value.nbytes <= room and (kept := copy(item.value)):
                room -= item.value.nbytes
                history.carried[self._handle_of[name]] = kept


def _write_state(item: State, array: Array) -> Value:
    assert callable(item.write)
    item.write(array)
    return item.read()
