"""The three ways in which a jaxpr is run: by a jitted function, by one compiled ahead of time, or by an eager loop."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..analysis.dataflow import has_taps
from ..analysis.function import TracedFunction, function_from
from ..paths import Signature, numbered
from ..tracing.jitted import is_written_by_user, watch_jit
from ..tracing.taps import handling
from .call import Call
from .models import Model
from .runner import Runner

_MOST_TRACES = 32  # Each Python function has so many of its latest traces kept, with their variants.


class Dispatcher:
    """The hooks that make a `Call` of each run of a jaxpr. A trace is read once, and goes when its function does."""

    def __init__(self, agent: Agent, patches: Patches, runner: Runner) -> None:
        self._agent = agent
        self._patches = patches
        self._runner = runner
        self._traces: IdentityMap[dict[Hashable, TracedFunction]] = IdentityMap()  # By Python function.
        self._loops: dict[Hashable, TracedFunction] = {}
        # `lower` and `compile` each make a new object, which has lost the jaxpr, so it is handed from one to the next.
        self._stages: IdentityMap[TracedFunction] = IdentityMap()
        self._always_trains: IdentityMap[Model | None] = IdentityMap()  # By jitted function: each call was its step.
        watch_jit(agent, patches, self._call_jitted)
        patches.wrap(jax.stages.Traced, "lower", self._lower)
        patches.wrap(jax.stages.Lowered, "compile", self._compile)
        patches.wrap(jax.stages.Compiled, "__call__", self._call_compiled)
        for primitive in private.LOOPS:
            patches.replace(primitive, "impl", partial(self._call_loop, primitive, primitive.impl))

    def _call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call. While nothing is asked for, a known step starts at once, and is looked up as it runs."""
        agent = self._agent
        original = partial(jitted, *args, **kwargs)
        if jax.config.jax_disable_jit:
            return original()
        model = self._always_trains.get(jitted)
        has_begun = False
        call = returned = None
        if model and agent.demand.is_quiet:
            has_begun = True
            with agent.error_boundary:
                self._runner.begin_pass(model)
        if has_run := has_begun and agent.demand.is_quiet and not agent.demand.decider.on_lines:
            with handling:
                returned = original()
        try:
            found = private.trace(jitted, args, kwargs, may_trace=False)
        except Exception:  # It comes again below, where it shows whose error it is.
            found = None
        if not (found or has_run):
            jitted.trace(*args, **kwargs)
        with agent.error_boundary:
            if self._patches.active and (found := found or private.trace(jitted, args, kwargs)):
                traced, leaves = found
                call = Call(self._read(private.fun_of(jitted), traced), leaves, original, traced.out_tree)
                if has_run:
                    call.set_returned(returned)
        if call is None:
            return returned if has_run else original()
        returned = self._runner.run(call, has_begun)
        function = call.function
        if id(jitted) not in self._always_trains.entries:
            is_plain_step = function.model and function.role == "step" and "breakpoint" not in function.tap_roles
            self._always_trains[jitted] = function.model if is_plain_step else None
        elif model and model is not function.model:
            self._always_trains[jitted] = None
        return returned

    def _read(self, fun: Any, traced: private.Traced) -> TracedFunction:
        if (traces := self._traces.get(fun)) is None:
            traces = self._traces[fun] = {}
        key = id(traced.jaxpr), traced.options
        return traces.get(key) or _add(traces, key, function_from(traced, is_written_by_user(fun)))

    def _lower(self, lower: Callable[..., Any], traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        with handling:
            lowered = lower(traced, *args, **kwargs)
        with self._agent.error_boundary:
            if not handling.depth and has_taps(traced.jaxpr):
                self._stages[lowered] = function_from(private.traced_of(traced), is_users=False)
        return lowered

    def _compile(self, compile_: Callable[..., Any], lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = compile_(lowered, *args, **kwargs)
        if function := self._stages.get(lowered):
            self._stages[compiled] = function
        return compiled

    def _call_compiled(self, call: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make the call. Arguments of other shapes are left for JAX to refuse."""
        original = partial(call, compiled, *args, **kwargs)
        if (function := self._stages.get(compiled)) is None or not private.is_eager():
            return original()
        own = None
        with self._agent.error_boundary:
            leaves = jax.tree.leaves((args, kwargs))
            if [getattr(each, "shape", ()) for each in leaves] == [each.shape for each in function.jaxpr.in_avals]:
                own = Call(function, leaves, original, compiled.out_tree)
        return self._runner.run(own) if own else original()

    def _call_loop(self, primitive: Any, impl: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        """Run an eager `scan` or `while`. One that an interpreter or a tape runs is part of a call already."""
        original = partial(impl, *arguments, **params)
        call = None
        with self._agent.error_boundary:
            loop = private.loop_from(primitive, params)
            if self._patches.active and not handling.depth and has_taps(loop.body):
                key = id(loop.body), loop.length, loop.reverse, id(loop.test)
                if key not in self._loops:
                    jaxpr = jax.make_jaxpr(partial(primitive.bind, **params))(*arguments)
                    names = Signature(numbered("argument", len(arguments)), numbered("result", len(jaxpr.out_avals)))
                    _add(self._loops, key, TracedFunction(primitive.name, jaxpr, names, private.JitOptions()))
                call = Call(self._loops[key], list(arguments), original)
        return self._runner.run(call) if call else original()


def _add(functions: dict[Hashable, TracedFunction], key: Hashable, function: TracedFunction) -> TracedFunction:
    if len(functions) == _MOST_TRACES:
        del functions[next(iter(functions))]
    functions[key] = function
    return function
