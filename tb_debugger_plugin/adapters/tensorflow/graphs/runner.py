"""Each call of a compiled function from eager code: its own trace while nothing is asked, else a variant."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from ....agent.session import Session
from ...identity import IdentityMap
from .. import private
from ..origins.checked_call import Guarded, guard, is_checked, unrepeatable_outputs
from ..origins.finder import Guard
from ..origins.journal import Journal
from ..origins.replay import Called
from .annotations import Setting
from .functions import Function, Key, function_of
from .health import Symptoms
from .interpreter import Interpreter, run_alone
from .seeded_random import take_over_draws
from .taps import MarkHandler
from .variants import Export, Recipe, Variant, build

_LEFT_XLA = "XLA is off while a breakpoint or a condition is set. Rounding and random draws may differ."
_DRAWS = "This function's seeded random ops draw other numbers than they would have without the debugger."


class _Form(NamedTuple):
    """What is wanted of one call."""

    taps: bool
    # The kinds of tensor to return, for Live and Health. A returned tensor's buffer cannot be reused in place, and
    # a variant for each choice of tensors would stall the training whenever the user scrolls.
    looks: frozenset[str]
    guards: bool


_HEALTH_KINDS = frozenset({"input", "activation", "op", "weight_gradient", "loss", "watch"})
_MARKED_KINDS = _HEALTH_KINDS | {"gradient"}


@dataclass(frozen=True)
class _Built:
    variant: Variant
    guarded: Guarded | None
    weights: list[int]


class Runner(Interpreter):
    def __init__(
        self,
        session: Session,
        journal: Journal,
        guard: Guard,
        handle_names: IdentityMap[str],
        before_model: Callable[[bool], None],
    ) -> None:
        self._session, self._journal, self._guard, self._handle_names = session, journal, guard, handle_names
        self._before_model = before_model
        self._marks = MarkHandler(session)
        self._symptoms = Symptoms(session)
        self._built: IdentityMap[dict[_Form, _Built]] = IdentityMap()

    def call_flat(self, original: Callable[..., Any], atomic: Any, *args: Any) -> Any:
        session, function = self._session, None
        if tf.executing_eagerly() and not private.is_unobserved():
            with session.shield:
                function = function_of(atomic)
                self._symptoms.note_call(function)
                function = function if function.roles or self._journal.is_on else None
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
        session = self._session
        if not function.roles or not session.is_open:
            outputs = untouched()
            if self._journal.is_on:
                self._journal.add(Called(function, args, list(outputs or ()), self._journal.setting()))
            return outputs
        built = None
        with session.shield:
            self._marks.declare(function)
        if function.holds_many_steps:
            return self._run_many(function, args, untouched)
        with session.shield:
            self._begin(function)
            built = self._choose(function, args)
        outputs = self._run_variant(function, built, args) if built else untouched()
        function.runs += 1
        with session.shield:
            self._end(function)
        return outputs

    def _run_many(self, function: Function, args: list[Any], untouched: Callable[[], Any]) -> Any:
        session, orders = self._session, self._session.decider.orders
        if session.guard or session.may_stop or orders.live or orders.health or "step" in function.roles:
            if function.is_xla:
                session.reporter.notice("xla", _LEFT_XLA)
            with private.unrecorded():
                return self.step_through(function, args, None, Setting())[0]
        optimizer = function.updates[0].optimizer() if function.updates[0].optimizer else None
        before = _iterations(optimizer)
        outputs = untouched()
        with session.shield:
            session.clock.training_started()
            for _ in range(_iterations(optimizer) - before):
                session.after_update(optimizer)
        return outputs

    def _begin(self, function: Function) -> None:
        session, roles = self._session, function.roles
        if not roles.isdisjoint(("model", "computed", "gradients")):
            self._before_model(function.differentiates or private.is_recording())
        if "update" in roles:
            session.clock.training_started()
        session.begin_step()
        if session.health.is_sampling:
            self._symptoms.examine(function)

    def _end(self, function: Function) -> None:
        for mark in function.updates:
            self._session.after_update(mark.optimizer and mark.optimizer())
        if "step" in function.roles:
            self._session.request_step()

    def _choose(self, function: Function, args: list[Any]) -> _Built | None:
        session = self._session
        taps = session.is_open and (session.may_stop or ("breakpoint" in function.roles and session.can_pause))
        form = _Form(taps, self._kinds_wanted() if session.is_asked and not taps else frozenset(), session.guard)
        if not taps:
            session.reporter.notice("xla", "")
        if not any(form) and not function.draws:
            return None
        forms = self._built.get(function)
        if forms is None:
            forms = self._built[function] = {}
        if form not in forms:
            forms[form] = self._build(function, form, args)
        if forms[form].variant.left_xla:
            session.reporter.notice("xla", _LEFT_XLA)
        return forms[form]

    def _kinds_wanted(self) -> frozenset[str]:
        session, known = self._session, self._session.reporter.catalog.tensors
        shown = frozenset(known[name].kind for name in session.live.wanted if name in known)
        # The default view has both, and one variant serves whichever of them are on screen.
        shown |= {"input", "activation"} if shown & {"input", "activation"} else set()
        return (shown & _MARKED_KINDS) | (_HEALTH_KINDS if session.health.is_sampling else set())

    def _build(self, function: Function, form: _Form, args: list[Any]) -> _Built:
        session = self._session
        if function.draws is None and not session.only_checks:  # Then one form serves throughout.
            function.draws, is_exact = take_over_draws(function)
            if not is_exact:
                session.reporter.notice("draws", _DRAWS)

        def exports(inner: Function) -> Iterator[Export]:
            for mark in inner.marks:
                if any(slot.info.kind in form.looks for slot in mark.slots) or (form.guards and is_checked(mark)):
                    for slot in mark.slots:
                        for tensor in slot.tensors:
                            yield Export((inner.references[tensor.name],), tensor.dtype, mark, slot.info.name)
            if form.guards:
                yield from unrepeatable_outputs(inner)

        tap = self._marks.host_function if form.taps else None
        variant = build(function, Recipe(exports, tap, function.draws or {}))
        if form.looks:
            self._marks.note_unseen(function, variant, form.looks)
        trained = {name for mark in function.all_marks for name in mark.weights}
        weights = [place for place, each in enumerate(args) if self._handle_names.get(each) in trained]
        return _Built(variant, guard(function, variant, args, weights) if form.guards else None, weights)

    def _run_variant(self, function: Function, built: _Built, args: list[Any]) -> list[Any]:
        session, variant, guarded = self._session, built.variant, built.guarded
        own = variant.outputs + len(variant.exports)
        name, count = (guarded.name, own + len(guarded.variables) + 1) if guarded else (variant.name, own)
        with session.gate.hearing_ctrl_c() if variant.calls_host else nullcontext():
            results = private.call_as(function.atomic, name, args, count)
        self._marks.raise_pending()
        outputs, exported = results[: variant.outputs], results[variant.outputs : own]
        with session.shield:
            if session.is_asked and not variant.has_taps:
                self._marks.look(variant.exports, exported)
            if guarded and session.guard:
                called = Called(function, args, outputs, self._journal.setting())
                called.earlier = dict(zip(guarded.variables, results[own:], strict=False))
                called.exported = {export.key: each for export, each in zip(variant.exports, exported, strict=True)}
                self._judge(called, built, math.isfinite(private.host_view(results[-1])))
        return outputs

    def _judge(self, called: Called, built: _Built, is_finite: bool) -> None:
        roles = called.function.roles
        self._journal.add(called)
        self._session.checks += called.function.differentiates
        updates = "update" in roles or ("gradients" in roles and not self._session.clock.has_optimizer)
        if is_finite and not (updates and self._guard.losses):
            return
        gradients = []
        for export in built.variant.exports:
            if (mark := export.mark) and is_checked(mark):
                if mark.role == "tensor":
                    self._guard.losses.append(("loss", called.exported[export.key]))
                else:
                    gradients.append((export.name, called.exported[export.key]))
        if updates:
            self._guard.after_function(called, gradients, built.weights)


def _iterations(optimizer: Any) -> int:
    with private.unobserved():
        return 0 if optimizer is None else int(optimizer.iterations.numpy())
