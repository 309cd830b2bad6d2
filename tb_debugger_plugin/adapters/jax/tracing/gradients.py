"""The taps on the weights, the loss and the gradients of each `jax.grad` and `jax.value_and_grad`."""

import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import jax

from ....agent.contract import Agent
from ....agent.stacks import is_users, raw_stack
from ....schema.catalog import TensorInfo
from ...common.patches import Patches
from .. import private, stacks
from ..paths import leaves_with_paths, named
from ..values import is_inexact
from .jitted import is_written_by_user
from .taps import TapSpec, add_tap

_LOSS = TensorInfo("loss", "loss", "loss")
_LINE_SEARCH = os.path.join("optax", "_src", "linesearch.py")
_NNX_WRAPPER = ("states", "0")

# Returns the loss with any auxiliary data, and the gradients. Its argument says whether they are to be tapped.
Compute = Callable[[bool], Any]


def watch_gradients(agent: Agent, patches: Patches, run_eagerly: Callable[[dict[str, Any], Compute], Any]) -> None:
    """Hook differentiation. A gradient that eager code asks for goes to `run_eagerly`, with its weights by name."""
    vjp = getattr(private.api, private.VJP)

    def tapping_vjp(function: Any, *primals: Any, **options: Any) -> Any:
        caller = sys._getframe(1)
        weights = None
        with agent.error_boundary:
            if patches.active and (found := private.differentiated_arguments(caller)) and not _is_searching():
                weights = _named_weights(*found, primals)
                _name_arguments(caller)
        if not weights:
            return vjp(function, *primals, **options)
        compute = partial(_differentiate, partial(vjp, function, *primals, **options), weights)
        results, gradients = run_eagerly(weights, compute) if private.is_eager() else compute(True)
        return results[0], lambda _: gradients, *results[1:]

    patches.replace(private.api, private.VJP, tapping_vjp)
    patches.wrap(jax.custom_jvp, "__call__", partial(_call_with_rules, ["jvp"]))
    patches.wrap(jax.custom_vjp, "__call__", partial(_call_with_rules, ["fwd", "bwd"]))


def _call_with_rules(rules: list[str], original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Give the user's own derivative rules their lines. For a library's rule, the line that called it says more."""
    if own := {name: getattr(function, name) for name in rules if is_written_by_user(getattr(function, name, None))}:
        attributes = vars(function) | {name: private.with_own_lines(rule) for name, rule in own.items()}
        function = object.__new__(type(function))
        vars(function).update(attributes)
    return original(function, *args, **kwargs)


def _is_searching() -> bool:
    """Return whether Optax's line search is running. It tries weights that no update takes, and copes with NaNs."""
    return any(code.co_filename.endswith(_LINE_SEARCH) for code, _ in raw_stack())


def _differentiate(vjp: Callable[[], Any], weights: dict[str, Any], taps: bool) -> tuple[list[Any], Any]:
    """Run both passes, the backward one ahead of its time. A loss that it cannot take is left for JAX to refuse."""
    begun = TapSpec("weights", stack=stacks.stack_here(), names=tuple(weights)) if taps else None
    if begun:
        add_tap(begun, *weights.values())
    loss, backward, *auxiliary = vjp()
    if not (isinstance(loss, jax.Array) and loss.shape == () and is_inexact(loss.dtype)):
        return [loss, *auxiliary], None
    if begun is None:
        return [loss, *auxiliary], backward(private.unit_cotangent(loss))
    (shown,) = add_tap(TapSpec("loss", _LOSS, begun.stack, source=begun), loss)
    leaves, structure = jax.tree.flatten(backward(private.unit_cotangent(loss)))
    tapped = iter(add_tap(TapSpec("gradients", stack=begun.stack, source=begun), *filter(_is_float, leaves)))
    return [shown, *auxiliary], structure.unflatten([next(tapped) if _is_float(each) else each for each in leaves])


def _is_float(leaf: Any) -> bool:
    return getattr(leaf, "dtype", None) != jax.dtypes.float0 and is_inexact(jax.typeof(leaf).dtype)


def _named_weights(function: Any, places: Sequence[int], primals: Sequence[Any]) -> dict[str, Any]:
    """Return the weights by path. One begins with its argument's name only if it would say too little without."""
    parameters: list[str] = []
    with suppress(TypeError, ValueError):
        every = inspect.signature(function).parameters.values()
        parameters = [each.name for each in every if each.kind <= each.POSITIONAL_OR_KEYWORD]
    weights: dict[str, Any] = {}
    for place, tree in zip(places, primals, strict=True):
        argument = parameters[place] if 0 <= place < len(parameters) else f"params{place or ''}"
        for path, leaf in leaves_with_paths(tree):
            path = path[2:] if path[:2] == _NNX_WRAPPER else path
            name = named((argument, *path) if len(places) > 1 or not path or path[0].isdigit() else path)
            if _is_float(leaf):
                weights[f"{name}_{len(weights)}" if name in weights else name] = leaf
    return weights


def _name_arguments(frame: FrameType | None) -> None:
    """Tap the names that the user's functions have for the bare leaves that NNX, Equinox and `lax.scan` hand JAX."""
    frames: list[FrameType] = []
    traced = 0
    while frame:
        frames += [frame] if is_users(frame.f_code.co_filename) else []
        traced = len(frames) if private.begins_jaxpr(frame) else traced
        frame = frame.f_back
    by_trace: dict[Any, dict[str, Any]] = defaultdict(dict)
    for each in reversed(frames[:traced]):
        arguments = inspect.getargvalues(each)
        for name in arguments.args:
            with suppress(TypeError, ValueError):  # The keys of a dict may not be sortable.
                for path, leaf in leaves_with_paths(arguments.locals.get(name)):
                    if trace := private.staging_trace_of(leaf):
                        by_trace[trace].setdefault(named((name, *path)), leaf)
    for trace, tensors in by_trace.items():
        with private.core.set_current_trace(trace):
            add_tap(TapSpec("names", names=tuple(tensors)), *tensors.values())
