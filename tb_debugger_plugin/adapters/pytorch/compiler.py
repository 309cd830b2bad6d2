"""This stands around each call of compiled code, so that none of the debugger is inside when that runs."""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeAlias

import torch

from ...agent.contract import Agent
from ..common.patches import Patches
from . import private

_EAGER = (
    "torch.compile is off while a breakpoint is set or every op is traced, and in the steps whose layers Live or "
    "Health shows. Rounding and random draws may differ."
)
_ORIGINAL = "_tb_debugger_original"
_DEEPEST = 3

# It is given a compiled function, what runs that function as compiled code, and the arguments.
Around: TypeAlias = Callable[["CompiledFunction", Callable[..., Any], Any, Any], Any]


class CompiledFunction:
    """This is what the program gave to torch.compile."""

    def __init__(self, function: Any, wrapper: Any) -> None:
        self.function = function
        self.wrapper = weakref.ref(wrapper)  # This is what torch.compile gave back.
        self.has_updated = False  # An optimizer has been seen to step inside it.
        self._reached: list[Any] | None = None

    @property
    def name(self) -> str:
        owner = next(iter(self.reaches(torch.nn.Module, ())), None)
        name = getattr(self.function, "__name__", "")
        return type(owner).__name__ if owner is not None and name in ("inner", "__call__", "_call_impl") else name

    def reaches(self, kind: type, args: Any) -> list[Any]:
        """Gives the modules, optimizers or scalers among its arguments, its closure and the globals that it names."""
        if self._reached is None or any(each() is None for each in self._reached):
            self._reached = list(map(weakref.ref, _within_reach([self.function, *args], _DEEPEST)))
        return [each for each in (*args, *(reference() for reference in self._reached)) if isinstance(each, kind)]


class Compiler:
    """It also turns compilation off for as long as something needs to see inside compiled code."""

    def __init__(self, agent: Agent, patches: Patches, around: Around) -> None:
        self.exists = False
        self._agent, self._patches, self._around = agent, patches, around
        self._stance: Any = None
        self._is_eager = False  # A replay has turned compilation off for its own length.
        self._calls_running = 0
        private.hook(patches, torch, "compile", self._compile)
        patches.on_undo(lambda: self.allow(True))
        for each in private.compiled_functions():
            self._stand_around(each)

    @property
    def is_off(self) -> bool:
        return self._stance is not None

    @property
    def is_eager(self) -> bool:
        """Says that no compiled code can run now."""
        return not self.exists or self.is_off or self._is_eager

    @property
    def is_running(self) -> bool:
        return self._calls_running > 0

    def allow(self, is_allowed: bool) -> None:
        """A compiled call raises if compilation comes back on before it returns, so that waits for a later call."""
        if not is_allowed and self._stance is None and self.exists:
            self._stance = torch.compiler.set_stance("force_eager")
            self._agent.listing.notice("compile", _EAGER)
        elif is_allowed and self._stance is not None and not (self._calls_running and self._patches.active):
            self._stance, stance = None, self._stance
            stance.__exit__(None, None, None)
            self._agent.listing.notice("compile", _EAGER if self._agent.demand.has_views else "")

    @contextmanager
    def eager(self, is_eager: bool) -> Iterator[None]:
        self._is_eager = is_eager and self.exists
        try:
            with torch.compiler.set_stance("force_eager") if self._is_eager else nullcontext():
                yield
        finally:
            self._is_eager = False

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled = original(*args, **kwargs)
        if private.is_being_compiled():
            return compiled
        is_internal = private.compiles_to_run(sys._getframe(2).f_globals.get("__name__", ""))
        with self._agent.error_boundary:
            self._stand_around(compiled, is_users=not is_internal)
        return functools.partial(self._with_compilation, compiled) if is_internal and self.exists else compiled

    def _with_compilation(self, compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An op such as `torch.cond` compiles its branches in order to run at all, so it keeps compilation on."""
        stance, self._stance, self.exists = self._stance, None, False
        try:
            with torch.compiler.set_stance("default") if stance or self._is_eager else nullcontext():
                return compiled(*args, **kwargs)
        finally:
            self._stance, self.exists = stance, True

    def _stand_around(self, compiled: Any, is_users: bool = True) -> None:
        """The result of torch.compile stays the same object. Only the function that it calls is replaced."""
        if (found := private.compiled_parts(compiled)) is None:
            return
        self.exists, (wrapper, cell) = self.exists or is_users, found
        function = getattr(cell.cell_contents, _ORIGINAL, cell.cell_contents)
        facts, patches, set_callback = CompiledFunction(function, wrapper), self._patches, private.set_compiler_callback

        def run_compiled(callback: Any, /, *args: Any, **kwargs: Any) -> Any:
            set_callback(callback)
            try:
                return function(*args, **kwargs)
            finally:
                set_callback(None)

        def call(*args: Any, **kwargs: Any) -> Any:
            if private.is_compiling() or not patches.active:
                return function(*args, **kwargs)
            callback = set_callback(None)
            self._calls_running += 1
            try:
                run = function if callback is None else functools.partial(run_compiled, callback)
                return self._around(facts, run, args, kwargs)
            finally:
                self._calls_running -= 1
                set_callback(callback)

        private.keep_from_compiler(run_compiled)
        private.keep_from_compiler(call)
        setattr(call, _ORIGINAL, function)
        cell.cell_contents = call
        if ahead_of_time := getattr(wrapper, "aot_compile", None):
            wrapper.aot_compile = functools.partial(_with_contents, cell, function, ahead_of_time)


def _with_contents(cell: Any, contents: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiling ahead of time reads the same cell, and must find the program's own function there."""
    ours, cell.cell_contents = cell.cell_contents, contents
    try:
        return run(*args, **kwargs)
    finally:
        cell.cell_contents = ours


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
