"""The journal keeps a step's eager ops and function calls unexamined, until something goes wrong."""

import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent, Nesting
from ....agent.stacks import user_frame, user_stack
from ....schema.catalog import Kind, TensorInfo, user_line
from ...common.identity import IdentityMap
from ...common.op_graph import OpGraph, describe_double_softmax
from .. import devices, private
from ..graphs.annotations import Setting, layers_among, named_inputs
from ..graphs.functions import ACTIVATIONS, VARIABLE_WRITES
from .entries import Called, Dropped, Executed, flaws_of, numbers_of
from .given import Given
from .shedding import SMALL_ELEMENTS, Shedder

COMPARISONS = frozenset({"Sub", "SquaredDifference", "Mul"})
TAKING_LOGITS = frozenset({"LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"})
PROBABILITIES = ("Softmax", "Sigmoid")
_MOST_ENTRIES = 200_000
_MOST_AHEAD = 200
# Keras runs these at every step, and no number comes out of them.
_UNINFORMATIVE = ("IteratorGetNextAsOptional", "OptionalHasValue")
_TAKE_NO_VARIABLE = ("_EagerConst", "ReadVariableOp")  # These are most of the ops with an input from outside.
_MOST_ELEMENTS = 1 << 27


class Phases(threading.local):
    """It holds the setting of the ops that this thread runs now."""

    setting = Setting()


class _Thread(threading.local):
    is_on = False


class Journal:
    """It records through an op callback, and keeps the tensors of its entries alive, up to a bound."""

    def __init__(self, agent: Agent, nesting: Nesting, phases: Phases) -> None:
        self.entries: list[Executed | Called] = []
        self.given = Given()
        self.guilty_from: int | None = None  # The pass that went wrong began at this place among the entries.
        # These are the losses since the latest update, and the gradients of the one that is being checked for a spike.
        self.losses: list[Any] = []
        self.gradients: list[Any] = []
        self.is_on = False
        self.has_trained = False  # Until then, a write to a variable only loads or initializes it.
        self.written: dict[int, Any] = {}  # The handles of variables written outside any layer and optimizer.
        self._step_end = self._elements = self._looked_over = 0
        self._unbroken_from = 0  # No entry after this place has been pruned.
        self._fresh_bytes = 0  # So much has come in since tensors were last shed.
        self._shedder, self._shedding = Shedder(), threading.Lock()
        self._thread = _Thread()
        self._threads: set[int] = set()  # These have run ops.
        self._agent, self._nesting, self._phases = agent, nesting, phases
        self._by_attributes: dict[int, tuple[Executed, Any]] = {}
        self._producers: dict[int, Executed | Called] = {}
        self._infos: IdentityMap[list[TensorInfo]] = IdentityMap()
        self._activations: list[Executed] = []  # Health has yet to measure these, whose layers may not have returned.
        self._ops = OpGraph(self._type_of, self._given_to, lambda tensor: layers_among(self.infos_of(tensor)))
        self._callback: Callable[..., None] = self._note

    def turn(self, on: bool) -> None:
        """An op callback belongs to one thread, so each thread that runs ops comes through here."""
        if on != self._thread.is_on:
            self._thread.is_on = on
            (private.add_op_callback if on else private.remove_op_callback)(self._callback)
        if self.is_on and not on:
            self.clear()
        self.is_on = on

    def setting(self) -> Setting:
        phase, _, _, forward = self._phases.setting
        return Setting(phase, self._nesting.layer, self._nesting.in_model, forward)

    def _note(
        self, kind: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if graph is not None or not self.is_on or kind in _UNINFORMATIVE or private.is_unobserved():
            return
        kind = kind if isinstance(kind, str) else str(kind, "utf-8")
        if private.op_definition(kind) is None:  # A compiled function, which the runner records.
            return
        frame = user_frame(2)
        setting, where = self.setting(), frame and (frame.f_code, frame.f_lineno)
        is_forward = setting.phase == "forward" and (setting.in_model or private.is_recording())
        outputs = tuple(outputs or ())  # The program is given this very list, and may change it.
        op = Executed(kind, inputs, outputs, setting, where, threading.get_ident(), attributes, is_forward)
        self._threads.add(op.thread)
        if kind not in _TAKE_NO_VARIABLE and not all(map(self._producers.__contains__, map(id, inputs))):
            for handle, value in private.silent_reads(kind, inputs, sys._getframe(1)):
                dtype = "dtype", value.dtype.as_datatype_enum
                self.add(replace(op, type="ReadVariableOp", inputs=[handle], outputs=[value], attributes=dtype))
        self.add(op)
        if kind.startswith(VARIABLE_WRITES) and op.setting == Setting() and self.has_trained:
            self.written[id(inputs[0])] = inputs[0]
        self._by_attributes[id(attributes)] = op, attributes
        if self._agent.demand.samples_health and op.setting.phase == "forward":
            with self._agent.error_boundary:
                self._show_health(op)

    def add(self, entry: Executed | Called) -> None:
        self.entries.append(entry)
        for output in entry.outputs or ():
            self._producers[id(output)] = entry
            if type(output) is not Dropped:
                self._elements += (count := private.element_count(output))
                self._fresh_bytes += count * output.dtype.size if count > SMALL_ELEMENTS else 0
        # Outside a forward or backward pass nothing else holds these tensors, as in a loop over a dataset.
        is_heavy = self._elements > _MOST_ELEMENTS and not private.is_recording() and entry.setting == Setting()
        if is_heavy or len(self.entries) > _MOST_ENTRIES:
            self.prune()
        elif self._fresh_bytes > devices.JOURNAL_BYTES and self._shedding.acquire(blocking=False):
            with self._agent.error_boundary:
                self._shed()
            self._shedding.release()

    def _shed(self) -> None:
        self._fresh_bytes = 0
        infos = {key: each for key, (_, each) in self._infos.entries.copy().items()}
        for key, dropped in self._shedder.shed([each for each in self.entries if isinstance(each, Executed)]).items():
            if producer := self._producers.pop(key, None):
                self._producers[id(dropped)] = producer
            if key in infos:
                self._infos[dropped] = infos[key]

    def _show_health(self, op: Executed) -> None:
        health = self._agent.health
        if op.type in ACTIVATIONS:
            self._activations.append(op)
        elif op.type in TAKING_LOGITS and (source := self._ops.source_of(op.inputs[0])) in PROBABILITIES:
            health.symptom("double_softmax", describe_double_softmax(source), user_line(user_stack()))
        elif op.type in COMPARISONS and not op.setting.in_model:
            predicted = [bool(self.inputs_of(each, "activation")) for each in op.inputs]
            if predicted[0] != predicted[1]:
                shapes = [tuple(each.shape) for each in op.inputs]
                health.check_broadcast(op.type, shapes, self._agent.moment.step, user_line(user_stack()))

    def show_activations(self) -> None:
        activations, self._activations = self._activations, []
        for op in activations:
            if value := numbers_of(op.outputs[0]):
                self._agent.health.activation(ACTIVATIONS[op.type], self._ops.layers_behind(op.outputs[0]), value)

    def _type_of(self, tensor: Any) -> str:
        return str(getattr(self._producers.get(id(tensor)), "type", ""))

    def _given_to(self, tensor: Any) -> Any:
        return getattr(self._producers.get(id(tensor)), "inputs", ())

    def forward_of(self, attributes: Any) -> Executed | None:
        """The tape hands a gradient function the very tuple of attributes that the op callback got."""
        return self._by_attributes.get(id(attributes), (None,))[0]

    def name(self, tensor: Any, info: TensorInfo) -> None:
        self._infos[tensor] = [*self.infos_of(tensor), info]

    def infos_of(self, tensor: Any) -> list[TensorInfo]:
        return self._infos.get(tensor) or []

    def inputs_of(self, tensor: Any, only: Kind | None = None) -> list[str]:
        def name_of(each: Any) -> str | None:
            return next((info.name for info in reversed(self.infos_of(each)) if only in (None, info.kind)), None)

        return named_inputs(tensor, name_of, self._given_to)

    def note_pass_end(self) -> None:
        if self.entries:
            self.entries[-1].ends_pass = self._agent.moment

    def unbroken(self) -> list[Executed | Called]:
        """Gives the latest entries, among which none is missing."""
        return self.entries[self._unbroken_from :]

    def current_step(self) -> list[Executed | Called]:
        """Leaves out a step that has ended."""
        return self.entries[max(self._unbroken_from, self._step_end) :]

    def since_guilty_pass(self) -> list[Executed | Called]:
        return [] if self.guilty_from is None else self.entries[self.guilty_from :]

    def note_step_end(self) -> None:
        self._step_end = len(self.entries)

    def start_over(self) -> None:
        """Lets go of the step that has ended. What has run since belongs to the new one."""
        thread, since, ahead = threading.get_ident(), self.entries[self._step_end :], []
        if self._threads - {thread}:  # Another thread may be preparing the batches of later steps.
            others = [each for each in self.entries[: self._step_end] if getattr(each, "thread", thread) != thread]
            ahead = [each for each in others if not each.setting.in_model and _may_be_flawed(each)][-_MOST_AHEAD:]
        self.clear()
        for entry in ahead + since:
            self.add(entry)
        self._looked_over = self._unbroken_from = len(ahead)

    def take_new(self) -> list[Executed | Called]:
        """Gives the entries since this was last called, or since the step ended if that is later."""
        new, self._looked_over = self.entries[max(self._looked_over, self._step_end) :], len(self.entries)
        return new

    def prune(self) -> None:
        """Lets go of what is finite: it can be on no chain."""
        recent = self.entries[-1:]  # It may be a call that is about to be judged by its variables.
        kept = [entry for entry in self.entries[:-1] if _may_be_flawed(entry)]
        self.clear()
        self.entries = kept[: _MOST_ENTRIES // 100] + recent
        self._looked_over, self._unbroken_from = len(self.entries), len(self.entries) - len(recent)

    def clear(self) -> None:
        self.entries, self._by_attributes, self._producers = [], {}, {}
        self._infos.entries.clear()
        self._step_end = self._elements = self._fresh_bytes = self._looked_over = self._unbroken_from = 0
        self.given.clear()
        self.losses, self._activations = [], []
        self.guilty_from = None

    def earlier_values(self) -> list[tuple[Any, Any]]:
        """Each variable that the step used, and the first value that it was seen to hold."""
        found: dict[int, tuple[Any, Any]] = {}
        for entry in self.entries:
            if isinstance(entry, Called):
                for place, value in entry.earlier.items():
                    found.setdefault(id(entry.inputs[place]), (entry.inputs[place], value))
            elif entry.type == "ReadVariableOp" and entry.inputs[0].dtype == tf.resource:
                found.setdefault(id(entry.inputs[0]), (entry.inputs[0], entry.outputs[0]))
        return list(found.values())


def _may_be_flawed(entry: Executed | Called) -> bool:
    exported = entry.exported.values() if isinstance(entry, Called) else ()
    return any(map(flaws_of, [*(entry.outputs or entry.inputs), *exported]))
