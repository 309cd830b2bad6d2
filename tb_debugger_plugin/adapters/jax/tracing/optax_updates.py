"""Meeting each call that the program makes of an Optax optimizer's `update`, which is a closure in a named tuple."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...common.patches import Patches
from .. import private

_MOST_OPTIMIZERS = 64


def watch_optimizers(optax: Any, patches: Patches, around: Callable[..., Any]) -> None:
    """Have `around` run in its place in eager code. It is given the optimizer's own function and the arguments."""
    private.check_optax(optax)

    @functools.lru_cache(_MOST_OPTIMIZERS)  # `jax.jit` knows a function by its identity.
    def wrapped(update: Any) -> Any:
        @functools.wraps(update)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_met = patches.active and private.is_eager()
            return around(update, *args, **kwargs) if is_met else update(*args, **kwargs)

        return wrapper

    def handed_out(update: Any) -> Any:
        """Wrap it for the program. Optax also takes out the optimizers inside a chain, which is left out as a whole."""
        is_for_optax = str(sys._getframe(2).f_globals.get("__name__")).startswith(("optax.", "collections"))
        is_plain = inspect.isfunction(update) or inspect.ismethod(update)
        return wrapped(update) if is_plain and not is_for_optax and private.is_eager() else update

    class Lookup:
        def __init__(self, own: Any) -> None:
            self._own = own

        def __get__(self, instance: object, owner: type | None = None) -> Any:
            update = self._own.__get__(instance, owner)
            return update if instance is None else handed_out(update)

    def unpacked(optimizer: Any) -> Iterator[Any]:
        return iter((optimizer[0], handed_out(optimizer[1])))

    for kind in (optax.GradientTransformation, optax.MultiSteps):
        patches.set(kind, "update", Lookup(vars(kind)["update"]))
    patches.replace(optax.GradientTransformation, "__iter__", unpacked)
    patches.on_undo(wrapped.cache_clear)
