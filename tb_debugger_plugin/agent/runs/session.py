"""This is the session of `tb-debugger record`. It checks nothing and never pauses, and hands every tensor on."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from ...schema.catalog import Line
from ...schema.decisions import Decider
from ..contract import ModelCall, Write
from ..demand import demand_for_recording
from ..faults.options import FaultOptions
from ..session import Session
from ..steps import Crossed
from ..values import Value
from .recorder import RunRecorder, Store


class RecordingSession(Session):
    """Its `recorder` alone decides what adapters report."""

    def __init__(self, wanted: range, store: Store, detach: Callable[[], None]) -> None:
        self.recorder = RunRecorder(self, wanted, store)
        super().__init__(FaultOptions(), detach, has_server=False)
        self.only_checks = False

    @contextmanager
    def checking(self, options: FaultOptions) -> Iterator[None]:
        self.cannot_see("check", "A tbdbg.check block checks nothing while a run is recorded.")
        yield

    def _swap_demand(self, decider: Decider | None = None) -> None:
        with self._swapping:
            self.demand = demand_for_recording(decider or self.demand.decider, self.recorder.is_on)

    def model_called(self, call: ModelCall) -> None:
        super().model_called(call)
        self._follow(())  # A call may bring new weights, or begin the count again, and yet cross no boundary.
        self._apply_demand()

    def _cross(self, boundaries: Crossed) -> None:
        super()._cross(boundaries)
        if boundaries:
            self._follow(boundaries)

    def _follow(self, boundaries: Crossed) -> None:
        with self.lock:
            self.recorder.promote() if "promoted" in boundaries else self.recorder.follow()
            self._swap_demand()

    def tensor_computed(
        self, name: str, value: Value, write: Write | None = None, traced: tuple[Line, ...] = ()
    ) -> None:
        with self.lock:
            self.recorder.tensor_computed(name, value)

    def backward_began(self) -> None:
        super().backward_began()
        self.recorder.backward_began()

    def gradients_ready(
        self, gradients: Mapping[str, tuple[Value, Write | None]], traced: tuple[Line, ...] = ()
    ) -> None:
        with self.lock:
            super().gradients_ready(gradients, traced)
            self.recorder.update_begins(traced)

    def update_ended(self, optimizer: object) -> None:
        with self.lock:
            self.recorder.update_ended()
        super().update_ended(optimizer)
