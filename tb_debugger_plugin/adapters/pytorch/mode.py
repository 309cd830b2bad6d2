"""The state machine that owns what the PyTorch adapter is doing.

    IDLE <-> REPORTING <-> RECORDING <-> CHECKING      how much the demand asks for
    a step <-> its update, and either <-> a replay     what is running
    by replay -> tracing the rest of the step -> tracing every op      how an origin is found

The machine touches no tensor and no hook: `switches.py` carries out what it says. Hooks read its public attributes,
which are plain so that reading them costs no call. Only the transitions below write them.
"""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...agent import log
from ...agent.demand import Demand
from ...agent.faults.nonfinite.origins import ARMED_LATE

if TYPE_CHECKING:
    from .replay.replay import Replay

EDITED = "A value was set in the middle of this step, so the ops before that were not seen."
SEVERAL_THREADS = "several threads train at once"


class _Level(enum.IntEnum):
    """How much the hooks do. Each level includes those below it."""

    IDLE = enum.auto()  # Steps are counted. The recorder and the tracer are off, and compilation is on.
    REPORTING = enum.auto()  # Tensors are reported if the demand wants them.
    RECORDING = enum.auto()  # A step's top-level calls are kept, for Health or in case of an exception.
    CHECKING = enum.auto()  # Every update is checked for NaNs and Infs.


class Mode:
    """What the adapter is doing now. `announce` is told why, when every op has to be traced from now on."""

    def __init__(self, thread: int, traces_every_op: bool, announce: Callable[[str], None]) -> None:
        self.demand: Demand | None = None  # The switches are set for this. None means that they must be set again.
        self.is_idle = self.is_recording = self.is_checking = False
        self.is_updating = False  # An optimizer's own ops are running.
        self.has_gradients = False  # The weights' `.grad` is of this step.
        self.replay: Replay | None = None
        self.thread: int | None = thread  # The one that trains, or None if several do.
        self.recorded_thread: int | None = None  # The same, but only while its top-level calls are to be recorded.
        self.traces_every_op = traces_every_op
        self.why_partial = ""  # What this step's recording lacks. The rest of such a step is traced.
        self._level = _Level.REPORTING
        self._has_run_model = self._is_update_risky = self._was_updating = False
        self._announce = announce

    def wants_tracer(self, runs_compiled: bool) -> bool:
        """Return whether ops are to be traced as they run. A partial step is not worth turning compilation off for."""
        if self.is_updating:
            return self.is_checking and self._is_update_risky
        if self.why_partial and not (self.traces_every_op or runs_compiled):
            # The experiments have no use for a trace, under which a few ops round differently.
            return self.is_checking and not (self.demand and self.demand.decider.plan.mode == "examine")
        return self.is_checking and self.traces_every_op

    def wants_eager(self, demand: Demand) -> bool:
        """Return whether compilation must be off, because something has to see inside compiled code."""
        return demand.may_pause or demand.decider.follows_lines or (demand.until_nan and self.traces_every_op)

    def follow(self, demand: Demand, is_inside_model: bool) -> bool:
        """Take the level that the demand asks for, and return whether the recording must start over.

        What was recorded only in case of an exception lacks its losses, so checking cannot go on from it.
        """
        level = _Level.RECORDING if demand.replayable or demand.samples_health else _Level.REPORTING
        level = _Level.CHECKING if demand.until_nan else level
        if starts_over := level != max(self._level, _Level.REPORTING):
            self.why_partial = ARMED_LATE if demand.until_nan and (is_inside_model or self._has_run_model) else ""
        if level != self._level:
            self._enter(level)
        self.demand = demand
        return starts_over

    def rest(self) -> None:
        """Become idle if nothing is asked for. The tracer must be off, and compilation on."""
        if self.demand and self.demand.is_quiet and self._level is _Level.REPORTING:
            self._enter(_Level.IDLE)

    def wake(self) -> None:
        """Stop being idle, because a switch has been turned that must be turned back later."""
        if self.is_idle:
            self._enter(_Level.REPORTING)

    def training_pass_began(self) -> None:
        self._has_run_model = True

    def gradients_computed(self) -> None:
        self.has_gradients = True

    def update_began(self, is_risky: bool) -> None:
        """Stop recording. Only a risky update has its ops traced."""
        self.is_updating = True
        self._is_update_risky = is_risky
        if self.is_recording or log.is_on:
            self._changed("update began", is_risky or self.traces_every_op or bool(self.why_partial))

    def update_ended(self) -> None:
        """Record again. An update also ends by raising, and while its closure runs."""
        self.is_updating = False
        if self.is_recording or log.is_on:
            self._changed("update ended", self._is_update_risky or self.traces_every_op or bool(self.why_partial))

    def step_ended(self) -> None:
        self._has_run_model = self.has_gradients = False
        if self.why_partial:
            self.why_partial = ""
            self._changed("partial step ended", affects_tracer=True)

    def value_edited(self) -> None:
        """Trace the rest of the step, since a replay would not repeat the user's edit."""
        if self.is_recording and not self.traces_every_op:
            self.why_partial = self.why_partial or EDITED
            self._changed("value edited", affects_tracer=True)

    def give_up_replays(self, reason: str) -> None:
        """Trace every op from now on."""
        if not self.traces_every_op:
            self.traces_every_op = True
            self._changed(f"gave up replays, because {reason}", affects_tracer=True)
            self._announce(reason)

    def thread_took_over(self, thread: int) -> None:
        self.thread = thread
        self._changed("thread took over")

    def threads_collided(self, can_trace: bool) -> None:
        """Record no thread, since a replay would disturb the others that train."""
        if self.thread is not None and self.is_recording:
            self.thread = None
            self._changed("threads collided")
            if self.is_checking and can_trace:
                self.give_up_replays(SEVERAL_THREADS)

    def replay_began(self, replay: "Replay") -> None:
        """Set the step aside, even if it is in its update. Replays run one at a time."""
        self.replay = replay
        self._was_updating, self.is_updating = self.is_updating, False
        self._changed("replay began")

    def replay_ended(self) -> None:
        self.replay = None
        self.is_updating = self._was_updating
        self._changed("replay ended")

    def _enter(self, level: _Level) -> None:
        self._level = level
        self.is_idle = level is _Level.IDLE
        self.is_recording = level >= _Level.RECORDING
        self.is_checking = level is _Level.CHECKING
        self._changed("level changed")

    def _changed(self, event: str, affects_tracer: bool = False) -> None:
        self.recorded_thread = self.thread if self.is_recording and not (self.is_updating or self.replay) else None
        if affects_tracer:
            self.demand = None
        if log.is_on:
            log.note("mode", f"pytorch {self._level.name.lower()}: {event}")
