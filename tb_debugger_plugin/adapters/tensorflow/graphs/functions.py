"""This joins a compiled function, as the runtime has it, with the annotations from its trace."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

from ....agent.contract import MarkedLines
from ....schema.catalog import Line, TensorInfo
from .. import private
from .annotations import Setting, Slot, TapPoint, annotations_of

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
DATASET_LOOPS = ("ScanDataset", "TakeWhileDataset", "ReduceDataset")  # What AutoGraph makes of `for batch in dataset`.
LOOPS = ("While", "StatelessWhile", *DATASET_LOOPS)
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
_CALLING = CALLS + LOOPS + BRANCHES
VARIABLE_WRITES = ("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter")
ACTIVATIONS = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid"}

# A tensor within a function and those that it calls: the call nodes down to it, then its reference.
Key = tuple[str, ...]


def function_of(atomic: Any) -> "Function":
    known = annotations_of(atomic.graph).functions
    if atomic.name not in known:
        known[atomic.name] = Function(atomic)
    function: Function = known[atomic.name]
    return function


class Function:
    """It reads a function's definition, which is the truth. The graph may have grown since, to serve a gradient."""

    def __init__(self, atomic: Any) -> None:
        self.atomic, self.graph, self.annotations = atomic, atomic.graph, annotations_of(atomic.graph)
        self.name: str = atomic.name.decode()
        self.definition = atomic.cached_definition
        self.runs = 0
        self.was_called = False
        self.double_softmax: list[tuple[str, Line | None]] | None = None  # It is None until Health has looked.
        self.seeded_ops: Mapping[Key, Callable[..., Any]] | None = (
            None  # Its seeded random ops, once they are taken over.
        )
        self.lone_nodes: dict[tuple[str, bool], Any] = {}  # One-node functions, by the node's name and use of XLA.
        self.line_points: tuple[MarkedLines, list[TapPoint]] = (
            frozenset(),
            [],
        )  # They are for the lines last asked about.
        self._variants: dict[Any, Any] = {}
        self._builder: object = None

    def variants_of(self, builder: object) -> dict[Any, Any]:
        """Gives the place for its variants. They refer to its graph, so anywhere else they would keep its model alive.

        Those of an earlier `builder` call an agent that has detached since, and are dropped.
        """
        if builder is not self._builder:
            self._builder, self._variants = builder, {}
        return self._variants

    @cached_property
    def nodes(self) -> list[Any]:
        """In the order they were traced, but each after its inputs."""
        by_name = {node.name: node for node in self.definition.node_def}
        order: dict[str, Any] = {}
        pending = [(name, False) for name in sorted(by_name, key=self.position, reverse=True)]
        while pending:
            name, is_ready = pending.pop()
            if is_ready:
                order.setdefault(name, by_name[name])
            elif name in by_name and name not in order:
                pending += [
                    (name, True),
                    *((each.lstrip("^").partition(":")[0], False) for each in by_name[name].input),
                ]
        return list(order.values())

    @cached_property
    def run_order(self) -> list[Any]:
        """A backward pass asks for the shapes of many tensors. Taking those at once lets the tensors go early."""
        places = {node.name: place for place, node in enumerate(self.nodes)}

        def turn(node: Any) -> float:
            if node.op == "Shape":
                return places.get(node.input[0].partition(":")[0], -1) + 0.5
            return places[node.name]

        return sorted(self.nodes, key=turn)

    @cached_property
    def uses(self) -> Counter[str]:
        """It counts how often each tensor is an input of a node, or an output of the function."""
        return Counter([*(each for node in self.nodes for each in node.input), *self.definition.ret.values()])

    @cached_property
    def _ops(self) -> dict[str, Any]:
        return {op.name: op for op in self.graph.get_operations()}

    def op(self, name: str) -> Any:
        """A node that has an argument's name is renamed with a suffix."""
        return self._ops.get(name) or self._ops[name.rpartition("_")[0]]

    def position(self, name: str) -> int:
        return private.position_of(self.op(name))

    def setting(self, node: Any, outer: Setting) -> Setting:
        return self.annotations.setting_at(self.position(node.name), outer)

    def outputs(self, node: Any) -> list[tuple[str, Any]]:
        """The reference and the dtype of each."""
        references = []
        for argument in private.op_definition(node.op).output_arg:
            count = node.attr[argument.number_attr].i if argument.number_attr else 1
            count = len(node.attr[argument.type_list_attr].list.type) if argument.type_list_attr else count
            references += [f"{node.name}:{argument.name}:{place}" for place in range(count)]
        return list(zip(references, (each.dtype for each in self.op(node.name).outputs), strict=False))

    @cached_property
    def references(self) -> dict[str, str]:
        """From the graph's name for a tensor to the definition's."""
        arguments = self.definition.signature.input_arg
        found = {tensor.name: argument.name for tensor, argument in zip(self.graph.inputs, arguments, strict=False)}
        for node in self.nodes:
            op = self.op(node.name)
            found |= {f"{op.name}:{place}": each for place, (each, _) in enumerate(self.outputs(node))}
        return found

    def callees(self, node: Any) -> list["Function"]:
        """A loop's condition and body, a conditional's branches, or the one function called."""
        if node.op not in _CALLING:
            return []
        return [function_of(private.callee(self.atomic, each.name)) for each in callee_attributes(node)]

    @cached_property
    def calling_nodes(self) -> list[Any]:
        calling = (node for node in self.definition.node_def if node.op in _CALLING)
        return sorted(calling, key=lambda node: self.position(node.name))

    @cached_property
    def points(self) -> list[TapPoint]:
        """Its own, in order."""
        points = [
            point
            for point in self.annotations.points
            if all(tensor.name in self.references for slot in point.slots for tensor in slot.tensors)
        ]
        for node in self.nodes if points else ():
            if node.op in ACTIVATIONS:
                op = self.op(node.name)
                slot = Slot(TensorInfo(op.inputs[0].name, "op", ACTIVATIONS[node.op]), (op.outputs[0],))
                points.insert(0, TapPoint("activation", private.position_of(op), (slot,)))
        return sorted(points, key=lambda point: point.position)

    @cached_property
    def all_points(self) -> list[TapPoint]:
        """With those of the functions that it calls."""
        inner = [
            (self.position(node.name) - 0.5, point)
            for node in self.calling_nodes
            for callee in self.callees(node)
            for point in callee.all_points
        ]
        own = [(float(point.position), point) for point in self.points]
        return [point for _, point in sorted(own + inner, key=lambda pair: pair[0])]

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(point.role for point in self.all_points)

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """These are the names of its tensors that a breakpoint can be set on."""
        return frozenset(slot.info.name for each in self.all_points if each.role != "activation" for slot in each.slots)

    @cached_property
    def derived_names(self) -> frozenset[str]:
        return frozenset(slot.info.name for each in self.all_points for slot in each.slots if slot.derive)

    @cached_property
    def listed(self) -> dict[str, list[TensorInfo]]:
        """It has the descriptions of each of its own dense tensors that the tab lists, by the tensor's reference."""
        found: dict[str, list[TensorInfo]] = {}
        for point in self.points:
            for slot in point.slots if point.role in ("tensor", "gradients", "update") else ():
                if len(slot.tensors) == 1:
                    found.setdefault(self.references[slot.tensors[0].name], []).append(slot.info)
        return found

    @cached_property
    def given_arguments(self) -> list[int]:
        """These are the positions of the arguments that its caller passes. It has captured the others."""
        captured = set(map(id, self.graph.internal_captures + self.graph.deferred_internal_captures))
        inputs = self.graph.inputs[: len(self.definition.signature.input_arg)]
        return [place for place, each in enumerate(inputs) if id(each) not in captured]

    @cached_property
    def always_breaks(self) -> bool:
        """Says whether it reaches a `tbdbg.breakpoint` that is in no conditional or loop."""
        called = (each for node in self.calling_nodes if node.op in CALLS for each in self.callees(node))
        return any(point.role == "breakpoint" for point in self.points) or any(each.always_breaks for each in called)

    @cached_property
    def differentiates(self) -> bool:
        return not self.roles.isdisjoint(("computed", "gradients", "update"))

    @cached_property
    def has_backward_pass(self) -> bool:
        return not self.roles.isdisjoint(("computed", "gradients"))

    @cached_property
    def first_model(self) -> str:
        """This names the call for the step's machine. A function that calls no model goes by its own name."""
        return next((point.model for point in self.all_points if point.role == "model"), self.name)

    @property
    def optimizers(self) -> list[Any]:
        return [each for point in self.updates if point.optimizer and (each := point.optimizer()) is not None]

    @cached_property
    def updates(self) -> list[TapPoint]:
        return [point for point in self.all_points if point.role == "update" and point.is_first_replica]

    @cached_property
    def holds_many_steps(self) -> bool:
        """Whether it only drives steps, as with `steps_per_execution`, and so can be taken apart between them."""

        def ends_steps(function: Function) -> bool:
            return not function.roles.isdisjoint(("update", "step"))

        driving = [node for node in self.calling_nodes if any(map(ends_steps, self.callees(node)))]
        if any(node.op in LOOPS or any(each.holds_many_steps for each in self.callees(node)) for node in driving):
            return True
        if any(point.role in ("model", "computed", "gradients", "update") for point in self.points):
            return False
        whole_steps = [node for node in driving if any("model" in each.roles for each in self.callees(node))]
        return len(whole_steps) > 1 or any(node.op in BRANCHES for node in whole_steps)

    @cached_property
    def is_xla(self) -> bool:
        return private.XLA_ATTRIBUTE in self.definition.attr and bool(self.definition.attr[private.XLA_ATTRIBUTE].b)

    def walk(self, path: Key = ()) -> Iterator[tuple["Function", Key]]:
        """Itself and every function beneath it."""
        yield self, path
        for node in self.calling_nodes:
            for callee in self.callees(node):
                yield from callee.walk((*path, node.name))


def callee_attributes(node: Any) -> list[Any]:
    if node.op.endswith("Case"):
        return list(node.attr["branches"].list.func)
    return [
        node.attr[name].func
        for name in ("f", "predicate", "cond", "body", "then_branch", "else_branch")
        if name in node.attr
    ]


def is_variable_op(kind: str) -> bool:
    return "Variable" in kind or kind.startswith(("Resource", "VarIs", "VarHandle", "RngRe", "RngSkip", "DisableCopy"))


def is_random(node: Any) -> bool:
    return "seed2" in node.attr and "Dataset" not in node.op


def has_effect(node: Any) -> bool:
    """Says whether it changes or reads state other than variables, as taking a batch or printing does."""
    is_harmless = node.op == "Assert" or is_random(node)
    return node.op.startswith("LookupTableFind") or (is_unrepeatable(node) and not is_harmless)


def is_unrepeatable(node: Any) -> bool:
    """Whether running it again would give something else, or do something twice."""
    if node.op in _CALLING or is_variable_op(node.op) or node.op.startswith("LookupTableFind"):
        return False
    return bool(private.op_definition(node.op).is_stateful) and not node.op.startswith(("CheckNumerics", "Stateful"))
