"""Health's evidence on what reaches an update: which weights the optimizers have, and which backward passes."""

from collections.abc import Iterable
from typing import Any

from ...agent.contract import Agent, Placement
from ...agent.stacks import resolved, user_variables
from ...schema.catalog import Line, user_line
from ..common.identity import IdentityMap
from . import private
from .models import Models, own_weights
from .recording.calls import Call
from .values import TorchValue, is_readable


class Passes:
    """The backward passes since the last update. Those are lost whose gradients are zeroed before anything uses them.

    A program that reads a `.grad` or moves a weight meanwhile has a use of its own for them, as SAM or an attack has.
    """

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self.is_overheard = False  # The program has put a hook on a backward pass, as Grad-CAM does.
        self.forget()

    def forget(self) -> None:
        self._count = 0
        self._written: IdentityMap[int] = IdentityMap()  # Each weight that they reach, with its version.
        self._zeroed_at: Line | None = None

    def began(self, writes_gradients: bool) -> None:
        self.settle()
        self._count += writes_gradients

    def wrote(self, weights: Iterable[Any]) -> None:
        for weight in weights:
            self._written[weight] = private.version(weight)

    def call_recorded(self, call: Call, result: Any) -> None:
        self.is_overheard |= call.name == "register_hook"
        if call.role != "gradients":
            return
        if call.name == "grad" and result is not None:
            self.forget()
        elif call.name in ("grad", "zero_grad") and self._count:
            self._zeroed_at = user_line(resolved(call.stack))

    def settle(self) -> None:
        """Look at what is left of them, ahead of another pass or an update."""
        line, self._zeroed_at = self._zeroed_at, None
        is_open = self._written.entries and not self.is_overheard
        if line and is_open and all(_is_lost(*each) for each in self._written.items()):
            self._agent.health.passes_discarded(self._count, line)
            self.forget()


def _is_lost(weight: Any, version: int) -> bool:
    """A library may keep the gradient in an attribute, as Opacus and Megatron do, or take it in a hook."""
    is_gone = weight.grad is None or (is_readable(weight.grad) and TorchValue(weight.grad).norm() == 0)
    is_kept = any("grad" in name for name in vars(weight)) or private.has_gradient_hooks(weight)
    return is_gone and not is_kept and private.version(weight) == version


def placements(models: Models, optimizers: Iterable[Any]) -> dict[str, Placement]:
    """Say of each named weight whether an optimizer has it, and if not then why."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    held = {id(weight): group for group in groups for weight in group["params"]}
    owned = {id(each) for root, _ in models.roots() for each in root.parameters()}
    named = list(models.weight_names.items())
    # An optimizer has these, which belong to no model and no variable: master copies, or weights that were replaced.
    strays = [each for each, _ in named if id(each) in held and id(each) not in owned]
    variables = {id(item) for _, item in user_variables()} if strays else ()
    strays = [each for each in strays if id(each) not in variables and not models.unregistered.get(each)]
    masters = [each for each in strays if each.grad is not None]
    unused = {id(each) for each in strays if each.grad is None}
    alive = (each for module, _ in models.made_at.items() for each in own_weights(module))
    has_replaced = bool(unused and unused.difference(map(id, alive)))
    found: dict[str, Placement] = {}
    for weight, name in named:
        if group := held.get(id(weight)):
            is_paused = isinstance(rate := group.get("lr"), int | float) and rate == 0
            found.setdefault(name, "aside" if id(weight) in unused else "paused" if is_paused else "held")
        elif any(each.shape == weight.shape or each.element_size() > weight.element_size() for each in masters):
            found[name] = "aside"
        else:
            found[name] = (
                "unregistered" if models.unregistered.get(weight) else "replaced" if has_replaced else "left_out"
            )
    return found
