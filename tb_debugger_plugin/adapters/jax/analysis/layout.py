"""This says what each argument of a jaxpr is, and so what a call of it is: a step, a gradient, an update or less."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from ....schema.catalog import Kind
from ...identity import free_name
from ..paths import Path, named
from ..tracing.taps import Point
from ..values import is_inexact, is_key
from .dataflow import Dataflow, Node, ancestors
from .pairing import pair
from .passes import Pass, passes_among

# A `step` differentiates and updates. A `loop` holds whole steps. A `bystander` may still have watched tensors.
Role = Literal["step", "gradient", "update", "evaluation", "loop", "bystander"]
# It is given a model's weights with their shapes, and a fit prefix. It gives what is to stand ahead of their names.
Prefixer = Callable[[Mapping[str, tuple[int, ...]], str], str]

_OF_A_LAYER = re.compile(r"(^|/)(kernel|bias|embedding|weight|scale)$")
_LABELS = re.compile(r"(^|/)(ys?|y_\w+|labels?|targets?)$")
_RATE = re.compile(r"(^|/)(learning_rate|lr)$")
_COUNTER = re.compile(r"(^|/)(iterations?|step|count)$")
_NEVER = 1 << 30


class Signature(NamedTuple):
    """These are the paths of a function's flattened arguments and results."""

    arguments: Sequence[Path]
    results: Sequence[Path]
    is_users: bool = False  # The user named the arguments, and not a library's wrapper.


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
        self._flow, self._signature = flow, signature
        self.passes = passes_among(flow.sites)
        self.weights: list[Slot] = []  # These are differentiated. They are the first of `state` too.
        self.state: list[Slot] = []
        self.data: list[Slot] = []  # These are the batch, and whatever else is no state.
        self.generators: dict[str, int] = {}
        self.aliases: set[str] = set()  # These of the data are listed by the taps that they lead to.
        self.weight_names: dict[Point, tuple[str, ...]] = {}  # The key is the point at which a pass begins.
        self.pairs: dict[int, int] = {}
        self.scale: int | None = None  # This argument is a loss scale.
        self.rate: int | None = None
        self.counter = ""  # This state counts the updates, or the calls if there is a `period`.
        self.period: tuple[int, int] | None = None  # An update is applied when this result is a multiple of this.
        self.prefix = ""
        self._names = {each.place: named(signature.arguments[each.place or 0]) for each in flow.inputs}
        self._kinds: dict[int, Kind | None] = {}
        self._has_names: set[int | None] = set(self._names) if signature.is_users else set()
        self._read_names()
        self.role: Role = "loop" if self._holds_steps() else self._sort(known, prefixer)

    def path_of(self, slot: Slot) -> str:
        """A weight's name leaves out the argument that holds it, and this does not."""
        return self.prefix + self._names[slot.place] if slot.place in self._has_names else slot.name

    def _read_names(self) -> None:
        """A framework's word on its own variable comes first, and then the user's outermost name for it."""
        for site in (each for each in self._flow.sites if each.point.role == "names"):
            for number, (node, name) in enumerate(zip(site.nodes, site.point.names, strict=True)):
                place = node.source().place
                if (
                    place is not None
                    and place not in self._kinds
                    and (site.point.kinds or place not in self._has_names)
                ):
                    self._names[place] = name
                    self._has_names.add(place)
                    self._kinds |= {place: site.point.kinds[number]} if site.point.kinds else {}

    def _holds_steps(self) -> bool:
        """A loop may also search the inputs for an attack, ahead of a pass that is not in it."""
        driven = [each for each in self.passes if each.is_for_the_host]
        if driven and self.passes[-1] not in driven:
            self.passes = [each for each in self.passes if each not in driven]
            return False
        return bool(driven)

    def _sort(self, known: Known, prefixer: Prefixer) -> Role:
        flow, signature = self._flow, self._signature
        given = {each.nodes[0].source() for each in flow.sites if each.point.info.kind == "input"}
        self.passes = [each for each in self.passes if not given >= {node.source() for node in each.weights.nodes}]
        gradients = {node for each in self.passes for node in each.gradients.nodes}
        weights = {place for each in self.passes for place in _places(each)} or set(known.weights)
        self.pairs = pair(flow, signature.arguments, signature.results, weights, gradients)
        learnt = flow.descendants(gradients)
        updated = {place for place in weights if place in self.pairs and flow.outputs[self.pairs[place]] in learnt}
        if updated:
            self.passes = [each for each in self.passes if _places(each) & updated or not _is_bare(each)]
        elif known.has_steps and all(map(_is_bare, self.passes)):
            self.passes = []
        if self.passes:
            self._list_state(self._name_weights(prefixer, updated), learnt, bool(updated))
            self._list_data()
            self._find_numbers()
            return "step" if updated else "gradient"
        moved = [place for place in known.weights if place in self.pairs and self._changes(place)]
        if known.awaits_update and 2 * len(moved) > len(known.weights):
            self.prefix = prefixer({name: flow.inputs[at].aval.shape for at, name in known.weights.items()}, "")
            self._list_state(dict(known.weights), set(flow.outputs), is_updating=False)
            self._find_numbers()
            return "update"
        self.state = [Slot(at, self._names[at], kind, self.pairs.get(at)) for at, kind in self._kinds.items() if kind]
        self._list_data()
        computes = any(each.equation.primitive.name in ("dot_general", "conv_general_dilated") for each in flow.steps)
        has_layers = any(each.point.role == "tensor" for each in flow.sites)
        return "evaluation" if has_layers or (known.weights and computes) else "bystander"

    def _changes(self, place: int) -> bool:
        return self._flow.outputs[self.pairs[place]].source() is not self._flow.inputs[place]

    def _name_weights(self, prefixer: Prefixer, updated: set[int]) -> dict[int, str]:
        """Weights that are computed from the arguments, as from one flat vector, leave those their own names."""
        weights: dict[int, str] = {}
        readers = self._flow.first_readers()
        for each in self.passes:
            places = [node.source().place for node in each.weights.nodes]
            own = zip(places, each.weights.point.names, strict=True)
            names = [self._names[at] if at in self._kinds else weights.get(at, name) for at, name in own]  # type: ignore[arg-type]
            if not weights.keys() >= set(places):
                layers = (readers.get(node.source(), "") for node in each.weights.nodes)
                shapes = {name: node.aval.shape for name, node in zip(names, each.weights.nodes, strict=True)}
                hint = next(filter(None, layers), "").partition("/")[0]
                prefix = prefixer(
                    shapes, "" if any(name.startswith(hint) or f"/{hint}/" in name for name in names) else hint
                )
                if {prefix + name for name in names} & set(weights.values()):
                    prefix = (
                        free_name("model", lambda new: f"{new}/{names[0]}" in weights.values() or new == "model") + "/"
                    )
                names, self.prefix = [prefix + name for name in names], self.prefix if weights else prefix
            self.weight_names[each.weights.point] = tuple(names)
            weights |= {at: name for at, name in zip(places, names, strict=True) if at is not None}
            weights |= {at: self._names[at] for at in _places(each) & updated if at not in weights}
        return weights

    def _list_state(self, weights: dict[int, str], learnt: set[Node], is_updating: bool) -> None:
        flow, readers = self._flow, self._flow.first_readers()
        order = {node.place: number for number, node in enumerate(readers)}
        for place in sorted(weights, key=lambda each: order.get(each, _NEVER)):
            result = self.pairs.get(place)
            is_frozen = is_updating and self._is_masked(place, learnt)
            self.state.append(
                Slot(place, weights[place], "weight", result, readers.get(flow.inputs[place], ""), not is_frozen)
            )
        self.weights = list(self.state)
        frozen = {self._argument(each) for each in flow.inputs if _OF_A_LAYER.search(self._names[each.place])}
        frozen |= {self._argument(flow.inputs[place]) for place in (*weights, *self.pairs) if place not in self._kinds}
        for place, node in enumerate(flow.inputs):
            name, result = self._names[place], self.pairs.get(place)
            if place in weights or place not in self._has_names:
                continue
            if place in self._kinds:
                kind = self._kinds[place]
            elif result is not None and (flow.outputs[result] in learnt or _is_counter(node)):
                kind = "optimizer"
            elif result is not None or (self.passes and self._argument(node) in frozen):
                is_fixed = result is None or not self._changes(place)
                kind = "weight" if is_fixed and _OF_A_LAYER.search(name) else "buffer"
            else:
                continue
            if kind is None:
                self.generators[name] = place
            else:
                name = name if place in self._kinds else self.prefix + name
                self.state.append(Slot(place, name, kind, result, readers.get(node, "")))

    def _is_masked(self, place: int, learnt: set[Node]) -> bool:
        """Optax freezes a weight by adding zeros to it. One that the function does not return is frozen too."""
        return place not in self.pairs or self._flow.outputs[self.pairs[place]] not in learnt

    def _argument(self, node: Node) -> str:
        return self._names[node.place].partition("/")[0]

    def _list_data(self) -> None:
        """Where a library has named the arguments, one that is a model's input or its labels goes by that name."""
        sites = [each for each in self._flow.sites if each.point.info.name]
        leads_to = {
            each.nodes[0].source().place: each.point.info
            for each in sites[::-1]
            if each.point.info.kind in ("input", "labels")
        }
        taken = {each.point.info.name for each in sites} | {each.name for each in self.state}
        state = {each.place for each in self.state} | set(self._kinds)
        for place, name in self._names.items():
            if place is None or place in state or (place in self.pairs and self.passes) or not name:
                continue
            info = leads_to.get(place)
            if info and (place not in self._has_names or name == info.name) and info.name not in self.aliases:
                self.aliases.add(info.name)
                self.data.append(Slot(place, info.name, info.kind))
            else:
                kind: Kind = "labels" if _LABELS.search(name) else "input"
                self.data.append(Slot(place, f"argument/{name}" if name in taken else name, kind))

    def _find_numbers(self) -> None:
        flow = self._flow
        scalars = [each for each in (*self.state, *self.data) if not flow.inputs[each.place].aval.shape]
        counters = [each for each in scalars if _is_counter(flow.inputs[each.place]) and each.kind == "optimizer"]
        self.counter = next((each.name for each in counters if each.name.endswith("gradient_step")), "") or next(
            (each.name for each in counters if _COUNTER.search(each.name)), ""
        )
        rates = [each.place for each in scalars if _RATE.search(each.name)]
        self.rate = rates[-1] if rates else None
        scale = self.passes[0].scale() if self.passes else None
        if scale and scale.place is not None and "scale" in self._names[scale.place].rpartition("/")[2]:
            self.scale = scale.place
        periods = {each.nodes[0].source().place: each.point.period for each in flow.sites if each.point.period}
        periods |= {each.place: _NEVER for each in counters if each.name.endswith("mini_step")}  # Optax's MultiSteps.
        self.period = next(((self.pairs[at], count) for at, count in periods.items() if at in self.pairs), None)


def _places(each: Pass) -> set[int]:
    """Gives the arguments that the pass's weights are, or are computed from."""
    return {
        node.place for node in ancestors(each.weights.nodes) if node.place is not None and is_inexact(node.aval.dtype)
    }


def _is_bare(each: Pass) -> bool:
    """The gradient of one array, where others are the weights, is of the input: a saliency map or a derivative."""
    return len(each.weights.nodes) == 1


def _is_counter(node: Node) -> bool:
    return not (node.aval.shape or is_key(node.aval.dtype)) and node.aval.dtype.kind == "i"
