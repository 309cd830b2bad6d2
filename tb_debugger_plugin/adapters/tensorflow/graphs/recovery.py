"""Finishing a call with the function itself, if its variant is to blame for an error.

An error that may be the variant's is put to the test: the variables are put back, and the function's own trace runs,
with the staged result in place of each op that must not run twice. If that fails too, the error is the program's.
"""

import re
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from ....agent.contract import Agent
from .. import private
from ..values import TensorValue, assign_variable, read_variable
from .function_defs import OWN_NODES
from .functions import Function
from .interpreter import Interpreter, Scope
from .wrapper import BEGUN, Wrapper, written_variables

_FAILED_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_FINISHED = "The function's own graph has finished the call."
_PASSED_ON = "It had done things that cannot be taken back, so the error is passed on."
_Run = Callable[[], Any]


class VariantFailed(Exception):
    """The debugger's copy of a graph has failed where the program's own would not have."""


def finish_call(
    agent: Agent, wrapper: Wrapper, args: list[Any], error: Exception, untouched: _Run, record: Callable[..., None]
) -> list[Any]:
    """Return the function's outputs and detach the debugger, or raise the error that the program is due.

    `record` is told what the variables held before the failed call, and what each unrepeatable op gave.
    """
    taken = None
    with agent.error_boundary:
        taken = wrapper.take_staged()
    saved = taken or {}
    staged = ((places, values) for key, places in wrapper.staged.items() for values in saved.get(key, ()))
    earlier = {place: value for places, values in staged for place, value in zip(places, values, strict=True)}
    record(earlier=earlier, effects={key: each[0] for key, each in saved.items() if len(each) == 1})
    failed = _FAILED_NODE.findall(str(error))
    if any(name == each or name.endswith(f"/{each}") for name in failed for each in wrapper.staging.effects):
        raise error
    is_ours = any(OWN_NODES in name for name in failed)
    # One of the program's own ops can fail because of a variant. That needs more memory, XLA may refuse to compile it,
    # and plain kernels refuse some things that XLA lets pass, such as an index out of range.
    may_be_ours = isinstance(error, tf.errors.ResourceExhaustedError) or "xla" in str(error).lower()
    if BEGUN in saved and not (is_ours or may_be_ours or wrapper.variant.left_xla):
        raise error
    if taken is None or (BEGUN in saved and (wrapper.staging.misses_effects or wrapper.misses_variables)):
        if is_ours:
            _detach(agent, wrapper.function, error, _PASSED_ON)
        raise error
    for place, value in earlier.items():
        assign_variable(args[place], value)
    effects = {key: each for key, each in saved.items() if key != BEGUN and key not in wrapper.staged}
    error.__traceback__ = None
    outputs = _Resumption(effects).call(wrapper.function, args, Scope()) if effects else untouched()
    _detach(agent, wrapper.function, error, _FINISHED)
    return list(outputs or ())


def taking_apart(
    agent: Agent, function: Function, args: list[Any], step_through: _Run, untouched: _Run, may_repeat: _Run
) -> list[Any]:
    """Run an XLA function step by step with plain kernels, or all over again under XLA if one of them refuses.

    Such a function can change nothing but its variables.
    """
    written = written_variables(function, args)
    earlier = {place: TensorValue(read_variable(args[place], dtype)).snapshot() for place, dtype in written.items()}
    try:
        return list(step_through())
    except tf.errors.OpError as error:
        if not may_repeat():
            raise
        for place, value in earlier.items():
            assign_variable(args[place], value.raw)
        outputs = untouched()
        _detach(agent, function, error, _FINISHED)
        return list(outputs or ())


def _detach(agent: Agent, function: Function, error: Exception, outcome: str) -> None:
    with agent.error_boundary:
        raise VariantFailed(f"The debugger's copy of {function.graph.name} failed. {outcome}") from error


class _Resumption(Interpreter):
    """A second run of a function, which does not repeat the ops whose results the failed call has left."""

    def __init__(self, saved: dict[Hashable, list[list[Any]]]) -> None:
        self._saved = saved

    def call(self, function: Function, args: list[Any], scope: Scope) -> list[Any]:
        nodes = ((inner.name, node.name) for inner, _ in function.walk() for node in inner.nodes)
        with private.unobserved():
            if any(map(self._saved.get, nodes)):
                return super().call(function, args, scope)
            return private.call_as(function.atomic, function.name, args, function.output_count)

    def run_node(self, function: Function, node: Any, inputs: list[Any], scope: Scope) -> list[Any]:
        results = self._saved.get((function.name, node.name))
        return results.pop(0) if results else super().run_node(function, node, inputs, scope)
