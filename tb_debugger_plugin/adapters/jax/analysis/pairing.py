"""Which result is the next value of which argument. That is all that makes an argument state in JAX."""

import heapq
import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from ..paths import Path, Signature
from .dataflow import CONVERSIONS, PRODUCTS, Dataflow, Node

_SELECTIONS = frozenset(["select_n", "join", "carry"])
_SUMS = frozenset(["add", "add_any", "sub", "scatter-add"])
_ELEMENTWISE = _SUMS | {"mul", "div", "neg", "max", "min", "clamp", "scatter", "dynamic_update_slice"}
_MOST_NODES = 200
_SMALLEST_SHARE = 0.5  # A weight that is multiplied by less than this is being decayed into a gradient or an average.
_SHRUNK = 100  # An argument that is shrunk on its way is more likely what the state takes in than the state itself.
_UNCHANGED = 1_000  # A result that is just the old weight comes last, since the function may return the new one too.


def pair(flow: Dataflow, signature: Signature, weights: Collection[int], gradients: Collection[Node]) -> dict[int, int]:
    """Return the place of the result for the place of each argument that has one.

    An update changes state element by element, so a result belongs to the nearest argument along such ops. A weight
    that has none may have been projected after its update. The rest, such as a random key, go by where their neighbours
    in the pytree have gone.
    """
    arguments, results = signature.arguments, signature.results
    learnt = flow.descendants(gradients)
    candidates = []
    for result, node in enumerate(flow.outputs):
        for place, distance in _lineage(node, weights, gradients).items():
            shared = _shared_ending(arguments[place], results[result])
            if place in weights:
                candidates.append((distance or _UNCHANGED, -shared, place, result))
            # A bare argument that is nothing to do with the update is data, as in `x + residual(x)`.
            elif (shared and arguments[place][1:]) or node in learnt or not node.aval.shape or not gradients:
                candidates.append((distance, -shared, place, result))
    pairs = _nearest_first(candidates)
    if left := set(weights) - pairs.keys():
        taken = set(pairs.values())
        pairs |= _nearest_first(
            (0, -_shared_ending(arguments[place], results[result]), place, result)
            for result, node in enumerate(flow.outputs)
            if node in learnt and result not in taken
            for place in left & _behind_projection(node, gradients, learnt)
        )
    return pairs | _by_neighbours(flow, arguments, results, pairs, weights)


def nearest_argument(result: Node) -> int | None:
    """Return the place of the argument that the result most likely is the next value of, going by the ops alone."""
    lineage = _lineage(result, (), ())
    return min(lineage, key=lineage.__getitem__, default=None)


def _nearest_first(candidates: Iterable[tuple[int, int, int, int]]) -> dict[int, int]:
    """Return the best pairs. A candidate is two numbers to rank it by, an argument's place and a result's."""
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for *_, place, result in sorted(candidates):
        if place not in pairs and result not in taken:
            pairs[place] = result
            taken.add(result)
    return pairs


def _shared_ending(one: Path, other: Path) -> int:
    return sum(1 for _ in itertools.takewhile(bool, map(str.__eq__, one[::-1], other[::-1])))


def _is_alike(one: Node, other: Node) -> bool:
    return bool(one.aval.shape == other.aval.shape and one.aval.dtype == other.aval.dtype)


def _lineage(result: Node, weights: Collection[int], gradients: Collection[Node]) -> dict[int, int]:
    """Return the arguments that lead to the result element by element, each with the number of ops on the way."""
    found: dict[int, int] = {}
    order = itertools.count()
    # Each entry also says whether a weight would still be mostly itself on this way, and whether a sum lies on it.
    queue = [(0, next(order), result, True, False)]
    seen: set[tuple[Node, bool]] = set()
    while queue and len(seen) < _MOST_NODES:
        distance, _, node, keeps_weight, has_sum = heapq.heappop(queue)
        if (node, keeps_weight) in seen or node in gradients:
            continue
        seen.add((node, keeps_weight))
        if node.place is not None and _is_alike(node, result) and (keeps_weight or node.place not in weights):
            found.setdefault(node.place, distance + (0 if keeps_weight else _SHRUNK))
        if node.op in CONVERSIONS or node.op in _SELECTIONS or node.op in _ELEMENTWISE:
            keeps_weight &= node.op != "neg" and (node.op != "mul" or _keeps_size(node, has_sum))
            # What is added to a whole gradient, as in `g + decay * w`, is a penalty on the weight and no step from it.
            has_sum |= node.op in _SUMS and not any(each in gradients for each in node.parents)
            for parent in node.parents:
                if parent.aval.shape == result.aval.shape:
                    step = distance + (node.op in _ELEMENTWISE)
                    heapq.heappush(queue, (step, next(order), parent, keeps_weight, has_sum))
    return found


def _behind_projection(result: Node, gradients: Collection[Node], learnt: Collection[Node]) -> set[int]:
    """Return the arguments that have a step added to them and then become the result, as in `tanh(w - rate * g)`.

    Any op may lie on the way, unless it leaves less than the whole weight, as a norm or a decay's factor does.
    """
    found: set[int] = set()
    queue = [(result, False)]  # Each entry also says whether the step is added between that node and the result.
    seen = set(queue)
    for node, has_step in queue:
        if has_step and node.place is not None and _is_alike(node, result):
            found.add(node.place)
        if node in gradients or node.op in (*PRODUCTS, "neg") or (node.op == "mul" and _may_shrink(node, learnt)):
            continue
        for parent in node.parents:
            entry = parent, has_step or (node.op in _SUMS and node in learnt)
            if getattr(parent.aval, "size", 0) >= result.aval.size and entry not in seen:
                seen.add(entry)
                queue.append(entry)
    return found


def _may_shrink(product: Node, learnt: Collection[Node]) -> bool:
    """Return whether a factor may be a rate. A max-norm's comes from the new weight, and a decay's is `1 - x`."""
    factors = [each.source() for each in product.parents]
    is_decay = any(each.op == "sub" and np.array_equal(each.parents[0].source().literal, 1) for each in factors)
    return not (_keeps_size(product, False) or is_decay or all(each in learnt for each in factors))


def _keeps_size(product: Node, is_in_sum: bool) -> bool:
    """Return whether a weight stays mostly itself. Optax's `updates` hold it too, for decay, but times the rate."""
    factors = [source.literal for each in product.parents if (source := each.source()).literal is not None]
    if factors:
        return bool(np.real(factors[0]) >= _SMALLEST_SHARE)
    return is_in_sum or all(each.aval.shape == product.aval.shape for each in product.parents)


def _by_neighbours(
    flow: Dataflow, arguments: Sequence[Path], results: Sequence[Path], pairs: dict[int, int], weights: Collection[int]
) -> dict[int, int]:
    moves: dict[Path, Path] = {}
    for place, result in pairs.items():
        one, other = arguments[place], results[result]
        while len(one) > 1 and one[-1:] == other[-1:]:
            one, other = one[:-1], other[:-1]
            moves.setdefault(one, other)
    taken = set(pairs.values())
    free = {path: result for result, path in enumerate(results) if result not in taken}
    found = {}
    for place, path in enumerate(arguments):
        starts = (path[:size] for size in range(len(path) - 1, 0, -1) if path[:size] in moves)
        if place in pairs or place in weights or (start := next(starts, None)) is None:
            continue
        match = free.get(moves[start] + path[len(start) :])
        if match is not None and _is_alike(flow.inputs[place], flow.outputs[match]):
            found[place] = free.pop(results[match])
    return found
