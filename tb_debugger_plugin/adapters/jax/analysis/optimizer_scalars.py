"""An optimizer's loss scale, learning rate and counters, found by the names that the libraries give them."""

import re
import sys
from typing import NamedTuple

from .dataflow import Dataflow
from .roles import ArgumentRoles, is_counter

_RATE = re.compile(r"(^|/)(learning_rate|lr)$")
_COUNTER = re.compile(r"(^|/)(iterations?|step|count)$")


class OptimizerScalars(NamedTuple):
    """Where a function has those scalars. Each is None or empty if it has no such thing."""

    scale: int | None = None  # This argument is a loss scale.
    rate: int | None = None  # This argument is the learning rate.
    counter: str = ""  # This state counts the updates, in units of `calls_per_update`.
    calls_per_update: int = 1
    period: tuple[int, int] | None = None  # An update has been applied when this result is a multiple of this.


def optimizer_scalars(flow: Dataflow, roles: ArgumentRoles) -> OptimizerScalars:
    scalars = [each for each in (*roles.state, *roles.data) if not flow.inputs[each.place].aval.shape]
    counters = [each for each in scalars if each.kind == "optimizer" and is_counter(flow.inputs[each.place])]
    factor = roles.passes[0].last_factor() if roles.passes else None
    optimizer = OptimizerScalars(
        scale=factor if factor is not None and "scale" in roles.arguments.names[factor].rpartition("/")[2] else None,
        rate=next((each.place for each in scalars[::-1] if _RATE.search(each.name)), None),
        counter=next((each.name for each in counters if _COUNTER.search(each.name)), ""),
    )
    for each in counters:
        if each.name.endswith("mini_step") and each.result is not None:  # This is Optax's `MultiSteps`.
            counter = each.name.removesuffix("mini_step") + "gradient_step"
            return optimizer._replace(counter=counter, period=(each.result, sys.maxsize))
    for tap in (each for each in flow.taps if each.spec.period):
        if (place := tap.nodes[0].source().place) is not None and place in roles.pairs:
            period = roles.pairs[place], tap.spec.period
            return optimizer._replace(counter=tap.spec.names[0], calls_per_update=period[1], period=period)
    return optimizer
