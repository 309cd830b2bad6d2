"""The demand: everything that adapters are asked for right now."""

from typing import Literal, NamedTuple

from ..schema.catalog import INPUT_SUFFIX
from ..schema.decisions import Decider


class Demand(NamedTuple):
    """What adapters must do. The agent swaps it whole, so a thread that has read one sees no half-made request."""

    decider: Decider
    until_nan: bool = False  # Losses, gradients and weights are to be checked.
    until_spike: bool = False  # A spike is a fault too.
    replayable: bool = False  # A fault may follow, of either kind, so the step must be one that can be run again.
    may_pause: bool = False  # A breakpoint or the plan acts on tensors, so their taps must be able to block.
    # The step's tensors are kept for a stop that is `expected` soon, or that is only `possible`.
    keeps: Literal["expected", "possible"] | None = None
    keeps_watched: bool = False  # What `tbdbg.watch` is given is kept, in case a `tbdbg.breakpoint` follows.
    lists: bool = False  # Tensors are to be described anew, with their shapes, inputs and stacks.
    live: frozenset[str] = frozenset()  # These are in the Live frame that is being captured.
    samples_health: bool = False
    has_views: bool = False  # Live or Health is open, or a run is recorded, though nothing may be wanted of this step.
    inspects: bool = False  # Layers are to report their tensors, for any of the reasons above but a possible fault.
    taps: bool = False  # The same, or for a possible fault. An adapter that replays the step can leave that out.
    is_steady: bool = False  # Nothing but Run until NaN is asked for, so it is the same at every step.
    is_quiet: bool = False  # No tensor is asked for until new orders come, so steps need only be counted.
    wants_all: bool = False  # `tb-debugger record` takes every tensor of this step, apart from attention weights.

    @property
    def only_keeps(self) -> bool:
        """Whether the one reason is a possible fault, so that no tap will pause, edit or describe a tensor."""
        return self.taps and not self.inspects

    @property
    def samples_unasked(self) -> bool:
        """Whether Health samples with its view closed, and so must leave compiled code as it is."""
        return self.samples_health and not self.decider.orders.health

    def summary(self) -> str:
        """Name the plan and all that is asked for, for the log."""
        asked = [name if value is True else f"{name}={value}" for name, value in self._asdict().items() if value]
        return " ".join([self.decider.plan.mode, *asked[1:]])

    def wants_derived(self, name: str) -> bool:
        """Return `wants` for a layer's input and for attention weights, which no fault asks for."""
        if self.wants_all:
            return name.endswith(INPUT_SUFFIX)
        return bool(self.keeps and self.may_pause) or name in self.live or self.decider.wants(name)

    def wants(self, name: str, can_replay: bool = False) -> bool:
        """Return whether the tensor is to be reported when it is computed. A replay can supply it at a fault."""
        if (self.keeps and (self.may_pause or not can_replay)) or name in self.live or self.decider.wants(name):
            return True
        return self.wants_all or (self.keeps_watched and self.decider.catalog.kind_of(name) == "watch")
