"""No Python line runs when a graph does. So a breakpoint on one becomes a tap point after the ops that it made."""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any

from ....agent.contract import MarkedLines
from ....schema.catalog import Line, TensorInfo
from ...common.breakpoint_lines import Stack, hits_of
from .. import private
from ..values import has_numbers, inside_function, lines_of
from .annotations import Slot, TapPoint
from .functions import Function

_MOST_RESULTS = 16
_UNINTERESTING = ("Const", "ReadVariableOp", "Placeholder")


def has_line_points(function: Function, marked: MarkedLines) -> bool:
    """It looks into the functions that this one calls too."""
    return bool(marked) and any(line_points(each, marked) for each, _ in function.walk())


def line_points(function: Function, marked: MarkedLines) -> list[TapPoint]:
    if function.line_points[0] != marked:
        function.line_points = marked, _find(function, marked) if marked else []
    return function.line_points[1]


def _find(function: Function, marked: MarkedLines) -> list[TapPoint]:
    """Ops that follow each other and were made beneath the same calls are one run of the line."""
    hits_in = hits_of(marked)
    ops = sorted((function.op(node.name) for node in function.nodes), key=private.position_of)
    hits = [_in_this_graph(inside_function(lines_of(op.traceback)), hits_in) for op in ops]
    points = []
    running: dict[tuple[Line, ...], list[Any]] = {}
    for op, own in zip([*ops, None], [*hits, []], strict=True):
        for stack in [each for each in running if each not in own]:
            made = running.pop(stack)
            points.append(TapPoint("line", private.position_of(made[-1]), _results(function, made), stack))
        for stack in own:
            running.setdefault(stack, []).append(op)
    return sorted(points, key=lambda point: (point.position, -len(point.stack)))


def _in_this_graph(stack: Stack, hits_in: Callable[[Stack], list[Stack]]) -> list[Stack]:
    """Frames from before this graph was begun belong to another."""
    begun = max((place for place, line in enumerate(stack) if private.begins_graph(line)), default=len(stack))
    return [each for each in hits_in(stack) if len(each) - 1 > begun]


def _results(function: Function, ops: list[Any]) -> tuple[Slot, ...]:
    """The last comes first, and each is named after the type of its op."""
    tensors = (each for op in reversed(ops) if op.type not in _UNINTERESTING for each in op.outputs)
    readable = (each for each in tensors if has_numbers(each.dtype) and each.name in function.references)
    counts: Counter[str] = Counter()
    slots = []
    for tensor in itertools.islice(readable, _MOST_RESULTS):
        counts[kind := tensor.op.type] += 1
        slots.append(Slot(TensorInfo(kind if counts[kind] == 1 else f"{kind}_{counts[kind]}", "op"), (tensor,)))
    return tuple(slots)
