"""A compiled function as the runtime has it, joined with the annotations from its trace."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ....agent.contract import MarkedLines
from ....schema.catalog import TensorInfo
from ...common.identity import IdentityMap
from ...common.op_graph import OpGraph
from .. import private
from .annotations import OPS, OpContext, Symbol, TapPoint, annotations_of
from .lines import line_points

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
DATASET_LOOPS = ("ScanDataset", "TakeWhileDataset", "ReduceDataset")  # What AutoGraph makes of `for batch in dataset`.
LOOPS = ("While", "StatelessWhile", *DATASET_LOOPS)
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_CALLING = CALLS + LOOPS + BRANCHES
VARIABLE_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter")
READ_NO_NUMBERS = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
TESTS = ("IsNan", "IsInf", "IsFinite")
# An op that begins so turns numbers into a choice, in which a NaN no longer shows.
DECISIONS = ("ArgM", "Multinomial", "StatelessMultinomial", "TopK", "InTopK", "Greater", "Less", "SearchSorted")
ACTIVATIONS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}
TAKING_LOGITS = frozenset({"LogSoftmax", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"})
_ATTRIBUTE = "_tb_debugger_functions"
_MOST_VARIANTS = 8
_graphs: IdentityMap[bool] = IdentityMap()  # These have the attribute.

# A tensor within a function and those that it calls: the call nodes down to it, then its reference.
Key = tuple[str, ...]


def scores_of(ops: OpGraph, op: Any) -> tuple[str, Any] | None:
    """Return the kind of a classifier's scores that an op is given, and the tensor. An attention's have more axes."""
    if op.type in TAKING_LOGITS or (op.type == "Softmax" and op.inputs[0].shape.rank == 2):
        return "logits", op.inputs[0]
    if op.type == "Log1p" and ops.type_of(op.inputs[0]) == "Exp":  # A binary cross-entropy has log1p(exp(-|logits|)).
        return next(
            (("binary_logits", each) for each in ops.inputs_of(op.inputs[0]) if "Select" in ops.type_of(each)), None
        )
    return None


def function_of(atomic: Any) -> "Function":
    """Return what is known of one compiled form of a graph. It hangs on the graph, so that both are collected."""
    known: dict[bytes, Function] | None = getattr(atomic.graph, _ATTRIBUTE, None)
    if known is None:
        setattr(atomic.graph, _ATTRIBUTE, known := {})
        _graphs[atomic.graph] = True
    return known.get(atomic.name) or known.setdefault(atomic.name, Function(atomic))


def forget_functions() -> None:
    """Take all that off the graphs, and with it the variants out of the runtime."""
    for graph, _ in _graphs.items():
        if _graphs.entries.pop(id(graph), None):  # Another thread may be doing the same.
            for function in list(getattr(graph, _ATTRIBUTE).values()):
                function.drop_variants()
            delattr(graph, _ATTRIBUTE)


class Function:
    """A compiled function. Its definition is the truth, as its graph may have grown since, to serve a gradient."""

    def __init__(self, atomic: Any, definition: Any = None) -> None:
        self.atomic = atomic
        self.graph = atomic.graph
        self.annotations = annotations_of(atomic.graph)
        self.definition = atomic.cached_definition if definition is None else definition
        self.name: str = self.definition.signature.name
        self.input_count = len(self.definition.signature.input_arg)
        self.output_count = len(self.definition.signature.output_arg)
        self.is_xla = private.XLA_ATTRIBUTE in self.definition.attr and self.definition.attr[private.XLA_ATTRIBUTE].b
        self._ops = {op.name: op for op in self.graph.get_operations()}
        self._outputs: dict[str, list[tuple[str, Any]]] = {}
        calls = ((node, callee) for node in self.definition.node_def for callee in self.callees(node))
        self._calls = sorted(calls, key=lambda call: self.position(call[0].name))

        inner = [(self.position(node.name) - 0.5, point) for node, callee in self._calls for point in callee.all_points]
        placed = sorted([*((point.position, point) for point in self.points), *inner], key=lambda pair: pair[0])
        self.all_points: list[TapPoint] = [point for _, point in placed]  # Its own and its callees', in order.
        self.roles = frozenset(point.role for point in self.all_points)
        self.has_backward_pass = not self.roles.isdisjoint(("computed", "gradients"))
        self.differentiates = self.has_backward_pass or "update" in self.roles
        self.has_loss: bool = bool(self.annotations.losses) or any(callee.has_loss for _, callee in self._calls)
        self.has_outputs: bool = bool(self.annotations.outputs) or any(each.has_outputs for _, each in self._calls)
        self.updates = [point for point in self.all_points if point.role == "update" and point.is_first_replica]
        self.first_model = next((point.model for point in self.all_points if point.role == "model"), self.name)
        self.symbols = [symbol for point in self.all_points if point.role != "activation" for symbol in point.symbols]
        self.first_watch = next((symbol.name for symbol in self.symbols if symbol.info.kind == "watch"), "")
        self.tensor_names = frozenset(symbol.name for symbol in self.symbols)  # A breakpoint can be set on these.
        self.derived_names = frozenset(symbol.name for symbol in self.symbols if symbol.derive)

        self.runs = 0
        # These refer to its graph, so anywhere else they would keep its model alive.
        self._line_points: dict[MarkedLines, list[TapPoint]] = {}
        self._variants: dict[Hashable, Any] = {}
        self.parts: list[Any] | None = None  # One for each of its steps, once it has been split.

    @property
    def whole(self) -> "Function":
        """The program's own function, of which this may be only a part."""
        return self

    @property
    def annotated(self) -> list[TapPoint]:
        return self.annotations.points

    @property
    def seeded_ops(self) -> Mapping[Key, Callable[..., Any]] | None:
        """The stand-ins, once it has them."""
        return self.annotations.seeded_ops.get(self.atomic.name)

    def count_runs(self, count: int = 1) -> None:
        self.runs += count

    def replace_seeded_ops(self, stand_ins: Mapping[Key, Callable[..., Any]]) -> None:
        self.annotations.seeded_ops[self.atomic.name] = stand_ins

    def drop_variants(self) -> None:
        self._variants, self.parts = {}, None

    def variant(self, request: Hashable, build: Callable[[], Any]) -> Any:
        """Return the kept variant for the request, or a new one, for which the one used longest ago makes way."""
        found = self._variants[request] = self._variants.pop(request, None) or build()
        if len(self._variants) > _MOST_VARIANTS:
            del self._variants[next(iter(self._variants))]
        return found

    def line_points(self, marked: MarkedLines) -> list[TapPoint]:
        """Return its own tap points for these lines. Only those for the latest lines are kept."""
        if marked and marked not in self._line_points:
            ops = [self.op(node.name) for node in self.nodes]
            self._line_points = {marked: line_points(ops, self.references, marked)}
        return self._line_points.get(marked, [])

    @cached_property
    def nodes(self) -> list[Any]:
        """Its nodes in the order that they were traced, but each after its inputs."""
        by_name = {node.name: node for node in self.definition.node_def}
        order: dict[str, Any] = {}
        pending = [(name, False) for name in sorted(by_name, key=self.position, reverse=True)]
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                order.setdefault(name, by_name[name])
            elif name in by_name and name not in order:
                pending.append((name, True))
                pending += [(each.lstrip("^").partition(":")[0], False) for each in by_name[name].input]
        return list(order.values())

    @cached_property
    def run_order(self) -> list[Any]:
        """Its nodes, with each `Shape` first. A backward pass asks for many, and their tensors can then go early."""
        places = {node.name: place for place, node in enumerate(self.nodes)}
        shapes = (node for node in self.nodes if node.op == "Shape")
        early = {node.name: places.get(node.input[0].partition(":")[0], -1) + 0.5 for node in shapes}
        return sorted(self.nodes, key=lambda node: early.get(node.name, places[node.name]))

    @cached_property
    def uses(self) -> Counter[str]:
        """How often each tensor is an input of a node, or an output of the function."""
        return Counter([*(each for node in self.nodes for each in node.input), *self.definition.ret.values()])

    def op(self, name: str) -> Any:
        """Return the graph's op for a node. A node that has an argument's name is renamed with a suffix."""
        return self._ops.get(name) or self._ops[name.rpartition("_")[0]]

    def position(self, name: str) -> int:
        return private.position_of(self.op(name))

    def context(self, node: Any, outer: OpContext) -> OpContext:
        return self.annotations.context_at(self.position(node.name), outer)

    def outputs(self, node: Any) -> list[tuple[str, Any]]:
        """Return the reference and the dtype of each of the node's outputs."""
        if (known := self._outputs.get(node.name)) is not None:
            return known
        references = []
        for argument in private.op_definition(node.op).output_arg:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
            count = len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else count
            references += [f"{node.name}:{argument.name}:{place}" for place in range(count)]
        dtypes = (each.dtype for each in self.op(node.name).outputs)
        return self._outputs.setdefault(node.name, list(zip(references, dtypes, strict=False)))

    @cached_property
    def references(self) -> dict[str, str]:
        """The definition's name for each tensor, by the graph's."""
        arguments = self.definition.signature.input_arg
        found = {tensor.name: argument.name for tensor, argument in zip(self.graph.inputs, arguments, strict=False)}
        for node in self.nodes:
            op = self.op(node.name)
            found |= {f"{op.name}:{place}": each for place, (each, _) in enumerate(self.outputs(node))}
        return found

    def callees(self, node: Any) -> list["Function"]:
        """Return a loop's condition and body, a conditional's branches, or the one function that the node calls."""
        if node.op not in _CALLING:
            return []
        return [function_of(private.callee(self.atomic, each.name)) for each in callee_attributes(node)]

    @cached_property
    def points(self) -> list[TapPoint]:
        """Its own tap points, in order."""
        points = [point for point in self.annotated if all(each.name in self.references for each in point.tensors)]
        for node in self.nodes if points else ():
            if node.op in ACTIVATIONS:
                op = self.op(node.name)
                symbol = Symbol(TensorInfo(op.inputs[0].name, "op", ACTIVATIONS[node.op]), (op.outputs[0],))
                points.insert(0, TapPoint("activation", private.position_of(op), (symbol,)))
            elif node.op.endswith(("Softmax", "Logits", "Log1p")) and (
                found := scores_of(OPS, op := self.op(node.name))
            ):
                symbol = Symbol(TensorInfo(op.name, "op", found[0]), (found[1],))
                points.insert(0, TapPoint("activation", private.position_of(op), (symbol,)))
        return sorted(points, key=lambda point: point.position)

    @cached_property
    def listed(self) -> dict[str, list[TensorInfo]]:
        """The descriptions of each of its own dense tensors that the tab lists, by the tensor's reference."""
        found: dict[str, list[TensorInfo]] = {}
        for point in self.points:
            for symbol in point.symbols if point.role in ("tensor", "gradients", "update") else ():
                if len(symbol.tensors) == 1:
                    found.setdefault(self.references[symbol.tensors[0].name], []).append(symbol.info)
        return found

    @cached_property
    def model_outputs(self) -> dict[str, Any]:
        """The dtype of each floating-point output of the models that it calls itself, by the tensor's reference."""
        names = filter(self.references.__contains__, self.annotations.outputs)
        return {self.references[name]: self.graph.get_tensor_by_name(name).dtype for name in names}

    @cached_property
    def written_arguments(self) -> list[int]:
        """The positions of the variables that it has an op to write."""
        written = {node.input[0] for node in self.definition.node_def if node.op.startswith(VARIABLE_WRITES)}
        for node, callee in self._calls:
            inputs = [each for each in node.input if not each.startswith("^")]
            # Whatever else the node takes comes first, and the function's captures last.
            written.update(inputs[place - callee.input_count] for place in callee.written_arguments)
        return [place for place, each in enumerate(self.definition.signature.input_arg) if each.name in written]

    @cached_property
    def given_arguments(self) -> list[int]:
        """The positions of the arguments that its caller passes. It has captured the others."""
        captured = set(map(id, self.graph.internal_captures + self.graph.deferred_internal_captures))
        inputs = self.graph.inputs[: self.input_count]
        return [place for place, each in enumerate(inputs) if id(each) not in captured]

    @cached_property
    def has_seeded_ops(self) -> bool:
        return any(is_seeded(node) for inner, _ in self.walk() for node in inner.definition.node_def)

    @cached_property
    def always_breaks(self) -> bool:
        """Whether it reaches a `tbdbg.breakpoint` that is in no conditional or loop."""
        called = (callee for node, callee in self._calls if node.op in CALLS)
        return any(point.role == "breakpoint" for point in self.points) or any(each.always_breaks for each in called)

    def optimizers(self, only_applied: bool = False) -> list[Any]:
        """Return the optimizer of each update. After a call, one that only added gradients up has applied none."""
        return [
            optimizer
            for point in self.updates
            if point.optimizer and (optimizer := point.optimizer()) is not None
            if not (only_applied and point.is_accumulating and point.is_accumulating())
        ]

    @cached_property
    def holds_many_steps(self) -> bool:
        return self.drives_steps or bool(self.annotations.step_ends)

    @cached_property
    def drives_steps(self) -> bool:
        """Whether it only drives steps or validation batches, as with `steps_per_execution`."""
        has_own_pass = any(point.role in ("model", "computed", "gradients", "update") for point in self.points)
        evaluates = not (self.points or self.differentiates or self.is_xla)
        driving = [
            node
            for node, callee in self._calls
            if callee.roles & {"update", "step"} or (evaluates and callee.has_loss and "model" in callee.roles)
        ]
        if any(node.op in LOOPS or any(each.holds_many_steps for each in self.callees(node)) for node in driving):
            return True
        if has_own_pass:
            return False
        whole_steps = [node for node in driving if any("model" in each.roles for each in self.callees(node))]
        return len(whole_steps) > 1 or any(node.op in BRANCHES for node in whole_steps)

    def walk(self, path: Key = ()) -> Iterator[tuple["Function", Key]]:
        """Yield itself and every function beneath it, each with its path."""
        yield self, path
        for node, callee in self._calls:
            yield from callee.walk((*path, node.name))


def callee_attributes(node: Any) -> list[Any]:
    if node.op.endswith("Case"):
        return list(node.attr["branches"].list.func)
    names = ("f", "predicate", "cond", "body", "then_branch", "else_branch")
    return [node.attr[name].func for name in names if name in node.attr]


def is_variable_op(kind: str) -> bool:
    return "Variable" in kind or kind.startswith(("Resource", "VarIs", "VarHandle", "RngRe", "RngSkip", "DisableCopy"))


def is_random(node: Any) -> bool:
    return "seed2" in node.attr and "Dataset" not in node.op


def is_seeded(node: Any) -> bool:
    return is_random(node) and bool(node.attr["seed"].i or node.attr["seed2"].i)


def has_effect(node: Any) -> bool:
    """Return whether it changes or reads state other than variables, as taking a batch or printing does."""
    is_harmless = node.op == "Assert" or is_random(node)
    return node.op.startswith("LookupTableFind") or (is_unrepeatable(node) and not is_harmless)


def is_unrepeatable(node: Any) -> bool:
    """Return whether running it again would give something else, or do something twice."""
    if node.op in _CALLING or is_variable_op(node.op) or node.op.startswith("LookupTableFind"):
        return False
    return bool(private.op_definition(node.op).is_stateful) and not node.op.startswith(("CheckNumerics", "Stateful"))
