"""Finding the replayed twins of the tensors that a hook or an attribute took out of a real call."""

import gc
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ....agent.faults.nonfinite.replays import TOLERANCE
from .. import private, reductions
from ..origins.tracer import Tracer
from ..recording.calls import Call, HeldTensor
from ..values import TorchValue, flaws_of, is_readable

_MOST_SOUGHT = 16  # Of the tensors that any call may have made, a call is searched for the next so many to be used.


class Escaped:
    """The search for those twins. Only its values identify one, among the tensors that the call has left alive."""

    def __init__(self, calls: Sequence[Call], tracer: Tracer) -> None:
        self._tracer = tracer
        self._by_maker: dict[Call, list[HeldTensor]] = defaultdict(list)
        self._without_graph: dict[HeldTensor, None] = {}  # These are not finite, and may as well be the batch.
        for held in dict.fromkeys(each for call in calls for each in call.inputs if isinstance(each, HeldTensor)):
            if held.maker:
                self._by_maker[held.maker].append(held)
            elif not held.requires_grad and flaws_of(held.real()):
                self._without_graph[held] = None

    def call_begins(self, call: Call) -> None:
        for each in call.inputs:
            if isinstance(each, HeldTensor):
                self._without_graph.pop(each, None)
        if self._is_searched(call):
            gc.collect(0)  # No collection runs in a replay, so the youngest objects will be this call's alone.

    def _is_searched(self, call: Call) -> bool:
        return call.role == "python" and bool(self._without_graph or call in self._by_maker)

    def claim(self, call: Call) -> Iterator[tuple[HeldTensor, Any]]:
        """Yield each tensor that the call has just made again, with its twin. None says that one is missing."""
        if not self._is_searched(call):
            return
        first, by_node, flawed = self._tracer.first_node, defaultdict(list), []
        for tensor in (each for each in gc.get_objects(0) if issubclass(type(each), torch.Tensor)):
            if tensor.grad_fn is not None:
                by_node[private.sequence_number(tensor.grad_fn)].append(tensor)
            elif is_readable(tensor) and self._tracer.provenance.source_of(tensor):
                flawed.append(tensor)
        with_graph = [each for node, tensors in by_node.items() if node >= first for each in tensors]
        for held in self._by_maker.get(call, ()):
            expected = by_node.get((held.node or 0) - call.first_node + first, ())
            yield held, _nearest(held.real(), itertools.chain(expected, with_graph))
        for held in list(itertools.islice(self._without_graph, _MOST_SOUGHT if flawed else 0)):
            if (twin := _nearest(held.real(), flawed)) is not None:
                del self._without_graph[held]
                yield held, twin


def _nearest(real: Any, candidates: Iterable[Any]) -> Any:
    """Return the first of those that are most like it, or None if none is near enough."""
    best, least = None, math.inf
    for each in candidates:
        if each is not real and (apart := distance(real, each)) < least:
            best, least = each, apart
            if not least:
                break
    return best if least <= TOLERANCE else None


def distance(real: Any, replayed: Any) -> float:
    if not (is_readable(real) and is_readable(replayed) and private.is_dense(real) and private.is_dense(replayed)):
        return 0.0 if type(real) is type(replayed) and real.layout == replayed.layout else math.inf
    one, other = TorchValue(real).raw, TorchValue(replayed).raw
    if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
        return math.inf
    if not (one.is_floating_point() and one.numel()):
        return 0.0
    with private.unobserved():
        return reductions.distance(one, other)
