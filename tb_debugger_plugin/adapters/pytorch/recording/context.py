"""What a call's result depends on besides its arguments: noted as the call begins, and brought back for a replay."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec import Struct

from ....tensors.limits import MIB
from ...common.identity import IdentityMap
from .. import private
from ..accelerators import autocast_devices
from ..generators import Generators

_LARGEST_ATTRIBUTE = 4 * MIB
_FRAMEWORKS = ("torch.", "keras.", "deepspeed.")


class _Plan:
    """What to note before a call of one module. It is made anew at calls 1, 2, 4 and so on."""

    def __init__(self, root: Any, calls: int) -> None:
        self.calls = calls
        # A framework's own layers keep their state in buffers. A large tensor is left out, so that it can be freed.
        self.stateful = [
            (weakref.ref(module), [name for name, item in vars(module).items() if _is_large(item)])
            for module in root.modules()
            if not type(module).__module__.startswith(_FRAMEWORKS) or private.has_hooks(module)
        ]
        self.draws = bool(self.stateful) or any(map(_may_draw, root.modules()))


class ContextReader:
    """The reader of each call's context. A forward pass may keep a count or a hidden state in an attribute."""

    def __init__(self) -> None:
        self._plans: IdentityMap[_Plan] = IdentityMap()

    def take(self, module: Any, runs_python: bool, draws: bool) -> "CallContext":
        with_gradients = torch.is_grad_enabled()
        autocast = autocast_dtypes() if private.is_any_autocast_on() else None
        infers = not with_gradients and torch.is_inference_mode_enabled()
        if module is None:
            return CallContext(
                with_gradients, infers, autocast, Generators(runs_python) if draws or runs_python else None
            )
        plan = self._plans.get(module)
        calls = plan.calls + 1 if plan else 1
        if plan is None or not calls & (calls - 1):
            plan = self._plans[module] = _Plan(module, calls)
        plan.calls = calls
        copies = []
        for part, omitted in plan.stateful:
            if (stateful := part()) is not None:
                copies.append((stateful.__dict__, copy := stateful.__dict__.copy()))
                for name in omitted:
                    copy.pop(name, None)
        # A framework's own layers draw from no generator but PyTorch's.
        generators = Generators(with_host=bool(copies)) if plan.draws or draws else None
        return CallContext(with_gradients, infers, autocast, generators, copies, module, private.is_training(module))


def _may_draw(layer: Any) -> bool:
    is_known = type(layer).__module__.startswith("torch.nn.modules.") and not getattr(layer, "dropout", 0)
    return not is_known or any(word in type(layer).__name__ for word in ("Dropout", "RReLU", "Fractional"))


def _is_large(item: object) -> bool:
    return isinstance(item, torch.Tensor) and item.numel() * item.element_size() > _LARGEST_ATTRIBUTE


@contextmanager
def rewinding(contexts: Iterable["CallContext"]) -> Iterator[None]:
    """Put back after the block the attributes that these contexts rewind, whatever else may or may not restore them."""
    copies = (pair for each in contexts for pair in each.attributes or ())
    moved = [
        (now, key, now[key])
        for now, earlier in copies
        for key in earlier
        if now.get(key, earlier[key]) is not earlier[key]
    ]
    try:
        yield
    finally:
        for attributes, key, item in moved:
            attributes[key] = item


class CallContext(Struct, frozen=True):
    """The modes, generators and attributes that a call began with."""

    records_gradients: bool
    is_in_inference_mode: bool = False  # Outside it, the tensors that were made in it cannot be written to.
    autocast: dict[str, Any] | None = None  # This has the dtype for each type of device on which it was on.
    generators: Generators | None = None
    attributes: list[tuple[dict[str, Any], dict[str, Any]]] | None = None
    module: Any = None  # This is the module that was called.
    was_training: bool = False

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Run the block in this context. The caller puts the generators and the attributes back as they are now."""
        if self.generators:
            self.generators.restore()
        if self.module is not None and private.is_training(self.module) != self.was_training:
            for module in self.module.modules():
                vars(module)["training"] = self.was_training
        for attributes, earlier in self.attributes or ():
            attributes.update(earlier)
        autocast = self.autocast or {}
        with ExitStack() as stack:
            if self.is_in_inference_mode:
                stack.enter_context(torch.inference_mode())
            stack.enter_context(torch.set_grad_enabled(self.records_gradients))
            for device in autocast.keys() | autocast_dtypes().keys():
                # The cache would hand the replay's casts to the real step, or the real step's to the replay.
                stack.enter_context(torch.autocast(device, autocast.get(device), device in autocast, False))
            yield


def autocast_dtypes() -> dict[str, Any]:
    return {each: torch.get_autocast_dtype(each) for each in autocast_devices() if torch.is_autocast_enabled(each)}
