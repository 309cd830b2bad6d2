"""The name and role of each argument of a jaxpr, and so the function's role: a step, a gradient, an update or less."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple

from ....schema.catalog import Kind, TensorInfo
from ..paths import Signature, named
from ..tracing.taps import TapSpec
from ..values import is_key
from .dataflow import PRODUCTS, Dataflow, Node, Pass
from .pairing import pair

# A `step` differentiates and updates. A `loop` holds whole steps. Any `other` may still have watched tensors.
Role = Literal["step", "gradient", "update", "evaluation", "loop", "other"]
# It is given a model's weights with their shapes, the names that are out of the question, and the word that its layers'
# names begin with. It gives what is to stand ahead of their names.
Prefixer = Callable[[Mapping[str, tuple[int, ...]], Collection[str], str], str]

_OF_A_LAYER = re.compile(r"(^|/)(kernel|bias|embedding|weight|scale)$")
# A function that runs a model is handed its weights under such a name.
WEIGHTS = re.compile(r"(.+/)?((\w+_)?(params|variables|model|batch_stats)(/.+)?|weights/.+|.+/(kernel|bias))")
_LABELS = re.compile(r"(^|/)(ys?|y_\w+|labels?|targets?)$")
_GRADIENTS = re.compile(r".*grad.*|gs?|updates?")  # A call that only updates is handed them under such a name.


class Slot(NamedTuple):
    """An argument that is shown."""

    place: int
    name: str
    kind: Kind
    result: int | None = None  # The function returns its next value here.
    layer: str = ""
    trained: bool = False


class Hints(NamedTuple):
    """What other calls have shown about the arguments of this one."""

    weights: Mapping[int, str] = {}  # The very arrays that a model's weights are now.
    awaits_update: bool = False  # That model has gradients that have not been applied.
    shapes: frozenset[tuple[int, ...]] = frozenset()  # Weights of these shapes learn in another function's steps.
    closes_over_weights: bool = False


class ArgumentNames:
    """The best name for each argument: a framework's for its own variable, or else the user's outermost one."""

    def __init__(self, flow: Dataflow, signature: Signature) -> None:
        self._flow = flow
        self.names = list(map(named, signature.arguments))
        self.kinds: dict[int, Kind | None] = {}  # A framework has given these. None is a random generator's.
        self.meaningful = set(range(len(self.names)) if signature.is_users else ())  # These are worth showing.
        self.is_frameworks = any(each.spec.kinds for each in flow.taps)
        for tap in (each for each in flow.taps if each.spec.role == "names"):
            spec = tap.spec
            for number, node in enumerate(tap.nodes):
                place = node.source().place
                if place is not None and place not in self.kinds and (spec.kinds or place not in self.meaningful):
                    self.names[place] = spec.names[number]
                    self.meaningful.add(place)
                    self.kinds |= {place: spec.kinds[number]} if spec.kinds else {}

    def argument_of(self, place: int) -> str:
        return self.names[place].partition("/")[0]

    def of_weights(self, each: Pass, known: Mapping[int, str], prefixer: Prefixer) -> tuple[str, list[str]]:
        """Return a pass's prefix, and its weights' names. `known` has those of the jaxpr's earlier passes."""
        sources = [node.source() for node in each.weights.nodes]
        given = {**known, **{place: self.names[place] for place in self.kinds}}
        own = zip(sources, each.weights.spec.names, strict=True)
        names = [name if node.place is None else given.get(node.place, name) for node, name in own]
        if all(node.place in known for node in sources):
            return "", names
        # The layers of any model but the first begin with its class's name, which the weights' paths do not have.
        word = next(filter(None, map(self._flow.first_readers.get, sources)), "").partition("/")[0]
        is_a_model = any(tap.spec.info.name == f"{word}/input" for tap in self._flow.taps)
        word = word if is_a_model and not any(word in name.split("/") for name in names) else ""
        shapes = {name: node.aval.shape for name, node in zip(names, sources, strict=True)}
        prefix = prefixer(shapes, known.values(), word)
        return prefix, [prefix + name for name in names]


class ArgumentRoles:
    """A function's arguments, sorted into weights, other state, data and random generators."""

    def __init__(self, flow: Dataflow, signature: Signature, hints: Hints, prefixer: Prefixer) -> None:
        self._flow = flow
        self.arguments = ArgumentNames(flow, signature)
        self.passes = flow.passes()
        plain = [each for each in self.passes if not each.needs_python_loop]
        if any(node.source().place is not None for each in plain for node in each.weights.nodes):
            self.passes = plain  # Beside a pass over the arguments themselves, a loop only serves, as an attack's does.
        self.weights: list[Slot] = []  # These are differentiated. They are the first of `state` too.
        self.state: list[Slot] = []
        self.data: list[Slot] = []  # The batch, and whatever else is no state.
        self.generators: dict[str, int] = {}
        self.aliases: set[str] = set()  # These of the data are listed by the taps that they lead to.
        self.weight_names: dict[TapSpec, list[str]] = {}  # By the tap of a pass's gradients.
        self.pairs: dict[int, int] = {}
        self.moved: set[int] = set()  # It changes these weights of a model, and is neither a step nor an update.
        self.given: set[int] = set()  # An evaluation has these among its data, though they are a model's.
        self._prefix = ""
        # These lie in a loop of whole steps, or in Keras's loop over several evaluation batches.
        self.looped = [each.weights for each in self.passes if each.needs_python_loop]
        if self.arguments.is_frameworks and not (self.passes or signature.is_users):
            self.looped = [each for each in flow.taps if each.spec.role == "output" and each.inside("scan")]
        self.role: Role = "loop" if self.looped else self._sort(signature, hints, prefixer)

    def path_of(self, slot: Slot) -> str:
        """Return the slot's path with the argument that holds it, which a weight's name leaves out."""
        return self._prefix + self.arguments.names[slot.place] if slot.place in self.arguments.meaningful else slot.name

    def _sort(self, signature: Signature, hints: Hints, prefixer: Prefixer) -> Role:
        """Sort the arguments. The gradient of a model's input, or of one array where others learn, trains nothing."""
        flow = self._flow
        given = {each.nodes[0].source() for each in flow.taps if each.spec.info.kind == "input"}
        self.passes = [each for each in self.passes if not given >= {node.source() for node in each.weights.nodes}]
        gradients = {node for each in self.passes for node in each.gradients.nodes}
        weights = {place for each in self.passes for place in each.weights.arguments()} or set(hints.weights)
        handed = (node for node in flow.inputs if _GRADIENTS.fullmatch(self.arguments.argument_of(node.place or 0)))
        self.pairs = pair(flow, signature, weights, gradients or set(handed))
        learnt = flow.descendants(gradients)
        updated = {place for place in weights & self.pairs.keys() if flow.outputs[self.pairs[place]] in learnt}
        if updated or self._reads_others(weights, hints):
            learning = updated or hints.weights.keys()
            self.passes = [
                each for each in self.passes if each.weights.arguments() & learning or each.weights.nodes[1:]
            ]
        if self.passes:
            self._list_state(self._name_weights(prefixer, updated, hints.weights), learnt, updated)
            self._list_data()
            self.state = [each for each in self.state if each.place in weights or each.place not in hints.weights]
            return "step" if updated else "gradient"
        moved = {place for place in hints.weights if self._changes(place)}
        moved = moved if 2 * len(moved) > len(hints.weights) else set()
        if hints.awaits_update and moved:
            self._list_state(dict(hints.weights), set(flow.outputs), moved)
            return "update"
        names, kinds = self.arguments.names, self.arguments.kinds
        self.state = [Slot(place, names[place], kind, self.pairs.get(place)) for place, kind in kinds.items() if kind]
        self._list_data()
        self.moved = moved
        self.given = {*hints.weights, *(place for place, name in enumerate(names) if WEIGHTS.fullmatch(name))}
        multiplies = any(each.equation.primitive.name in PRODUCTS for each in flow.operations)
        runs_a_model = any(each.spec.role in ("tensor", "output") for each in flow.taps)
        return (
            "evaluation"
            if runs_a_model or (multiplies and (self.given or gradients or hints.closes_over_weights))
            else "other"
        )

    def _reads_others(self, own: Collection[int], hints: Hints) -> bool:
        """Return whether it has a model's weights, in any version, besides the arguments that it differentiates."""
        others = (*(each for each in self._flow.inputs if each.place not in own), *self._flow.constants)
        return any(each.aval.shape in hints.shapes for each in others)

    def _changes(self, place: int) -> bool:
        return place in self.pairs and self._flow.outputs[self.pairs[place]].source() is not self._flow.inputs[place]

    def _name_weights(self, prefixer: Prefixer, updated: set[int], known: Mapping[int, str]) -> dict[int, str]:
        """Name the weights. If they are computed from the arguments, as from a flat vector, those keep their names.

        So do the `known` ones, which another function has trained until now.
        """
        weights: dict[int, str] = {}
        for each in self.passes:
            is_known = not weights and all(node.source().place in known for node in each.weights.nodes)
            prefix, names = self.arguments.of_weights(each, known if is_known else weights, prefixer)
            self._prefix = self._prefix if weights else prefix
            self.weight_names[each.gradients.spec] = names
            places = (node.source().place for node in each.weights.nodes)
            weights |= {place: name for place, name in zip(places, names, strict=True) if place is not None}
            weights |= {
                place: self.arguments.names[place] for place in each.weights.arguments() & updated - weights.keys()
            }
        return weights

    def _list_state(self, weights: dict[int, str], learnt: set[Node], updated: set[int]) -> None:
        """List the state. Optax freezes a weight by adding zeros, so one that no gradient reaches is not trained."""
        flow = self._flow
        arguments = self.arguments
        readers = self._flow.first_readers
        order = {node.place: number for number, node in enumerate(readers)}
        for place in sorted(weights, key=lambda each: order.get(each, len(order))):
            layer = readers.get(flow.inputs[place], "")
            trained = place in updated or not updated
            self.weights.append(Slot(place, weights[place], "weight", self.pairs.get(place), layer, trained))
        self.state = list(self.weights)
        of_layers = (place for place, name in enumerate(arguments.names) if _OF_A_LAYER.search(name))
        stateful = {arguments.argument_of(place) for place in (*of_layers, *weights, *self.pairs)}
        for place in sorted(arguments.meaningful - weights.keys()):
            name = arguments.names[place]
            result = self.pairs.get(place)
            kind = arguments.kinds.get(place)
            if place not in arguments.kinds:
                if result is None and not (self.passes and arguments.argument_of(place) in stateful):
                    continue
                name = self._prefix + name
                kind = self._kind_of(place, learnt)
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
        """Return whether it counts updates. A metric's or a key stream's count has nothing beside it that learns."""
        argument = self.arguments.argument_of
        weights = {each.place for each in self.weights}
        moved = (at for at, result in self.pairs.items() if at not in weights and self._flow.outputs[result] in learnt)
        is_step = self.arguments.names[place].rpartition("/")[2] == "step"
        return is_counter(self._flow.inputs[place]) and (is_step or argument(place) in map(argument, moved))

    def _list_data(self) -> None:
        """List the data. Where a library named the arguments, a model's input or its labels goes by the tap's name."""
        taps = [each for each in self._flow.taps if each.spec.info.name]
        leads_to: dict[int | None, TensorInfo] = {}
        for tap in (each for each in taps if each.spec.info.kind in ("input", "labels")):
            leads_to.setdefault(tap.nodes[0].source().place, tap.spec.info)
        taken = {each.spec.info.name for each in taps} | {each.name for each in self.state}
        state = {*(each.place for each in self.state), *self.arguments.kinds, *(self.pairs if self.passes else ())}
        for place, name in enumerate(self.arguments.names):
            if place in state or not name:
                continue
            info = leads_to.get(place)
            if info and (place not in self.arguments.meaningful or name == info.name) and info.name not in self.aliases:
                self.aliases.add(info.name)
                self.data.append(Slot(place, info.name, info.kind))
            else:
                kind: Kind = "labels" if _LABELS.search(name) else "input"
                self.data.append(Slot(place, f"argument/{name}" if name in taken else name, kind))


def is_counter(node: Node) -> bool:
    return not (node.aval.shape or is_key(node.aval.dtype)) and node.aval.dtype.kind in "iu"
