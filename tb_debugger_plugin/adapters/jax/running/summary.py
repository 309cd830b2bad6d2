"""The summary of a checked call: its loss, gradients and new weights as one short vector, which is read back once."""

import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ....agent.contract import Rollback, Update
from .. import private
from ..analysis.function import TracedFunction
from ..analysis.outputs import CHOICE
from ..tracing.taps import TapSpec
from ..values import sum_of_squares
from .interpreter import Values

# The loss, a NaN for bad new weights, the rate, the scale and the verdict come ahead of each gradient's squares.
_LEADING = 5
# Under this key the totals count the bad outputs, the bad tensors that follow from them, and the choices among NaNs.
FLAGS = TapSpec("output")
NO_FLAGS = np.zeros(3, np.float32)


class Verdict(enum.IntEnum):
    """What a call's model outputs held, or what its passes did to the buffers."""

    SPOILED_BUFFER = -1
    FINE = 0
    CLEANED = 1  # A NaN or +Inf, of which nothing is left in what the call decides or returns.
    BAD = 2
    USED = 3


def is_bad(arrays: Sequence[Any]) -> Any:
    """Return whether any has a NaN or +Inf."""
    reals = (jnp.abs(each) if jnp.iscomplexobj(each) else each for each in arrays)
    return jnp.array([~jnp.all(each < jnp.inf) for each in reals], bool).any()


def flags_of(spec: TapSpec, values: Sequence[Any]) -> Any:
    """Return what a probe of the outputs adds to the flags."""
    if spec.role == "output":
        return is_bad(values) * np.array([1, 0, 0], np.float32)
    has_nan = jnp.array([jnp.isnan(each).any() for each in values]).any()
    return jnp.array([False, is_bad(values) if spec is CHOICE else has_nan, has_nan & (spec is CHOICE)], np.float32)


@private.compiled
def _spoils(old: Values, new: Values) -> Any:
    is_spoiled = [(jnp.isfinite(before) & ~jnp.isfinite(after)).any() for before, after in zip(old, new, strict=True)]
    return jnp.where(jnp.stack(is_spoiled).any(), Verdict.SPOILED_BUFFER, Verdict.FINE)


@private.compiled
def _verdict(flags: Any, results: Values, ends: Values) -> Any:
    has_bad_output, has_bad_end, has_chosen = flags > 0
    is_left = is_bad(results) | (has_bad_output & (has_bad_end | is_bad(ends)))
    return jnp.select([has_chosen, is_left, has_bad_output], [Verdict.USED, Verdict.BAD, Verdict.CLEANED])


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
def _vector(losses: Any, weights: Any, rate: Any, scale: Any, verdict: Any, squares: Sequence[Any]) -> Any:
    flaws = sum(jnp.where(jnp.isfinite(each).all(), 0.0, math.nan) for each in weights)
    numbers = sum(map(_mean, losses)), flaws, rate, scale, verdict
    leading = [jnp.asarray(each).astype(jnp.float32) for each in numbers]
    return jnp.concatenate([jnp.stack(leading), *squares])


def summarize(function: TracedFunction, totals: Mapping[TapSpec, Any], arguments: Values, outputs: Values) -> Any:
    rate = math.nan if function.optimizer.rate is None else arguments[function.optimizer.rate]
    scale = 1.0 if function.optimizer.scale is None else arguments[function.optimizer.scale]
    weights = [outputs[result] for result in function.new_weights]
    losses = [total for spec, total in totals.items() if spec.role not in ("gradients", "output")]
    left = dict(totals)  # Passes that call the same jitted function share a spec, whose total is taken once.
    taps = (each.gradients for each in function.roles.passes)
    squares = [left.pop(each.spec, np.zeros(len(each.nodes), np.float32)) for each in taps]
    verdict = 0.0
    if own := function.outputs:
        results, ends = ([outputs[at] for at in places] for places in (own.results, own.ends))
        verdict = _verdict(totals.get(FLAGS, NO_FLAGS), results, ends)
    elif running := function.running_buffers:
        verdict = _spoils([arguments[slot.place] for slot, _ in running], [outputs[at] for _, at in running])
    return _vector([*losses, *(outputs[each] for each in function.metrics)], weights, rate, scale, verdict, squares)


def read_verdict(summary: Any) -> Verdict:
    return Verdict(int(np.asarray(summary)[_LEADING - 1]))


def read_summary(function: TracedFunction, summary: Any, rollback: Rollback | None = None) -> Update:
    """Return the update's numbers. Finite values can overflow a sum, so a bad one only calls for a look."""
    loss, weights, rate, scale, verdict, *each = np.asarray(summary).tolist()
    squares = sum(each)
    scale = scale or 1.0
    return Update(
        rollback=rollback,
        why_no_skip=function.model.why_no_skip if function.role in ("gradient", "update") else None,
        is_finite=math.isfinite(loss + squares + weights) and verdict < Verdict.BAD,
        loss=loss / scale if function.passes else None,
        norm=math.sqrt(squares) / scale if function.passes and function.has_own_norm else None,
        learning_rate=None if math.isnan(rate) else rate,
    )


def gradient_norms(summary: Any) -> list[float]:
    return [math.sqrt(each) for each in np.asarray(summary).tolist()[_LEADING:]]
