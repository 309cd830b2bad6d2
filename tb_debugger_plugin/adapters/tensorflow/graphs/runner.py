"""This takes each call of a compiled function, and runs a variant in its place while something is asked for."""

import weakref
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, FrameworkAdapter, ModelCall, Suspect, Update
from ...common.identity import IdentityMap
from .. import private
from ..origins.entries import Called, flaws_of
from ..origins.finder import CallRollback, OriginFinder
from ..origins.journal import Journal
from ..values import TensorValue, read_variable
from .annotations import Setting
from .builder import LEFT_XLA, Builder, Built
from .functions import Function, Key, function_of
from .health import HealthProbe
from .interpreter import Interpreter, run_alone
from .recovery import taking_apart
from .step_numbers import read_numbers
from .taps import TapHandler


class Runner(Interpreter):
    """It reports a call's step to the agent, and has a checked call judged."""

    def __init__(
        self,
        agent: Agent,
        adapter: FrameworkAdapter,
        journal: Journal,
        finder: OriginFinder,
        handle_names: IdentityMap[str],
        before_model: Callable[[ModelCall], None],
    ) -> None:
        self._agent, self._journal, self._finder = agent, journal, finder
        self._adapter, self._before_model = adapter, before_model
        self._taps = TapHandler(agent)
        self._builder = Builder(agent, self._taps, handle_names)
        self._health = HealthProbe(agent)
        self._bad_calls = 0  # So many calls have not been finite.

    def call_flat(self, original: Callable[..., Any], atomic: Any, *args: Any) -> Any:
        agent, function = self._agent, None
        if tf.executing_eagerly() and not private.is_unobserved():
            with agent.error_boundary:
                function = function_of(atomic)
                self._health.note_call(function)
                function = function if function.roles or self._journal.is_on or agent.demand.decider.on_lines else None
        if function is None or len(args) != len(function.definition.signature.input_arg):
            return original(atomic, *args)
        return private.with_handle_data(atomic, self._run(function, list(args), partial(original, atomic, *args)))

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        outputs = len(function.definition.signature.output_arg)
        return list(self._run(function, args, partial(private.call, function.name, args, outputs)))

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        return run_alone(function, node, inputs)

    def _run(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        agent = self._agent
        if not (function.roles or self._has_lines(function)):
            outputs = self._noting_errors(function, args, untouched)
            if self._journal.is_on:
                self._journal.add(self._called(function, args, outputs))
            return outputs
        built, holds_many_steps = None, False
        with agent.error_boundary:
            self._taps.declare(function)
            if not (holds_many_steps := function.holds_many_steps):
                self._begin(function)
                built = self._builder.choose(function, args)
        if holds_many_steps:
            return self._run_many(function, args, untouched)
        if built:
            outputs = self._run_variant(function, built, args, untouched)
        else:
            outputs = self._noting_errors(function, args, untouched)
        function.runs += 1
        with agent.error_boundary:
            self._end(function)
        return outputs

    def _has_lines(self, function: Function) -> bool:
        with self._agent.error_boundary:
            return bool(self._builder.lines_in(function))
        return False

    def _called(self, function: Function, args: list[Any], outputs: Any) -> Called:
        setting, moment = self._journal.setting(), self._agent.moment
        return Called(function, args, list(outputs or ()), setting, moment, is_taped=private.is_recording())

    def _noting_errors(self, function: Function, args: list[Any], run: Callable[[], Any]) -> Any:
        try:
            return run()
        except tf.errors.OpError as error:
            self._note_error(function, args, error, {}, {})
            raise

    def _note_error(
        self,
        function: Function,
        args: list[Any],
        error: Exception,
        earlier: dict[int, Any],
        effects: dict[Hashable, list[Any]],
    ) -> None:
        """The program may die of it. Running out of data or of memory is nothing to run again."""
        is_expected = isinstance(error, tf.errors.OutOfRangeError | tf.errors.ResourceExhaustedError)
        is_wanted = self._journal.is_on or self._agent.setup.can_pause
        if is_wanted and isinstance(error, tf.errors.OpError) and not is_expected:
            called = self._called(function, args, ())
            called.error, called.earlier, called.effects = weakref.ref(error), earlier, effects
            self._journal.add(called)

    def _run_many(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        agent, demand = self._agent, self._agent.demand
        is_asked = demand.replayable or demand.may_pause or demand.has_views or self._has_lines(function)
        if is_asked or "step" in function.roles:
            step_through, bad_calls = partial(self.step_through, function, args, None, Setting()), self._bad_calls
            with private.unrecorded():
                if not function.is_xla:
                    return step_through()
                agent.listing.notice("xla", LEFT_XLA)
                # Running it again would apply any bad update that has been skipped in it.
                return taking_apart(
                    function, args, step_through, untouched, lambda: self._bad_calls == bad_calls, agent.error_boundary
                )
        optimizer = function.updates[0].optimizer() if function.updates[0].optimizer else None
        before = 0
        with agent.error_boundary:
            before = _iterations(optimizer)
        outputs = untouched()
        with agent.error_boundary:
            agent.updates_ran(optimizer, _iterations(optimizer) - before)
        return outputs

    def _begin(self, function: Function) -> None:
        agent, points = self._agent, function.all_points
        if "model" in function.roles or function.has_backward_pass:
            self._before_model(ModelCall(function.first_model, function.differentiates or private.is_recording()))
        elif watched := next((s.info.name for each in points for s in each.slots if s.info.kind == "watch"), None):
            agent.before_watch(watched)
        if function.has_backward_pass:
            agent.backward_began()
        if optimizers := function.optimizers:
            agent.update_began(optimizers[0])
        if agent.demand.samples_health:
            self._health.examine(function)

    def _end(self, function: Function) -> None:
        agent = self._agent
        if function.has_backward_pass:
            self._journal.note_pass_end()
            agent.backward_ended()
        applied = [each for each in function.updates if not (each.is_accumulating and each.is_accumulating())]
        optimizers = [each.optimizer() for each in applied if each.optimizer]
        for optimizer in {id(each): each for each in optimizers}.values():
            agent.update_began(optimizer)
            agent.update_ended(optimizer)
        if repeats := sum(each is optimizers[0] for each in optimizers[1:]):  # It has run several steps in one call.
            agent.updates_ran(optimizers[0], repeats)
        if "step" in function.roles:
            self._agent.request_step()

    def _run_variant(self, function: Function, built: Built, args: list[Any], untouched: Callable[[], Any]) -> Any:
        agent, variant, failure = self._agent, built.variant, None
        try:
            with agent.waiting_in_framework() if variant.calls_host else nullcontext():
                results = built.recovery.call(args)
        except Exception as error:
            failure = error
        if failure is not None:
            try:
                note = partial(self._note_error, function, args, failure)
                return built.recovery.finish(failure, args, untouched, agent.error_boundary, note)
            finally:
                del failure, note  # The error's traceback holds this frame.
                self._taps.raise_pending()
        self._taps.raise_pending()
        own = variant.outputs + len(variant.exports)
        outputs, exported = results[: variant.outputs], results[variant.outputs : own]
        with agent.error_boundary:
            # A breakpoint that was set during this call must wait for the next, since the update is applied by now.
            demand = agent.demand
            if (demand.live or demand.samples_health) and not (variant.has_taps or demand.may_pause):
                self._taps.look(variant.exports, exported)
            if built.checks and agent.demand.until_nan:
                called = self._called(function, args, outputs)
                called.checked = built.checked
                called.earlier = dict(zip(built.wrapper.variables, results[own:], strict=False))
                called.exported = {export.key: each for export, each in zip(variant.exports, exported, strict=True)}
                self._judge(called, built, read_numbers(results[-1]))
            elif self._journal.is_on:
                self._journal.add(self._called(function, args, outputs))
        return outputs

    def _judge(self, called: Called, built: Built, numbers: Update) -> None:
        agent, function, is_finite = self._agent, called.function, numbers.is_finite
        self._journal.add(called)
        called.is_judged = function.differentiates or any(each.is_unused_loss for each in built.variant.exports)
        if is_finite and function.differentiates:
            self._journal.has_trained = True
            agent.faults.found_finite(numbers)
        if agent.demand.until_spike:
            self._journal.losses += [called.exported[key] for key in built.losses]
            self._journal.gradients = [called.exported[key] for key in built.checked if key not in built.losses]
        called.is_running = True
        try:
            gradients, weights, scale = ((), (), None) if is_finite else self._evidence(called, built)[:3]
            if "update" in function.roles or ("gradients" in function.roles and not agent.has_optimizer):
                rollback = CallRollback(called, may_be_kept=agent.job is not None or not agent.setup.never_lets_through)
                loss, norm, rate = numbers.loss, numbers.norm, numbers.learning_rate
                agent.faults.check(self._adapter, Update(gradients, weights, scale, rollback, False, loss, norm, rate))
                self._journal.losses = []
        finally:
            called.is_running, self._journal.gradients = False, []

    def _evidence(self, called: Called, built: Built) -> Update:
        """The call's sum is not finite. This reports its losses, and gives the rest."""
        self._bad_calls += 1
        losses, gradients, scale = [], [], None
        for export in built.variant.exports:
            point, tensor = export.point, called.exported[export.key]
            if export.is_unused_loss or (point and point.is_checked and point.role == "tensor"):
                losses.append(tensor)
            elif point and point.is_checked:
                gradients.append(Suspect("gradient", export.name, tensor))
                scale = scale or point.scale
            if point and point.role == "tensor" and not export.first_rows:
                called.named[export.name] = tensor
        if called.function.differentiates and not _has_skipped_itself(called, built):
            for loss in losses:
                self._agent.faults.loss_computed(self._adapter, loss)
        elif (bad := next(filter(flaws_of, losses), None)) is not None:
            self._agent.faults.nonfinite_seen(self._adapter, Suspect("value", "loss", bad), called.function.name)
        weights = [self._finder.weight(called.inputs[place], called.earlier[place]) for place in built.weights]
        return Update(gradients, weights, scale)


def _has_skipped_itself(called: Called, built: Built) -> bool:
    """Says whether the function's update is inside a conditional, and has changed no weight."""
    updates = called.function.updates
    is_conditional = not any(each.point in updates for each in built.variant.exports)
    if not (updates and is_conditional) or any(each.scale or each.is_accumulating for each in updates):
        return False
    with private.unobserved():
        pairs = [(called.inputs[place], called.earlier[place]) for place in built.weights]
        now = [(read_variable(handle, earlier.dtype.as_datatype_enum), earlier) for handle, earlier in pairs]
    return all(TensorValue(value).equals(TensorValue(earlier)) for value, earlier in now)


def _iterations(optimizer: Any) -> int:
    with private.unobserved():
        return 0 if optimizer is None else int(optimizer.iterations.numpy())
