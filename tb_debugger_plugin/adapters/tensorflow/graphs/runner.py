"""Taking each call of a compiled function, and running a variant in its place while something is asked for."""

import math
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, FrameworkAdapter, ModelCall, Suspect, Update
from .. import private
from ..capture.pass_tracker import PassTracker
from ..capture.variables import Variables
from ..capture.workers import Workers
from ..health import GraphHealth
from ..recording.earlier_values import EarlierValue
from ..recording.recorder import Recorder
from ..recording.records import RecordedCall
from ..rollback import CallRollback
from ..values import TensorValue, flaws_of, read_variable
from .builder import LEFT_XLA, Builder
from .functions import Function, forget_functions, function_of
from .interpreter import Interpreter, Scope
from .recovery import finish_call, taking_apart
from .splitting import parts_of, run_parts
from .step_numbers import read_numbers
from .taps import TapHandler
from .variants import OUTPUTS_ARE_FINE
from .wrapper import Wrapper


class Runner(Interpreter):
    """The reporter and checker of each call's step. A function of many steps is interpreted down to each one."""

    def __init__(
        self, agent: Agent, adapter: FrameworkAdapter, recorder: Recorder, variables: Variables, passes: PassTracker
    ) -> None:
        self._agent, self._adapter, self._recorder = agent, adapter, recorder
        self._variables, self._passes = variables, passes
        self._journal = recorder.journal
        self.workers = Workers(agent)
        self._taps = TapHandler(agent)
        self._builder = Builder(agent, self._taps, variables)
        self._health = GraphHealth(agent)
        self._bad_calls = 0  # So many calls have not been finite.
        self._process = os.getpid()
        self._is_closed = False

    def close(self) -> None:
        """Drop every variant, except in a forked child, where the runtime may wait for a thread that is gone."""
        self._is_closed = True
        if os.getpid() == self._process:
            forget_functions()

    def call_flat(self, original: Callable[..., Any], atomic: Any, *args: Any) -> Any:
        agent = self._agent
        function = None
        if tf.executing_eagerly() and not private.is_unobserved():
            with agent.error_boundary:
                function = function_of(atomic)
                self._health.function_called(function)
                function = function if function.roles or self._journal.is_on or agent.demand.decider.on_lines else None
        try:
            if function is None or len(args) != function.input_count:
                return original(atomic, *args)
            outputs = self._run(function, list(args), partial(original, atomic, *args))
            with agent.error_boundary:
                private.copy_handle_data(atomic, outputs)
            return outputs
        finally:
            if function and self._builder.has_new_stand_ins:
                with agent.error_boundary:
                    self._builder.hand_over_draws(function)
            if self._is_closed:  # The debugger has detached in this call, and has had to finish it.
                self.close()
                self._recorder.close()

    def call(self, function: Function, args: list[Any], scope: Scope) -> list[Any]:
        return list(self._run(function, args, partial(private.call, function.name, args, function.output_count)))

    def _run(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        """Run the call. `untouched` runs the function's own trace."""
        if not (function.roles or self._has_lines(function) or self._is_writer(function, args)):
            outputs = self._run_untouched(function, args, untouched)
            if self._journal.is_on:
                with self._agent.error_boundary:
                    self._recorder.record_call(function, args, outputs)
                    self._end(function, args)
            return outputs
        wrapper = None
        holds_many_steps = False
        with self._agent.error_boundary:
            self._taps.declare(function)
            if not (holds_many_steps := function.holds_many_steps and _can_be_taken_apart(function)):
                self._begin(function)
                wrapper = self._builder.choose(function, args)
        if holds_many_steps:
            return self._run_many(function, args, untouched)
        if wrapper:
            outputs = self._run_variant(wrapper, args, untouched)
        else:
            outputs = self._run_untouched(function, args, untouched)
        with self._agent.error_boundary:
            self._end(function, args)
        return outputs

    def _is_writer(self, function: Function, args: list[Any]) -> bool:
        """Return whether it is checked for its writes alone. One that runs only once may initialize its variables."""
        if function.runs and function.written_arguments and self._journal.has_trained and self._agent.demand.until_nan:
            with self._agent.error_boundary:
                is_watched = any(self._variables.is_watched(args[place]) for place in function.written_arguments)
                return is_watched and not function.has_seeded_ops
        return False

    def _has_lines(self, function: Function) -> bool:
        with self._agent.error_boundary:
            return bool(self._builder.lines_in(function))
        return False

    def _run_untouched(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        try:
            return untouched()
        except tf.errors.OpError as error:
            self._record_error(function, args, error)
            raise

    def _record_error(self, function: Function, args: list[Any], error: Exception, **details: Any) -> None:
        """Record a call that the program may die of. Running out of data or of memory is nothing to replay."""
        is_expected = isinstance(error, tf.errors.OutOfRangeError | tf.errors.ResourceExhaustedError)
        is_wanted = self._journal.is_on or self._agent.setup.can_pause
        if is_wanted and isinstance(error, tf.errors.OpError) and not is_expected:
            with self._agent.error_boundary:
                self._recorder.record_call(function, args, (), error=weakref.ref(error), **details)

    def _run_many(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        agent, demand = self._agent, self._agent.demand
        is_asked = demand.replayable or demand.may_pause or demand.has_views or self._has_lines(function)
        if is_asked or "step" in function.roles or ("breakpoint" in function.roles and agent.setup.can_pause):
            if not function.drives_steps:
                try:
                    return run_parts(function.parts or (), args, partial(self.call, scope=Scope()))
                finally:
                    function.count_runs()
            step_through = partial(super().call, function, args, Scope())
            before = self._bad_calls
            with private.unrecorded():
                if not function.is_xla:
                    return step_through()
                agent.listing.notice("xla", LEFT_XLA)
                # Running it again would apply any bad update that has been skipped in it.
                return taking_apart(agent, function, args, step_through, untouched, lambda: self._bad_calls == before)
        if not function.updates:
            return untouched()
        optimizer = function.updates[0].optimizer() if function.updates[0].optimizer else None
        before = 0
        with agent.error_boundary:
            before = _iterations(optimizer)
        outputs = untouched()
        with agent.error_boundary:
            agent.updates_ran(optimizer, steps := _iterations(optimizer) - before)
            for inner in {each for each, _ in function.walk() if each.updates and not each.drives_steps}:
                inner.count_runs(steps // (len(inner.annotations.step_ends) + 1))
        return outputs

    def _begin(self, function: Function) -> None:
        agent = self._agent
        if "model" in function.roles or function.has_backward_pass:
            records_gradients = function.differentiates or private.is_recording()
            self._passes.model_called(ModelCall(function.first_model, records_gradients))
        elif function.first_watch:
            agent.before_watch(function.first_watch)
        if function.has_backward_pass:
            agent.backward_began()
        if optimizers := function.optimizers():
            self._passes.writes.by_hand.optimizer_applied(optimizers[0])
            agent.update_began(optimizers[0])
        if agent.demand.samples_health:
            self._health.function_sampled(function)

    def _end(self, function: Function, args: list[Any]) -> None:
        agent, by_hand = self._agent, self._passes.writes.by_hand
        function.count_runs()
        if function.has_backward_pass:
            self._journal.end_pass(agent.moment)
            agent.backward_ended()
            if not function.updates:
                by_hand.differentiated()
        if not function.updates and any(self._variables.is_trained(args[at]) for at in function.written_arguments):
            by_hand.weights_written()
        optimizers = function.optimizers(only_applied=True)
        ids = list(map(id, optimizers))
        for optimizer in dict(zip(ids, optimizers, strict=True)).values():
            agent.update_began(optimizer)
            agent.update_ended(optimizer)
        if ids and (repeats := ids.count(ids[0]) - 1):  # It has run several steps in one call.
            agent.updates_ran(optimizers[0], repeats)
        if "step" in function.roles:
            agent.request_step()

    def _run_variant(self, wrapper: Wrapper, args: list[Any], untouched: Callable[[], Any]) -> Any:
        agent, function, variant = self._agent, wrapper.function, wrapper.variant
        failure = None
        try:
            if variant.calls_host:
                with agent.waiting_in_framework():
                    results = wrapper.call(args)
            else:
                results = wrapper.call(args)
        except Exception as error:
            failure = error
        if failure is not None:
            try:
                record = partial(self._record_error, function, args, failure)
                return finish_call(agent, wrapper, args, failure, untouched, record)
            finally:
                del failure, record  # The error's traceback holds this frame.
                self._taps.raise_pending()
        self._taps.raise_pending()
        outputs, extras = results[: function.output_count], results[function.output_count :]
        with agent.error_boundary:
            # A breakpoint that was set during this call must wait for the next, since the update is applied by now.
            demand = agent.demand
            if (demand.live or demand.samples_health) and not (wrapper.has_taps or demand.may_pause):
                self._taps.report_exports(variant.exports, extras)
            if wrapper.checks and agent.demand.until_nan:
                self._check(wrapper, args, outputs, extras)
            elif self._journal.is_on:
                self._recorder.record_call(function, args, outputs)
        return outputs

    def _check(self, wrapper: Wrapper, args: list[Any], outputs: list[Any], extras: list[Any]) -> None:
        """Record a checked call, and hand its update to the fault policy."""
        agent, journal, function = self._agent, self._journal, wrapper.function
        numbers, sums = read_numbers(extras[-1])
        exported = dict(zip(wrapper.keys, extras, strict=False))
        call = self._recorder.record_call(
            function,
            args,
            outputs,
            exported=exported,
            earlier=dict(zip(wrapper.variables, extras[len(wrapper.keys) :], strict=False)),
            checked=wrapper.checked,
            has_checked_losses=function.differentiates or bool(wrapper.checked),
            named={} if numbers.is_finite else {name: exported[key] for name, key in wrapper.named.items()},
        )
        for place, total in zip(wrapper.others, sums, strict=True):
            if not math.isfinite(total) and EarlierValue(args[place], call.earlier[place]).spoiled() is not None:
                journal.add_write(args[place], is_in_model=True)
        if wrapper.judges_outputs and self._passes.outputs.function_returned(call, bool(exported[OUTPUTS_ARE_FINE])):
            self._bad_calls += 1
            return
        if numbers.is_finite and function.differentiates:
            agent.faults.found_finite(numbers)
        for key in wrapper.losses if function.differentiates else ():
            journal.add_loss(exported[key])
        is_update = "update" in function.roles or ("gradients" in function.roles and not agent.has_optimizer)
        is_update |= wrapper.is_by_hand
        journal.begin_check(list(map(exported.__getitem__, wrapper.gradients)), call)
        try:
            gradients, weights, scale = ((), (), None) if numbers.is_finite else self._evidence(call, wrapper)
            if is_update:
                rollback = CallRollback(agent, call)
                loss, norm, rate = numbers.loss, numbers.norm, numbers.learning_rate
                update = Update(gradients, weights, scale, rollback, False, loss, norm, rate)
                if agent.job:
                    self.workers.call_roll()
                    update = update._replace(why_no_skip=partial(self.workers.why_no_skip, weights))
                if agent.faults.check(self._adapter, update) and "update" not in function.roles:
                    # The function may have returned its gradients, for the program to apply.
                    self._recorder.hold_update(outputs, [args[place] for place in wrapper.weights])
        finally:
            journal.end_check(is_update)

    def _evidence(self, call: RecordedCall, wrapper: Wrapper) -> tuple[list[Suspect], list[Suspect], Any]:
        """Report the losses of a call whose sum is not finite. Return its gradients, its weights and its loss scale."""
        self._bad_calls += 1
        losses, gradients, scale = [], [], None
        for export in wrapper.variant.exports:
            if export.is_loss:
                losses.append(call.exported[export.key])
            elif export.point and export.is_checked:
                gradients.append(Suspect("gradient", export.name, call.exported[export.key]))
                scale = scale or export.point.scale
        if call.function.differentiates and not _has_skipped_itself(call, wrapper):
            for loss in losses:
                self._agent.faults.loss_computed(self._adapter, loss)
        elif (bad := next(filter(flaws_of, losses), None)) is not None:
            self._agent.faults.nonfinite_seen(self._adapter, Suspect("value", "loss", bad), call.function.name)
        weights = [self._variables.suspect(call.inputs[place], call.earlier[place]) for place in wrapper.weights]
        return gradients, weights, scale


def _can_be_taken_apart(function: Function) -> bool:
    """Return whether its several steps or batches can run one at a time. Under a tape, it is one pass."""
    if function.drives_steps:
        return function.differentiates or "step" in function.roles or not private.is_recording()
    if function.parts is None:
        function.parts = parts_of(function)
    return bool(function.parts)


def _has_skipped_itself(call: RecordedCall, wrapper: Wrapper) -> bool:
    """Return whether the function's update is inside a conditional, and has changed no weight."""
    updates = call.function.updates
    is_conditional = not any(each.point in updates for each in wrapper.variant.exports)
    if not (updates and is_conditional) or any(each.scale or each.is_accumulating for each in updates):
        return False
    now = {place: read_variable(call.inputs[place], call.earlier[place].dtype) for place in wrapper.weights}
    return all(TensorValue(value).equals(TensorValue(call.earlier[place])) for place, value in now.items())


def _iterations(optimizer: Any) -> int:
    with private.unobserved():
        return 0 if optimizer is None else int(optimizer.iterations.numpy())
