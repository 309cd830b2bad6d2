"""One attachment. Adapters say what the program does; the session decides what follows from that."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

from msgspec import structs

from ..protocol import native as wire
from ..schema.catalog import AFTER_UPDATE, BEFORE_UPDATE, Line, TensorInfo
from ..schema.control import Breakpoint, LiveOrder, Orders, Plan, Reason, Stop
from ..schema.decisions import Decider, Verdict
from ..tensors.dtypes import Array
from .error_boundary import Shield
from .faults.election import Job
from .faults.origins import Fault
from .health import HealthSampler
from .live import LiveCapture
from .stacks import current_stack
from .steps import Calls, Clock
from .stops.captures import Captures
from .stops.pauses import Gate, Shown
from .uplink.publisher import Reporter
from .values import State, Value

Write = Callable[[Array], Value]
OnFault = Callable[[Fault, int], None]

_STEPS_LISTED = 2  # Their tensors are listed even if nothing is asked for. A second model may run in the second.


class Session:
    def __init__(
        self, guard: bool, shield: Shield, on_fault: OnFault | None = None, on_unheard: OnFault | None = None
    ) -> None:
        """A fault goes to `on_fault` if there is one, else to a stop, or with no server to `on_unheard`."""
        self.shield = shield
        self.reporter = Reporter()
        self.gate = Gate(self.reporter)
        self.live = LiveCapture(self.reporter)
        self.health = HealthSampler(self.reporter)
        self.clock, self.calls = Clock(), Calls()
        self.state_sources: list[Callable[[], Iterator[State]]] = []
        self.at_step_end: list[Callable[[], None]] = []
        self.job: Job | None = None
        self.blind_spots: dict[str, str] = {}
        # By layer or op of a Keras functional model that runs none of the user's code: the line that wired it in.
        self.wired_at: dict[str, tuple[Line, ...]] = {}
        self.checks = 0  # How often the guard has looked at a loss or at gradients.
        self.only_checks = on_fault is not None
        self._on_fault, self._on_unheard = on_fault, on_unheard
        self.is_open = True
        self.started = False
        self._captures = Captures()
        self._hits: Counter[Breakpoint] = Counter()
        self._lock = threading.RLock()  # Backward passes and replicas run on other threads.
        self._list_until = 0 if on_fault else _STEPS_LISTED
        self._steps_ended = 0
        self._updated = self.has_run_model = False
        self.obey(Orders(Plan("continue"), guard=guard))

    def obey(self, orders: Orders) -> None:
        """Called from any thread."""
        self.decider = Decider(orders, self.reporter.catalog, self._hits, short_names=True)
        self.guard = orders.guard and orders.plan.mode != "detach"
        self._refresh()

    def _refresh(self) -> None:
        decider = self.decider
        self._keeps_all = decider.expects_stop(self.step)
        # Whether a tensor can stop the program, so that taps must be able to pause.
        self.may_stop = self._keeps_all or not decider.is_idle
        self.is_asked = self.may_stop or self.health.is_sampling or bool(self.live.wanted)
        self.is_listing = self._keeps_all or self._steps_ended < self._list_until
        self.is_active = self.is_open and (self.is_asked or self.is_listing)
        orders = decider.orders
        wants_something = self.is_asked or self.is_listing or orders.guard or orders.live or orders.health
        self._quiet_under = None if wants_something or decider.plan.mode != "continue" else decider

    @property
    def is_quiet(self) -> bool:
        """Whether steps need only be counted. New orders end that at once, from whichever thread they come."""
        return self._quiet_under is self.decider

    def close(self) -> None:
        self.is_open = False
        self.obey(Orders(Plan("detach")))
        self.gate.deliver(None)

    @property
    def step(self) -> int:
        return self.clock.step

    def state(self) -> Iterator[State]:
        for source in self.state_sources:
            yield from source()

    def list_again(self) -> None:
        """A new model has turned up."""
        if self._list_until:
            self._list_until = self._steps_ended + _STEPS_LISTED
            self._refresh()

    def cannot_see(self, key: str, text: str) -> None:
        self.blind_spots[key] = text
        self.reporter.notice(key, text)

    def join(self, job: Job, timeout: str) -> None:
        self.job = job
        self.reporter.stand("job", wire.Joined(job.id, job.rank))
        text = f"Ranks that run on wait for the paused ones at their next collective op, which times out {timeout}."
        self.reporter.notice("collective_timeout", text)

    def model_called(self, records_gradients: bool, prepare: Callable[[], None]) -> None:
        """At each top-level call of a model. `prepare` lets the adapter act on what a stop here has changed."""
        training = records_gradients and self.clock.has_optimizer
        if self.has_run_model and self.clock.ends_at == "call":
            self.end_step()
        elif self.has_run_model and not training:  # A validation loop, in which no step ends.
            self.calls.reset()
            self._next_frame()
        if training:
            self.clock.training_started()
        self.begin_step()
        if self.health.is_sampling:
            self.health.model_called()
        prepare()
        self.has_run_model = True

    def begin_step(self) -> None:
        if self.started:
            return
        if self.is_quiet:
            self.started, self._updated = True, False
            self._captures.drop_kept()
            return
        with self._lock:
            self.started, self._updated = True, False
            self._refresh()
            if self.may_stop:
                self._captures.note_state(self.state(), self.decider.operands())
                self._act(self.decider.at_step_start(self.step, self._operand))
                self._captures.note_state(self.state(), self.decider.operands(), only_new=True)
            self._captures.drop_kept()
            orders = self.decider.orders
            self.live.begin(orders.live)
            self.health.begin(orders.health, self.step, self.state())
            self._refresh()
            if not self.decider.is_idle:
                self._visit_weights()
        self._detach_if_told()

    def _detach_if_told(self) -> None:
        """Only between steps, and on the training thread, can every hook be taken out."""
        if self.is_open and self.decider.plan.mode == "detach":
            self.shield.detach()

    def _visit_weights(self) -> None:
        """A weight is met once a step, before any op reads it."""
        for item in list(self.state()):
            if item.kind != "weight_gradient" and self.decider.wants(item.name):
                verdict = self.decider.at_tensor(item.name, self.step, value := item.read(), self._operand)
                if verdict.record and not verdict.reason:
                    self.reporter.record(item.name, self.step, value)
                self._act(verdict, item.name)

    def end_step(self) -> None:
        with self._lock:
            for finish in self.at_step_end:
                finish()
            if self.live.wanted:
                self.live.finish(self.step, self.state())
            if self.health.is_sampling:
                self.health.finish()
            self.reporter.flush()
            self.calls.reset()
            self.started = self.has_run_model = False
            self.clock.step += 1
            self._steps_ended += 1
            if self.is_quiet:
                return
            self._refresh()
        self._detach_if_told()

    def differentiated(self) -> None:
        """A loop over bare tensors has neither a model nor an optimizer to end its steps."""
        if self.clock.ends_at == "call" and not (self.has_run_model or self.clock.has_optimizer):
            self.end_step()

    def request_step(self) -> None:
        if self.clock.ends_at != "update":  # Else the optimizer has just ended this step.
            self.begin_step()
        self.clock.step_requested()
        self.end_step()

    def settle(self) -> None:
        """The program is ending: a loss that no update followed has not been checked yet."""
        for finish in self.at_step_end if self.is_open else ():
            with self.shield:
                finish()

    def _next_frame(self) -> None:
        if self.live.wanted:
            self.live.finish(self.step, self.state())
        self.live.begin(self.decider.orders.live)
        self._refresh()

    def wants(self, name: str) -> bool:
        is_viewed = self.health.is_sampling or name in self.live.wanted
        return self._keeps_all or is_viewed or self.decider.wants(name) or self._is_watched(name)

    def before_watch(self, name: str) -> None:
        """One that comes ahead of the step's first model call starts the step, or nothing could stop on it."""
        if not self.started:
            self.reporter.announce([TensorInfo(name, "watch", "watch")])
            self.begin_step()

    def watch_info(self, name: str, stack: Callable[[], tuple[Line, ...]]) -> TensorInfo:
        known = self.reporter.catalog.tensors.get(name)
        return TensorInfo(
            name, "watch", "watch", stack=known.stack if known and known.stack and not self.is_listing else stack()
        )

    def _is_watched(self, name: str) -> bool:
        """What was handed to `tbdbg.watch` is kept through its step, in case a `tbdbg.breakpoint` follows."""
        info = self.reporter.catalog.tensors.get(name)
        return info is not None and info.kind == "watch" and self.can_pause

    def tap(self, name: str, value: Value, key: Hashable = None, write: Write | None = None) -> None:
        """A declared tensor has just been computed. `key` is given for a layer's output."""
        with self._lock:
            if name in self.live.wanted:
                self.live.capture(name, value)
            if key is not None and self.health.is_sampling:
                self.health.output(name, key, value)
            decider = self.decider
            wanted = decider.wants(name)
            keeps = (self._keeps_all or self._is_watched(name)) and self._captures.has_room(value)
            if not (wanted or keeps):
                return
            verdict, operands = Verdict(), decider.operands()
            if name in operands:
                self._captures.note_operand(name, value.snapshot(), operands[name])
            if wanted:
                verdict = decider.at_tensor(name, self.step, value, self._operand)
            if verdict.record and not verdict.reason:
                self.reporter.record(name, self.step, value)
            if verdict.reason or keeps or name in operands:
                sent = verdict.record and not verdict.reason
                self._captures.keep(name, Shown(value.snapshot(), self.step, sent=sent))
            self._act(verdict, name, {name: write} if write else {})

    def before_update(
        self,
        gradients: dict[str, tuple[Value, Write | None]],
        weights: Iterable[str],
        scale: Callable[[], float] | None,
    ) -> None:
        """An optimizer is about to apply these, by name, to its `weights`. `scale` reads their loss scale."""
        if self.health.is_sampling:
            self.health.updating(weights, {name: value for name, (value, _) in gradients.items()}, scale)
        for name, (value, write) in gradients.items():
            self.tap(name, value, write=write)
        self._pass(BEFORE_UPDATE, {name: write for name, (_, write) in gradients.items() if write})

    def after_update(self, optimizer: object) -> None:
        """Also when the update was skipped."""
        self._updated = True
        if self.may_stop:
            self._pass(AFTER_UPDATE, {})
        if self.clock.update_ends_step(optimizer):
            self.end_step()

    def _pass(self, point: str, writes: dict[str, Write]) -> None:
        with self._lock:
            self._act(self.decider.at_tensor(point, self.step, None, self._operand), point, writes)

    def optimizer_made(self) -> None:
        self.clock.optimizer_made()
        self.reporter.announce(TensorInfo(point, "point") for point in (BEFORE_UPDATE, AFTER_UPDATE))

    @property
    def can_pause(self) -> bool:
        return bool(self.reporter.connection and self.reporter.connection.is_up)

    def break_here(self, stack: tuple[Line, ...]) -> None:
        if self.decider.plan.mode != "detach":
            self._stop("call", "Paused at tbdbg.breakpoint()", stack=stack)

    def fault(self, fault: Fault) -> bool:
        """Returns whether the update is to be skipped."""
        origin = fault.origin = structs.replace(fault.origin, rank=self.job.rank if self.job else None)
        if self._on_fault:
            self._on_fault(fault, self.step)
            return False
        for name, value in fault.values.items():
            self.reporter.declare(
                TensorInfo(name, "origin", origin.chain[0].op, value.dtype, value.shape, (), origin.stack)
            )
            self._captures.keep(name, Shown(value, self.step))
        names = list(reversed(fault.values))
        stop = Stop(0, "nonfinite", self.step, origin.headline, next(iter(names), None), origin.stack, origin)
        if self._on_unheard and not self.can_pause:
            self._on_unheard(fault, self.step)
            self.obey(structs.replace(self.decider.orders, guard=False))
        return self._pause(stop, names, {})

    def send_last_values(self) -> None:
        self.gate.send_last_values(self._captures.everything((), self.state(), self.step))

    def _operand(self, name: str, back: int) -> Array:
        return self._captures.operand(self.state, self._updated, name, back)

    def _act(self, verdict: Verdict, name: str | None = None, writes: dict[str, Write] | None = None) -> None:
        for text in verdict.logs:
            self.reporter.log(self.step, text)
        if verdict.reason:
            info = self.reporter.catalog.tensors.get(name or "")
            self._stop(verdict.reason, verdict.text, name, info.stack if info else (), writes)

    def _stop(
        self,
        reason: Reason,
        text: str,
        name: str | None = None,
        stack: tuple[Line, ...] = (),
        writes: dict[str, Write] | None = None,
    ) -> None:
        stop = Stop(0, reason, self.step, text, name, stack or current_stack())
        self._pause(stop, [name] if name else [], writes or {})

    def _pause(self, stop: Stop, first: Sequence[str], writes: dict[str, Write]) -> bool:
        with self._lock:
            shown = self._captures.everything(first, self.state(), self.step)
            lent = [shown[name] for name in writes if name in shown and shown[name].write is None]
            for name, write in writes.items():
                if name in shown and shown[name] in lent:
                    shown[name].write = write
            try:
                return self.is_open and self.gate.pause(stop, shown, partial(self._show_live, shown, [None]))
            finally:
                for item in lent:
                    item.write = None

    def _show_live(self, shown: dict[str, Shown], drawn: list[LiveOrder | None]) -> None:
        """While paused, Live shows what has been computed so far."""
        order = self.decider.orders.live
        if order != drawn[0] and order:
            still = LiveCapture(self.reporter)
            still.begin(order, force=True)
            for name in still.wanted & shown.keys():
                still.capture(name, shown[name].value)
            still.finish(self.step)
        drawn[0] = order
