"""This turns the ops that ran into the chains of non-finite values among them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ....agent.faults.origins import Flow, TracedOp, entering
from ....agent.stacks import line_at
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import devices, private
from ..graphs.annotations import annotations_of
from ..graphs.functions import VARIABLE_WRITES
from ..values import TensorValue, inside_function, lines_of
from .entries import Dropped, Executed, flaws_of, numbers_of

# They fill, copy or select: a NaN or an Inf that they give was handed to them.
_MOVES = frozenset(
    """
    AssignVariableOp BroadcastTo ConcatV2 Const DynamicStitch ExpandDims Fill GatherNd GatherV2 MatrixBandPart
    MatrixDiagV3 MatrixSetDiagV3 OneHot Pack Pad PadV2 Reshape ResourceGather ReverseV2 Select SelectV2 Slice Split
    SplitV Squeeze StridedSlice StridedSliceGrad TensorScatterUpdate Tile Transpose Unpack
    """.split()  # noqa: SIM905
)
# Not worth a place in the chain.
_PLUMBING = ("Identity", "_EagerConst", "StopGradient", "EnsureShape", "TensorList", "Optional", "ReadVariableOp")
_ENTRIES = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "PyFunc", "EagerPyFunc", "DatasetToSingle")
FROM_DATASET = "a dataset's iterator"
_OPERAND_BYTES = 2048 * MIB  # So much is kept, on the host, of the inputs and outputs of ops that could be the origin.


def _layer_of(op: Any) -> str:
    """Of an op that ran, or of one in a graph."""
    return (op.setting if isinstance(op, Executed) else annotations_of(op.graph).setting_of(op)).layer


class Provenance:
    """It links each non-finite tensor to its op, by identity. It keeps only the tensors that a stop may show."""

    def __init__(self, weight_name: Callable[[Any], str | None]) -> None:
        self._weight_name = weight_name
        self._sources: IdentityMap[TracedOp] = IdentityMap()
        self._clean: IdentityMap[bool] = IdentityMap()
        self._writes: dict[int, tuple[Executed, list[Flow]]] = {}
        self._explained: set[TracedOp] = set()  # Each of these computed its flaw, or follows from an op that did.
        self._kept_bytes = 0
        self.latest: TracedOp | None = None  # This is the last op with a NaN, or else with an Inf.
        self.caller: tuple[Line, ...] = ()  # This is the stack of the call that is being replayed, if it is known.

    def _stack_of(self, where: Any) -> tuple[Line, ...]:
        if isinstance(where, tuple):
            code, number = where
            return (line_at(code.co_filename, number, code.co_name),)
        traced = lines_of(where.traceback) if where is not None else ()
        return self.caller + inside_function(traced) if self.caller and traced else traced

    def source_of(self, tensor: Any) -> TracedOp | None:
        return self._sources.get(tensor)

    def explain(self, tensor: Any) -> TracedOp:
        return self.source_of(tensor) or entering(numbers_of(tensor), flaws_of(tensor), ())

    def same(self, real: Any, replayed: Any) -> None:
        if (source := self.source_of(replayed)) and not self.source_of(real):
            self._sources[real] = source

    def add(self, op: Executed) -> None:
        handle = next((each for each in op.inputs if getattr(each, "dtype", None) is tf.resource), None)
        if handle is not None and op.type.startswith(VARIABLE_WRITES):
            self._note_write(handle, op)
        for output in op.outputs or ():
            if output.dtype == tf.variant:  # A loop's list or a branch's optional carries what was put in it.
                self._carry(op, output)
            elif not (flaws := flaws_of(output)):
                self._clean[output] = True
            elif handle is not None and op.type in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"):
                self._sources[output] = self.of_variable(handle, output, flaws, op.where)
            else:
                source = self._sources[output] = self._traced(op, self._flows(op), output, flaws)
                if flaws.nan or not (self.latest and self.latest.flaws.nan):
                    self.latest = source

    def _note_write(self, handle: Any, op: Executed) -> None:
        """The write that spoils a variable is the first with a non-finite input, or else the last, which overflowed."""
        _, earlier = self._writes.get(id(handle), (None, []))
        if not any(flow.flaws for flow in earlier):
            flows = self._flows(op)
            if any(flow.flaws.nan for flow in flows):
                flows = [replace(flow, value=None) for flow in flows]
            self._writes[id(handle)] = replace(op, inputs=(), outputs=()), flows

    def _carry(self, op: Executed, output: Any) -> None:
        sources = [flow.source for flow in self._flows(op) if flow.source]
        if sources:
            self._sources[output] = min(sources, key=lambda source: source.order)

    def of_variable(self, handle: Any, value: Any, flaws: Flaws, where: Any) -> TracedOp:
        if id(handle) not in self._writes:
            name = self._weight_name(handle)
            return entering(numbers_of(value), flaws, self._stack_of(where), f"the weight {name}" if name else "")
        write, flows = self._writes[id(handle)]
        return self._traced(write, [replace(flow) for flow in flows], value, flaws)

    def _traced(self, op: Executed, flows: list[Flow], output: Any, flaws: Flaws) -> TracedOp:
        sources = [flow.source for flow in flows if flow.source]
        if sources and op.type.startswith(_PLUMBING):
            return sources[0]
        forward = op.setting.forward
        stack = self._stack_of(getattr(forward, "where", forward)) or self._stack_of(op.where)
        if not sources and op.type.startswith((*_ENTRIES, "Collective", "Nccl")):
            entry = entering(numbers_of(output), flaws, stack, received=op.type.startswith(("Collective", "Nccl")))
            entry.kernel = FROM_DATASET if "Iterator" in op.type or "Optional" in op.type else entry.kernel
            return entry
        name, only_moves = forward.type if forward else op.type, op.type in _MOVES
        layer = _layer_of(forward or op)
        traced = TracedOp(name, op.type, op.setting.phase, stack, flaws, numbers_of(output), flows, only_moves, layer)
        self._let_go(traced)
        return traced

    def _let_go(self, op: TracedOp) -> None:
        """Only the origin's tensors are ever shown. An op that merely passes a flaw on cannot be the origin."""
        causes = op.causes()
        follows = any(each in self._explained for each in causes)
        if follows or op.computed:
            self._explained.add(op)
        is_kept = not follows and (op.computed or not causes) and self._kept_bytes < _OPERAND_BYTES
        op.output = self._on_host(op.output) if is_kept else None
        for flow in op.inputs:
            flow.value = self._on_host(flow.value) if is_kept else None

    def _on_host(self, value: Value | None) -> Value | None:
        if value is None:
            return None
        self._kept_bytes += value.nbytes
        return TensorValue(devices.on_host(value.raw))

    def _flows(self, op: Executed) -> list[Flow]:
        flows = []
        for tensor in op.inputs:
            if not isinstance(tensor, (private.EagerTensor, Dropped)) or tensor.dtype == tf.resource:
                continue
            source, value = self.source_of(tensor), numbers_of(tensor)
            is_carrier = source is not None and tensor.dtype == tf.variant
            flaws = source.flaws if source and is_carrier else Flaws() if self._clean.get(tensor) else flaws_of(tensor)
            if flaws and source is None:
                source = self._sources[tensor] = entering(value, flaws, self._stack_of(op.where))
            flows.append(Flow(flaws, value, source))
        return flows
