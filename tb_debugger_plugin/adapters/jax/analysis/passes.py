"""The passes in a jaxpr: each gradient with its weights and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

from ..tracing.taps import TapSpec
from ..values import is_inexact
from .dataflow import Tap, ancestors


class Pass(NamedTuple):
    """The three taps of one differentiation."""

    weights: Tap
    loss: Tap
    gradients: Tap

    @property
    def needs_python_loop(self) -> bool:
        """Whether it is a step in a loop or a branch. Only Python can count those, and check each before the next.

        A `scan` that only adds gradients up is told apart by reading the same weights at every iteration.
        """
        leading = ancestors(self.weights.nodes, lambda node: node.op != "carry")
        is_carried = self.weights.inside("scan") and any(node.op == "carry" and node.aval.shape for node in leading)
        return is_carried or self.weights.inside("while", "cond")

    def arguments(self) -> set[int]:
        """Return the places of the arguments that its weights are, or are computed from."""
        leading = ancestors(self.weights.nodes)
        return {node.place for node in leading if node.place is not None and is_inexact(node.aval.dtype)}

    def last_factor(self) -> int | None:
        """Return the place of the argument that the loss was multiplied by last of all, as it is by a loss scale."""
        product = self.loss.nodes[0].source()
        factors = [each.source().place for each in product.parents] if product.op == "mul" else []
        return next((each for each in factors if each is not None), None)


def passes_among(taps: Sequence[Tap]) -> list[Pass]:
    """Return the passes. A gradient inside another's forward pass is none, and has mostly lost two taps by now."""
    begun: list[Tap] = []
    losses: dict[TapSpec | None, Tap] = {}
    found: list[tuple[int, Pass]] = []
    for tap in taps:
        if tap.spec.role == "weights":
            begun.append(tap)
        elif tap.spec.role == "loss":
            losses[tap.spec.source] = tap
        elif tap.spec.role == "gradients" and tap.spec.source in losses:
            places = [place for place, each in enumerate(begun) if each.spec is tap.spec.source]
            if places:
                found = [each for each in found if each[0] < places[-1]]
                found.append((places[-1], Pass(begun[places[-1]], losses.pop(tap.spec.source), tap)))
    return [each for _, each in found]
