"""This reads off the autograd graph which named tensors another was computed from."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..identity import IdentityMap
from . import private
from .origins.provenance import flattened

_MOST_NODES = 5_000
_NODES_BEHIND_LOSS = 32


class Dataflow:
    """It gives the Graph view its edges, while tensors are being listed."""

    def __init__(self, weight_names: IdentityMap[str]) -> None:
        self._weight_names = weight_names
        self._by_tensor: IdentityMap[str] = IdentityMap()
        self._by_node: dict[tuple[Any, int], str] = {}
        self._named: set[str] = set()

    def add(self, name: str, tensor: Any, arguments: Sequence[Any]) -> tuple[str, ...]:
        """Names the tensor, and gives its inputs."""
        inputs = self._walk_back(tensor)
        same = self._by_tensor.get(tensor)
        if not tensor.grad_fn and same:
            inputs = [same]
        elif self._named.isdisjoint(inputs):  # Autograd does not record data.
            given = (each for each in flattened(arguments) if private.is_tensor(each))
            inputs += filter(
                None, (self._by_tensor.get(each) or self._by_tensor.get(private.viewed(each)) for each in given)
            )
        self._by_tensor[tensor] = name
        self._named.add(name)
        if tensor.grad_fn:
            self._by_node[tensor.grad_fn, tensor.output_nr] = name
        return tuple(dict.fromkeys(each for each in inputs if each != name))

    def _walk_back(self, tensor: Any) -> list[str]:
        names: list[str] = []
        pending = [(tensor.grad_fn, tensor.output_nr)]
        seen: set[tuple[Any, int]] = set()
        while pending and len(seen) < _MOST_NODES:
            edge = pending.pop()
            node = edge[0]
            if node is None or edge in seen:
                continue
            seen.add(edge)
            if name := self._by_node.get(edge) or self._weight_names.get(getattr(node, "variable", None)):
                names.append(name)
            else:
                pending += reversed(node.next_functions)
        return names

    def clear(self) -> None:
        """Lets go of the autograd graph."""
        self._by_node.clear()


def target_of(loss: Any) -> Any:
    """Gives the target of the nearest built-in loss, such as `F.cross_entropy`, that this one is computed from."""
    nodes = [loss.grad_fn] if loss.grad_fn else []
    for node in itertools.islice(nodes, _NODES_BEHIND_LOSS):
        if (target := private.saved_target(node)) is not None and not target.requires_grad:
            return target
        nodes += [each for each, _ in node.next_functions if each is not None]
    return None


def leaves_of(loss: Any) -> list[Any]:
    """The tensors that a backward pass from `loss` gives gradients to."""
    return [node.variable for node in accumulators_of(loss)]


def accumulators_of(loss: Any) -> list[Any]:
    """Gives the autograd nodes that write to a `.grad`."""
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return [node for node in seen if hasattr(node, "variable")]
