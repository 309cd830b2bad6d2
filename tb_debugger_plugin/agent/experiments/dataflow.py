"""The dataflow of a forward pass, and the parts that its tensors play: inputs, predictions, labels and statistics."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from ...tensors.dtypes import Array
from ..contract import ForwardPass, Op, Operand

# An op's layer, its name, and how many such came before it. That pairs the ops of two runs, even where an expert that
# gets no token makes one of them shorter.
Site: TypeAlias = tuple[str, str, int]

_SPREAD = re.compile("var|std|standardi[sz]e|batch_?norm", re.IGNORECASE)
PRODUCT = re.compile("mm|mul|dot|einsum|conv(?!ert)|dist", re.IGNORECASE)
_ROOT = re.compile("sqrt|^pow", re.IGNORECASE)
_EXTREME = re.compile("(?<!soft)(max|min)", re.IGNORECASE)


@dataclass(eq=False)
class Tensor:
    """A tensor of the pass, without its numbers."""

    shape: tuple[int, ...]
    dtype: str
    has_batch: bool  # The batch has gone into it.
    has_weight: bool
    maker: "Node | None" = None
    users: list["Node"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        """Its number of axes, without those of length 1."""
        return sum(size > 1 for size in self.shape)

    @property
    def is_data(self) -> bool:
        return self.has_batch and not self.has_weight

    @property
    def is_kernel(self) -> bool:
        return self.has_weight and not self.has_batch and self.rank > 1

    @property
    def is_learned(self) -> bool:
        return self.has_batch and self.has_weight


@dataclass(eq=False)
class Node:
    """An op of the pass."""

    site: Site
    order: int
    name: str
    layer: str
    in_model: bool
    reduces: tuple[int, ...]
    is_dropout: bool
    inputs: list[Tensor]
    outputs: list[Tensor] = field(default_factory=list)

    @cached_property
    def applies_weight(self) -> bool:
        """Whether a weight meets the batch here. One that only scales a loss does not count."""
        is_given = any(each.has_weight and not each.has_batch for each in self.inputs)
        return is_given and any(each.has_batch and each.size > 1 for each in self.inputs)


class Sites:
    """Gives each op of one run its site."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()

    def next(self, op: Op) -> Site:
        self.counts[op.layer, op.name] += 1
        return op.layer, op.name, self.counts[op.layer, op.name]


class Dataflow:
    """What one run has shown of a pass's structure. Making it runs the pass, and may raise `CannotRun`."""

    def __init__(self, forward: ForwardPass) -> None:
        self.nodes: dict[Site, Node] = {}
        self.sites = Sites()
        self._tensors: dict[Hashable, Tensor] = {}
        self.ends = [self._tensors[key] for key in forward.run_ops(self) if key in self._tensors]
        self.used = behind(self.ends)

    def before(self, op: Op) -> Mapping[int, Array]:
        return {}

    def after(self, op: Op, outputs: Sequence[Operand]) -> Mapping[int, Array]:
        known, site = self._tensors, self.sites.next(op)
        for key, value, source in op.inputs:
            if key not in known:
                known[key] = Tensor(value.shape, value.dtype, source == "batch", source == "weight")
        inputs = [known[each.key] for each in op.inputs]
        node = Node(site, len(self.nodes), op.name, op.layer, op.in_model, op.reduces, op.is_dropout, inputs)
        self.nodes[site] = node
        for each in inputs:
            each.users.append(node)
        has_batch, has_weight = any(each.has_batch for each in inputs), any(each.has_weight for each in inputs)
        for key, value, _ in outputs:
            known[key] = Tensor(value.shape, value.dtype, has_batch, has_weight, node)
            node.outputs.append(known[key])
        return {}

    @cached_property
    def _of_loss(self) -> list[Tensor]:
        """The tensors from the last use of a weight on."""
        return behind(self.ends, _is_past_weights)

    @cached_property
    def predictions(self) -> list[Tensor]:
        """What the loss is computed from: what the last weights give, and what leaves a model."""

        def is_prediction(tensor: Tensor) -> bool:
            assert tensor.maker
            leaves = tensor in self.ends or not all(each.in_model for each in tensor.users)
            return tensor.maker.applies_weight or (tensor.maker.in_model and leaves)

        found = [each for each in self._of_loss if each.is_learned and each.size > 1 and is_prediction(each)]
        # A softmax may be the first step of the loss. One over all pairs' similarities is square.
        scores = {each for each in found if each.rank == len(set(each.shape)) > 1}
        for node in makers(self._of_loss):
            if "softmax" in node.name.lower() and node.outputs and not scores.isdisjoint(node.inputs):
                scores.add(node.outputs[0])
        shapes = {each.shape for each in found}
        return [each for each in self._of_loss if each in found or (each in scores and each.shape in shapes)]

    def predictions_of(self, labels: Iterable[Tensor]) -> list[Tensor]:
        """Return those that the loss compares with these labels. Another head may have another task."""
        given = set(labels)
        for tensor in self.labels:
            given |= {tensor} if tensor.maker and not given.isdisjoint(tensor.maker.inputs) else set()
        met = [
            it for each in given for node in each.users for it in node.outputs if it.is_learned and it in self._of_loss
        ]
        return [each for each in behind(met, _is_past_weights) if each in self.predictions] or self.predictions

    @cached_property
    def labels(self) -> list[Tensor]:
        """The data that reaches the loss past every weight, in each form that it takes."""
        return [each for each in self._of_loss if each.is_data]

    @cached_property
    def of_models(self) -> list[Tensor]:
        return behind(self.predictions)

    @cached_property
    def idle_masks(self) -> list[Tensor]:
        """The masks that a model makes of its data, and then does not use."""
        made, used = (it for each in self.nodes.values() if each.in_model for it in each.outputs), set(self.used)
        return [each for each in made if each.is_data and each.dtype == "bool" and each not in used]

    @cached_property
    def entries(self) -> list[tuple[Node, Tensor]]:
        """Where data meets its first weight, as token ids do their embedding. Masks and labels branch off earlier.

        A layer may flatten its input first, so this goes back through ops that only hand it on.
        """
        found = []
        for node in makers(self.of_models):
            data = (each for each in node.inputs if each.is_data and each.size > 1 and each.dtype != "bool")
            for tensor in data if node.applies_weight else ():
                user = node
                while (maker := tensor.maker) and len(tensor.users) == 1:
                    given = [each for each in maker.inputs if each.has_batch or each.size > maker.outputs[0].size // 2]
                    if [each.size for each in given] != [tensor.size]:
                        break
                    user, tensor = maker, given[0]
                found.append((user, tensor))
        return found

    def over_rows(self, rows: int) -> list[Node]:
        """Return the models' reductions over the examples of the batch."""

        def is_over_rows(node: Node) -> bool:
            shape = node.inputs[0].shape
            axes = sorted((size != rows, axis) for axis, size in enumerate(shape) if size and not size % rows)
            return node.inputs[0].has_batch and bool(axes) and axes[0][1] in node.reduces

        return [each for each in makers(self.of_models) if each.reduces and is_over_rows(each)]

    def batch_statistics(self, rows: int) -> list[Tensor]:
        """Return those by which examples are meant to meet: a quantizer's range, and what a batch norm measures.

        A batch norm is any layer that takes a spread over the batch, so one that is written by hand counts too.
        """
        reductions = self.over_rows(rows)
        norms = {each.layer for each in reductions if _SPREAD.search(each.name) or _leads_to_root(each)}
        return [it for each in reductions if each.layer in norms or _EXTREME.search(each.name) for it in each.outputs]


def behind(tensors: Iterable[Tensor], goes_on: Callable[[Tensor], bool] = lambda _: True) -> list[Tensor]:
    """Return these and all that they were computed from, in order. The way ends at a tensor unless it `goes_on`."""
    found = dict.fromkeys(tensors)
    waiting = list(found)
    while waiting:
        if (tensor := waiting.pop()).maker and goes_on(tensor):
            new = dict.fromkeys(each for each in tensor.maker.inputs if each not in found)
            found |= new
            waiting += new
    return sorted(found, key=lambda each: each.maker.order if each.maker else -1)


def makers(tensors: Iterable[Tensor]) -> list[Node]:
    return list(dict.fromkeys(each.maker for each in tensors if each.maker))


def _is_past_weights(tensor: Tensor) -> bool:
    return not (tensor.maker and tensor.maker.applies_weight)


def _leads_to_root(node: Node, depth: int = 8) -> bool:
    """Return whether a square root is taken of its result, before that is spread over the batch again."""
    users = [it for each in node.outputs for it in each.users if it.outputs and it.outputs[0].size <= each.size]
    return any(_ROOT.search(each.name) or (depth and _leads_to_root(each, depth - 1)) for each in users)
