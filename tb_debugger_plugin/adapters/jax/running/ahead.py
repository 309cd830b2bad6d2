"""This follows a function from `lower` through `compile`, so that a step that is compiled ahead of time is seen."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from ....agent.contract import Agent
from ...common.identity import IdentityMap
from ...common.patches import Patches
from .. import private
from ..analysis.dataflow import has_taps
from ..analysis.program import Program, program_of
from ..tracing.taps import sight
from .call import Call
from .runner import Runner


class AheadOfTime:
    """Each stage is a new object, which has lost the jaxpr. So the program is handed on from one to the next."""

    def __init__(self, agent: Agent, patches: Patches, runner: Runner) -> None:
        self._agent, self._runner = agent, runner
        self._programs: IdentityMap[Program] = IdentityMap()
        patches.wrap(jax.stages.Traced, "lower", self._lower)
        patches.wrap(jax.stages.Lowered, "compile", self._compile)
        patches.wrap(jax.stages.Compiled, "__call__", self._call)

    def _lower(self, original: Callable[..., Any], traced: Any, /, *args: Any, **kwargs: Any) -> Any:
        with sight:
            lowered = original(traced, *args, **kwargs)
        with self._agent.error_boundary:
            if not sight.depth and has_taps(traced.jaxpr):
                self._programs[lowered] = program_of(private.traced_of(traced), is_users=False)
        return lowered

    def _compile(self, original: Callable[..., Any], lowered: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiled = original(lowered, *args, **kwargs)
        if program := self._programs.get(lowered):
            self._programs[compiled] = program
        return compiled

    def _call(self, original: Callable[..., Any], compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Arguments of other shapes are left for JAX to refuse."""
        untouched, program = partial(original, compiled, *args, **kwargs), self._programs.get(compiled)
        if program is None or not private.is_eager():
            return untouched()
        leaves = jax.tree.leaves((args, kwargs))
        if [getattr(each, "shape", ()) for each in leaves] != [each.shape for each in program.jaxpr.in_avals]:
            return untouched()
        return self._runner.run(Call(program, leaves, untouched, compiled.out_tree))
