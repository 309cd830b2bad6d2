"""This makes a call of each use of a jitted function, and of each loop that is run outside one."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..analysis.dataflow import has_taps
from ..analysis.names import Signature
from ..analysis.program import Compilation, Program, compilation_of, program_of
from ..paths import numbered
from ..tracing.jitted import is_written_by_user
from ..tracing.taps import sight
from .call import Call
from .holdings import Model
from .runner import Runner

_MOST_TRACES = 32  # Each function has so many of its latest traces kept, with their variants.


class Entries:
    """A trace is read once. What is known of it goes when its function does."""

    def __init__(self, agent: Agent, runner: Runner) -> None:
        self._agent, self._runner = agent, runner
        self._programs: IdentityMap[dict[Hashable, Program]] = IdentityMap()
        self._usual: IdentityMap[Model | None] = IdentityMap()  # Every call of the function has been a step of this.
        self._loops: dict[Hashable, Program] = {}

    def call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A function that has only ever made steps is started at once, and what the call was is looked up meanwhile."""
        agent, untouched, call = self._agent, partial(jitted, *args, **kwargs), None
        if jax.config.jax_disable_jit:
            return untouched()
        usual = self._usual.get(jitted) if agent.demand.is_quiet else None
        if usual:
            with agent.error_boundary:
                self._runner.begin_ahead(usual)
        has_run = bool(usual) and agent.demand.is_quiet and not agent.demand.decider.on_lines
        with sight:
            returned = untouched() if has_run else None
        traced, leaves = private.trace(jitted, args, kwargs)
        with agent.error_boundary:
            call = Call(self._program_of(jitted, traced), leaves, untouched, traced.out_tree)
            call.has_begun = bool(usual)
            if has_run:
                call.has_returned(returned)
        if call is None:
            return returned if has_run else untouched()
        returned = self._runner.run(call)
        if not usual or call.program.model is not usual:
            self._note_usual(jitted, call.program)
        return returned

    def _note_usual(self, jitted: Any, program: Program) -> None:
        is_plain = program.model and program.role == "step" and "breakpoint" not in program.roles
        if id(jitted) not in self._usual.entries or self._usual.get(jitted) is not program.model:
            self._usual[jitted] = program.model if is_plain and id(jitted) not in self._usual.entries else None

    def _program_of(self, jitted: Any, traced: private.Traced) -> Program:
        function, params = private.function_of(jitted), traced.params
        if (programs := self._programs.get(function)) is None:
            programs = self._programs[function] = {}
        alike = programs.get(id(traced.jaxpr))
        if alike and alike.jit_params is params:
            return alike
        is_alike = alike is None or alike.compilation == compilation_of(params)
        if (key := id(traced.jaxpr) if is_alike else (id(traced.jaxpr), id(params))) not in programs:
            _add(programs, key, program_of(traced, is_written_by_user(function)))
        programs[key].jit_params = params
        return programs[key]

    def watch_loops(self, patches: Patches) -> None:
        for primitive in private.LOOPS:
            patches.replace(primitive, "impl", partial(self._run_loop, primitive, primitive.impl))

    def _run_loop(self, primitive: Any, impl: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        """A loop that a walker or a tape runs is part of a call already."""
        untouched, call = partial(impl, *arguments, **params), None
        with self._agent.error_boundary:
            if not sight.depth and has_taps(body := params.get("body_jaxpr") or params["jaxpr"]):
                key = id(body), params.get("length"), params.get("reverse"), id(params.get("cond_jaxpr"))
                if key not in self._loops:
                    jaxpr = jax.make_jaxpr(partial(primitive.bind, **params))(*arguments)
                    signature = Signature(
                        numbered("argument", len(arguments)), numbered("result", len(jaxpr.out_avals))
                    )
                    _add(self._loops, key, Program(primitive.name, jaxpr, signature, Compilation()))
                program = self._loops[key]
                call = Call(program, list(arguments), untouched)
        return self._runner.run(call) if call else untouched()


def _add(programs: dict[Hashable, Program], key: Hashable, program: Program) -> None:
    if len(programs) == _MOST_TRACES:
        del programs[next(iter(programs))]
    programs[key] = program
