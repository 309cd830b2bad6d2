"""This watches the weights: as they come, after an update, and after the program writes to them by hand."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ....agent.contract import Gradient, OriginTrace, Suspect
from ....agent.faults import examples
from ....agent.faults.origins import TracedOp, bad_rows, chain_to, entering, listed, next_order, relabel_after
from ....agent.stacks import RawStack, current_stack, raw_stack, resolved
from ....agent.values import Flaws
from ....schema.catalog import Line
from ...common.identity import IdentityMap
from .. import private
from ..models import Models
from ..values import TorchValue, is_readable, storage_of
from .safe_updates import Risk, SafeUpdates
from .sums import read_sums
from .tracer import Tracer

_UNTRACED = "Its gradients and settings were ordinary, so its state or the weight was out of range beforehand."


class Weights:
    """It gives the weights that need a look, and says where a bad one got its value."""

    tracer: Tracer  # The tracer's provenance asks this object about weights, so it is set afterwards.

    def __init__(self, models: Models) -> None:
        self.risk: Risk = "safe"  # This is that of the running or the latest update.
        self.unread: list[Suspect] = []  # An update on an accelerator has changed these, and the next check reads them.
        self._models, self._safe_updates = models, SafeUpdates()
        self._came_flawed: IdentityMap[bool] = IdentityMap()
        self.bad_from_start: list[Suspect] = []
        self._update: tuple[str, RawStack] | None = None
        # Ops are numbered in the order they ran. These numbers tell the program's own writes from an optimizer's.
        self._checked = 0
        self._written_since: int | None = None

    def look_at_new(self) -> None:
        """A weight may hold a NaN before any training, and then no op is to blame."""
        models = self._models
        unseen, models.new_weights = [each for each, _ in models.new_weights.items()], IdentityMap()
        new = [(each, name) for each in unseen if (name := models.weight_names.get(each))]
        new = [(each, name) for each, name in new if self._came_flawed.get(each) is None]
        is_clean = math.isfinite(read_sums((), [each for each, _ in new]).norm)
        for weight, name in new:
            flaws = Flaws() if is_clean or not is_readable(weight) else TorchValue(weight).flaws()
            self._came_flawed[weight] = bool(flaws)
            if flaws:
                self._note_flawed(weight, name, flaws)
            if weight.requires_grad and (flaws.nan or flaws.pos_inf):  # A weight may use -Inf as a mask.
                self.bad_from_start.append(Suspect("weight", name, weight))

    def _note_flawed(self, weight: Any, name: str, flaws: Flaws) -> None:
        """Ops that only carried the values here explain nothing. One that computed them is still the origin."""
        provenance, shard = self.tracer.provenance, private.local_shard(weight)
        self.tracer.pending.settle()
        source = provenance.source_of(shard)
        if source and chain_to(source)[0].computed:
            source.remark = f"It went into the weight {name}, in {listed('row', bad_rows(TorchValue(shard).numpy()))}."
            return
        provenance.forget([shard])
        if self.tracer.is_tracing:  # Then an op that only selects from the weight is seen as well.
            provenance.explain(shard, flaws, current_stack())

    def backward_ended(self) -> None:
        self._checked = self._checked or next_order()

    def update_begins(self, optimizer: Any, gradient_norm: float) -> None:
        self.risk = self._safe_updates.judge(optimizer, gradient_norm)
        if self.risk != "safe":  # A safe update goes by the line of the first, which never is.
            self._update = f"{type(optimizer).__name__}.step", raw_stack()
        if self.risk == "safe" and self.tracer.provenance.by_storage:
            slots = [each for slots in optimizer.state.values() for each in slots.values()]
            self.risk = "risky" if self.tracer.provenance.touches(slots) else "safe"

    def updated(self, read: Callable[[], list[Gradient]]) -> list[Suspect]:
        """Gives the weights that the update may have spoiled, if a sum shows that there are any."""
        if self.risk == "risky":
            self.tracer.pending.settle()
        self._checked, self._written_since = next_order(), None
        if self.risk == "safe":
            return []
        weights = [
            Suspect("weight", each.name, each.weight) for each in read() if not self._came_flawed.get(each.weight)
        ]
        if self.risk == "ordinary" and weights and self.tracer.is_late(weights[0].tensor):
            self.unread += weights
            return []
        return self._unless_finite(weights)

    def at_end(self) -> list[Suspect]:
        """No later step will show what the last update did."""
        named = self._models.weight_names.items() if self._update else ()
        weights = [Suspect("weight", name, each) for each, name in named if self._came_flawed.get(each) is False]
        return [each for each in self._unless_finite(weights) if self._is_updates_doing(each.tensor)]

    @staticmethod
    def _unless_finite(weights: list[Suspect]) -> list[Suspect]:
        tensors = [each.tensor.detach() for each in weights if is_readable(each.tensor)]  # FSDP frees some.
        return [] if read_sums((), tensors).are_finite else weights

    def written(self) -> Sequence[Suspect]:
        tracer, names = self.tracer, self._models.weight_names
        pending = tracer.pending
        if pending.ops and pending.has_output_in(storage_of(each) for each, _ in names.items() if each.requires_grad):
            pending.settle()
        if not 0 < self._checked < tracer.provenance.latest_order:
            return ()
        since = self._written_since = self._checked
        self._checked = next_order()
        suspects = []
        for weight, name in names.items():
            end = tracer.provenance.source_of(weight) if weight.requires_grad and is_readable(weight) else None
            if end and end.order > since and chain_to(end)[0].computed:
                suspects.append(Suspect("weight", name, weight))
        return suspects

    def trace(self, bad: Suspect) -> OriginTrace:
        shard, value = private.local_shard(bad.tensor), TorchValue(bad.tensor)
        if self._came_flawed.get(bad.tensor) or self.tracer.provenance.source_of(shard):
            end = self.tracer.provenance.explain(shard, value.flaws(), current_stack())
        else:
            end = self._by_update(value)
        if self._written_since is not None:
            relabel_after(end, self._written_since, "optimizer")
        self._came_flawed[bad.tensor] = True
        return OriginTrace(end, examples=examples.unknown("it began in the weights, not in the batch"))

    def source(self, storage: int, flaws: Flaws, stack: tuple[Line, ...]) -> TracedOp | None:
        """No op was seen to make this storage non-finite. Gives what is known, if it is a weight's or a buffer's."""
        for weight, name in self._models.weight_names.items():
            if storage_of(weight) == storage:
                value = TorchValue(weight)
                if self._is_updates_doing(weight):
                    return self._by_update(value)
                return entering(value.snapshot(), flaws, stack, f"the weight {name}")
        for item in self._models.state() if flaws.nan else ():
            if item.kind == "buffer" and storage_of((buffer := item.read()).raw) == storage:
                return entering(buffer.snapshot(), flaws, stack, f"the buffer {item.name}")
        return None

    def _is_updates_doing(self, weight: Any) -> bool:
        if self._update is None or self._came_flawed.get(weight):
            return False
        states = [optimizer.state.get(weight) for optimizer, _ in self._models.optimizers.items()]
        slots = [each for state in states if isinstance(state, dict) for each in state.values()]
        has_bad_state = any(isinstance(each, torch.Tensor) and TorchValue(each).flaws() for each in slots)
        return has_bad_state or any(each.tensor is weight for each in self.unread)

    def _by_update(self, value: TorchValue) -> TracedOp:
        name, stack = self._update or ("the update", [])
        return TracedOp(name, name, "optimizer", resolved(stack), value.flaws(), value.snapshot(), cause=_UNTRACED)
