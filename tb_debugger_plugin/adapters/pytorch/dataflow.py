"""Reading off the autograd graph which tensors another was computed from."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

from torch.multiprocessing.reductions import StorageWeakRef

from ..common.identity import IdentityMap
from . import private
from .values import tensors_in

_MOST_NODES = 5_000
_MOST_SHARED = 64
_NODES_BEHIND_LOSS = 32
_TRANSPOSING = ("TransposeBackward", "PermuteBackward", "TBackward")

_Edge: TypeAlias = tuple[Any, int]  # An autograd node, and the number of one of its outputs.
_Path: TypeAlias = tuple[str, bool]  # A named tensor, and whether the way to it leads through a transposition.


class Dataflow:
    """The Graph view's edges, and Live's evidence on axes. They are gathered while tensors are being listed."""

    def __init__(self, weight_names: IdentityMap[str]) -> None:
        self._weight_names = weight_names
        self._by_tensor: IdentityMap[str] = IdentityMap()
        self._by_node: dict[_Edge, str] = {}
        self._by_numbers: dict[Hashable, str] = {}
        self._named: dict[str, int] = {}  # A later one has a higher number.
        self._numbers = itertools.count()
        self._walked: set[Any] = set()
        self._summaries: dict[Any, list[_Path]] = {}

    def add(self, name: str, tensor: Any, arguments: Sequence[Any]) -> tuple[tuple[str, ...], tuple[str, ...], str]:
        """Name the tensor, and return the `inputs`, `transposed` and `same_as` of its `TensorInfo`."""
        paths = self._walk_back(tensor)
        same = self._by_tensor.get(tensor)
        if not tensor.grad_fn and same:
            paths = [(same, False)]
        elif self._named.keys().isdisjoint(source for source, _ in paths):  # Autograd does not record data.
            paths += filter(None, map(self._path_of, tensors_in(arguments)))
        self._by_tensor[tensor] = name
        self._named[name] = next(self._numbers)
        if tensor.grad_fn:
            self._by_node[tensor.grad_fn, tensor.output_nr] = name
        same_as = ""
        if numbers := _numbers_of(tensor):
            same_as, self._by_numbers[numbers] = self._by_numbers.get(numbers, ""), name
        inputs = tuple(dict.fromkeys(source for source, _ in paths if source != name))
        straight = {source for source, is_transposed in paths if not is_transposed}
        return inputs, tuple(each for each in inputs if each not in straight), same_as

    def _path_of(self, argument: Any) -> _Path | None:
        if name := self._by_tensor.get(argument):
            return name, False
        if name := self._by_tensor.get(base := private.viewed(argument)):
            with private.unobserved():
                return name, _order_of_axes(argument) != _order_of_axes(base)
        return None

    def _walk_back(self, tensor: Any) -> list[_Path]:
        """Return the nearest named tensors. Each node is walked through once, and later walks take its summary."""
        paths: list[_Path] = []
        pending = [((tensor.grad_fn, tensor.output_nr), False)]
        seen: set[tuple[_Edge, bool]] = set()
        walked = set()
        while pending and len(seen) < _MOST_NODES:
            edge, is_transposed = way = pending.pop()
            node = edge[0]
            if node is None or way in seen:
                continue
            seen.add(way)
            if name := self._name_at(edge):
                paths.append((name, is_transposed))
            elif node in self._walked:
                paths += [(name, True) for name, _ in self._summary(node)] if is_transposed else self._summary(node)
            else:
                walked.add(node)
                is_transposed |= _transposes(node)
                pending += [(each, is_transposed) for each in reversed(node.next_functions)]
        self._walked |= walked
        return paths

    def _name_at(self, edge: _Edge) -> str | None:
        return self._by_node.get(edge) or self._weight_names.get(getattr(edge[0], "variable", None))

    def _summary(self, root: Any) -> list[_Path]:
        """Return the named tensors behind a node. A residual stream has all earlier layers, so only the latest stay."""
        summaries, pending = self._summaries, [root]
        while pending:
            if (node := pending.pop()) in summaries:
                continue
            edges = [(each[0], self._name_at(each)) for each in node.next_functions if each[0] is not None]
            if missing := [each for each, name in edges if not name and each not in summaries]:
                pending += [node, *missing]
                continue
            paths = [path for each, name in edges for path in ([(name, False)] if name else summaries[each])]
            paths = list(dict.fromkeys([(name, True) for name, _ in paths] if _transposes(node) else paths))
            if len(paths) > _MOST_SHARED:
                latest = set(sorted(paths, key=lambda path: self._named.get(path[0], -1))[-_MOST_SHARED:])
                paths = [each for each in paths if each in latest]
            summaries[node] = paths
        return summaries[root]

    def clear(self) -> None:
        """Let go of the autograd graph."""
        self._by_node.clear()
        self._by_numbers.clear()
        self._walked.clear()
        self._summaries.clear()


def _transposes(node: Any) -> bool:
    return type(node).__name__.startswith(_TRANSPOSING)


def _order_of_axes(tensor: Any) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True) if private.is_dense(tensor) else []


def _numbers_of(tensor: Any) -> Hashable:
    """Return a key that two tensors share only if they hold the very same numbers, unchanged by any in-place op."""
    with private.unobserved():
        if not private.is_dense(shard := private.local_shard(tensor)) or shard.is_inference():
            return None
        # The weak reference lets the memory be freed, but keeps its address from being reused.
        place = shard.storage_offset(), tuple(shard.shape), shard.stride()
        return StorageWeakRef(shard.untyped_storage()), place, shard.dtype, private.version(shard)


def target_of(loss: Any) -> Any:
    """Return the target of the nearest built-in loss, such as `F.cross_entropy`, that this one is computed from."""
    nodes = itertools.islice(nodes_behind(loss.grad_fn), _NODES_BEHIND_LOSS)
    targets = (private.saved_tensor(node, "target") for node in nodes)
    return next((each for each in targets if each is not None and not each.requires_grad), None)


def accumulators_of(loss: Any) -> list[Any]:
    """Return the autograd nodes that write to a `.grad`."""
    return [node for node in nodes_behind(loss.grad_fn) if hasattr(node, "variable")]


def nodes_behind(*roots: Any, is_followed: Callable[[Any], object] = lambda node: True) -> Iterator[Any]:
    """Yield these autograd nodes, unless they are None, and those behind them, the nearest first."""
    nodes, seen = [each for each in dict.fromkeys(roots) if each is not None], {*roots, None}
    for node in nodes:
        yield node
        for each, _ in node.next_functions:
            if each not in seen and is_followed(each):
                seen.add(each)
                nodes.append(each)
