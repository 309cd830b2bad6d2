"""Breakpoints on the lines of a graph, whose Python does not run. Each is a tap point after the ops that it made."""

import itertools
from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from ....agent.contract import MarkedLines
from ....schema.catalog import Line, TensorInfo
from ...common.breakpoint_lines import Stack, hits_of
from .. import private
from ..values import has_numbers, inside_function, lines_of
from .annotations import Symbol, TapPoint

_MOST_RESULTS = 16
_UNINTERESTING = ("Const", "ReadVariableOp", "Placeholder")


def line_points(ops: list[Any], references: Container[str], marked: MarkedLines) -> list[TapPoint]:
    """Return a point for each run of a marked line: ops in a row that were made beneath the same calls."""
    hits_in = hits_of(marked)
    ops = sorted(ops, key=private.position_of)
    hits = [_in_this_graph(inside_function(lines_of(op.traceback)), hits_in) for op in ops]
    points = []
    running: dict[tuple[Line, ...], list[Any]] = {}
    for op, own in zip([*ops, None], [*hits, []], strict=True):
        for stack in [each for each in running if each not in own]:
            made = running.pop(stack)
            points.append(TapPoint("line", private.position_of(made[-1]), _results(references, made), stack))
        for stack in own:
            running.setdefault(stack, []).append(op)
    return sorted(points, key=lambda point: (point.position, -len(point.stack)))


def _in_this_graph(stack: Stack, hits_in: Callable[[Stack], list[Stack]]) -> list[Stack]:
    """Return the stack's hits, without those in frames from before this graph was begun, which belong to another."""
    begun = max((place for place, line in enumerate(stack) if private.begins_graph(line)), default=len(stack))
    return [each for each in hits_in(stack) if len(each) - 1 > begun]


def _results(references: Container[str], ops: list[Any]) -> tuple[Symbol, ...]:
    """Return the ops' results, last first, each named after the type of its op."""
    tensors = (each for op in reversed(ops) if op.type not in _UNINTERESTING for each in op.outputs)
    readable = (each for each in tensors if has_numbers(each.dtype) and each.name in references)
    counts: Counter[str] = Counter()
    symbols = []
    for tensor in itertools.islice(readable, _MOST_RESULTS):
        counts[kind := tensor.op.type] += 1
        symbols.append(Symbol(TensorInfo(kind if counts[kind] == 1 else f"{kind}_{counts[kind]}", "op"), (tensor,)))
    return tuple(symbols)
