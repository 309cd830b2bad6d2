"""The names of a jaxpr's arguments, and of the weights among them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from ....schema.catalog import Kind
from ..paths import Path, named
from .dataflow import Dataflow
from .passes import Pass

# It is given a model's weights with their shapes, the names that are out of the question, and the word that its layers'
# names begin with. It gives what is to stand ahead of their names.
Prefixer = Callable[[Mapping[str, tuple[int, ...]], Collection[str], str], str]


class Signature(NamedTuple):
    """The paths of a function's flattened arguments and results."""

    arguments: Sequence[Path]
    results: Sequence[Path]
    is_users: bool = False  # The user named the arguments, and not a library's wrapper.


class ArgumentNames:
    """The best name for each argument: a framework's for its own variable, or else the user's outermost one."""

    def __init__(self, flow: Dataflow, signature: Signature) -> None:
        self._flow = flow
        self.names = list(map(named, signature.arguments))
        self.kinds: dict[int, Kind | None] = {}  # A framework has given these. None is a random generator's.
        self.meaningful = set(range(len(self.names)) if signature.is_users else ())  # These are worth showing.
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
