"""The summary of a checked call: its loss, gradients and new weights as one short vector, which is read back once."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ....agent.contract import Rollback, Update
from .. import private
from ..analysis.function import TracedFunction
from ..tracing.taps import TapSpec
from ..values import sum_of_squares
from .interpreter import Values

_LEADING = 4  # The loss, a NaN for bad new weights, the rate and the scale come ahead of each gradient's squares.


def term_of(spec: TapSpec, values: Sequence[Any]) -> Any:
    """Return what a checked tap adds to its total: the loss, or a number for each gradient."""
    return _squares(values) if spec.role == "gradients" else _mean(values[0])


@private.compiled
def _mean(loss: Any) -> Any:
    """Return the loss as a float32. Under `vmap` there is one for each example."""
    return jnp.real(loss).astype(jnp.float32).mean()


@private.compiled
def _squares(gradients: Sequence[Any]) -> Any:
    return jnp.stack(list(map(sum_of_squares, gradients)))


@private.compiled
def _vector(losses: Any, weights: Any, rate: Any, scale: Any, squares: Sequence[Any]) -> Any:
    flaws = sum(jnp.where(jnp.isfinite(each).all(), 0.0, math.nan) for each in weights)
    leading = [jnp.asarray(each).astype(jnp.float32) for each in (sum(map(_mean, losses)), flaws, rate, scale)]
    return jnp.concatenate([jnp.stack(leading), *squares])


def summarize(function: TracedFunction, totals: Mapping[TapSpec, Any], arguments: Values, outputs: Values) -> Any:
    rate = math.nan if function.optimizer.rate is None else arguments[function.optimizer.rate]
    scale = 1.0 if function.optimizer.scale is None else arguments[function.optimizer.scale]
    weights = [outputs[result] for result in function.new_weights]
    losses = [total for spec, total in totals.items() if spec.role != "gradients"]
    left = dict(totals)  # Passes that call the same jitted function share a spec, whose total is taken once.
    taps = (each.gradients for each in function.roles.passes)
    squares = [left.pop(each.spec, np.zeros(len(each.nodes), np.float32)) for each in taps]
    return _vector([*losses, *(outputs[each] for each in function.metrics)], weights, rate, scale, squares)


def read_summary(function: TracedFunction, summary: Any, rollback: Rollback | None = None) -> Update:
    """Return the update's numbers. Finite values can overflow a sum, so a bad one only calls for a look."""
    loss, weights, rate, scale, *each = np.asarray(summary).tolist()
    squares = sum(each)
    scale = scale or 1.0
    return Update(
        rollback=rollback,
        why_no_skip=function.model.why_no_skip if function.role in ("gradient", "update") else None,
        is_finite=math.isfinite(loss + squares + weights),
        loss=loss / scale if function.passes else None,
        norm=math.sqrt(squares) / scale if function.passes and function.has_own_norm else None,
        learning_rate=None if math.isnan(rate) else rate,
    )


def gradient_norms(summary: Any) -> list[float]:
    return [math.sqrt(each) for each in np.asarray(summary).tolist()[_LEADING:]]
