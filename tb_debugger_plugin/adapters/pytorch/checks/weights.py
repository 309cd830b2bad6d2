"""Watching the weights: as they come, after an update, and after the program writes to them by hand."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ....agent.contract import Gradient, OriginTrace, Suspect
from ....agent.faults import examples
from ....agent.faults.nonfinite.origins import TracedOp, bad_rows, chain_to, entering, listed, next_order, relabel_after
from ....agent.stacks import RawStack, current_stack, raw_stack, resolved
from ....agent.values import Flaws, State
from ....schema.catalog import Line
from ...common.identity import IdentityMap
from .. import memory, private
from ..models import Models
from ..origins.tracer import Tracer
from ..values import TorchValue, flaws_of, is_readable, storage_of
from .readback import read_back
from .safe_updates import Risk, SafeUpdates

_UNTRACED = "Its gradients and settings were ordinary, so its state or the weight was out of range beforehand."


class Weights:
    """The weights that need a look, and where a bad one got its value."""

    def __init__(self, models: Models, tracer: Tracer) -> None:
        self.unread: list[Suspect] = []  # An update on an accelerator has changed these, and the next check reads them.
        self.flawed: list[Suspect] = []  # These were bad from the start, and the next check reports them.
        self._models = models
        self._tracer = tracer
        self._safe_updates = SafeUpdates()
        self._risk: Risk = "safe"  # That of the running or the latest update.
        self._came_flawed: IdentityMap[bool] = IdentityMap()
        self._update: tuple[str, RawStack] | None = None
        # Ops are numbered in the order they ran. These numbers tell the program's own writes from an optimizer's.
        self._checked = sys.maxsize
        self._written_since: int | None = None

    def look_at_new(self) -> None:
        """Look at the weights that are new. One may hold a NaN before any training, and then no op is to blame."""
        new = [(each, name) for each, name in self._models.take_new_weights() if self._came_flawed.get(each) is None]
        is_clean = math.isfinite(read_back((), [each for each, _ in new]).norm)
        for weight, name in new:
            flaws = Flaws() if is_clean else flaws_of(weight)
            self._came_flawed[weight] = bool(flaws)
            if flaws:
                self._note_flawed(weight, name, flaws)
            if weight.requires_grad and (flaws.nan or flaws.pos_inf):  # A weight may use -Inf as a mask.
                self.flawed.append(Suspect("weight", name, weight))

    def _note_flawed(self, weight: Any, name: str, flaws: Flaws) -> None:
        """Note a weight that came with a NaN. An op that computed it is the origin, but not one that carried it."""
        provenance, shard = self._tracer.provenance, private.local_shard(weight)
        self._tracer.pending.settle()
        source = provenance.source_of(shard)
        if source and chain_to(source)[0].computed:
            source.remark = f"It went into the weight {name}, in {listed('row', bad_rows(TorchValue(shard).numpy()))}."
            return
        provenance.forget([shard])
        if self._tracer.is_tracing:  # Then an op that only selects from the weight is seen as well.
            provenance.explain(shard, flaws, current_stack())

    def were_checked(self) -> None:
        self.unread = []

    def take_flawed(self) -> list[Suspect]:
        flawed, self.flawed = self.flawed, []
        return flawed

    def training_began(self) -> None:
        self._checked = min(self._checked, next_order())

    def judge_update(self, optimizer: Any, gradient_norm: float) -> bool:
        """Judge the update that is about to run, and return whether it is so risky that its ops must be traced."""
        self._risk = self._safe_updates.judge(optimizer, gradient_norm)
        if self._risk != "safe":  # A safe update goes by the line of the first, which never is.
            self._update = f"{type(optimizer).__name__}.step", raw_stack()
        if self._risk == "safe" and self._tracer.provenance.by_storage:
            slots = [each for slots in optimizer.state.values() for each in slots.values()]
            self._risk = "risky" if self._tracer.provenance.touches(slots) else "safe"
        return self._risk == "risky"

    def update_ended(self, named: Callable[[], list[Gradient]]) -> list[Suspect]:
        """Return the weights that the update may have spoiled, if a sum shows that there are any."""
        if self._risk == "risky":
            self._tracer.pending.settle()
        self._checked = next_order()
        self._written_since = None
        if self._risk == "safe":
            return []
        weights = [Suspect("weight", it.name, it.weight) for it in named() if not self._came_flawed.get(it.weight)]
        if self._risk == "ordinary" and weights and not memory.is_on_host(weights[0].tensor):
            self.unread += weights
            return []
        return self._unless_finite(weights)

    @staticmethod
    def _unless_finite(weights: list[Suspect]) -> list[Suspect]:
        tensors = [each.tensor.detach() for each in weights if is_readable(each.tensor)]  # FSDP frees some.
        return [] if read_back((), tensors).are_finite else weights

    def take_written(self) -> Sequence[Suspect]:
        tracer, names = self._tracer, self._models.weight_names
        pending = tracer.pending
        if pending.ops and pending.has_output_in(storage_of(each) for each, _ in names.items() if each.requires_grad):
            pending.settle()
        if tracer.provenance.latest_order <= self._checked:
            return ()
        since = self._written_since = self._checked
        self._checked = next_order()
        suspects = []
        for weight, name in names.items():
            end = tracer.provenance.source_of(weight) if weight.requires_grad and is_readable(weight) else None
            if end and end.order > since and chain_to(end)[0].computed:
                suspects.append(Suspect("weight", name, weight))
        return suspects

    def find_origin(self, bad: Suspect) -> OriginTrace:
        shard, value = private.local_shard(bad.tensor), TorchValue(bad.tensor)
        if self._came_flawed.get(bad.tensor) or self._tracer.provenance.source_of(shard):
            end = self._tracer.provenance.explain(shard, value.flaws(), current_stack())
        else:
            end = self._by_update(value)
        if self._written_since is not None:
            relabel_after(end, self._written_since, "optimizer")
        self._came_flawed[bad.tensor] = True
        return OriginTrace(end, examples=examples.unknown("it began in the weights, not in the batch"))

    def trace(self, item: State) -> TracedOp | None:
        """Return the op that is known to have spoiled a weight or a buffer."""
        if not isinstance(value := item.read(), TorchValue) or (storage := storage_of(value.raw)) is None:
            return None
        self._tracer.pending.settle()
        end = self._tracer.provenance.source_of(value.raw) or self.source(storage, value.flaws(), ())
        if end and item.trained:
            relabel_after(end, self._checked, "optimizer")
        return end

    def source(self, storage: int, flaws: Flaws, stack: tuple[Line, ...]) -> TracedOp | None:
        """Explain a storage that no op was seen to make non-finite, if it is a weight's or a buffer's."""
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
        return any(map(flaws_of, slots)) or any(each.tensor is weight for each in self.unread)

    def _by_update(self, value: TorchValue) -> TracedOp:
        name, stack = self._update or ("the update", [])
        return TracedOp(name, name, "optimizer", resolved(stack), value.flaws(), value.snapshot(), cause=_UNTRACED)
