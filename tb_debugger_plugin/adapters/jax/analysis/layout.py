"""This says what each argument of a jaxpr is, and so what a call of it is: a step, a gradient, an update or less."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from ....schema.catalog import Kind, TensorInfo
from ..tracing.taps import Point
from ..values import is_key
from .dataflow import PRODUCTS, Dataflow, Node
from .names import ArgumentNames, Prefixer, Signature
from .pairing import pair
from .passes import passes_among

# A `step` differentiates and updates. A `loop` holds whole steps. A `bystander` may still have watched tensors.
Role = Literal["step", "gradient", "update", "evaluation", "loop", "bystander"]

_OF_A_LAYER = re.compile(r"(^|/)(kernel|bias|embedding|weight|scale)$")
_LABELS = re.compile(r"(^|/)(ys?|y_\w+|labels?|targets?)$")
_GRADIENTS = re.compile(r".*grad.*|gs?|updates?")  # A call that only updates is handed them under such a name.


class Slot(NamedTuple):
    """This is an argument that is shown."""

    place: int
    name: str
    kind: Kind
    result: int | None = None  # The function returns its next value here.
    layer: str = ""
    trained: bool = False


class Known(NamedTuple):
    """Other calls have shown this much about the arguments of this one."""

    weights: Mapping[int, str] = {}  # These are the very arrays that a model's weights are now.
    awaits_update: bool = False  # That model has gradients that have not been applied.
    has_steps: bool = False  # Some other function both differentiates and updates.


class Layout:
    """It is worked out once for each trace."""

    def __init__(self, flow: Dataflow, signature: Signature, known: Known, prefixer: Prefixer) -> None:
        self._flow, self.arguments = flow, ArgumentNames(flow, signature)
        self.passes = passes_among(flow.sites)
        self.weights: list[Slot] = []  # These are differentiated. They are the first of `state` too.
        self.state: list[Slot] = []
        self.data: list[Slot] = []  # These are the batch, and whatever else is no state.
        self.generators: dict[str, int] = {}
        self.aliases: set[str] = set()  # These of the data are listed by the taps that they lead to.
        self.weight_names: dict[Point, list[str]] = {}  # The key is the point of a pass's gradients.
        self.pairs: dict[int, int] = {}
        self._prefix = ""
        self.role: Role = "loop" if self._holds_steps() else self._sort(signature, known, prefixer)

    def path_of(self, slot: Slot) -> str:
        """A weight's name leaves out the argument that holds it, and this does not."""
        return self._prefix + self.arguments.names[slot.place] if slot.place in self.arguments.telling else slot.name

    def _holds_steps(self) -> bool:
        """Beside a pass over the arguments themselves, a loop's gradients only serve that one, as an attack's do."""
        plain = [each for each in self.passes if not each.is_for_the_host]
        if any(node.source().place is not None for each in plain for node in each.weights.nodes):
            self.passes = plain
        return self.passes != plain

    def _sort(self, signature: Signature, known: Known, prefixer: Prefixer) -> Role:
        """The gradient of a model's input, or of one array where others are updated, trains nothing."""
        flow = self._flow
        given = {each.nodes[0].source() for each in flow.sites if each.point.info.kind == "input"}
        self.passes = [each for each in self.passes if not given >= {node.source() for node in each.weights.nodes}]
        gradients = {node for each in self.passes for node in each.gradients.nodes}
        weights = {place for each in self.passes for place in each.arguments()} or set(known.weights)
        handed = (node for node in flow.inputs if _GRADIENTS.fullmatch(self.arguments.argument_of(node.place or 0)))
        self.pairs = pair(flow, signature, weights, gradients or set(handed))
        learnt = flow.descendants(gradients)
        updated = {place for place in weights & self.pairs.keys() if flow.outputs[self.pairs[place]] in learnt}
        if updated or known.has_steps:
            self.passes = [each for each in self.passes if each.arguments() & updated or each.weights.nodes[1:]]
        if self.passes:
            self._list_state(self._name_weights(prefixer, updated), learnt, updated)
            self._list_data()
            self.state = [each for each in self.state if each.place in weights or each.place not in known.weights]
            return "step" if updated else "gradient"
        moved = {place for place in known.weights if self._changes(place)}
        if known.awaits_update and 2 * len(moved) > len(known.weights):
            self._list_state(dict(known.weights), set(flow.outputs), moved)
            return "update"
        names, kinds = self.arguments.names, self.arguments.kinds
        self.state = [Slot(place, names[place], kind, self.pairs.get(place)) for place, kind in kinds.items() if kind]
        self._list_data()
        computes = known.weights and any(each.equation.primitive.name in PRODUCTS for each in flow.steps)
        return "evaluation" if computes or any(each.point.role == "tensor" for each in flow.sites) else "bystander"

    def _changes(self, place: int) -> bool:
        return place in self.pairs and self._flow.outputs[self.pairs[place]].source() is not self._flow.inputs[place]

    def _name_weights(self, prefixer: Prefixer, updated: set[int]) -> dict[int, str]:
        """Weights that are computed from the arguments, as from one flat vector, leave those their own names."""
        weights: dict[int, str] = {}
        for each in self.passes:
            prefix, names = self.arguments.of_weights(each, weights, prefixer)
            self._prefix = self._prefix if weights else prefix
            self.weight_names[each.gradients.point] = names
            places = (node.source().place for node in each.weights.nodes)
            weights |= {place: name for place, name in zip(places, names, strict=True) if place is not None}
            weights |= {place: self.arguments.names[place] for place in each.arguments() & updated - weights.keys()}
        return weights

    def _list_state(self, weights: dict[int, str], learnt: set[Node], updated: set[int]) -> None:
        """Optax freezes a weight by adding zeros to it, so one that no gradient reaches is not expected to learn."""
        flow, arguments, readers = self._flow, self.arguments, self._flow.first_readers
        order = {node.place: number for number, node in enumerate(readers)}
        for place in sorted(weights, key=lambda each: order.get(each, len(order))):
            layer, trained = readers.get(flow.inputs[place], ""), place in updated or not updated
            self.weights.append(Slot(place, weights[place], "weight", self.pairs.get(place), layer, trained))
        self.state = list(self.weights)
        of_layers = (place for place, name in enumerate(arguments.names) if _OF_A_LAYER.search(name))
        stateful = {arguments.argument_of(place) for place in (*of_layers, *weights, *self.pairs)}
        for place in sorted(arguments.telling - weights.keys()):
            name, result, kind = arguments.names[place], self.pairs.get(place), arguments.kinds.get(place)
            if place not in arguments.kinds:
                if result is None and not (self.passes and arguments.argument_of(place) in stateful):
                    continue
                name, kind = self._prefix + name, self._kind_of(place, learnt)
            if kind is None:
                self.generators[name] = place
            else:
                self.state.append(Slot(place, name, kind, result, readers.get(flow.inputs[place], "")))

    def _kind_of(self, place: int, learnt: set[Node]) -> Kind:
        result = self.pairs.get(place)
        if result is not None and (self._flow.outputs[result] in learnt or self._counts_updates(place, learnt)):
            return "optimizer"
        return "weight" if _OF_A_LAYER.search(self.arguments.names[place]) and not self._changes(place) else "buffer"

    def _counts_updates(self, place: int, learnt: set[Node]) -> bool:
        """A metric and a stream of random keys have a count too, but nothing beside it that the gradients move."""
        argument, weights = self.arguments.argument_of, {each.place for each in self.weights}
        moved = (at for at, result in self.pairs.items() if at not in weights and self._flow.outputs[result] in learnt)
        is_step = self.arguments.names[place].rpartition("/")[2] == "step"
        return is_counter(self._flow.inputs[place]) and (is_step or argument(place) in map(argument, moved))

    def _list_data(self) -> None:
        """Where a library has named the arguments, one that is a model's input or its labels goes by that name."""
        sites = [each for each in self._flow.sites if each.point.info.name]
        leads_to: dict[int | None, TensorInfo] = {}
        for site in (each for each in sites if each.point.info.kind in ("input", "labels")):
            leads_to.setdefault(site.nodes[0].source().place, site.point.info)
        taken = {each.point.info.name for each in sites} | {each.name for each in self.state}
        state = {*(each.place for each in self.state), *self.arguments.kinds, *(self.pairs if self.passes else ())}
        for place, name in enumerate(self.arguments.names):
            if place in state or not name:
                continue
            info = leads_to.get(place)
            if info and (place not in self.arguments.telling or name == info.name) and info.name not in self.aliases:
                self.aliases.add(info.name)
                self.data.append(Slot(place, info.name, info.kind))
            else:
                kind: Kind = "labels" if _LABELS.search(name) else "input"
                self.data.append(Slot(place, f"argument/{name}" if name in taken else name, kind))


def is_counter(node: Node) -> bool:
    return not (node.aval.shape or is_key(node.aval.dtype)) and node.aval.dtype.kind in "iu"
