"""The hook around each call of compiled code, which sees to it that none of the debugger is inside when that runs."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ....agent.contract import Agent, Nesting
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..compiler import CompiledFunction, Compiler
from ..mode import Mode
from ..origins.tracer import Tracer
from ..recording.recorder import Recorder
from ..switches import Switches
from .modules import ModuleHooks
from .optimizers import OptimizerHooks

_ORIGINAL = "_tb_debugger_original"
_INSIDE_COMPILED_CODE = ("activation", "gradient", "input", "watch", "attention")


@dataclass(eq=False)
class CompiledHooks:
    """The hooks on torch.compile and its results. A compiled call is recorded as a whole, or else run eagerly."""

    _agent: Agent
    _mode: Mode
    _switches: Switches
    _nesting: Nesting
    _recorder: Recorder
    _tracer: Tracer
    _compiler: Compiler
    _modules: ModuleHooks
    _optimizers: OptimizerHooks

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._wrapped: IdentityMap[bool] = IdentityMap()
        patches.on_undo(self._unwrap_all)
        private.hook(patches, torch, "compile", self._compile)
        for each in private.compiled_functions():
            self._wrap(each)

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        compiled, compiler = original(*args, **kwargs), self._compiler
        if private.is_being_compiled():
            return compiled
        is_internal = private.compiles_to_run(sys._getframe(2).f_globals.get("__name__", ""))
        with self._agent.error_boundary:
            self._wrap(compiled, is_users=not is_internal)
        return partial(compiler.run_with_compilation, compiled) if is_internal and compiler.exists else compiled

    def _wrap(self, compiled: Any, is_users: bool = True) -> None:
        """Replace the function that a result of torch.compile calls. The result itself stays the same object."""
        if (found := private.compiled_parts(compiled)) is None:
            return
        self._compiler.note_compiled(is_users)
        wrapper, cell = found
        if self._wrapped.get(wrapper):
            return
        self._wrapped[wrapper] = True
        function = cell.cell_contents
        facts, set_callback = CompiledFunction(function, wrapper), private.set_compiler_callback

        def run_compiled(callback: Any, /, *args: Any, **kwargs: Any) -> Any:
            set_callback(self._optimizers.unless_eager(callback))
            try:
                return function(*args, **kwargs)
            finally:
                set_callback(None)

        def call(*args: Any, **kwargs: Any) -> Any:
            if private.is_compiling() or not self._patches.active:
                return function(*args, **kwargs)
            callback = set_callback(None)
            try:
                with self._compiler.running:
                    run = function if callback is None else partial(run_compiled, callback)
                    return self._call(facts, run, args, kwargs)
            finally:
                set_callback(callback)

        private.keep_from_compiler(run_compiled)
        private.keep_from_compiler(call)
        setattr(call, _ORIGINAL, function)
        cell.cell_contents = call
        if ahead_of_time := getattr(wrapper, "aot_compile", None):
            wrapper.aot_compile = partial(_with_contents, cell, function, ahead_of_time)

    def _unwrap_all(self) -> None:
        for wrapper, cell in filter(None, (private.compiled_parts(each) for each, _ in self._wrapped.items())):
            cell.cell_contents = getattr(cell.cell_contents, _ORIGINAL)
            if isinstance(ahead_of_time := getattr(wrapper, "aot_compile", None), partial):
                wrapper.aot_compile = ahead_of_time.args[-1]

    def _call(self, compiled: CompiledFunction, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        mode, recorder, compiler, demand = self._mode, self._recorder, self._compiler, self._agent.demand
        if demand.decider.follows_lines and not (private.is_transformed() or mode.replay):
            self._switches.look_into_compiled()
        is_idle_inside_model = mode.is_idle and self._nesting.depth and demand.is_quiet
        if is_idle_inside_model or run is compiled.function or private.is_transformed():
            return run(*args, **kwargs)
        if replay := mode.replay:
            result = run(*args, **kwargs)
            replay.compiled_code_ran(compiled.name, [args, kwargs], result)
            return result
        is_top = not (self._nesting.depth or mode.is_updating or private.in_backward())
        with recorder.paused:
            model = None
            with self._agent.error_boundary:
                # No hook runs inside a compiled function, so the model that it holds is reported as it is entered.
                model = self._modules.report_first(compiled.reaches(torch.nn.Module, args)) if is_top else None
                if self._agent.demand.inspects and self._is_looked_into() and compiled.reaches(torch.nn.Module, args):
                    self._switches.look_into_compiled()
            if not compiler.is_off:
                run = partial(self._run_untraced, run)
                if not is_top:
                    return run(*args, **kwargs)
                with self._optimizers.around_compiled(compiled, args):
                    if not recorder.is_at_top:
                        return run(*args, **kwargs)
                    return recorder.record(compiled.name, "python", compiled.wrapper(), run, args, kwargs, module=model)
        with self._modules.already_reported(model):
            return compiled.function(*args, **kwargs)

    def _run_untraced(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run compiled code, which refuses to run under a dispatch mode."""
        tracer = self._tracer
        if call := self._recorder.running:
            call.note_compiled()
        if was_on := tracer.is_on and private.has_mode(tracer):
            tracer.turn(False)
        try:
            return run(*args, **kwargs)
        finally:
            if was_on:
                tracer.turn(tracer.is_tracing)

    def _is_looked_into(self) -> bool:
        """Return whether Live or Health wants a tensor of this step that compiled code would hide."""
        demand, known = self._agent.demand, self._agent.listing.known
        is_live = any((info := known(name)) and info.kind in _INSIDE_COMPILED_CODE for name in demand.live)
        return is_live or (demand.samples_health and not demand.samples_unasked)


def _with_contents(cell: Any, contents: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run with the program's own function back in the cell, where compiling ahead of time looks for it."""
    ours, cell.cell_contents = cell.cell_contents, contents
    try:
        return run(*args, **kwargs)
    finally:
        cell.cell_contents = ours
