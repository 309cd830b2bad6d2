"""Filling the journal from TensorFlow's op callback, within a budget of memory."""

import sys
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ....agent.contract import Agent
from ....agent.stacks import user_frame
from ....schema.catalog import TensorInfo
from ...common.identity import IdentityMap
from ...common.op_graph import OpGraph
from .. import devices, private
from ..graphs.annotations import PLAIN, Contexts, layers_among
from ..graphs.functions import VARIABLE_WRITES, Function
from ..health import EagerHealth
from ..values import FreedTensor, flaws_of
from .freeing import SMALL_ELEMENTS, Freer
from .held_update import HeldUpdate
from .journal import MOST_RECORDS, Journal
from .model_arguments import ModelArguments
from .records import Record, RecordedCall, RecordedOp

# Keras runs these at every step, and no number comes out of them.
_UNINFORMATIVE = ("IteratorGetNextAsOptional", "OptionalHasValue")
# These are most of the ops with an input from outside.
_TAKE_NO_VARIABLE = (private.EAGER_CONSTANT, "ReadVariableOp", "OptionalGetValue")
_MOST_ELEMENTS = 1 << 27


class Recorder:
    """The journal's source of records, and an index of their tensors that lasts until the journal next drops some."""

    def __init__(self, agent: Agent) -> None:
        self.contexts = Contexts(agent.error_boundary)
        self.journal = Journal(_is_flawed, self._index_anew)
        self.ops = OpGraph(
            lambda tensor: str(getattr(self._producers.get(id(tensor)), "type", "")),
            lambda tensor: getattr(self._producers.get(id(tensor)), "inputs", ()),
            lambda tensor: layers_among(self.infos_of(tensor)),
        )
        self._agent = agent
        self._callback = self._op_ran
        self._is_closed = False
        self._held: HeldUpdate | None = None
        self._freer = Freer()
        self._freeing = threading.Lock()
        self._index_anew(())

    def _index_anew(self, records: Sequence[Record]) -> None:
        self._producers: dict[int, Record] = {}
        self._by_attributes: dict[int, RecordedOp] = {}
        self._infos: IdentityMap[list[TensorInfo]] = IdentityMap()
        self._elements = 0
        self._fresh_bytes = 0  # So much has come in since tensors were last freed.
        self.arguments = ModelArguments()
        self.health = EagerHealth(self._agent, self.ops)
        for record in records:
            self._index(record)

    def turn(self, on: bool) -> None:
        """Start or stop recording. An op callback belongs to one thread, so each thread that runs ops must call it."""
        on = on and not self._is_closed
        private.set_op_callback(self._callback, on)
        self._held = self._held if on else None
        self.journal.turn(on)

    def close(self) -> None:
        """Stop for good. Every other thread loses the callback at its next op."""
        self._is_closed = True
        self.turn(False)

    def hold_update(self, gradients: Iterable[Any], weights: Iterable[Any]) -> None:
        """Undo what the program does to its variables with these gradients. `weights` are handles."""
        if self.journal.is_on:
            self._held = self._held or HeldUpdate()
            self._held.add(gradients, weights)

    def record_call(self, function: Function, args: list[Any], outputs: Any, **details: Any) -> RecordedCall:
        context, moment = self.contexts.current(), self._agent.moment
        call = RecordedCall(function, args, list(outputs or ()), context, moment, private.is_recording(), **details)
        self._add(call)
        return call

    def _op_ran(
        self, kind: str, inputs: Any, attributes: Any, outputs: Any, op_name: Any = None, graph: Any = None
    ) -> None:
        if not self.journal.is_on:
            if self._is_closed:
                private.drop_running_callback(self._callback)
        elif not (graph is not None or kind in _UNINFORMATIVE or private.is_unobserved()):
            try:
                self._record_op(kind if isinstance(kind, str) else str(kind, "utf-8"), inputs, attributes, outputs)
            except Exception:
                with self._agent.error_boundary:  # Entering it at every op would cost two calls.
                    raise

    def _record_op(self, kind: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        if private.op_definition(kind) is None:  # A compiled function, which the runner records.
            return
        frame = user_frame(3)
        where = frame and (frame.f_code, frame.f_lineno)
        context = self.contexts.current()
        is_forward = context.phase == "forward" and (context.in_model or private.is_recording())
        outputs = tuple(outputs or ())  # The program is given this very list, and may change it.
        op = RecordedOp(kind, inputs, outputs, context, where, threading.get_ident(), attributes, is_forward)
        if kind not in _TAKE_NO_VARIABLE and not all(map(self._producers.__contains__, map(id, inputs))):
            for handle, value in private.silent_reads(kind, inputs, sys._getframe(2)):
                dtype = "dtype", value.dtype.as_datatype_enum
                self._add(replace(op, type="ReadVariableOp", inputs=[handle], outputs=[value], attributes=dtype))
        self._add(op)
        if kind.startswith(VARIABLE_WRITES) and context.phase != "optimizer":
            self.journal.add_write(inputs[0], context.in_model)
        self._by_attributes[id(attributes)] = op
        if self._agent.demand.samples_health and context.phase == "forward":
            self.health.op_ran(op)

    def _add(self, record: Record) -> None:
        self.journal.add(record)
        self._index(record)
        if (held := self._held) and record.is_in_forward_pass:
            self._held = None
        elif held:
            held.follow(record)
        # Outside a forward or backward pass nothing else holds these tensors, as in a loop over a dataset.
        is_heavy = self._elements > _MOST_ELEMENTS and not private.is_recording() and record.context == PLAIN
        if is_heavy or len(self.journal.records) > MOST_RECORDS:
            self.journal.prune()
        elif self._fresh_bytes > devices.JOURNAL_BYTES and self._freeing.acquire(blocking=False):
            with self._agent.error_boundary:
                self._free_tensors()
            self._freeing.release()

    def _index(self, record: Record) -> None:
        for output in record.outputs:
            self._producers[id(output)] = record
            if type(output) is not FreedTensor:
                self._elements += (count := private.element_count(output))
                self._fresh_bytes += count * output.dtype.size if count > SMALL_ELEMENTS else 0

    def _free_tensors(self) -> None:
        self._fresh_bytes = 0
        infos = {key: each for key, (_, each) in self._infos.entries.copy().items()}
        ops = [each for each in self.journal.records if isinstance(each, RecordedOp)]
        for key, freed in self._freer.free(ops).items():
            if producer := self._producers.pop(key, None):
                self._producers[id(freed)] = producer
            if key in infos:
                self._infos[freed] = infos[key]

    def forward_of(self, attributes: Any) -> RecordedOp | None:
        """Return the op that is being differentiated. The tape hands on the very tuple that the op callback got."""
        return self._by_attributes.get(id(attributes))

    def name(self, tensor: Any, info: TensorInfo) -> None:
        self._infos[tensor] = [*self.infos_of(tensor), info]

    def infos_of(self, tensor: Any) -> list[TensorInfo]:
        return self._infos.get(tensor) or []


def _is_flawed(record: Record) -> bool:
    """Return whether it gave a NaN or an Inf or, if it has no outputs, as a write has none, whether it took one."""
    return any(map(flaws_of, [*record.results, *(() if record.outputs else record.inputs)]))
