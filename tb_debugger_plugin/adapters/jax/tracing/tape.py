"""Writing down eager code as a jaxpr while it runs, so that it can be run again without its Python."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,
    DebugInfo,
    Jaxpr,
    Literal,
    Var,
    jaxprs_in_params,
    new_jaxpr_eqn,
    set_current_trace,
)
from jax.extend.source_info_util import current

from ...common.identity import IdentityMap
from .. import private


class Tape(jax.core.Trace):  # type: ignore[misc]
    """A trace under which every op runs as it would without. What no op on it has made is an input of the jaxpr."""

    def __init__(self, weights: Sequence[Any], boundary: AbstractContextManager[Any]) -> None:
        """Begin with the weights as the first inputs."""
        super().__init__()
        self._boundary = boundary
        self.arguments: list[Any] = []
        self._inputs: list[Any] = []
        self._equations: list[Any] = []
        self._variables: IdentityMap[Any] = IdentityMap()
        for each in weights:
            self._add_input(each)

    def _add_input(self, item: Any) -> Any:
        self.arguments.append(item)
        self._inputs.append(variable := Var(jax.typeof(item)))
        if isinstance(item, jax.Array | np.ndarray):
            self._variables[item] = variable
        return variable

    def recording(self) -> Any:
        return set_current_trace(self)

    def jaxpr(self, outputs: Sequence[Any]) -> Any:
        results = [self._atom(each) for each in outputs]
        debug = DebugInfo("grad", "eager code", ("",) * len(self._inputs), ("",) * len(results))
        return ClosedJaxpr(Jaxpr((), self._inputs, results, self._equations, debug_info=debug), ())

    def _atom(self, item: Any) -> Any:
        if not isinstance(item, jax.Array) and not np.ndim(item):
            return Literal(item, jax.typeof(item))
        item = private.as_given(item)
        return self._variables.get(item) or self._add_input(item)

    def stage_value(self, value: Any) -> Any:
        with private.eval_context():
            return private.eval_trace.stage_value(value)

    def process_primitive(self, primitive: Any, arguments: Sequence[Any], params: dict[str, Any], /) -> Any:
        result = private.eval_trace.process_primitive(primitive, arguments, params)
        with self._boundary:
            self.note(primitive, arguments, params, result)
        return result

    def note(self, primitive: Any, arguments: Sequence[Any], params: dict[str, Any], result: Any) -> None:
        inputs = list(map(self._atom, arguments))
        outputs = []
        for array in result if primitive.multiple_results else [result]:
            outputs.append(Var(jax.typeof(array)))
            if isinstance(array, jax.Array):
                self._variables[array] = outputs[-1]
        effects = primitive.abstract_eval(*(each.aval for each in inputs), **params)[1] if not outputs else ()
        inner = (effect for each in jaxprs_in_params(params) for effect in each.effects)
        self._equations.append(new_jaxpr_eqn(inputs, outputs, primitive, params, {*effects, *inner}, current()))

    def process_call(self, primitive: Any, function: Any, arguments: Sequence[Any], params: Any, /) -> Any:
        with self.recording():
            return function.call_wrapped(*arguments)

    def process_custom_vjp_call(self, primitive: Any, function: Any, *rest: Any, **_: Any) -> Any:
        return self.process_call(primitive, function, rest[-1], None)

    process_custom_jvp_call = process_custom_vjp_call

    def process_shard_map(self, *arguments: Any, **params: Any) -> Any:
        return private.eval_trace.process_shard_map(*arguments, **params)
