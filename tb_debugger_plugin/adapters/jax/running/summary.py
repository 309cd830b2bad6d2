"""The summary of a checked call: its loss, gradients and new weights as one short vector, which is read back once."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ....agent.contract import Rollback, Update
from .. import private
from ..analysis.function import TracedFunction
from ..tracing.taps import TapSpec
from ..values import sum_of_squares

_LEADING = 4  # The loss, a NaN for bad new weights, the rate and the scale come ahead of each gradient's squares.


class Totals(NamedTuple):
    """What adds up over the passes of a call."""

    loss: Any
    squares: dict[int, Any]  # By the place of a pass in its function. There is a number for each gradient.

    def plus(self, function: TracedFunction, spec: TapSpec, values: Sequence[Any]) -> "Totals":
        if spec.info.kind == "loss":
            return self.joined(Totals(_mean(values[0]), {}))
        if spec.role != "gradients":
            return self
        place = [each.gradients.spec for each in function.roles.passes].index(spec)
        return self.joined(Totals(0.0, {place: _squares(values)}))

    def joined(self, other: "Totals") -> "Totals":
        both = {place: self.squares[place] + each for place, each in other.squares.items() if place in self.squares}
        return Totals(self.loss + other.loss, self.squares | other.squares | both)


NO_TOTALS = Totals(0.0, {})


@private.compiled
def _mean(loss: Any) -> Any:
    """Return the loss as a float32. Under `vmap` there is one for each example."""
    return jnp.real(loss).astype(jnp.float32).mean()


@private.compiled
def _squares(gradients: Sequence[Any]) -> Any:
    return jnp.stack(list(map(sum_of_squares, gradients)))


@private.compiled
def _vector(loss: Any, metrics: Any, weights: Any, rate: Any, scale: Any, squares: Sequence[Any]) -> Any:
    flaws = sum(jnp.where(jnp.isfinite(each).all(), 0.0, math.nan) for each in weights)
    leading = [jnp.asarray(each).astype(jnp.float32) for each in (loss + sum(map(_mean, metrics)), flaws, rate, scale)]
    return jnp.concatenate([jnp.stack(leading), *squares])


def summarize(function: TracedFunction, totals: Totals, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
    rate = math.nan if function.optimizer.rate is None else arguments[function.optimizer.rate]
    scale = 1.0 if function.optimizer.scale is None else arguments[function.optimizer.scale]
    weights = [outputs[result] for result in function.new_weights]
    sizes = [len(each.gradients.nodes) for each in function.roles.passes]
    squares = [totals.squares.get(place, np.zeros(size, np.float32)) for place, size in enumerate(sizes)]
    return _vector(totals.loss, [outputs[each] for each in function.metrics], weights, rate, scale, squares)


def read_summary(function: TracedFunction, summary: Any, rollback: Rollback | None = None) -> Update:
    """Return the update's numbers. Finite values can overflow a sum, so a bad one only calls for a look."""
    loss, weights, rate, scale, *each = np.asarray(summary).tolist()
    squares = sum(each)
    scale = scale or 1.0
    return Update(
        rollback=rollback,
        is_finite=math.isfinite(loss + squares + weights),
        loss=loss / scale if function.passes else None,
        norm=math.sqrt(squares) / scale if function.passes and function.has_own_norm else None,
        learning_rate=None if math.isnan(rate) else rate,
    )


def gradient_norms(summary: Any) -> list[float]:
    return [math.sqrt(each) for each in np.asarray(summary).tolist()[_LEADING:]]
