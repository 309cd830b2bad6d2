"""A recorded call, and the references that stand for the tensors among its arguments."""

import bisect
import copy
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

import torch
from msgspec import Struct

from ....agent.stacks import RawStack
from ....schema.moment import Moment
from .. import private
from ..values import tensors_in
from .caches import EarlierCache, is_cache, noted
from .context import CallContext

_DEEPEST = 6
_DEEPEST_OBJECT = 3
PLAIN = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.device, torch.Size})
_OPAQUE = (torch.nn.Module, torch.optim.Optimizer, type, ModuleType)

# An `op` is one PyTorch function, and `python` runs Python code, such as a module's. A `backward` writes to the
# weights' `.grad`. `gradients` reads or changes those.
Role = Literal["op", "python", "backward", "gradients"]


class Call(Struct, eq=False):
    """One call at a step's top level. It is made as the call begins, so the latest may still be running."""

    name: str
    role: Role
    function: Any
    stack: RawStack
    moment: Moment
    context: CallContext
    first_node: int  # Autograd numbers its nodes in order. The call made those from this one to `end_node`.
    needs_gradients: bool  # It cannot run unless the earlier backward passes have.
    input_name: str  # If it is a model's call, the tab has this name for its arguments.
    inputs: list["MadeTensor | HeldTensor"] = []
    sources: list["Call"] = []  # A backward pass through it goes on into these.
    args: Any = ()
    kwargs: Any = None
    results: Sequence["MadeTensor"] = ()
    end_node: int | None = None
    gives_target: bool = False  # It changed its first argument and gave nothing back, so that is its result.
    losses: Sequence[Any] = ()  # Its backward passes began at these. None stands for what is no loss.
    frees_graph: bool = False
    is_scaled: bool = False  # Its backward pass began at a multiple of those losses.
    is_reached: bool = False  # A backward pass has gone through it.
    is_compiled: bool = False  # Some of it ran as compiled code.
    has_raised: bool = False
    ended_at: int = 0  # Traced ops are numbered in the order they ran, and those of its backward pass come before this.
    cuts: int = 0  # It has outlived this many checks.

    def arguments(self, value_of: Callable[[Any], Any]) -> tuple[Any, dict[str, Any]]:
        """Rebuild its arguments, with `value_of(reference)` in the place of each tensor."""
        return _unpack(self.args, value_of), {name: _unpack(each, value_of) for name, each in self.kwargs.items()}

    def refer_to(self, others: Mapping[Any, "HeldTensor"]) -> None:
        """Put these in the place of some of its references."""
        self.args, self.kwargs = _swapped(self.args, others), {k: _swapped(v, others) for k, v in self.kwargs.items()}
        self.inputs = [others.get(each, each) for each in self.inputs]

    def note_compiled(self) -> None:
        self.is_compiled = True

    def note_raised(self) -> None:
        self.has_raised = True

    def note_backward(self, losses: Sequence[Any], frees_graph: bool, is_scaled: bool) -> None:
        self.losses = [*self.losses, *losses]
        self.frees_graph = frees_graph
        self.is_scaled = is_scaled

    def note_backward_end(self, order: int) -> None:
        self.ended_at = order


class MadeTensor(Struct, eq=False):
    """A tensor that a recorded call made. It is not kept alive, since a replay makes it again."""

    call: Call
    tensor: weakref.ref[Any]
    version: int | None  # It is None if a replay is not expected to give the same value.
    requires_grad: bool
    scalar: Any = None  # A floating-point scalar costs nothing to keep, and may be a loss.
    tested: Any = None  # The program is testing it for NaNs, and may have let go of it by the time of the answer.

    def real(self) -> Any:
        return next((each for each in (self.scalar, self.tested) if each is not None), self.tensor())


class HeldTensor(Struct, eq=False):
    """A tensor from outside the recorded calls, such as a batch or a weight. It is kept alive for a replay."""

    tensor: Any
    version: int
    requires_grad: bool
    passes_before: int
    node: int | None = None  # The number of its autograd node, if it has one.
    copy: Any = None
    maker: Call | None = None  # It left this call by a side door, such as a hook or an attribute.

    def real(self) -> Any:
        return self.tensor if self.copy is None else self.copy


class Packed(Struct, eq=False):
    """The copy of a dict, a dataclass or a similar object, which the call may have changed since."""

    original: Any
    parts: dict[Any, Any]


def makers_of_inputs(call: Call) -> Iterator[Call]:
    return filter(None, (each.call if isinstance(each, MadeTensor) else each.maker for each in call.inputs))


def maker_of(node: int, calls: Sequence[Call]) -> Call | None:
    """Return the call that made the autograd node of this number."""
    after = bisect.bisect_right(calls, node, key=operator.attrgetter("first_node"))
    return calls[after - 1] if after and node < (calls[after - 1].end_node or 0) else None


def pack(item: Any, refer: Callable[[Any], Any], depth: int = 0) -> Any:
    """Copy the containers in an argument, with `refer(tensor)` in place of each tensor."""
    if isinstance(item, torch.Tensor):
        return refer(item) if private.is_tensor(item) else item
    kind = type(item)
    if kind in PLAIN or depth > _DEEPEST:
        return item
    if isinstance(item, list | tuple):
        return _like(item, [pack(each, refer, depth + 1) for each in item])
    if isinstance(item, dict):
        return Packed(item if kind is not dict else {}, {k: pack(v, refer, depth + 1) for k, v in item.items()})
    if is_cache(item) and not torch.is_grad_enabled():
        return noted(item)
    if depth < _DEEPEST_OBJECT and not callable(item) and not isinstance(item, _OPAQUE):
        fields = {name: each for name, each in getattr(item, "__dict__", {}).items() if list(tensors_in(each))}
        if fields:
            return Packed(item, {name: pack(each, refer, _DEEPEST_OBJECT) for name, each in fields.items()})
    return item


def _unpack(item: Any, value_of: Callable[[MadeTensor | HeldTensor], Any]) -> Any:
    if isinstance(item, MadeTensor | HeldTensor):
        return value_of(item)
    if isinstance(item, list | tuple) and type(item) not in PLAIN:
        return _like(item, [_unpack(each, value_of) for each in item])
    if not isinstance(item, Packed):
        return item.rebuilt() if isinstance(item, EarlierCache) else item
    rebuilt = copy.copy(item.original)
    for key, part in item.parts.items():
        (rebuilt if isinstance(rebuilt, dict) else vars(rebuilt))[key] = _unpack(part, value_of)
    return rebuilt


def _swapped(item: Any, others: Mapping[Any, HeldTensor]) -> Any:
    if isinstance(item, list | tuple) and type(item) not in PLAIN:
        return _like(item, [_swapped(each, others) for each in item])
    if isinstance(item, Packed):
        return Packed(item.original, {key: _swapped(part, others) for key, part in item.parts.items()})
    return others.get(item, item) if isinstance(item, MadeTensor) else item


def _like(sequence: Any, items: list[Any]) -> Any:
    """Return the items in the same kind of sequence. A subclass's constructor is unknown, so its base class serves."""
    if isinstance(sequence, list):
        return items
    return tuple.__new__(type(sequence), items) if hasattr(sequence, "_fields") else tuple(items)
