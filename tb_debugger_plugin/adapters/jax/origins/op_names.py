"""This gives an equation the name that its author would know it by."""

from collections.abc import Hashable
from typing import Any

from .. import lines, private
from ..analysis.program import Program

# These only fill, copy or select, so a NaN or an Inf is never computed by one of them.
ONLY_MOVE = frozenset(
    [
        "broadcast_in_dim",
        "reshape",
        "squeeze",
        "transpose",
        "rev",
        "slice",
        "dynamic_slice",
        "dynamic_update_slice",
        "concatenate",
        "split",
        "pad",
        "select_n",
        "copy",
        "copy_p",
        "stop_gradient",
        "sharding_constraint",
        "reshard",
        "device_put",
        "name",
        "stack",
        "unstack",
        "tile",
        "stage",
    ]
)
_PLUMBING = frozenset(
    [
        "op",
        "reraise_with_filtered_traceback",
        "cache_miss",
        "__call__",
        "bind",
        "meth",
        "wrapper",
        "f_wrapped",
        "fun_remat",
    ]
)


def function_of(equation: Any) -> str:
    """Gives the function of JAX's that the program called, if that is more than one primitive."""
    first = next(iter(lines.call_site(equation)[1]), "")
    is_public = first.isidentifier() and not first.startswith("_") and first not in _PLUMBING
    if private.is_library_call(equation):
        return str(private.opened(private.body_of(equation))[0].debug_info.func_name).lstrip("_")
    return first if is_public else ""


class ForwardOps:
    """It finds the op of the forward pass that an op of the backward pass is the derivative of."""

    def __init__(self, program: Program) -> None:
        self._names: dict[Hashable, str] = {}
        self._ops: set[tuple[int, str]] = set()
        for equation, *_ in program.flow.steps:
            if id(equation) in program.forward:
                name = equation.primitive.name
                self._ops.add((id(equation.source_info.traceback), name))
                site = lines.call_site(equation)[0]
                if site not in self._names or name not in ONLY_MOVE:
                    self._names[site] = function_of(equation) or name

    def name_behind(self, equation: Any) -> str:
        return self._names.get(lines.call_site(equation)[0], "")

    def is_repeated_by(self, equation: Any) -> bool:
        """`jax.checkpoint` runs the forward pass's ops again during the backward pass."""
        return (id(equation.source_info.traceback), equation.primitive.name) in self._ops
