"""A checked call reduces its losses, gradients and new weights to five numbers, which are read back together."""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ....agent.contract import Update
from ..analysis.program import Program
from ..tracing.taps import Point
from ..values import sum_of_squares

_POLLED_SECONDS = 0.003


class Totals(NamedTuple):
    """These add up over the passes of a call."""

    loss: Any = 0.0
    squares: Any = 0.0

    def plus(self, point: Point, values: Sequence[Any]) -> "Totals":
        if point.info.kind == "loss":
            return Totals(self.loss + _mean(values[0]), self.squares)
        return Totals(self.loss, self.squares + _squares(values)) if point.role == "gradients" else self


@jax.jit
def _mean(loss: Any) -> Any:
    """Under `vmap` there is a loss for each example."""
    return jnp.real(loss).astype(jnp.float32).mean()


@jax.jit
def _squares(gradients: Sequence[Any]) -> Any:
    return sum(map(sum_of_squares, gradients))


@jax.jit
def _gather(totals: Totals, scalars: Sequence[Any], weights: Sequence[Any], rate: Any, scale: Any) -> Any:
    sums = sum(jnp.real(each).astype(jnp.float32).sum() for each in weights)
    numbers = totals.loss + sum(map(_mean, scalars)), totals.squares, sums, rate, scale
    return jnp.stack([jnp.asarray(each).astype(jnp.float32) for each in numbers])


def gather(program: Program, totals: Totals, arguments: Sequence[Any], outputs: Sequence[Any]) -> Any:
    layout = program.layout
    rate = math.nan if layout.rate is None else arguments[layout.rate]
    scale = 1.0 if layout.scale is None else arguments[layout.scale]
    weights = [outputs[each.result] for each in program.new_weights if each.result is not None]
    return _gather(totals, [outputs[each] for each in program.scalars], weights, rate, scale)


def wait_for(numbers: Any, usual_seconds: float) -> float:
    """Gives how long it took. A short step is polled, since waking this thread again can take as long as the step."""
    started = time.perf_counter()
    while (
        usual_seconds < _POLLED_SECONDS and not numbers.is_ready() and time.perf_counter() - started < _POLLED_SECONDS
    ):
        pass
    numbers.block_until_ready()
    return time.perf_counter() - started


def read_numbers(program: Program, numbers: Any) -> Update:
    """Finite values can overflow a sum, so a bad one only calls for a look."""
    loss, squares, weights, rate, scale = np.asarray(numbers).tolist()
    scale = scale or 1.0
    return Update(
        is_finite=math.isfinite(loss + squares + weights),
        loss=loss / scale if program.passes or program.role == "evaluation" else None,
        norm=math.sqrt(squares) / scale if program.passes and program.has_own_norm else None,
        learning_rate=None if math.isnan(rate) else rate,
    )
