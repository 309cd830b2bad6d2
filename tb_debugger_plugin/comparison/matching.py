"""The matching of the tensors of two runs: by name where that can be trusted, and else by value, order and shape."""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from .steps import is_weight
from .tensors import Tensor

# A function that gives what two tensors must share, or None for one not to be matched so. A's come with True.
_Key: TypeAlias = Callable[[Tensor, bool], Hashable | None]
Pairs: TypeAlias = list[tuple[Tensor, Tensor]]

_LAYER = re.compile(r"(.*?)((?:[@#]\d+)*)", re.DOTALL)
_CALL = re.compile(r"[@#]\d+")
_NUMBERED = re.compile(r"\d($|[./@#])")


class _Matching:
    """A matching of two lists in rounds, each of which takes only what the earlier ones have left."""

    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self._a, self._b = a, b
        self.places: dict[int, int] = {}  # From a place in A to one in B.

    @property
    def has_renames(self) -> bool:
        return any(self._a[one].name != self._b[other].name for one, other in self.places.items())

    def pairs(self) -> Pairs:
        return [(self._a[one], self._b[other]) for one, other in sorted(self.places.items())]

    def _keys(self, key: _Key) -> tuple[list[Hashable], list[Hashable]]:
        """Return both lists' keys. A matched pair has a key of its own, which keeps the rest in order around it."""
        back = {other: one for one, other in self.places.items()}
        return (
            [at if at in self.places else key(each, True) or object() for at, each in enumerate(self._a)],
            [back[at] if at in back else key(each, False) or object() for at, each in enumerate(self._b)],
        )

    def unique(self, key: _Key) -> None:
        """Match the tensors that are the only ones with their key on both sides, wherever they stand."""
        first, second = self._keys(key)
        counts, places = Counter([*first, *second]), {each: at for at, each in enumerate(second)}
        alone = {each for each, count in Counter(first).items() if count == 1 and counts[each] == 2}
        self.places |= {at: places[each] for at, each in enumerate(first) if each in alone}

    def in_order(self, key: _Key) -> None:
        if len(self.places) < min(len(self._a), len(self._b)):
            self.places |= longest_common_subsequence(*self._keys(key))


def longest_common_subsequence(a: Sequence[Hashable], b: Sequence[Hashable]) -> dict[int, int]:
    """Pair as many equal items as their order allows, by place. `difflib` takes long blocks first, and so finds fewer.

    This is Hunt and Szymanski's algorithm.
    """
    places: dict[Hashable, list[int]] = defaultdict(list)
    for other, item in enumerate(b):
        places[item].append(other)
    ends = [-1]  # For each length, this is the earliest place in `b` at which a subsequence ends.
    links: list[Any] = [None]  # These are those subsequences, as linked lists.
    for one, item in enumerate(a):
        for other in reversed(places[item]):
            if (length := bisect_left(ends, other)) == len(ends) or other < ends[length]:
                ends[length : length + 1] = [other]
                links[length : length + 1] = [(one, other, links[length - 1])]
    pairs, link = {}, links[-1]
    while link:
        one, other, link = link
        pairs[one] = other
    return pairs


class Matcher:
    """The matcher of two runs. It matches the weights once, and they then show which layers have been renamed."""

    def __init__(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> None:
        self._layers: dict[str, str] = {}  # From the name of a layer in A to its name in B.
        self._known: dict[Hashable, dict[int, int]] = {}
        self.state: Pairs = []
        for kind in (True, False):  # Buffers are often all zeros or all ones, so the weights go first.
            self.state += self._match_state(*([each for each in run if is_weight(each) == kind] for run in (a, b)))

    def _match_state(self, a: list[Tensor], b: list[Tensor]) -> Pairs:
        matching = _Matching(a, b)
        if {each.name for each in a} != {each.name for each in b}:
            matching.unique(lambda each, _: None if _is_numbered(each) else (each.name, each.shape))
            matching.unique(lambda each, _: (each.entry.fingerprint,) if _is_varied(each) else None)
            self._note_layers(matching)
            matching.unique(self._within_layer)
            if not (matching.has_renames or self._has_renames):
                matching.unique(lambda each, _: (each.name, each.shape))
            matching.in_order(lambda each, _: (_last_part(each.name), each.shape))
            matching.in_order(lambda each, _: (each.shape,))
        matching.unique(lambda each, _: (each.name,))
        self._note_layers(matching)
        return matching.pairs()

    def _note_layers(self, matching: _Matching) -> None:
        self._layers = {one.entry.layer: other.entry.layer for one, other in matching.pairs()} | self._layers

    @property
    def _has_renames(self) -> bool:
        return any(one != other for one, other in self._layers.items())

    def _layer_in_b(self, layer: str, is_of_a: bool) -> str | None:
        """Return a layer's name in B, or None if its weights have not been matched."""
        return self._layers.get(layer) if is_of_a else layer

    def _within_layer(self, tensor: Tensor, is_of_a: bool) -> Hashable | None:
        layer = self._layer_in_b(tensor.entry.layer, is_of_a)
        return (layer, _last_part(tensor.name), tensor.shape) if layer else None

    def _call_of_layer(self, tensor: Tensor, is_of_a: bool) -> Hashable | None:
        layer, call = split_call(tensor.name)
        return (known, call, tensor.entry.role) if (known := self._layer_in_b(layer, is_of_a)) else None

    def forward(self, a: Sequence[Tensor], b: Sequence[Tensor]) -> Pairs:
        """Match a forward pass. Values tell most before the runs have parted, so later passes follow the first."""
        a, b = _without_uneven_loops(a, b)
        names = tuple(tuple((each.entry.role, each.name, each.entry.op) for each in run) for run in (a, b))
        matching = _Matching(a, b)
        if names[0] == names[1]:
            return list(zip(a, b, strict=True))
        if names not in self._known:
            ops = {each.name: each.entry.op for each in a}
            self._match_forward(matching, any(ops.get(each.name, each.entry.op) != each.entry.op for each in b))
        matching.places = self._known.setdefault(names, matching.places)
        return matching.pairs()

    def _match_forward(self, matching: _Matching, has_other_types: bool) -> None:
        # `has_other_types` says that some name stands for layers of different types in the two runs.

        def is_trusted(tensor: Tensor) -> bool:
            # One more layer in a `Sequential` gives all later ones the names of their neighbours.
            return tensor.entry.role != "output" or not (_is_numbered(tensor) and has_renames)

        matching.unique(self._call_of_layer)
        matching.unique(lambda each, _: (each.entry.role, each.entry.op, each.entry.fingerprint))
        has_renames = has_other_types or self._has_renames or matching.has_renames
        matching.unique(lambda each, _: (*_kind_of(each), each.name, each.entry.op) if is_trusted(each) else None)
        matching.unique(lambda each, _: None if _is_numbered(each) else (each.entry.role, each.name))
        matching.in_order(lambda each, _: (*_kind_of(each), each.entry.op))
        matching.in_order(lambda each, _: (*_kind_of(each), each.entry.is_container))
        matching.in_order(lambda each, _: (each.entry.role, each.name, each.entry.op))


def _without_uneven_loops(a: Sequence[Tensor], b: Sequence[Tensor]) -> list[list[Tensor]]:
    """Leave out each layer whose loop has more turns in one run, since nothing says which belong together.

    Keras on TensorFlow, for one, calls an RNN's cell once more than on other backends, to learn its output's shape.
    """
    first, second = (Counter(without_call(each.name) for each in run) for run in (a, b))
    uneven = {name for name, count in first.items() if count != second[name] and min(count, second[name]) > 1}
    return [[each for each in run if without_call(each.name) not in uneven] for run in (a, b)]


def without_call(name: str) -> str:
    return _CALL.sub("", name)


def split_call(name: str) -> tuple[str, str]:
    """Return `fc` and `@2` for the second call of `fc`."""
    found = _LAYER.fullmatch(name)
    return (found[1], found[2]) if found else (name, "")


def _kind_of(tensor: Tensor) -> tuple[Hashable, ...]:
    return tensor.entry.role, tensor.shape, tensor.is_float


def _last_part(name: str) -> str:
    return re.split("[./]", name)[-1]


def _is_numbered(tensor: Tensor) -> bool:
    return bool(_NUMBERED.search(tensor.name))


def _is_varied(tensor: Tensor) -> bool:
    return tensor.root_mean_square < 0.999 * tensor.digest.largest
