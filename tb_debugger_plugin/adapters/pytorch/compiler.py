"""The switch for torch.compile, and what is known of a compiled function from outside."""

import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch

from ...agent.contract import Agent
from ..common.patches import Patches
from .threads import ThreadSet

_EAGER = (
    "torch.compile is off while a breakpoint is set or every op is traced, and in the steps whose layers Live or "
    "Health shows. Rounding and random draws may differ."
)
_DEEPEST = 3


class CompiledFunction:
    """A function that the program gave to torch.compile, with the `wrapper` that it got back."""

    def __init__(self, function: Any, wrapper: Any) -> None:
        self.function = function
        self.wrapper = weakref.ref(wrapper)
        self._reached: list[Any] | None = None

    @property
    def name(self) -> str:
        owner = next(iter(self.reaches(torch.nn.Module, ())), None)
        name = getattr(self.function, "__name__", "")
        return type(owner).__name__ if owner is not None and name in ("inner", "__call__", "_call_impl") else name

    def reaches(self, kind: type, args: Any) -> list[Any]:
        """Return the modules, optimizers or scalers among its arguments, its closure and the globals that it names."""
        if self._reached is None or any(each() is None for each in self._reached):
            self._reached = list(map(weakref.ref, _within_reach([self.function, *args], _DEEPEST)))
        return [each for each in (*args, *(reference() for reference in self._reached)) if isinstance(each, kind)]


class Compiler:
    """The switch that turns compilation off for as long as something needs to see inside compiled code."""

    def __init__(self, agent: Agent, patches: Patches) -> None:
        self.exists = False  # The program has compiled something of its own.
        self.is_off = False
        self.running = ThreadSet()  # These are inside a compiled call.
        self._agent = agent
        self._patches = patches
        self._stance: Any = None
        self._is_replaying = False  # A replay has turned compilation off for its own length.
        patches.on_undo(lambda: self.allow(True))

    @property
    def is_eager(self) -> bool:
        """Whether no compiled code can run now."""
        return not self.exists or self.is_off or self._is_replaying

    def note_compiled(self, is_users: bool) -> None:
        self.exists |= is_users

    def allow(self, is_allowed: bool) -> None:
        """Turn compilation on or off. A compiled call raises if it comes back on mid-call, so that has to wait."""
        if not is_allowed and not self.is_off and self.exists:
            self._stance = torch.compiler.set_stance("force_eager")
            self.is_off = True
            self._agent.listing.notice("compile", _EAGER)
        elif is_allowed and self.is_off and not (self.running and self._patches.active):
            self.is_off = False
            self._stance.__exit__(None, None, None)
            self._agent.listing.notice("compile", _EAGER if self._agent.demand.has_views else "")

    @contextmanager
    def off_for_replay(self) -> Iterator[None]:
        self._is_replaying = self.exists
        try:
            with torch.compiler.set_stance("force_eager") if self.exists else nullcontext():
                yield
        finally:
            self._is_replaying = False

    def run_with_compilation(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run an op such as `torch.cond`, which compiles its branches in order to run at all."""
        was_off = self.is_off
        self.is_off = self.exists = False
        try:
            with torch.compiler.set_stance("default") if was_off or self._is_replaying else nullcontext():
                return compiled(*args, **kwargs)
        finally:
            self.is_off = was_off
            self.exists = True


def _named_by(function: types.FunctionType) -> list[Any]:
    named = [function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The cell is empty.
            named.append(cell.cell_contents)
    return named


def _within_reach(items: list[Any], depth: int) -> Iterator[Any]:
    for item in items:
        if isinstance(item, torch.nn.Module | torch.optim.Optimizer | torch.amp.GradScaler):
            yield item
        elif not depth or isinstance(item, type | types.ModuleType | torch.Tensor):
            continue
        elif isinstance(item, types.MethodType):
            yield from _within_reach([item.__self__], depth - 1)
        elif isinstance(item, types.FunctionType):
            yield from _within_reach(_named_by(item), depth - 1)
        else:
            yield from _within_reach(list(getattr(item, "__dict__", {}).values()), 0)
