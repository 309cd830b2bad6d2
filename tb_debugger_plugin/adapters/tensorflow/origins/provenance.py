"""This turns the ops that ran into the chains of non-finite values among them."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from ....agent.faults.origins import Flow, TracedOp, entering
from ....agent.stacks import line_at
from ....agent.values import Flaws, Value
from ....schema.catalog import Line
from .. import private
from ..graphs.annotations import annotations_of
from ..graphs.functions import VARIABLE_WRITES
from ..values import TensorValue, has_numbers, inside_function, lines_of
from .replay import Executed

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


def flaws_of(tensor: Any) -> Flaws:
    is_float = isinstance(tensor, private.EagerTensor) and (tensor.dtype.is_floating or tensor.dtype.is_complex)
    return TensorValue(tensor).flaws() if is_float else Flaws()


def _layer_of(op: Any) -> str:
    """Of an op that ran, or of one in a graph."""
    return (op.setting if isinstance(op, Executed) else annotations_of(op.graph).setting_of(op)).layer


class Provenance:
    """It links each non-finite tensor to its op, by identity, so the caller keeps every tensor alive."""

    def __init__(self, weight_name: Callable[[Any], str | None]) -> None:
        self._weight_name = weight_name
        self._sources: dict[int, TracedOp] = {}
        self._writes: dict[int, list[Executed]] = {}
        self._clean: set[int] = set()
        self.latest: TracedOp | None = None  # This is the last op with a NaN, or else with an Inf.
        self.caller: tuple[Line, ...] = ()  # This is the stack of the call that is being replayed, if it is known.

    def _stack_of(self, where: Any) -> tuple[Line, ...]:
        if isinstance(where, tuple):
            code, number = where
            return (line_at(code.co_filename, number, code.co_name),)
        traced = lines_of(where.traceback) if where is not None else ()
        return self.caller + inside_function(traced) if self.caller and traced else traced

    def source_of(self, tensor: Any) -> TracedOp | None:
        return self._sources.get(id(tensor))

    def explain(self, tensor: Any) -> TracedOp:
        return self.source_of(tensor) or entering(TensorValue(tensor), flaws_of(tensor), ())

    def same(self, real: Any, replayed: Any) -> None:
        if source := self.source_of(replayed):
            self._sources.setdefault(id(real), source)

    def add(self, op: Executed) -> None:
        handle = next((each for each in op.inputs if getattr(each, "dtype", None) is tf.resource), None)
        if handle is not None and op.type.startswith(VARIABLE_WRITES):
            self._writes.setdefault(id(handle), []).append(op)
        for output in op.outputs or ():
            if output.dtype == tf.variant:  # A loop's list or a branch's optional carries what was put in it.
                self._carry(op, output)
            elif not (flaws := flaws_of(output)):
                self._clean.add(id(output))
            elif handle is not None and op.type in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"):
                self._sources[id(output)] = self.of_variable(handle, output, flaws, op.where)
            else:
                self._sources[id(output)] = self._traced(op, output, flaws)
                if flaws.nan or not (self.latest and self.latest.flaws.nan):
                    self.latest = self._sources[id(output)]

    def _carry(self, op: Executed, output: Any) -> None:
        sources = [flow.source for flow in self._flows(op) if flow.source]
        if sources:
            self._sources[id(output)] = min(sources, key=lambda source: source.order)

    def of_variable(self, handle: Any, value: Any, flaws: Flaws, where: Any) -> TracedOp:
        """The write that spoiled it: the first with a non-finite input, or else the last, which overflowed."""
        writes = self._writes.get(id(handle))
        if not writes:
            name = self._weight_name(handle)
            return entering(TensorValue(value), flaws, self._stack_of(where), f"the weight {name}" if name else "")
        write = next((each for each in writes if any(flow.flaws for flow in self._flows(each))), writes[-1])
        return self._traced(write, value, flaws)

    def _traced(self, op: Executed, output: Any, flaws: Flaws) -> TracedOp:
        flows = self._flows(op)
        sources = [flow.source for flow in flows if flow.source]
        if sources and op.type.startswith(_PLUMBING):
            return sources[0]
        forward = op.setting.forward
        stack = self._stack_of(getattr(forward, "where", forward)) or self._stack_of(op.where)
        if not sources and op.type.startswith((*_ENTRIES, "Collective", "Nccl")):
            entry = entering(TensorValue(output), flaws, stack, received=op.type.startswith(("Collective", "Nccl")))
            entry.kernel = FROM_DATASET if "Iterator" in op.type or "Optional" in op.type else entry.kernel
            return entry
        name, only_moves = forward.type if forward else op.type, op.type in _MOVES
        layer = _layer_of(forward or op)
        return TracedOp(name, op.type, op.setting.phase, stack, flaws, TensorValue(output), flows, only_moves, layer)

    def _flows(self, op: Executed) -> list[Flow]:
        flows = []
        for tensor in op.inputs:
            if not isinstance(tensor, private.EagerTensor) or tensor.dtype == tf.resource:
                continue
            value: Value | None = TensorValue(tensor) if has_numbers(tensor.dtype) else None
            source = self.source_of(tensor)
            flaws = Flaws() if id(tensor) in self._clean else source.flaws if source and not value else flaws_of(tensor)
            if flaws and source is None:
                source = self._sources[id(tensor)] = entering(value, flaws, self._stack_of(op.where))
            flows.append(Flow(flaws, value, source))
        return flows
