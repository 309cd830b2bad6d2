"""Run control inside the program: meeting each tensor with the breakpoints, and making the stops."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from pathlib import Path

from msgspec import structs

from ...schema import messages
from ...schema.catalog import AFTER_UPDATE, DERIVED_KINDS, LABELS, STEP_START, Line, TensorInfo, is_traced
from ...schema.control import Reason, Stop
from ...schema.decisions import Decision
from ...schema.live import LiveOrder
from ...schema.moment import Moment
from ..contract import Write
from ..demand import Demand
from ..demand_keeper import DemandKeeper
from ..faults.diagnosis import Fault
from ..live import show_at_stop
from ..program import Program
from ..stacks import can_step_from_here, frames_from, placed
from ..steps import Phase
from ..uplink.publisher import TRAVELS_BYTES
from ..values import Value
from ..variables.frames import Frame, Kept, frames_at, live_frame
from ..variables.reading import FrameVariables
from .captures import BYTES_FOR_EXPECTED_STOP, BYTES_FOR_POSSIBLE_STOP, Capture, Captures
from .operands import Operands
from .pauses import Pauses, Release
from .saving import Saver
from .stop_values import StopValues, ValueHistory

_MOST_UNSEEN = 20
_NOT_ALL_KEPT = "This step's tensors were too large to keep them all. Set a breakpoint on one to see its value."


class RunControl:
    """Decides where to stop and what to keep. Callers hold the program's lock, so one thread pauses at a time."""

    def __init__(
        self, program: Program, demands: DemandKeeper, here: Callable[[], Moment], on_release: Callable[[Stop], None]
    ) -> None:
        self.pauses, self.captures = Pauses(program.publisher), Captures()
        self.operands = Operands(program.steps, program.state, self._innermost_variables)
        self.history, self._saver = ValueHistory(program.publisher), Saver(program, demands)
        self._demands, self._here = demands, here
        self._program, self._on_release = program, on_release
        self._unseen: deque[Stop] = deque(maxlen=_MOST_UNSEEN)  # The latest faults that no TensorBoard was there for.

    @property
    def absence(self) -> Release:
        """The reason why nobody answers at a stop."""
        return Release.DETACHED if self._demands.current.decider.plan.mode == "detach" else Release.UNATTENDED

    def _innermost_variables(self) -> FrameVariables | None:
        frames = [frame for frame, line in frames_from(self._program.training_thread) if not line.library]
        return FrameVariables(live_frame(frames[-1]), self._program.adapters) if frames else None

    def let_go(self) -> None:
        """Drop all that was kept, since nothing is asked for."""
        self.captures.drop_before(self._program.steps.moment.step)
        self.operands.forget()
        self.history.carried = {}

    def step_began(self) -> None:
        program, operands = self._program, self.operands
        operands.step_began()
        if self._demands.current.may_pause:
            operands.note_state(self._demands.current.decider.operands())
            self._act(self._demands.current.decider.at_step_start(program.steps.moment, operands), STEP_START)
            operands.note_state(self._demands.current.decider.operands(), only_new=True)
        else:
            operands.forget()
        self.captures.drop_before(program.steps.moment.step)

    def batch_began(self) -> None:
        self._act(self._demands.current.decider.at_evaluation_batch(self._program.steps.moment))

    def pass_began(self) -> None:
        self._act(self._demands.current.decider.at_later_pass(self._program.steps.moment))

    def meet_weights(self) -> None:
        """Meet each weight with the breakpoints: once a step, before any op reads it."""
        program = self._program
        for item in [] if self._demands.current.decider.is_idle else list(program.state()):
            decider, moment = self._demands.current.decider, program.steps.moment
            if item.kind != "weight_gradient" and decider.wants(item.name):
                decision = decider.at_tensor(item.name, moment, value := item.read(), self.operands)
                if decision.record and not decision.reason:
                    program.publisher.record(item.name, moment, value)
                self._act(decision, item.name)

    def meet_tensor(self, name: str, value: Value, write: Write | None, traced: tuple[Line, ...]) -> None:
        program = self._program
        demand, moment = self._demands.current, program.steps.moment
        decider, decision = demand.decider, Decision()
        operands = decider.operands()
        if name in operands:
            self.operands.note(name, value.snapshot(), moment, operands[name])
        if decider.wants(name):
            decision = decider.at_tensor(name, moment, value, self.operands)
        is_recorded = decision.record and not decision.reason
        if is_recorded:
            program.publisher.record(name, moment, value)
        capture = self.keep(name, value, demand, is_needed=bool(decision.reason) or name in operands)
        if capture and is_recorded:
            self.history.note(name, capture, has_travelled=value.nbytes <= TRAVELS_BYTES)
        self._act(decision, name, {name: write} if write else {}, traced)

    def keep(self, name: str, value: Value, demand: Demand, is_needed: bool = False) -> Capture | None:
        """Keep a tensor for a stop. Unless it `is_needed`, that depends on the demand and on the room left."""
        kind, moment = self._program.publisher.catalog.kind_of(name), self._program.steps.moment
        if not (is_needed or demand.keeps or (kind == "watch" and demand.keeps_watched)):
            return None
        is_possible = demand.keeps == "possible"
        budget = BYTES_FOR_POSSIBLE_STOP if is_possible else BYTES_FOR_EXPECTED_STOP
        is_needed |= kind in ("input", "labels", "loss")
        is_ahead = kind == "watch" and self._is_ahead_of_model(name)
        is_derived = kind in DERIVED_KINDS
        may_borrow = is_possible and (is_derived or kind in ("activation", "gradient")) and not is_needed
        if capture := self.captures.keep(name, value, moment, None if is_needed else budget, may_borrow, is_derived):
            capture.ahead_at = self._program.steps.backward_passes if is_ahead else None
        return capture

    def claim_watched(self, moment: Moment) -> None:
        self.captures.claim_watched(moment, self._program.steps.backward_passes)

    def _is_ahead_of_model(self, name: str) -> bool:
        """Return whether a watched value is the next batch's, as a second one after a model's call is."""
        steps = self._program.steps
        if steps.is_evaluating and self._program.setup.has_server and self._here() != steps.moment:
            return True
        if steps.is_evaluating or steps.phase is Phase.BACKWARD:
            return self.captures.holds(name, steps.moment)
        return steps.phase is Phase.STARTED

    def meet_point(self, point: str, writes: Mapping[str, Write], traced: tuple[Line, ...] = ()) -> None:
        decision = self._demands.current.decider.at_tensor(point, self._program.steps.moment, None, self.operands)
        self._act(decision, point, writes, traced)

    def meet_update_end(self) -> None:
        self.operands.update_ended()
        self.meet_point(AFTER_UPDATE, {})

    def break_here(self, traced: tuple[Line, ...]) -> None:
        if self._demands.current.decider.plan.mode != "examine":
            self._pause(self._line_stop("call", "Reached tbdbg.breakpoint()", self._stack(traced), self._here()))

    def stop_at_line(self, text: str, line: Line, moment: Moment) -> None:
        """Pause where the innermost frame is about to run the statement that begins on this line."""
        self._pause(self._line_stop("line", text, (*self._stack(())[:-1], line), moment))

    def stop_at_traced_line(self, text: str, traced: tuple[Line, ...], results: Frame, moment: Moment) -> None:
        self._pause(self._line_stop("line", text, self._stack(traced), moment), kept=[(traced[-1], results)])

    def stop_stepping(self, text: str) -> None:
        """Pause inside a library, where a step by line has found no line to end at."""
        self._act(Decision("step_start", text))

    def stop_examined(self, text: str, is_computed: bool) -> Release:
        """Pause ahead of the update that the experiments have run on."""
        return self._pause(self._stop("examined", text, None, self._stack(())), is_computed=is_computed)

    def keep_replayed(self, tensors: Iterable[tuple[str, Value, Moment]]) -> None:
        """Keep the tensors of a pass that was run again, unless they were kept as it first ran."""
        program, spill = self._program, self._program.setup.spill
        for name, value, moment in tensors:
            if not self.captures.holds(name, moment) and not self.captures.holds(name, program.steps.moment):
                kind = program.publisher.catalog.kind_of(name)
                budget = None if kind in ("input", "labels", "loss") else BYTES_FOR_POSSIBLE_STOP
                self.captures.keep(name, spill.keep(value), moment, budget, is_derived=kind in DERIVED_KINDS)

    def stop_at(self, fault: Fault) -> Stop:
        """List and keep the fault's tensors, and return the stop that shows them."""
        program, origin, spill = self._program, fault.origin, self._program.setup.spill
        self.keep_replayed(fault.tensors)
        if batch := fault.batch:
            for name, value in batch.tensors.items():
                is_labels = name.partition(".")[0] == LABELS
                new = TensorInfo(name, "labels", "labels") if is_labels else TensorInfo(name, "input", "input")
                info = program.publisher.known(name) or new
                program.publisher.declare(structs.replace(info, dtype=value.dtype, shape=value.shape))
                self.captures.keep(name, spill.keep(value), batch.moment)
        labels = {each.name: each.label for each in origin.inputs}
        for name, value in fault.values.items():
            op = labels.get(name) or origin.chain[0].op
            program.publisher.declare(TensorInfo(name, "origin", op, value.dtype, value.shape, (), origin.stack))
            self.captures.keep(name, spill.keep(value), batch.moment if batch else program.steps.moment)
        if origin.kind == "exception":
            self._describe_as_captured()
        program.publisher.send_sources(origin.stack)
        for file in {link.file for link in origin.chain if link.file}:
            program.publisher.send_source(file)
        return self._stop(origin.kind, origin.headline, next(reversed(fault.values), None), origin.stack, fault)

    def _describe_as_captured(self) -> None:
        """List the shapes of this step in place of an earlier one's, since they are what matters after an exception."""
        publisher, moment = self._program.publisher, self._program.steps.moment
        now = {name: each.value for name, each in self.captures.newest_first() if each.moment == moment}
        for info in list(publisher.catalog.tensors.values()):
            if info.kind in ("input", "labels", "activation", "attention", "gradient", "loss"):
                value = now.get(info.name)
                publisher.declare(structs.replace(info, shape=value.shape if value else None))

    def pause_at(self, stop: Stop, fault: Fault) -> Release:
        if (release := self._pause(stop, _shown_first(stop), fault=fault)) is Release.UNATTENDED:
            self._unseen.append(stop)
        return release

    def show_without_pausing(self, stop: Stop) -> None:
        """Show the tab a fault that the program does not wait at."""
        if (publisher := self._program.publisher).is_connected:
            self._values(stop.moment, _shown_first(stop)).send(stays=False)
            publisher.send(messages.Stopped(stop, waits=False))
        else:
            self._unseen.append(stop)

    def show_unseen(self) -> None:
        """Tell a TensorBoard that has connected of the faults while it was away. Their tensors are gone."""
        while self._unseen:
            stop = self._unseen.popleft()
            origin = stop.origin
            assert origin is not None
            inputs = tuple(structs.replace(each, has_value=False) for each in origin.inputs)
            output = origin.output and structs.replace(origin.output, has_value=False)
            stop = structs.replace(stop, tensor=None, origin=structs.replace(origin, inputs=inputs, output=output))
            self._program.publisher.send(messages.Stopped(stop, waits=False))

    def save(self, stop: Stop, fault: Fault, folder: Path) -> Path:
        """Raise OSError if the stop cannot be written."""
        values = self._values(stop.moment, frames=self._frames(stop, fault))
        return self._saver.save(stop, fault, values, folder, is_automatic=True)

    def send_last_values(self) -> None:
        self._values(self._program.steps.moment).send(stays=False)

    def _act(
        self, decision: Decision, name: str = "", writes: Mapping[str, Write] = {}, traced: tuple[Line, ...] = ()
    ) -> None:
        publisher = self._program.publisher
        for text in decision.logs:
            publisher.log(self._program.steps.moment, text)
        if decision.reason:
            tensor = None if name in ("", STEP_START) else name
            stop = self._stop(decision.reason, decision.text, tensor, self._stack(traced))
            self._pause(stop, [tensor] if tensor else [], writes)
        elif decision.is_hit and name:
            publisher.count_passed_hit(name)

    def _stack(self, traced: tuple[Line, ...]) -> tuple[Line, ...]:
        return tuple(line for _, line in frames_from(self._program.training_thread)) + traced

    def _stop(
        self, reason: Reason, text: str, tensor: str | None, stack: tuple[Line, ...], fault: Fault | None = None
    ) -> Stop:
        steps = self._program.steps
        moment = steps.moment
        return Stop(
            0,
            reason,
            moment.step,
            text,
            tensor,
            stack,
            fault.origin if fault else None,
            batch=moment.batch,
            part=moment.part,
            program_step=self._program.program_step.at(moment.step),
            next_step=steps.next_step if steps.is_evaluating else moment.step + 1,
            can_step=reason != "exception" and (bool(fault) or not is_traced(stack)) and can_step_from_here(),
        )

    def _line_stop(self, reason: Reason, text: str, stack: tuple[Line, ...], moment: Moment) -> Stop:
        """Make the stop of a line, whose moment may be another than that of the latest model call."""
        if moment.step == (latest := self._program.steps.moment).step and moment != latest:
            self.claim_watched(moment)
        return structs.replace(
            self._stop(reason, text, None, stack),
            step=moment.step,
            batch=moment.batch,
            part=moment.part,
            program_step=self._program.program_step.at(moment.step),
            next_step=self._program.steps.next_step,
        )

    def _frames(self, stop: Stop, fault: Fault | None, kept: Kept = ()) -> list[FrameVariables]:
        live = placed(fault.frames) if fault and fault.frames else frames_from(self._program.training_thread)
        frames = frames_at(stop.stack, live, fault.kept_frames if fault else kept)
        return [FrameVariables(each, self._program.adapters) for each in frames]

    def _values(
        self,
        moment: Moment,
        first: Sequence[str] = (),
        writes: Mapping[str, Write] = {},
        frames: Sequence[FrameVariables] = (),
    ) -> StopValues:
        captures, state = self.captures.newest_first(), self._program.state()
        return StopValues(self.history, moment, captures, state, first, writes, frames)

    def _pause(
        self,
        stop: Stop,
        first: Sequence[str] = (),
        writes: Mapping[str, Write] = {},
        fault: Fault | None = None,
        kept: Kept = (),
        is_computed: bool = False,
    ) -> Release:
        program = self._program
        if not program.publisher.is_connected or self.absence is Release.DETACHED:
            return self.absence
        program.publisher.notice("kept", _NOT_ALL_KEPT if self.captures.has_overflowed else "")
        values = self._values(stop.moment, first, writes, self._frames(stop, fault, kept))
        values.refuse_idle_edits(stop, is_computed)
        drawn: LiveOrder | None = None

        def show_live() -> None:
            nonlocal drawn
            order = self._demands.current.decider.orders.live
            if order and order != drawn:
                shown = {name: (item.value, item.moment) for name, item in values.shown.items()}
                show_at_stop(program.publisher, order, stop.moment, shown)
            drawn = order

        try:
            release = self.pauses.pause(stop, values, show_live, partial(self._saver.serve, stop, fault, values))
        except BaseException:
            program.steps.pass_abandoned()
            raise
        for name in values.edited:
            self.operands.note_edit(name, values.shown[name].value, is_state=not values.shown[name].capture)
        self._on_release(stop)
        demand = self._demands.current  # The release has brought new orders.
        may_stop_again = not demand.is_quiet and demand.decider.plan.mode != "detach"
        carries = may_stop_again and release in (Release.RESUMED, Release.LET_THROUGH)
        values.release(carries, program.setup.spill.try_keep if fault else methodcaller("on_host"))
        return self.absence if release is Release.UNATTENDED else release


def _shown_first(stop: Stop) -> list[str]:
    """Return the tensors that the origin card needs, which travel ahead of all others."""
    assert stop.origin is not None
    origin, examples = stop.origin, stop.origin.examples
    operands = [each.name for each in (origin.output, *reversed(origin.inputs)) if each]
    return operands + ([examples.tensor, examples.labels] if examples else [])
