"""This finds the passes in a jaxpr: each gradient with its weights and its loss."""

from collections.abc import Sequence
from typing import NamedTuple

from ..tracing.taps import Point
from ..values import is_inexact
from .dataflow import LOOPS, Site, ancestors


class Pass(NamedTuple):
    """These are the three sites of one differentiation."""

    weights: Site
    loss: Site
    gradients: Site

    @property
    def is_a_step_in_a_loop(self) -> bool:
        """A loop that only adds gradients up reads the same weights at every turn."""
        leading = ancestors(self.weights.nodes, lambda node: node.op != "carry")
        return self.weights.inside(*LOOPS) and any(node.op == "carry" and node.aval.shape for node in leading)

    @property
    def is_for_the_host(self) -> bool:
        """Only Python can count the steps of such a loop or branch, and check each before the next."""
        return self.weights.inside("while", "cond") or self.is_a_step_in_a_loop

    def arguments(self) -> set[int]:
        """Gives the places of the arguments that its weights are, or are computed from."""
        leading = ancestors(self.weights.nodes)
        return {node.place for node in leading if node.place is not None and is_inexact(node.aval.dtype)}

    def last_factor(self) -> int | None:
        """Gives the place of the argument that the loss was multiplied by last of all, as it is by a loss scale."""
        product = self.loss.nodes[0].source()
        factors = [each.source().place for each in product.parents] if product.op == "mul" else []
        return next((each for each in factors if each is not None), None)


def passes_among(sites: Sequence[Site]) -> list[Pass]:
    """A gradient inside another's forward pass is no pass. Most often it has lost its other two sites by now."""
    begun: list[Site] = []
    losses: dict[Point | None, Site] = {}
    found: list[tuple[int, Pass]] = []
    for site in sites:
        if site.point.role == "weights":
            begun.append(site)
        elif site.point.role == "loss":
            losses[site.point.source] = site
        elif site.point.role == "gradients" and site.point.source in losses:
            places = [place for place, each in enumerate(begun) if each.point is site.point.source]
            if places:
                found = [each for each in found if each[0] < places[-1]]
                found.append((places[-1], Pass(begun[places[-1]], losses.pop(site.point.source), site)))
    return [each for _, each in found]
