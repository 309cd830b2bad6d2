"""A checked call reduces its losses, gradients and new weights to a few numbers, which are read back together."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ....agent.contract import Update
from .. import private
from ..analysis.program import Program
from ..tracing.taps import Point
from ..values import sum_of_squares

_POLLED_SECONDS = 0.003
_LEADING = 4  # The loss, a NaN for bad new weights, the rate and the scale come ahead of each gradient's squares.


class Totals(NamedTuple):
    """These add up over the passes of a call."""

    loss: Any
    squares: dict[int, Any]  # The key is the place of a pass in the layout. There is a number for each gradient.

    def plus(self, program: Program, point: Point, values: Sequence[Any]) -> "Totals":
        if point.info.kind == "loss":
            return self.joined(Totals(_mean(values[0]), {}))
        if point.role != "gradients":
            return self
        place = [each.gradients.point for each in program.layout.passes].index(point)
        return self.joined(Totals(0.0, {place: _squares(values)}))

    def joined(self, other: "Totals") -> "Totals":
        both = {place: self.squares[place] + each for place, each in other.squares.items() if place in self.squares}
        return Totals(self.loss + other.loss, self.squares | other.squares | both)


NO_TOTALS = Totals(0.0, {})


@private.compiled
def _mean(loss: Any) -> Any:
    """Under `vmap` there is a loss for each example."""
    return jnp.real(loss).astype(jnp.float32).mean()


@private.compiled
def _squares(gradients: Sequence[Any]) -> Any:
    return jnp.stack(list(map(sum_of_squares, gradients)))


@private.compiled
def _gather(loss: Any, scalars: Any, weights: Any, rate: Any, scale: Any, squares: Sequence[Any]) -> Any:
    flaws = sum(jnp.where(jnp.isfinite(each).all(), 0.0, math.nan) for each in weights)
    leading = [jnp.asarray(each).astype(jnp.float32) for each in (loss + sum(map(_mean, scalars)), flaws, rate, scale)]
    return jnp.concatenate([jnp.stack(leading), *squares])


def gather(program: Program, totals: Totals, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
    books = program.books
    rate = math.nan if books.rate is None else arguments[books.rate]
    scale = 1.0 if books.scale is None else arguments[books.scale]
    weights = [outputs[each.result] for each in program.new_weights if each.result is not None]
    sizes = [len(each.gradients.nodes) for each in program.layout.passes]
    squares = [totals.squares.get(place, np.zeros(size, np.float32)) for place, size in enumerate(sizes)]
    return _gather(totals.loss, [outputs[each] for each in program.scalars], weights, rate, scale, squares)


def wait_for(numbers: Any, usual_seconds: float) -> float:
    """Gives how long it took. A short step is polled, since waking this thread again can take as long as the step."""
    started = time.perf_counter()
    deadline = started + (_POLLED_SECONDS if usual_seconds < _POLLED_SECONDS else 0)
    while not numbers.is_ready() and time.perf_counter() < deadline:
        pass
    numbers.block_until_ready()
    return time.perf_counter() - started


def read_numbers(program: Program, numbers: Any) -> Update:
    """Finite values can overflow a sum, so a bad one only calls for a look."""
    loss, weights, rate, scale, *each = np.asarray(numbers).tolist()
    squares, scale = sum(each), scale or 1.0
    return Update(
        is_finite=math.isfinite(loss + squares + weights),
        loss=loss / scale if program.passes else None,
        norm=math.sqrt(squares) / scale if program.passes and program.has_own_norm else None,
        learning_rate=None if math.isnan(rate) else rate,
    )


def gradient_norms(numbers: Any) -> list[float]:
    return [math.sqrt(each) for each in np.asarray(numbers).tolist()[_LEADING:]]
