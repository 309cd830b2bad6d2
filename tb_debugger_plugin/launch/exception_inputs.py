"""The layer that was running when an exception came, and the tensors that it was given, read from the frames.

A traceback keeps its frames alive, so nothing has to be kept ahead of time. None of the program's code is run.
"""

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType
from typing import Any

from ..adapters.common.layers import named_inputs
from ..adapters.registry import value_of
from ..agent import sources
from ..agent.contract import Adapter, NamesLayers
from ..agent.faults.exceptions.diagnosis import Inputs
from ..agent.faults.exceptions.tracebacks import Raised
from ..agent.values import Value
from ..schema.catalog import Line, library_line, user_line
from ..tensors.limits import MIB

_MISSING = object()
_LARGEST = 256 * MIB  # A line such as `model.fit(x, y)` names a whole data set.


def inputs_of(raised: Raised, adapters: Sequence[Adapter]) -> Inputs:
    frames = [frame for frame, _ in raised.frames]
    calls = _layer_calls(frames, adapters)
    own, library = user_line(raised.stack), library_line(raised.stack)
    found = [*_named_on(library, frames), *_named_on(own, frames)]
    layer, batch = "", {}
    if calls:
        (layer, _), args, kwargs = calls[-1]
        found += named_inputs(args, kwargs, "the layer's input", _is_tensor).items()
        (_, input_name), args, kwargs = calls[0]
        batch = named_inputs(args, kwargs, input_name, _is_tensor) if input_name else {}
    operands: dict[str, Value | str] = {}
    for place, (label, tensor) in enumerate(found):
        if not any(tensor is earlier for _, earlier in found[:place]):
            operands[f"{label} (outer)" if label in operands else label] = _read(tensor)
    return Inputs(layer, operands, {name: each for name in batch if isinstance(each := _read(batch[name]), Value)})


def _layer_calls(frames: list[FrameType], adapters: Sequence[Adapter]) -> list[tuple[tuple[str, str], Any, Any]]:
    """Return each running layer's names and arguments, outermost first.

    The arguments are those in the framework's own frame, since a `forward` often gives its parameter a new value.
    """
    calls, latest = [], None
    for frame in frames:
        names = frame.f_locals
        layer, args, kwargs = names.get("self"), names.get("args"), names.get("kwargs")
        is_call = "call" in frame.f_code.co_name and isinstance(args, tuple | list) and isinstance(kwargs, dict)
        found = (each.names_of(layer) for each in NamesLayers.among(adapters))
        if is_call and layer is not latest and (known := next(filter(None, found), None)):
            calls.append((known, args, kwargs))
            latest = layer
    return calls


def _named_on(line: Line | None, frames: list[FrameType]) -> Iterator[tuple[str, Any]]:
    """Return the tensors that the line's statement reads. AutoGraph runs a copy of `f` that is called `tf__f`."""
    if line is None:
        return
    for frame in reversed(frames):
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if name in (line.function, f"tf__{line.function}") and (sources.name_of(file) == line.file or "tf__" in name):
            for node in sorted(_read_by(line), key=lambda node: (node.lineno, node.col_offset)):
                if _is_tensor(item := _look_up(node, {**frame.f_globals, **frame.f_locals})):
                    yield ast.unparse(node), item
            return


def _read_by(line: Line) -> Sequence[ast.expr]:
    """Return the expressions that a line reads. Of a compound statement, such as a loop, only the head counts."""
    with suppress(SyntaxError, ValueError):
        tree = ast.parse("\n".join(sources.lines_of(line.file)))
        every = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
        statements = [node for node in every if node.lineno <= line.line <= (node.end_lineno or 0)]
        for statement in statements[-1:]:
            parts = [each for each in ast.iter_child_nodes(statement) if not isinstance(each, ast.stmt)]
            targets = [statement.target] if isinstance(statement, ast.AugAssign) else []
            nodes = (node for part in parts for node in ast.walk(part))
            places = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Subscript))
            return targets + [node for node in places if isinstance(node.ctx, ast.Load)]
    return []


def _look_up(node: ast.expr, names: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return names.get(node.id, _MISSING)
    if isinstance(node, ast.Attribute):
        with suppress(AttributeError):
            fields = object.__getattribute__(_look_up(node.value, names), "__dict__")
            # PyTorch keeps a module's parts in tables, and Keras a layer's kernel behind a property.
            tables = (fields, *(fields.get(each, {}) for each in ("_parameters", "_buffers", "_modules")))
            return next((each[key] for each in tables for key in (node.attr, f"_{node.attr}") if key in each), _MISSING)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        with suppress(LookupError, TypeError):
            container = _look_up(node.value, names)
            return container[node.slice.value] if type(container) in (dict, list, tuple) else _MISSING
    return _MISSING


def _is_tensor(item: object) -> bool:
    return hasattr(type(item), "shape") and hasattr(type(item), "dtype")


def _read(tensor: Any) -> Value | str:
    try:
        if (value := value_of(tensor)).nbytes > _LARGEST:
            return f"{value.dtype} {list(value.shape)}, too large to keep"
        value.summary()
    except Exception:  # It is a symbol of a function that was being traced, or its device has failed.
        dtype = getattr(tensor.dtype, "name", str(tensor.dtype).removeprefix("torch."))
        return f"{dtype} {_shape_of(tensor)}, with no value to read"
    return value


def _shape_of(tensor: Any) -> str:
    with suppress(ValueError, TypeError, RuntimeError):
        return str(list(tensor.shape))
    return "of an unknown shape"
