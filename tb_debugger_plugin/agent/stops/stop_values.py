"""A stop owns its values. This sends them to the engine, and answers for those that are too large to travel."""

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ...schema import messages
from ...schema.catalog import Kind
from ...schema.moment import Moment
from ...tensors import evaluation, expressions, slicing
from ...tensors.dtypes import Array
from ...tensors.limits import MIB
from ...tensors.packing import unpack
from ...tensors.queries import Answer, answer
from ..contract import Write
from ..uplink.publisher import TRAVELS_BYTES, Publisher
from ..values import State, Value
from .captures import Capture

_BYTES_SENT = 8 * MIB  # This is the most that one stop sends, so that it is on screen at once.
_BYTES_CARRIED = 256 * MIB  # This much of the weights that stayed behind is copied for the next stop to compare.
_ACTIVATION_CARRIED = 64 * MIB  # Any other tensor is copied only if it was looked at, and is no larger than this.
_STATE_ORDER: dict[Kind, int] = {"weight_gradient": 1, "optimizer": 2}


@dataclass(eq=False)
class Shown:
    """This tensor can be looked at during a stop."""

    value: Value
    moment: Moment
    write: Write | None = None
    capture: Capture | None = None  # Without one, the value is state, which the program will go on changing.
    kind: Kind = "activation"


class ValueHistory:
    """It remembers what the engine has been told across stops, so that no value enters a history twice."""

    def __init__(self, publisher: Publisher) -> None:
        self.publisher = publisher
        self.handles = itertools.count(1)
        self.carried: dict[int, Value] = {}  # These are copies of the previous stop's large weights, by handle.
        self.viewed: set[str] = set()  # These are the first to be carried.
        # For each tensor, this has the capture that was reported last, and whether its value travelled.
        self.reported: dict[str, tuple[weakref.ref[Capture], bool]] = {}

    def note(self, name: str, capture: Capture, has_travelled: bool) -> None:
        self.reported[name] = weakref.ref(capture), has_travelled

    def forget(self) -> None:
        self.carried, self.reported = {}, {}


class StopValues:
    """It holds the values of one stop, from the moment that the program pauses until it is released."""

    def __init__(
        self,
        history: ValueHistory,
        moment: Moment,
        captures: Iterable[tuple[str, Capture]],
        state: Iterable[State],
        first: Sequence[str] = (),
        writes: Mapping[str, Write] | None = None,
    ) -> None:
        """The tensors named `first` are the first to travel, then the latest computed ones, then the weights."""
        shown: dict[str, Shown] = {}
        for name, capture in captures:
            shown.setdefault(name, Shown(capture.value, capture.moment, (writes or {}).get(name), capture))
        for item in sorted(state, key=lambda each: _STATE_ORDER.get(each.kind, 0)):
            # A weight's gradient may have been captured too, but is better read where it lives.
            copy, write = shown.get(item.name), partial(_write_state, item) if item.write else None
            if copy and copy.capture and copy.moment == moment:
                history.note(item.name, copy.capture, has_travelled=True)
            shown[item.name] = Shown(item.read(), moment, write, kind=item.kind)
        self.shown = {name: shown[name] for name in (*first, *shown) if name in shown}
        self._history, self._moment = history, moment
        self._held: dict[int, Value] = dict(history.carried)
        self._handle_of: dict[str, int] = {}
        self._host_copy: tuple[int, Array] | None = None  # It is of the handle last asked about.
        self._allowance = _BYTES_SENT

    @property
    def editable(self) -> tuple[str, ...]:
        return tuple(name for name, item in self.shown.items() if item.write)

    @property
    def handles(self) -> tuple[int, ...]:
        return tuple(self._held)

    def send(self, stays: bool = True) -> None:
        """Unless the program `stays` to answer for them, large values are left out."""
        self._history.publisher.flush()
        for name, item in self.shown.items():
            reported, has_travelled = self._history.reported.get(name, (None, False))
            is_repeat = item.capture is not None and reported is not None and reported() is item.capture
            if not (is_repeat and has_travelled):
                self._send(name, item, stays, is_repeat)

    def _send(self, name: str, item: Shown, stays: bool = True, is_repeat: bool = False) -> None:
        history = self._history
        travels = item.value.nbytes <= min(TRAVELS_BYTES, self._allowance) and not is_repeat
        if travels:
            self._allowance -= item.value.nbytes
            history.publisher.send_value(name, item.moment, item.value, unless_same=item.kind == "weight_gradient")
        elif stays:
            handle = self._handle_of[name] = next(history.handles)
            self._held[handle] = item.value
            history.publisher.send_handle(name, item.moment, item.value, handle, is_repeat)
        if item.capture:
            history.note(name, item.capture, travels)

    def serve(self, request: messages.Ask | messages.Evaluate | messages.Assign) -> Answer | str | None:
        if isinstance(request, messages.Ask):
            return answer(self._array(request.handle), request.slicing, request.query)
        if isinstance(request, messages.Evaluate):
            expression = expressions.parse(request.expression, self._history.publisher.catalog.resolve)
            arrays = [self._array(each) if isinstance(each, int) else unpack(each) for each in request.operands]
            values = dict(zip(expression.operands, arrays, strict=True))
            return evaluation.show(evaluation.evaluate(expression, lambda *key: values[key], self._moment.step))
        self._assign(request)
        return None

    def _array(self, handle: int) -> Array:
        if handle not in self._held:
            raise ValueError("that value belongs to a stop that is over")
        if self._host_copy is None or self._host_copy[0] != handle:
            self._host_copy = handle, self._held[handle].numpy()
            self._history.viewed.update(name for name, each in self._handle_of.items() if each == handle)
        return self._host_copy[1]

    def _assign(self, request: messages.Assign) -> None:
        item = self.shown.get(request.name)
        if item is None or item.write is None:
            raise ValueError(f"{request.name} cannot be set at this stop")
        edited = slicing.assigned(item.value.numpy(), request.slicing, unpack(request.value))
        if (handle := self._handle_of.pop(request.name, None)) is not None:
            self._held[handle] = item.value.on_host()  # The earlier entry of the history must not change with it.
        item.value = item.write(edited)
        if item.capture:
            item.capture.value, item.capture.original = item.value, None
        self._host_copy, self._allowance = None, _BYTES_SENT
        self._send(request.name, item)

    def release(self, carry: bool) -> None:
        """With `carry`, the weights that stayed behind are copied, so that the next stop can compare with them."""
        history, room = self._history, _BYTES_CARRIED if carry else 0
        history.carried = {}
        for name in sorted(self._handle_of, key=lambda name: name not in history.viewed):
            item = self.shown[name]
            is_wanted = item.capture is None or (name in history.viewed and item.value.nbytes <= _ACTIVATION_CARRIED)
            if is_wanted and item.value.nbytes <= room:
                room -= item.value.nbytes
                history.carried[self._handle_of[name]] = item.value.on_host()


def _write_state(item: State, array: Array) -> Value:
    assert item.write is not None
    item.write(array)
    return item.read()
