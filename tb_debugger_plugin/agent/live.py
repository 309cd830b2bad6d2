"""Capturing Live frames. They are copied on the training thread, and drawn on the sending one."""

import random
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec import structs

from ..schema import messages
from ..schema.axes import BatchAxis
from ..schema.live import Frame, LiveOrder, Section, dated, draw_section, reason_of
from ..schema.moment import Moment
from ..schema.section_parts import PartChooser
from ..tensors.pictures import Layout
from .uplink.publisher import Publisher
from .values import State, Value

_STUCK_SECONDS = 10
_STATE_KINDS = ("weight", "weight_gradient", "buffer", "optimizer")


@dataclass(frozen=True)
class _Capture:
    """One tensor's sections, each with a copy of the part that it shows, if there is one."""

    parts: list[tuple[Section, Value | None]]
    moment: Moment | None  # A weight or its gradient is of the whole step, and so has none.
    axis: BatchAxis | None = None

    def draw(self, layout: Layout, now: Moment) -> Iterable[Section]:
        for blank, copy in self.parts:
            section = dated(structs.replace(blank, moment=self.moment or now), now)
            yield draw_section(section, copy.numpy, layout) if copy else section


class LiveCapture:
    """The agent's `contract.LiveEvents`, which gathers one frame at a time, at the rate that the viewer asks for."""

    def __init__(self, publisher: Publisher, now: Callable[[], Moment]) -> None:
        self.wanted: frozenset[str] = frozenset()  # In the frame that is being captured.
        self._publisher, self._now = publisher, now
        self._chooser = PartChooser(publisher.catalog)
        self._order: LiveOrder | None = None
        self._captures: dict[str, _Capture] = {}
        self._late: dict[str, _Capture] = {}  # These go into the next frame, unless it has newer ones.
        self._moment = Moment()
        self._kept = 0
        self._due = 0.0
        self._busy_until = 0.0
        self._random = random.Random(0)  # The program's own generator must not be drawn from.

    def begin(self, order: LiveOrder | None, moment: Moment, force: bool = False) -> None:
        """Start a frame if one is due."""
        self.wanted, self._captures = frozenset(), {}
        if order and (force or (now := time.monotonic()) >= self._due):
            self._order, self._moment = order, moment
            self.wanted = frozenset(wish.name for wish in order.wishes)
            self._chooser.begin_frame()
            if not force:
                self._due = max(self._due + 1 / order.fps, now + 0.5 / order.fps)

    def capture(self, name: str, value: Value, moment: Moment | None = None) -> None:
        """Copy a tensor into the frame. It is of the present moment, unless another is given."""
        if capture := self._copy(name, value, moment or self._now()):
            self._captures[name] = capture

    def capture_late(self, name: str, gradient: Value, moment: Moment) -> None:
        self._captures.pop(name, None)  # A frame that is open has just taken it for one of its own step.
        if capture := self._copy(name, gradient, moment):
            self._late[name] = capture

    def capture_failure(self, name: str, error: Exception) -> None:
        if self._publisher.known(name):
            self._captures[name] = _Capture([(Section(name, note=reason_of(error)), None)], None)

    def _copy(self, name: str, value: Value, moment: Moment) -> _Capture | None:
        order, info = self._order, self._publisher.known(name)
        if order is None or info is None:
            return None
        if order.keep and order.keep.name == name and order.keep.number != self._kept:
            self._kept = order.keep.number
            self._publisher.record(name, moment, value)
        blanks = self._chooser.blanks(order.wishes_for(name), value.shape, moment)
        parts = [(each, _part_of(value, each)) for each in blanks]
        is_of_step = info.kind in _STATE_KINDS and moment.step == self._moment.step
        return _Capture(parts, None if is_of_step else moment, self._chooser.listed_axis(name))

    def finish(self, state: Iterable[State] = ()) -> None:
        """Send the frame, if one has been started."""
        if not self.wanted:
            return
        for item in state if self.wanted - self._captures.keys() else ():
            if item.name in self.wanted and item.name not in self._captures:
                self.capture(item.name, item.read(), self._moment)
        wanted, captures, connection = self.wanted, self._late | self._captures, self._publisher.connection
        self.wanted, self._captures, self._late = frozenset(), {}, {}
        # In a model's first call, a later layer can show that an earlier one was cut along the wrong axis.
        drawn = [
            (each, self._chooser.layout_of(name))
            for name, each in captures.items()
            if name in wanted and each.axis == self._chooser.listed_axis(name)
        ]
        is_behind = time.monotonic() < self._busy_until  # The last frame is not on its way yet: frames never queue.
        if is_behind or not (drawn and connection):
            return
        begun, missed, kept = self._moment, tuple(wanted - captures.keys()), self._kept
        moments = (each.moment for each, _ in drawn if each.moment)
        passes = [at.part for at in moments if (at.step, at.batch) == (begun.step, begun.batch)]
        if missed and self._order:  # At an even pace, frames could miss for ever what runs only in every nth step.
            self._due += self._random.uniform(-0.5, 0.5) / self._order.fps
        now = structs.replace(begun, part=max([begun.part, *passes]))

        def draw() -> messages.Framed:
            sections = tuple(section for each, layout in drawn for section in each.draw(layout, now))
            self._busy_until = 0
            return messages.Framed(Frame(now.step, sections, now.batch, now.part, missed, kept))

        self._publisher.flush()
        self._busy_until = time.monotonic() + _STUCK_SECONDS
        connection.offer(draw, 0)


def _part_of(value: Value, blank: Section) -> Value | None:
    if blank.note:
        return None
    if blank.axis is not None and blank.example is not None:
        value = value.take(blank.example, blank.axis)
    # The sending thread must not read from a device, where the program may be capturing a graph by then.
    return value.on_host() if value.is_on_device else value.snapshot()


def show_at_stop(
    publisher: Publisher, order: LiveOrder, now: Moment, values: Mapping[str, tuple[Value, Moment]]
) -> None:
    """Send Live a frame of the stop's values, which the viewer has already."""
    still = LiveCapture(publisher, lambda: now)
    still.begin(structs.replace(order, keep=None), now, force=True)
    for name in still.wanted & values.keys():
        still.capture(name, *values[name])
    still.finish()
