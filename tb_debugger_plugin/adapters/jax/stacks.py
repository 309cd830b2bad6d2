"""The stacks that a user is shown for traced code, made of the frames that JAX noted for each equation."""

import itertools
from collections.abc import Hashable
from typing import Any

from ...agent.stacks import RawStack, current_stack, is_own, line_at, raw_stack, resolved
from ...schema.catalog import Line, is_traced
from . import private

# It stands in a stack for all of JAX's frames between a jitted function and its caller.
_JIT = line_at(private.pjit.__file__, private.pjit.make_jit.__code__.co_firstlineno, "jit")


def _lines(frames: RawStack) -> tuple[Line, ...]:
    return resolved([each for each in frames if not private.is_in_jax(each[0].co_filename)])


def stack_here() -> tuple[Line, ...]:
    """Return the stack of code that is being traced."""
    frames = raw_stack()
    places = [place for place, (code, _) in enumerate(frames) if code.co_name == private.TRACES_FOR_JIT]
    return (*_lines(frames[places[-1] :]), _JIT, *_lines(frames[: places[-1]])) if places else _lines(frames)


def stack_of(equation: Any, caller: tuple[Line, ...]) -> tuple[Line, ...]:
    """Return the equation's stack beneath that of its jaxpr's `caller`. Eager code has none: its frames are whole."""
    own = _lines(private.frames_of(equation))
    return (*caller, _JIT, *own) if caller and not is_traced(caller) else (*caller, *own)


def beyond_here(stack: tuple[Line, ...]) -> tuple[Line, ...]:
    """Return the lines of a traced stack that Python is not running now."""
    if _JIT in stack:
        return stack[stack.index(_JIT) :]
    here = (line for line in current_stack() if not private.is_in_jax(line.file))
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(stack, here, strict=False))
    return (_JIT, *stack[len(list(shared)) :])


def call_site(equation: Any) -> tuple[Hashable, list[str]]:
    """Return the expression that called into JAX, and the functions of JAX's beneath it, outermost first.

    An op and the ops of its derivative share that expression.
    """
    functions: list[str] = []
    for code, offset in private.frames_of(equation):
        if not (private.is_in_jax(code.co_filename) or is_own(code.co_filename)):
            return (code, offset), functions[::-1]
        functions.append(code.co_name)
    return None, []
