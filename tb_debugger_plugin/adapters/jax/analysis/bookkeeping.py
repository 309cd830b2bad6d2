"""This finds the scalars that an optimizer keeps its books in. They go by the names that the libraries give them."""

import re
import sys
from typing import NamedTuple

from .dataflow import Dataflow
from .layout import Layout, is_counter

_RATE = re.compile(r"(^|/)(learning_rate|lr)$")
_COUNTER = re.compile(r"(^|/)(iterations?|step|count)$")


class Books(NamedTuple):
    """Each is None or empty where the function has no such thing."""

    scale: int | None = None  # This argument is a loss scale.
    rate: int | None = None  # This argument is the learning rate.
    counter: str = ""  # This state counts the updates, in units of `calls_per_update`.
    calls_per_update: int = 1
    period: tuple[int, int] | None = None  # An update has been applied when this result is a multiple of this.


def books_of(flow: Dataflow, layout: Layout) -> Books:
    scalars = [each for each in (*layout.state, *layout.data) if not flow.inputs[each.place].aval.shape]
    counters = [each for each in scalars if each.kind == "optimizer" and is_counter(flow.inputs[each.place])]
    factor = layout.passes[0].last_factor() if layout.passes else None
    books = Books(
        scale=factor if factor is not None and "scale" in layout.arguments.names[factor].rpartition("/")[2] else None,
        rate=next((each.place for each in scalars[::-1] if _RATE.search(each.name)), None),
        counter=next((each.name for each in counters if _COUNTER.search(each.name)), ""),
    )
    for each in counters:
        if each.name.endswith("mini_step") and each.result is not None:  # This is Optax's `MultiSteps`.
            counter = each.name.removesuffix("mini_step") + "gradient_step"
            return books._replace(counter=counter, period=(each.result, sys.maxsize))
    for site in (each for each in flow.sites if each.point.period):
        if (place := site.nodes[0].source().place) is not None and place in layout.pairs:
            period = layout.pairs[place], site.point.period
            return books._replace(counter=site.point.names[0], calls_per_update=period[1], period=period)
    return books
