"""The part of a recorded pass that leads to some tensors. No write is part of it, so running it changes nothing."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ....agent.contract import CannotRun, ForwardPass, OpWatcher
from ....tensors.dtypes import Array
from .. import private
from ..graphs.annotations import OpContext
from ..graphs.functions import DATASET_LOOPS, Function, Key, is_variable_op
from ..graphs.interpreter import Interpreter, Scope, eager_attributes, run_alone
from ..recording.records import Record, RecordedCall, RecordedOp
from ..values import FreedTensor, read_variable
from .ops import Execute, OpReporter, attribute, changed_op, is_dropout

_HANDING_ON = ("Identity", "StopGradient", "EnsureShape", "CheckNumerics", "CheckNumericsV2", private.EAGER_CONSTANT)
_GATHERS = ("ResourceGather", "ResourceGatherNd")
_REPEATABLE = ("LookupTableFind", "CudnnRNN")  # TensorFlow calls them stateful.
_FOREIGN = ("PyFunc", "EagerPyFunc", "Collective", "Nccl")
_MOST_OPS = 500_000
_seeds = itertools.count(1)


class Inside(NamedTuple):
    """A tensor in a compiled call, which the real call need not have exported."""

    call: RecordedCall
    key: Key


class RecordedForward(ForwardPass):
    """The eager ops and the graphs' nodes that the `ends` were computed from."""

    def __init__(
        self,
        records: Sequence[Record],
        ends: Sequence[Any],
        batch: Sequence[Any],
        is_weight: Callable[[Any], bool],
        draws_anew: bool = False,
    ) -> None:
        """`is_weight` is asked of a variable's handle. With `draws_anew`, each run has other masks for its dropout."""
        self.is_weight, self.draws_anew = is_weight, draws_anew
        self.draws: dict[Hashable, list[Any]] = {}  # For the random ops whose real draw was not kept.
        self._ends, self._batch = ends, batch
        self._steps: list[tuple[RecordedOp | _Call, set[int]]] = []  # Last first, each with what it is the last to use.
        step: RecordedOp | _Call | None
        needed, given = set(map(id, ends)), set(map(id, batch))
        for record in reversed(records):
            wanted = needed.intersection(map(id, record.results)) - given
            if isinstance(record, RecordedOp):
                step = record if wanted or self.is_mask(record.context, record.outputs) else None
            else:
                inside = [each for each in ends if isinstance(each, Inside) and each.call is record]
                step = _Call(record, wanted, inside) if wanted or inside else None
            if step:
                # The optional in which a call is handed its batch comes from a loader, which must not run again.
                inputs = {id(each) for each in record.inputs if step is record or each.dtype is not tf.variant}
                self._steps.append((step, inputs - needed))
                needed |= inputs

    def is_mask(self, context: OpContext, outputs: Sequence[Any]) -> bool:
        """Return whether it may be the batch's mask, which says what is padding even if no layer goes on to use it."""
        is_in_model = bool(self._batch) and context.in_model and context.phase == "forward"
        return is_in_model and len(outputs) == 1 and outputs[0].dtype is tf.bool

    def run_ops(self, watcher: OpWatcher, batch: Sequence[Array] | None = None) -> Sequence[Hashable]:
        with private.unobserved():
            given = self._batch
            if batch is not None:
                given = [tf.constant(rows, each.dtype) for each, rows in zip(given, batch, strict=True)]
            reporter = OpReporter(watcher, given)
            return [reporter.operand(each).key for each in self.results(reporter, given) if each is not None]

    def results(self, reporter: OpReporter, batch: Sequence[Any]) -> list[Any]:
        """Run it, and return the tensors for its ends. One in a branch that was not taken is None."""
        run = _Run(self, reporter, dict(zip(map(id, self._batch), batch, strict=True)))
        try:
            for step, last_used in reversed(self._steps):
                run.run_record(step) if isinstance(step, RecordedOp) else step.run(run)
                for key in last_used:
                    run.tensors.pop(key, None)
        except tf.errors.OpError as error:
            raise CannotRun(f"the pass could not be run again: {error.message.strip().splitlines()[0]}") from None
        return [run.tensors.get(id(each)) for each in self._ends]


def computed_again(call: RecordedCall, keys: Sequence[Key]) -> list[Any]:
    forward = RecordedForward([call], [Inside(call, key) for key in keys], (), lambda _: False)
    return forward.results(OpReporter(None, ()), ())


class _Run:
    """One run, with its tensors under the ids of the real pass's."""

    def __init__(self, forward: RecordedForward, reporter: OpReporter, tensors: dict[int, Any]) -> None:
        self.tensors = tensors
        self.forward, self._reporter = forward, reporter
        self._given = dict(tensors)
        self._counts: Counter[int] = Counter()
        self._ops = 0

    def tensor_for(self, real: Any) -> Any:
        tensor = self._given.get(id(real), self.tensors.get(id(real), real))
        if isinstance(tensor, FreedTensor):
            raise CannotRun("an input of the pass was too large to keep")
        return tensor

    def run_record(self, op: RecordedOp) -> None:
        real = None if FreedTensor in map(type, op.outputs) else op.outputs
        value = real[0] if real and op.type == "ReadVariableOp" else None
        outputs = self.run_op(op, list(map(self.tensor_for, op.inputs)), changed_op(op), real, lambda _: value)
        self.tensors.update(zip(map(id, op.outputs), outputs, strict=False))

    def run_op(
        self, op: RecordedOp, inputs: list[Any], execute: Execute, real: Any, value_of: Callable[[Any], Any]
    ) -> list[Any]:
        """`real` is what it gave in the real pass, and `value_of` what a variable held then. Either may give None."""
        kind, self._ops = op.type, self._ops + 1
        if self._ops > _MOST_OPS:
            raise CannotRun(f"the pass runs over {_MOST_OPS:,} ops")
        if kind in _HANDING_ON:
            return inputs
        if kind == "ReadVariableOp":
            return [self._read(inputs[0], value_of)]
        if kind in _GATHERS:
            gather = tf.gather if kind == _GATHERS[0] else tf.gather_nd
            inputs = [self._read(inputs[0], value_of), inputs[1]]
            execute = lambda given: [gather(*given, batch_dims=attribute(op, "batch_dims") or 0)]  # noqa: E731
        elif is_variable_op(kind) and not real:
            copy = private.plain_variable(self._read(inputs[0], value_of))
            return execute([copy.handle, *inputs[1:]])
        elif private.op_definition(kind).is_stateful and not kind.startswith(_REPEATABLE):
            if attribute(op, "seed2") is not None and not (real and id(real[0]) in self._given):
                execute = self._draw(op, real)
            elif real and not kind.startswith(_FOREIGN):
                return list(map(self.tensor_for, real))
            else:
                raise CannotRun(f"running {kind} again could disturb the program")
        elif self.forward.draws_anew and is_dropout(op):
            names = (each.name for each in private.op_definition(kind).input_arg)
            inputs = [it + next(_seeds) if name == "seed" else it for name, it in zip(names, inputs, strict=True)]
        return self._reporter.run(op, inputs, execute)

    def _read(self, handle: Any, value_of: Callable[[Any], Any]) -> Any:
        if (value := value_of(handle)) is None:
            if (dtype := private.variable_dtype(handle)) is None:
                raise CannotRun("the pass uses a resource that cannot be copied")
            value = read_variable(handle, dtype)
        if self.forward.is_weight(handle):
            self._reporter.note_weight(value)
        return value

    def _draw(self, op: RecordedOp, real: Any) -> Execute:
        """Return the real draw, or one that all runs share. Its seed is a new one, since a kernel counts its draws."""
        self._counts[id(op)] += 1
        draws, site = self.forward.draws, (op, self._counts[id(op)])

        def draw(inputs: list[Any]) -> list[Any]:
            if not real and (site not in draws or (self.forward.draws_anew and is_dropout(op))):
                draws[site] = changed_op(op, seed=-1, seed2=next(_seeds))(inputs)
            return list(real or draws[site])

        return draw


class _Call(Interpreter):
    """A compiled call's share of a `RecordedForward`."""

    _run: _Run

    def __init__(self, call: RecordedCall, wanted: set[int], inside: Sequence[Inside]) -> None:
        definition = call.function.definition
        returned = [(definition.ret[each.name],) for each in definition.signature.output_arg]
        results = [*zip(returned, call.outputs, strict=False), *call.exported.items()]
        self._call = call
        self._wanted: dict[Key, list[int]] = {}
        for key, each in (*(it for it in results if id(it[1]) in wanted), *((it.key, it) for it in inside)):
            self._wanted.setdefault(key, []).append(id(each))
        self._earlier = {id(call.inputs[place]): value for place, value in call.earlier.items()}
        self._plans: dict[tuple[Function, Key], tuple[list[Any], Counter[str]]] = {}
        self._passed_through: set[Key] = {()}  # What these calls return is not needed, but something inside them is.
        self._ops: dict[Hashable, RecordedOp] = {}
        self._constants: dict[Hashable, list[Any]] = {}

    def run(self, run: _Run) -> None:
        self._run = run
        try:
            self.call(self._call.function, list(map(run.tensor_for, self._call.inputs)), Scope(self._call.context))
        finally:
            del self._run

    def plan(self, function: Function, scope: Scope) -> tuple[list[Any], Counter[str]]:
        path = scope.path
        if (function, path) not in self._plans:
            inside = {key[len(path)] for key in self._wanted if key[: len(path)] == path}
            uses = Counter(() if path in self._passed_through else function.definition.ret.values())
            nodes = []
            for node in reversed(function.nodes):
                is_used = any(each in uses or each in inside for each, _ in function.outputs(node))
                outputs, context = function.op(node.name).outputs, function.context(node, scope.context)
                if is_used or node.name in inside or self._run.forward.is_mask(context, outputs):
                    nodes.append(node)
                    uses.update(node.input)
                    if node.name in inside and node.op.endswith("Call") and not is_used:
                        self._passed_through.add((*path, node.name))
            self._plans[function, path] = nodes[::-1], uses
        return self._plans[function, path]

    def computed(self, function: Function, reference: str, tensor: Any, scope: Scope) -> None:
        for key in self._wanted.get((*scope.path, reference), ()):
            self._run.tensors[key] = tensor

    def evaluate(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        if node.op in DATASET_LOOPS:
            raise CannotRun("going through its dataset again could disturb the program")
        return super().evaluate(function, node, inputs, scope)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        site = function, scope.path, node.name
        if node.op == "Const":
            return self._constants.get(site) or self._constants.setdefault(site, run_alone(function, node, inputs))
        if (op := self._ops.get(site)) is None:
            traced, attributes = function.op(node.name), eager_attributes(node)
            op = self._ops[site] = RecordedOp(node.op, (), traced.outputs, scope.context, traced, attributes=attributes)

        def execute(given: list[Any]) -> list[Any]:
            try:
                return run_alone(function, node, given) if op.attributes is None else changed_op(op)(given)
            except tf.errors.OpError:
                if not scope.in_xla:
                    raise
                return run_alone(function, node, given, xla=True)  # XLA lets pass what a plain kernel refuses.

        real = [self._call.exported.get(key) for key in scope.keys(function, node)]
        real = [] if any(each is None for each in real) else real
        if real and node.op == "OptionalGetValue":
            return list(map(self._run.tensor_for, real))
        return self._run.run_op(op, inputs, execute, real, lambda handle: self._earlier.get(id(handle)))
