"""This calls a variant, and if the variant is to blame for an error, finishes the call with the function itself."""

import re
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from .. import private
from ..values import TensorValue, assign_variable, read_variable
from .annotations import Setting
from .definitions import OWN_NODES
from .functions import Function, Key
from .interpreter import Interpreter, run_alone
from .stash import Stash
from .variants import Variant
from .wrapper import BEGUN, Wrapper, written_variables

_FAILED_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_FINISHED = "The function's own graph has finished the call."
_PASSED_ON = "It had done things that cannot be taken back, so the error is passed on."

# It is told what the variables held before a failed call, by their position, and what each unrepeatable op gave.
Note = Callable[[dict[int, Any], dict[Hashable, list[Any]]], None]


class VariantFailed(Exception):
    """The debugger's copy of a graph has failed where the program's own would not have."""


class Recovery:
    """It deals with the failures of one variant.

    An error that may be the variant's is put to the test: the variables are put back, and the function's own trace
    runs, with the recorded result in place of each op that must not run twice. If that fails too, the error is the
    program's.
    """

    def __init__(self, function: Function, variant: Variant, wrapper: Wrapper, stash: Stash) -> None:
        self._function, self._variant, self._wrapper, self._stash = function, variant, wrapper, stash
        self._running, self._lock = 0, threading.Lock()
        self._is_shared = False  # Two threads have been in it at once, so the stash may be the other one's.

    def call(self, args: list[Any]) -> list[Any]:
        with self._lock:
            self._is_shared |= self._running > 0
            self._running += 1
        try:
            return private.call_as(self._function.atomic, self._wrapper.name, args, self._wrapper.outputs)
        finally:
            with self._lock:
                self._running -= 1

    def finish(
        self,
        error: Exception,
        args: list[Any],
        untouched: Callable[[], Any],
        boundary: AbstractContextManager[None],
        note: Note,
    ) -> list[Any]:
        """Gives the function's outputs and detaches the debugger, or raises the error that the program is due."""
        with self._lock:
            is_shared = self._is_shared or self._running > 0
            saved = {} if is_shared else self._stash.take()
        note(self._earlier(saved), {key: each[0] for key, each in saved.items() if len(each) == 1})
        failed = _FAILED_NODE.findall(str(error))
        if any(name == each or name.endswith(f"/{each}") for name in failed for each in self._stash.effects):
            raise error
        is_ours = any(OWN_NODES in name for name in failed)
        if BEGUN in saved and not (is_ours or self._may_be_ours(error)):
            raise error
        if is_shared or (BEGUN in saved and (self._stash.misses_effects or self._wrapper.misses_variables)):
            if is_ours:
                _detach(self._function, error, boundary, _PASSED_ON)
            raise error
        with private.unobserved():
            for place, value in self._earlier(saved).items():
                assign_variable(args[place], value)
        saved = {key: each for key, each in saved.items() if key != BEGUN and key not in self._wrapper.stashed}
        error.__traceback__ = None
        outputs = _Resumption(saved).run(self._function, args) if saved else untouched()
        _detach(self._function, error, boundary, _FINISHED)
        return list(outputs or ())

    def _earlier(self, saved: dict[Hashable, list[list[Any]]]) -> dict[int, Any]:
        stashed = ((places, values) for key, places in self._wrapper.stashed.items() for values in saved.get(key, ()))
        return {place: value for places, values in stashed for place, value in zip(places, values, strict=True)}

    def _may_be_ours(self, error: Exception) -> bool:
        """One of the program's own ops can fail because of a variant.

        The variant needs more memory, XLA may refuse to compile it, and plain kernels refuse some things that XLA lets
        pass, such as an index out of range.
        """
        is_from_xla = "xla" in str(error).lower()
        return isinstance(error, tf.errors.ResourceExhaustedError) or is_from_xla or self._variant.left_xla


def taking_apart(
    function: Function,
    args: list[Any],
    step_through: Callable[[], list[Any]],
    untouched: Callable[[], Any],
    may_repeat: Callable[[], bool],
    boundary: AbstractContextManager[None],
) -> list[Any]:
    """Runs an XLA function step by step with plain kernels, or all over again under XLA if one of them refuses.

    Such a function can change nothing but its variables.
    """
    written = written_variables(function, args)
    with private.unobserved():
        earlier = {place: TensorValue(read_variable(args[place], dtype)).snapshot() for place, dtype in written.items()}
    try:
        return step_through()
    except tf.errors.OpError as error:
        if not may_repeat():
            raise
        with private.unobserved():
            for place, value in earlier.items():
                assign_variable(args[place], value.raw)
        outputs = untouched()
        _detach(function, error, boundary, _FINISHED)
        return list(outputs or ())


def _detach(function: Function, error: Exception, boundary: AbstractContextManager[None], outcome: str) -> None:
    with boundary:
        raise VariantFailed(f"The debugger's copy of {function.graph.name} failed. {outcome}") from error


class _Resumption(Interpreter):
    """It runs a function again, without repeating the ops whose results the failed call has left."""

    def __init__(self, saved: dict[Hashable, list[list[Any]]]) -> None:
        self._saved = saved

    def run(self, function: Function, args: list[Any]) -> list[Any]:
        with private.unobserved():
            return self.call(function, args, None, Setting())

    def call(self, function: Function, args: list[Any], path: Key | None, setting: Setting) -> list[Any]:
        nodes = ((inner.name, node.name) for inner, _ in function.walk() for node in inner.nodes)
        if any(map(self._saved.get, nodes)):
            return self.step_through(function, args, None, setting)
        return private.call_as(function.atomic, function.name, args, len(function.definition.signature.output_arg))

    def run_node(
        self, function: Function, node: Any, inputs: list[Any], path: Key | None, setting: Setting
    ) -> list[Any]:
        results = self._saved.get((function.name, node.name))
        return results.pop(0) if results else run_alone(function, node, inputs)
