"""The taps on the weights, the loss and the gradients of each `jax.grad` and `jax.value_and_grad`."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial, wraps
from types import FrameType, SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.extend.core import set_current_trace

from ....agent.stacks import is_users, raw_stack
from ....schema.catalog import TensorInfo
from ...common.patches import Patches
from .. import private, stacks
from ..paths import leaves_with_paths, named
from ..values import is_inexact
from .backend import is_building_jaxpr
from .jitted import is_written_by_user
from .taps import TapSpec, add_tap

_LOSS = TensorInfo("loss", "loss", "loss")
_NNX_WRAPPER = ("states", "0")

# Returns the loss with any auxiliary data, and the gradients. Its argument says whether they are to be tapped.
Compute = Callable[[bool], Any]


class Gradients:
    """The hooks on differentiation. A gradient that eager code asks for goes to `run_eagerly`, with its weights."""

    def __init__(
        self,
        boundary: AbstractContextManager[Any],
        patches: Patches,
        run_eagerly: Callable[[dict[str, Any], Compute], Any],
    ) -> None:
        self._boundary = boundary
        self._run_eagerly = run_eagerly
        self._line_search = ""  # Optax has it in this file.
        patches.wrap(private.api, private.VJP, self._vjp)
        for kind, rules in private.RULES.items():
            patches.wrap(kind, "__call__", partial(self._call_with_rules, rules))

    def watch_others(self, patches: Patches, pulled: Callable[[Sequence[Any]], None]) -> None:
        """Mark the weights that the user differentiates in any other way. In eager code they go to `pulled`."""

        def mark(trees: Sequence[Any], is_scalar: bool) -> None:
            with self._boundary:
                arrays = [each for each in jax.tree.leaves(trees) if isinstance(each, jax.Array) and _is_float(each)]
                # A lone array is mostly an input, and the backward pass may call a custom derivative.
                if not arrays or not (is_scalar or any(not isinstance(each, jax.Array) for each in trees)):
                    return
                codes = [code for code, _ in raw_stack()]
                if private.is_differentiating() or Gradients._differentiate.__code__ in codes:
                    return
                if is_building_jaxpr():
                    add_tap(TapSpec("pulled"), *arrays)
                elif private.is_eager():
                    pulled(arrays)

        def with_primals(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            results = original(*args, **options)
            if is_users(sys._getframe(2).f_code.co_filename):
                mark(args[1:], getattr(results[0], "shape", None) == ())
            return results

        def jacobian(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            function = original(*args, **options)
            places = args[1] if args[1:] else options.get("argnums", 0)

            @wraps(function)
            def marked(*given: Any, **named: Any) -> Any:
                result = function(*given, **named)
                if patches.active:
                    mark([given[each] for each in np.ravel(places)], is_scalar=False)
                return result

            return marked if is_users(sys._getframe(2).f_code.co_filename) else function

        patches.wrap(jax, "vjp", with_primals)
        for name in ("jacrev", "jacfwd", "jacobian"):
            patches.wrap(jax, name, jacobian)

    def ignore_line_search(self, optax: Any) -> None:
        """Leave its gradients alone. It tries weights that no update takes, and copes with NaNs."""
        self._line_search = private.line_search_file(optax)

    def _vjp(self, vjp: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        caller = sys._getframe(2)  # The patch's wrapper lies between.
        compute = None
        with self._boundary:
            found = private.differentiated_arguments(caller)
            if found and not any(code.co_filename == self._line_search for code, _ in raw_stack()):
                weights = _named_weights(*found, args[1:])
                name_arguments()
                has_logs = private.wants_logs(caller)
                if weights:
                    compute = partial(self._differentiate, partial(vjp, *args, **options), weights, has_logs)
        if compute is None:
            return vjp(*args, **options)
        results, pulled = self._run_eagerly(weights, compute) if private.is_eager() else compute(True)
        return results[0], SimpleNamespace(with_logs=lambda _: pulled) if has_logs else lambda _: pulled, *results[1:]

    def _differentiate(
        self, vjp: Callable[[], Any], weights: dict[str, Any], has_logs: bool, taps: bool
    ) -> tuple[list[Any], Any]:
        """Run both passes, the backward one ahead of its time. A loss that it cannot take is left for JAX to refuse."""
        begun = None
        with self._boundary:
            if taps:
                begun = TapSpec("weights", stack=stacks.stack_here(), names=tuple(weights))
                add_tap(begun, *weights.values())
        loss, backward, *auxiliary = vjp()
        if not (isinstance(loss, jax.Array) and loss.shape == () and jax.dtypes.issubdtype(loss.dtype, np.inexact)):
            return [loss, *auxiliary], None
        cotangent = partial(private.unit_cotangent, loss)
        if begun:
            (loss,) = add_tap(TapSpec("loss", _LOSS, begun.stack, source=begun), loss)
        gradients, logs = backward.with_logs(cotangent()) if has_logs else (backward(cotangent()), None)
        if begun:
            with self._boundary:
                gradients = _tapped(gradients, begun)
        return [loss, *auxiliary], (gradients, logs) if has_logs else gradients

    def _call_with_rules(self, rules: Sequence[str], original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give the user's own derivative rules their lines. For a library's rule, the line that called it says more."""
        with self._boundary:
            if own := {name: rule for name in rules if is_written_by_user(rule := getattr(function, name))}:
                attributes = vars(function) | {name: private.with_own_lines(rule) for name, rule in own.items()}
                function = object.__new__(type(function))
                vars(function).update(attributes)
        return original(function, *args, **kwargs)


def _tapped(gradients: Any, begun: TapSpec) -> Any:
    leaves, structure = jax.tree.flatten(gradients)
    tapped = iter(add_tap(TapSpec("gradients", stack=begun.stack, source=begun), *filter(_is_float, leaves)))
    return structure.unflatten([next(tapped) if _is_float(each) else each for each in leaves])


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


def name_arguments() -> None:
    """Tap the names that the user's functions have for the bare leaves that NNX, Equinox and `lax.scan` hand JAX."""
    frame: FrameType | None = sys._getframe()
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
        with set_current_trace(trace):
            add_tap(TapSpec("names", names=tuple(tensors)), *tensors.values())
