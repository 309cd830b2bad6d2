"""This captures Live frames. It copies on the training thread, and does the rest on the sending one."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec import structs

from ..schema import messages
from ..schema.live import BATCHED_KINDS, Frame, LiveOrder, draw_section
from ..schema.moment import Moment
from ..tensors.dtypes import Array
from ..tensors.pictures import Layout
from .uplink.publisher import Publisher
from .values import State, Value

_STUCK_SECONDS = 10


@dataclass(frozen=True)
class _Capture:
    shape: tuple[int, ...] | None
    read: Callable[[], Array]
    layout: Layout
    older: str = ""


class LiveCapture:
    """It gathers one frame at a time, at the rate that the viewer asks for."""

    def __init__(self, publisher: Publisher, now: Callable[[], Moment]) -> None:
        self.wanted: frozenset[str] = frozenset()  # In the frame that is being captured.
        self._publisher = publisher
        self._order: LiveOrder | None = None
        self._captures: dict[str, _Capture] = {}
        self._moment = Moment()
        self._due = 0.0
        self._busy_until = 0.0

    def begin(self, order: LiveOrder | None, moment: Moment, force: bool = False) -> None:
        """Starts a frame if one is due."""
        self.wanted, self._captures = frozenset(), {}
        if order and (force or (now := time.monotonic()) >= self._due):
            self._order, self._moment, self.wanted = order, moment, frozenset(order.tensors)
            if not force:
                self._due = max(self._due + 1 / order.fps, now + 0.5 / order.fps)

    def capture(self, name: str, value: Value, older: str = "") -> None:
        info, shape = self._publisher.catalog.tensors.get(name), value.shape
        if info is None or self._order is None:
            return
        if info.kind in BATCHED_KINDS and len(shape) > 1 and shape[0]:
            value = value.element(min(self._order.batch_element, shape[0] - 1))
        # The sending thread must not read from a device, where the program may be capturing a graph by then.
        copy = value.on_host() if value.is_on_device else value.snapshot()
        self._captures[name] = _Capture(shape, copy.numpy, info.layout, older)

    def capture_late(self, name: str, gradient: Value, moment: Moment) -> None:
        self.capture(name, gradient, moment.label())

    def capture_failure(self, name: str, error: Exception) -> None:
        def read() -> Array:
            raise error

        self._captures[name] = _Capture(None, read, "unknown")

    def finish(self, state: Iterable[State] = ()) -> None:
        """Sends the frame, if one has been started."""
        if not self.wanted:
            return
        moment = self._moment
        for item in state if self.wanted - self._captures.keys() else ():
            if item.name in self.wanted and item.name not in self._captures:
                self.capture(item.name, item.read())
        captures, order, connection = self._captures, self._order, self._publisher.connection
        self.wanted, self._captures = frozenset(), {}
        is_behind = time.monotonic() < self._busy_until  # The last frame is not on its way yet: frames never queue.
        if is_behind or not (captures and order and connection):
            return

        def draw() -> messages.Framed:
            sections = tuple(
                structs.replace(
                    draw_section(name, each.shape, each.read, each.layout, order.show_all), older=each.older
                )
                for name, each in captures.items()
            )
            self._busy_until = 0
            return messages.Framed(Frame(moment.step, sections, moment.batch))

        self._publisher.flush()
        self._busy_until = time.monotonic() + _STUCK_SECONDS
        connection.offer(draw, 0)


def show_at_stop(
    publisher: Publisher, order: LiveOrder, now: Moment, values: Mapping[str, tuple[Value, Moment]]
) -> None:
    """While the program is paused, Live shows the stop's values."""
    still = LiveCapture(publisher, lambda: now)
    still.begin(order, now, force=True)
    for name in still.wanted & values.keys():
        value, moment = values[name]
        still.capture(name, value, "" if moment == now else moment.label(now))
    still.finish()
