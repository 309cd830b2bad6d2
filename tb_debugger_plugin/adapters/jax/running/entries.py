"""These are the ways into JAX that become calls: a jitted function, an eager loop, an eager gradient."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent
from ...identity import IdentityMap
from ...patches import Patches
from .. import private
from ..analysis.dataflow import has_taps
from ..analysis.layout import Signature
from ..analysis.program import Compilation, Program
from ..paths import parsed
from ..tracing.gradients import Differentiation
from ..tracing.jitted import is_written_by_user
from ..tracing.tape import Tape
from ..tracing.taps import sight
from .call import Call
from .holdings import Model
from .runner import Runner

_MOST_TRACES = 32  # Each function has so many of its latest traces kept, with their variants.


class Entries:
    """A trace is read once. What is known of it goes when its function does."""

    def __init__(self, agent: Agent, runner: Runner) -> None:
        self.has_requests = False  # Eager code has called `tbdbg` under a gradient, so that is always taped.
        self._agent, self._runner = agent, runner
        self._programs: IdentityMap[dict[Hashable, Program]] = IdentityMap()
        self._loops: dict[Hashable, Program] = {}
        # An eager gradient's model is known by its weights' paths and shapes. It comes with their order in the model.
        self._eager: dict[Hashable, tuple[Model, list[int]]] = {}

    def call_jitted(self, jitted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        untouched, call = partial(jitted, *args, **kwargs), None
        if jax.config.jax_disable_jit:
            return untouched()
        traced, leaves = private.trace(jitted, args, kwargs)
        with self._agent.error_boundary:
            call = Call(self._program_of(jitted, traced), leaves, untouched, traced.out_tree)
        return self._runner.run(call) if call else untouched()

    def _program_of(self, jitted: Any, traced: private.Traced) -> Program:
        function, params = private.function_of(jitted), traced.params
        if (programs := self._programs.get(function)) is None:
            programs = self._programs[function] = {}
        alike = programs.get(id(traced.jaxpr))
        if alike and alike.jit_params is params:
            return alike
        compilation = Compilation(
            params["donated_invars"],
            params["in_shardings"],
            list(params["out_shardings"]),
            dict(params["compiler_options_kvs"]) or None,
        )
        key = id(traced.jaxpr) if alike is None or alike.compilation == compilation else (id(traced.jaxpr), id(params))
        if key not in programs:
            constants = [()] * len(traced.constants)
            results = [parsed(each)[1:] for each in traced.jaxpr.jaxpr.debug_info.result_paths]
            signature = Signature(
                [*constants, *map(parsed, traced.argument_names)], results, is_written_by_user(function)
            )
            _add(programs, key, Program(params["name"], traced.jaxpr, signature, compilation))
        programs[key].jit_params = params
        return programs[key]

    def watch_loops(self, patches: Patches) -> None:
        for primitive in private.LOOPS:
            patches.replace(primitive, "impl", partial(self._run_loop, primitive, primitive.impl))

    def _run_loop(self, primitive: Any, impl: Callable[..., Any], *arguments: Any, **params: Any) -> Any:
        """A loop that a walker or a tape runs is part of a call already."""
        untouched, call = partial(impl, *arguments, **params), None
        with self._agent.error_boundary:
            if not sight.is_clear and has_taps(body := params.get("body_jaxpr") or params["jaxpr"]):
                key = id(body), params.get("length"), params.get("reverse"), id(params.get("cond_jaxpr"))
                if key not in self._loops:
                    jaxpr = jax.make_jaxpr(partial(primitive.bind, **params))(*arguments)
                    paths = (
                        [(f"{word}{place}",) for place in range(len(each))]
                        for word, each in (("argument", arguments), ("result", jaxpr.out_avals))
                    )
                    _add(self._loops, key, Program(primitive.name, jaxpr, Signature(*paths), Compilation()))
                program = self._loops[key]
                call = Call(program, list(arguments), untouched, jax.tree.structure([0] * len(program.jaxpr.out_avals)))
        return self._runner.run(call) if call else untouched()

    def differentiate(self, asked: Differentiation) -> Any:
        agent, runner, weights = self._agent, self._runner, list(asked.weights.values())
        key, known = tuple((name, jax.typeof(each).shape) for name, each in asked.weights.items()), None
        with agent.error_boundary:
            if known := self._eager.get(key):
                runner.begin_ahead(known[0], [weights[place] for place in known[1]])
        demand = agent.demand
        if known and not (demand.records or demand.looks or self.has_requests):
            computed = asked.compute(False)
            with agent.error_boundary:
                runner.end_unwatched(known[0])
            return computed
        tape = Tape()
        for each in weights:
            tape.add_input(each)
        was_clear, sight.is_clear = sight.is_clear, True
        try:
            with tape.recording():
                computed = asked.compute(True)
        finally:
            sight.is_clear = was_clear
        call = None
        with agent.error_boundary:
            call = _call_of(tape, computed, has_begun=known is not None)
        if call is None:
            return computed
        returned = runner.run(call)
        if call.program.is_sorted and call.program.passes:
            places = {id(each): place for place, each in enumerate(weights)}
            self._eager[key] = (
                call.program.model,
                [places[id(call.arguments[each.place])] for each in call.program.layout.weights],
            )
        leaves, structure = jax.tree.flatten(computed)
        arrays = iter(returned)
        return structure.unflatten([next(arrays) if isinstance(each, jax.Array) else each for each in leaves])


def _call_of(tape: Tape, computed: Any, has_begun: bool) -> Call:
    outputs = [each for each in jax.tree.leaves(computed) if isinstance(each, jax.Array)]
    jaxpr = tape.jaxpr(outputs)
    signature = Signature(
        [(f"argument{place}",) for place in range(len(tape.arguments))],
        [(f"result{place}",) for place in range(len(outputs))],
    )
    call = Call(
        Program("grad", jaxpr, signature, None), tape.arguments, lambda: outputs, jax.tree.structure([0] * len(outputs))
    )
    call.has_begun = has_begun
    return call


def _add(programs: dict[Hashable, Program], key: Hashable, program: Program) -> None:
    if len(programs) == _MOST_TRACES:
        del programs[next(iter(programs))]
    programs[key] = program
