"""Stand-ins for the program's jitted functions, so that each call from eager code can be met."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from ....agent.contract import Agent
from ....agent.stacks import is_own, is_users
from ...common.identity import IdentityMap, existing
from ...common.patches import Patches
from .. import private

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# For each function of JAX's that has been met, this has what stands in for it. A wrapper's own function has None.
_MET: IdentityMap["Jitted | None"] = IdentityMap()
_HANDLERS: list[Handler] = []  # It has one while the debugger is attached.


class Jitted:
    """A stand-in with every attribute of the function that `jax.jit` made. While detached, it only calls that."""

    # `functools.wraps` copies the dict, so `jit(vmap(this))` would get this one's `trace` from there.
    __slots__ = ("__dict__", "__weakref__", "_jitted", "lower", "trace")

    def __init__(self, jitted: Any) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self.__wrapped__ = jitted.__wrapped__
        self._jitted = jitted
        # The function's own, and not looked up at each use, so that it is a `jax.stages.Wrapped`.
        self.lower, self.trace = jitted.lower, jitted.trace
        _MET[jitted] = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (handlers := _HANDLERS[-1:]) and private.is_eager():
            return handlers[0](self._jitted, args, kwargs)
        return self._jitted(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle JAX's own function, so that it loads where this package is not installed."""
        return operator.getitem, ([self._jitted], 0)

    def __repr__(self) -> str:
        return repr(self._jitted)


def watch_jit(agent: Agent, patches: Patches, handler: Handler) -> None:
    """Send each call of a jitted function to `handler`, which is given JAX's function and the arguments."""
    make_jit = getattr(private.pjit, private.MAKE_JIT)

    @functools.wraps(make_jit)
    def make(function: Any, **options: Any) -> Any:
        jitted = make_jit(function, **options)
        caller = sys._getframe(1)
        with agent.error_boundary:
            if patches.active and not (private.is_jitted_by_jax(caller) or _is_ours(function)):
                return Jitted(jitted)
        return jitted

    patches.replace(private.pjit, private.MAKE_JIT, make)
    _HANDLERS.append(handler)
    patches.on_undo(_HANDLERS.clear)
    for jitted in existing(private.PjitFunction):
        if _is_early(jitted):
            twin = _MET[jitted] = _MET.get(jitted) or Jitted(private.twin_of(jitted))
            patches.on_undo(private.divert(jitted, twin))


def _file_of(function: Any) -> str:
    """Return its file, looking through `partial` and JAX's transformations, which keep a function's arguments."""
    if isinstance(function, functools.partial):
        return _file_of(function.func)
    path = str(getattr(getattr(function, "__code__", None), "co_filename", ""))
    is_wrapper = private.is_in_jax(path) or (is_own(path) and hasattr(function, "__wrapped__"))
    return _file_of(getattr(function, "__wrapped__", None)) if is_wrapper else path


def is_written_by_user(function: Any) -> bool:
    return bool(path := _file_of(function)) and is_users(path)


def _is_ours(function: Any) -> bool:
    return is_own(_file_of(function)) and not hasattr(function, "__wrapped__")


def _is_early(jitted: Any) -> bool:
    """Return whether the program made this function before the debugger was attached."""
    if not private.is_made_by_jit(jitted) or (id(jitted) in _MET.entries and _MET.get(jitted) is None):
        return False
    function = private.fun_of(jitted)
    is_librarys = str(getattr(function, "__module__", "")).startswith(("jax.", "jaxlib.", "optax."))
    return not (is_librarys or _is_ours(function))
