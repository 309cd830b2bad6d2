"""The name by which an equation's author would know it."""

from collections.abc import Hashable
from typing import Any

from .. import private, stacks
from ..analysis.dataflow import CONVERSIONS
from ..analysis.function import TracedFunction

# These only fill, copy or select, so a NaN or an Inf is never computed by one of them.
ONLY_MOVE = (
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad", "select_n"}
    | {"slice", "dynamic_slice", "dynamic_update_slice", "concatenate", "split", "stack", "unstack", "stage"}
    | CONVERSIONS - {"convert_element_type"}  # A narrower dtype can overflow.
)
# JAX calls these on the way to an op, and they say nothing about it.
_PLUMBING = {"op", "bind", "meth", "wrapper", "f_wrapped", "fun_remat", "cache_miss", "__call__"}
_PLUMBING |= {"reraise_with_filtered_traceback"}


def op_name_of(equation: Any) -> str:
    """Return the function of JAX's that the program called, if that is more than one primitive."""
    first = next(iter(stacks.call_site(equation)[1]), "")
    is_public = first.isidentifier() and not first.startswith("_") and first not in _PLUMBING
    if private.is_library_call(equation):
        return str(private.opened(private.body_of(equation))[0].debug_info.func_name).lstrip("_")
    return first if is_public else ""


class ForwardOps:
    """The ops of the forward pass, for finding the one that an op of the backward pass is the derivative of."""

    def __init__(self, function: TracedFunction) -> None:
        self._names: dict[Hashable, str] = {}
        self._ops: set[tuple[int, str]] = set()
        for equation, *_ in function.flow.operations:
            if id(equation) in function.forward:
                name = equation.primitive.name
                self._ops.add((id(equation.source_info.traceback), name))
                site = stacks.call_site(equation)[0]
                if site not in self._names or name not in ONLY_MOVE:
                    self._names[site] = op_name_of(equation) or name

    def name_behind(self, equation: Any) -> str:
        return self._names.get(stacks.call_site(equation)[0], "")

    def is_repeated_by(self, equation: Any) -> bool:
        """Return whether the equation is one of them, which `jax.checkpoint` runs again in the backward pass."""
        return (id(equation.source_info.traceback), equation.primitive.name) in self._ops
