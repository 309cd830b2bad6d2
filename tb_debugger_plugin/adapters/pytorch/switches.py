"""Turning the recorder, the tracer and compilation on and off, as the mode says."""

import threading
from dataclasses import dataclass

from ...agent.contract import Agent, Nesting
from ...agent.demand import Demand
from . import private
from .checks.update import UpdateCheck
from .compiler import Compiler
from .mode import Mode
from .models import Models
from .origins.tracer import Tracer
from .recording.batches import LoadedBatches
from .recording.recorder import Recorder


@dataclass(eq=False)
class Switches:
    """The link from the demand to the mode, and on to PyTorch. A switch holds for the thread that sets it."""

    _agent: Agent
    _mode: Mode
    _nesting: Nesting
    _models: Models
    _recorder: Recorder
    _tracer: Tracer
    _compiler: Compiler
    _check: UpdateCheck
    _batches: LoadedBatches

    def set(self, demand: Demand | None = None) -> None:
        """Set the switches for this demand or the present one. In a backward pass or a transform, that has to wait."""
        mode, tracer, compiler = self._mode, self._tracer, self._compiler
        demand = demand or self._agent.demand
        if (demand.is_quiet and mode.is_idle) or mode.replay:
            return
        if private.in_backward() or private.is_transformed():
            if not demand.until_nan:
                tracer.trace(False, can_turn=False)
            return
        self._models.threads.at_thread_end(self._take_modes_off)
        with self._recorder.paused:  # It comes back on only if the mode says so.
            if mode.follow(demand, is_inside_model=self._nesting.depth > 0):
                self._check.forget()
                if not demand.replayable:
                    self._batches.forget()
                    self._models.buffers.forget()
            if mode.wants_eager(demand):
                compiler.allow(False)
            tracer.trace(mode.wants_tracer(runs_compiled=compiler.exists and not compiler.is_off))
            if mode.is_checking and self._models.has_new_weights:
                self._check.weights.look_at_new()
            self._check.tell_ranks(demand)
        if not (tracer.is_on or compiler.is_off):
            mode.rest()

    def set_compilation(self) -> None:
        """Turn compilation on or off as the mode says. It is safe to turn on ahead of a pass or after a step."""
        self._compiler.allow(not self._mode.wants_eager(self._agent.demand))

    def look_into_compiled(self) -> None:
        """Turn compilation off for the call that begins, since something has to see inside it."""
        self._compiler.allow(False)
        self._mode.wake()

    def claim_thread(self) -> None:
        """Record this thread, which trains, unless it only serves a call that is being recorded."""
        if self._models.threads.are_several:
            self._mode.threads_collided(can_trace=not self._compiler.exists)
        elif (thread := threading.get_ident()) != self._mode.thread and self._recorder.running is None:
            self._mode.thread_took_over(thread)

    def claim_idle_thread(self) -> None:
        """Record this thread, which only runs a model, if the recorded one has ended or has run none."""
        is_alive = any(each.ident == self._mode.thread for each in threading.enumerate())
        if self._mode.thread is not None and not (is_alive and self._check.has_met_model):
            self.claim_thread()

    def _take_modes_off(self) -> None:
        self._tracer.turn_on_this_thread(False)
        private.set_function_mode(self._recorder, False)
