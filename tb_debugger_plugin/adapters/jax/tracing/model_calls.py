"""The outputs of a model that is called without a gradient. A traced one is marked, and an eager one is looked at."""

import inspect
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent
from ....agent.stacks import is_users_class
from ...common.identity import with_subclasses
from ...common.patches import Patches
from .. import private
from ..paths import leaves_with_paths, named
from ..values import is_inexact
from .backend import is_building_jaxpr
from .gradients import name_arguments
from .taps import TapSpec, add_tap

# It is given a model's name, its output's arrays, a way to call it again, and whether the call has been reported.
OnOutput = Callable[[str, list[Any], Callable[[], Any], bool], None]


class _Inside(threading.local):
    model = False


class ModelCalls:
    """What each library's hook runs a model through."""

    def __init__(self, agent: Agent, on_output: OnOutput) -> None:
        self.inside = _Inside()
        self._agent = agent
        self._on_output = on_output

    def call(
        self, name: str, run: Callable[..., Any], args: Any, kwargs: Any, apart: Any = None, has_layers: bool = True
    ) -> Any:
        """Return `run(*args, **kwargs)`. If that changes the model, `apart` does the same and leaves it as it is."""
        if self.inside.model or private.is_differentiating():
            return run(*args, **kwargs)
        self.inside.model = True
        try:
            output = run(*args, **kwargs)
        finally:
            self.inside.model = False
        with self._agent.error_boundary:
            # Linen returns what a call has changed or noted beside its output.
            has_extras = type(output) is tuple and (kwargs.get("mutable") or kwargs.get("capture_intermediates"))
            if is_building_jaxpr():
                name_arguments()
                if arrays := _arrays_of(output[0] if has_extras else output):
                    add_tap(TapSpec("output", names=(name,)), *arrays)
            elif self._agent.demand.until_nan and private.innermost_sink() is private.eval_trace:
                arrays = list(map(private.whole_value, _arrays_of(output[0] if has_extras else output)))
                rerun = _with_maps(lambda *a, **k: self.call(name, apart or run, a, k), args, kwargs)
                is_reported = has_layers and private.is_eager()
                if arrays and all(each is not None for each in arrays):
                    with private.eval_context():
                        self._on_output(name, arrays, rerun, is_reported)
        return output

    def watch_equinox(self, equinox: Any, patches: Patches) -> None:
        """Hook its models. Its transformations are modules too, and so are other libraries' solvers."""

        def call(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not (self.inside.model or private.is_differentiating()) and is_building_jaxpr():
                with self._agent.error_boundary:
                    own = {
                        named(("model", *path)): each for path, each in leaves_with_paths(module) if _arrays_of(each)
                    }
                    add_tap(TapSpec("names", names=tuple(own)), *own.values())
            return self.call(type(module).__name__, original, (module, *args), kwargs, has_layers=False)

        def is_model(kind: type) -> bool:
            return kind.__module__.startswith("equinox.nn") or is_users_class(kind)

        wrap_calls(self._agent, patches, equinox.Module, call, is_model)


def wrap_calls(
    agent: Agent, patches: Patches, base: Any, around: Callable[..., Any], is_wanted: Callable[[type], bool] = callable
) -> None:
    """Wrap `__call__` in each subclass, now or when it is defined, where no one method takes all calls."""
    if "__init_subclass__" in vars(base):
        raise AttributeError("Module has an __init_subclass__ of its own")

    def wrap(kind: type) -> None:
        if inspect.isfunction(vars(kind).get("__call__")) and is_wanted(kind):
            patches.wrap(kind, "__call__", around)

    def defined(kind: Any, /, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        with agent.error_boundary:
            wrap(kind)

    patches.set(base, "__init_subclass__", classmethod(defined))
    for kind in with_subclasses(base) - {base}:
        wrap(kind)


def _arrays_of(output: Any) -> list[Any]:
    try:
        leaves = jax.tree.leaves(output)
    except (TypeError, ValueError):  # The keys of a dict may not be sortable.
        return []
    return [each for each in leaves if isinstance(each, jax.Array) and is_inexact(each.dtype)]


def _with_maps(run: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[], Any]:
    """Return the call as one for eager code to make, with the `vmap` that surrounds it now."""
    if private.is_eager():
        return partial(run, *args, **kwargs)
    leaves, structure = jax.tree.flatten((args, kwargs))
    mapped = {at: private.whole_value(each) for at, each in enumerate(leaves) if isinstance(each, private.Tracer)}

    def one_example(given: dict[int, Any]) -> None:
        own, keywords = structure.unflatten([given.get(at, each) for at, each in enumerate(leaves)])
        run(*own, **keywords)

    return partial(jax.vmap(one_example), mapped)
