"""Turning the ops that ran into the chains of non-finite values among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ....agent.faults.nonfinite.origins import Flow, TracedOp, entering, tensor_of
from ....agent.stacks import line_at
from ....agent.values import Flaws, Value
from ....schema.catalog import Line, TensorInfo
from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import private
from ..graphs.annotations import context_of
from ..graphs.functions import VARIABLE_WRITES
from ..recording.records import RecordedOp
from ..values import FreedTensor, flaws_of, inside_function, lines_of, numbers_of

# They fill, copy or select: a NaN or an Inf that they give was handed to them.
_MOVES = frozenset(
    """
    AssignVariableOp BroadcastTo ConcatV2 Const DynamicStitch ExpandDims Fill GatherNd GatherV2 MatrixBandPart
    MatrixDiagV3 MatrixSetDiagV3 OneHot Pack Pad PadV2 Reshape ResourceGather ReverseV2 Select SelectV2 Slice Split
    SplitV Squeeze StridedSlice StridedSliceGrad TensorScatterUpdate Tile Transpose Unpack
    """.split()  # noqa: SIM905
)
# Not worth a place in the chain.
_PLUMBING = (
    "Identity",
    private.EAGER_CONSTANT,
    "StopGradient",
    "EnsureShape",
    "TensorList",
    "Optional",
    "ReadVariableOp",
)
_ENTRIES = ("Iterator", "MultiDeviceIterator", "OptionalGetValue", "PyFunc", "EagerPyFunc", "DatasetToSingle")
_FROM = "computed from "
FROM_DATASET = "a dataset's iterator"
_OPERAND_BYTES = 2048 * MIB  # So much is kept of the inputs and outputs of ops that could be the origin.


def stack_of(op: RecordedOp, forward: Any = None) -> tuple[Line, ...]:
    """Return the lines that ran the op, or those of the `forward` op of which it is a gradient."""
    where = getattr(forward, "where", forward) if forward else op.where
    if isinstance(where, tuple):
        code, number = where
        return (line_at(code.co_filename, number, code.co_name),)
    traced = lines_of(where.traceback) if where is not None else ()
    return op.caller + inside_function(traced) if op.caller and traced else traced


def _is_float_array(tensor: Any) -> bool:
    return isinstance(tensor, private.EagerTensor | FreedTensor) and tensor.dtype.is_floating and len(tensor.shape) > 0


class Provenance:
    """The op behind each non-finite tensor, by its identity. It keeps only the tensors that a stop may show."""

    def __init__(
        self,
        weight_name: Callable[[Any], str | None],
        keep: Callable[[Value], Value],
        spoiled_by: Callable[[Any], TracedOp | None] = lambda handle: None,
    ) -> None:
        """`spoiled_by` gives the write of an earlier step that has left a variable non-finite."""
        self._weight_name, self._keep, self._spoiled_by = weight_name, keep, spoiled_by
        self._labels: IdentityMap[str] = IdentityMap()
        self._sources: IdentityMap[TracedOp] = IdentityMap()
        self.source_of = self._sources.get
        self._clean: IdentityMap[bool] = IdentityMap()
        self._writes: dict[int, tuple[RecordedOp, list[Flow]]] = {}
        self._explained: set[TracedOp] = set()  # Each of these computed its flaw, or follows from an op that did.
        self._kept_bytes = 0
        self.latest: TracedOp | None = None  # The last op with a NaN, or else with an Inf.

    def same(self, real: Any, replayed: Any) -> None:
        if (source := self.source_of(replayed)) and not self.source_of(real):
            self._sources[real] = source

    def label(self, tensor: Any, infos: Sequence[TensorInfo]) -> None:
        """Note what the user knows the tensor as."""
        for info in infos[:1] if not self._labels.get(tensor) else ():
            self._labels[tensor] = tensor_of(info.name, "output") if info.kind == "activation" else info.name

    def _label_result(self, op: RecordedOp, handle: Any) -> None:
        """Name what is read from a variable, and what is computed from that alone, as a variance plus epsilon is."""
        if handle is not None:
            label = self._weight_name(handle) if op.type == "ReadVariableOp" else None
        else:
            arrays = [each for each in op.inputs if _is_float_array(each)]
            label = self._labels.get(arrays[0]) if len(arrays) == 1 else None
            if label and not op.type.startswith((*_PLUMBING, "Cast", "Reshape")):
                label = None if label.startswith(("the output", "input")) else _FROM + label.removeprefix(_FROM)
        if label:
            self._labels[op.outputs[0]] = label

    def add(self, op: RecordedOp) -> None:
        handle = next((each for each in op.inputs if getattr(each, "dtype", None) is tf.resource), None)
        if handle is not None and op.type.startswith(VARIABLE_WRITES):
            self._note_write(handle, op)
        if op.outputs:
            self._label_result(op, handle)
        for output in op.outputs:
            if output.dtype == tf.variant:  # A loop's list or a branch's optional carries what was put in it.
                if carried := [flow.source for flow in self._flows(op) if flow.source]:
                    self._sources[output] = min(carried, key=lambda source: source.order)
            elif not (flaws := flaws_of(output)):
                self._clean[output] = True
            elif handle is not None and op.type in ("ReadVariableOp", "ResourceGather", "ResourceGatherNd"):
                self._sources[output] = self.of_variable(handle, output, op)
            else:
                source = self._sources[output] = self._traced(op, self._flows(op), output, flaws)
                if flaws.nan or not (self.latest and self.latest.flaws.nan):
                    self.latest = source

    def _note_write(self, handle: Any, op: RecordedOp) -> None:
        """Keep the write that spoils a variable: the first with a bad input, or else the last, which overflowed."""
        _, earlier = self._writes.get(id(handle), (None, []))
        if not any(flow.flaws for flow in earlier):
            flows = self._flows(op)
            if any(flow.flaws.nan for flow in flows):
                flows = [replace(flow, value=None) for flow in flows]
            self._writes[id(handle)] = replace(op, inputs=(), outputs=()), flows

    def of_variable(self, handle: Any, value: Any, read: RecordedOp | None = None) -> TracedOp:
        """Return the write that gave the variable this non-finite value, or else say that it came in as a weight."""
        flaws = flaws_of(value)
        if earlier := self._spoiled_by(handle):
            return earlier
        if id(handle) not in self._writes:
            name = self._weight_name(handle)
            what = f"the weight {name}" if name else ""
            return entering(numbers_of(value), flaws, stack_of(read) if read else (), what)
        write, flows = self._writes[id(handle)]
        return self._traced(write, [replace(flow) for flow in flows], value, flaws)

    def _traced(self, op: RecordedOp, flows: list[Flow], output: Any, flaws: Flaws) -> TracedOp:
        sources = [flow.source for flow in flows if flow.source]
        if sources and op.type.startswith(_PLUMBING):
            return sources[0]
        forward = op.context.forward
        stack = stack_of(op, forward) or stack_of(op)
        if not sources and op.type.startswith((*_ENTRIES, "Collective", "Nccl")):
            entry = entering(numbers_of(output), flaws, stack, received=op.type.startswith(("Collective", "Nccl")))
            entry.kernel = FROM_DATASET if "Iterator" in op.type or "Optional" in op.type else entry.kernel
            return entry
        name = (forward or op).type
        only_moves = op.type in _MOVES
        layer = context_of(forward or op).layer
        traced = TracedOp(name, op.type, op.context.phase, stack, flaws, numbers_of(output), flows, only_moves, layer)
        self._let_go(traced)
        return traced

    def _let_go(self, op: TracedOp) -> None:
        """Drop the op's tensors unless it could be the origin, which one that merely passes a flaw on cannot."""
        causes = op.causes()
        follows = any(each in self._explained for each in causes)
        if follows or op.computed:
            self._explained.add(op)
        is_kept = not follows and (op.computed or not causes) and self._kept_bytes < _OPERAND_BYTES
        op.output = self._kept(op.output) if is_kept else None
        for flow in op.inputs:
            flow.value = self._kept(flow.value) if is_kept else None

    def _kept(self, value: Value | None) -> Value | None:
        if value is None:
            return None
        self._kept_bytes += value.nbytes
        return self._keep(value)

    def _flows(self, op: RecordedOp) -> list[Flow]:
        flows = []
        for tensor in op.inputs:
            if not isinstance(tensor, (private.EagerTensor, FreedTensor)) or tensor.dtype == tf.resource:
                continue
            source = self.source_of(tensor)
            value = numbers_of(tensor)
            is_carrier = source is not None and tensor.dtype == tf.variant
            flaws = source.flaws if source and is_carrier else Flaws() if self._clean.get(tensor) else flaws_of(tensor)
            if flaws and source is None:
                source = self._sources[tensor] = entering(value, flaws, stack_of(op))
            flows.append(Flow(flaws, value, source, label=self._labels.get(tensor) or ""))
        return flows
