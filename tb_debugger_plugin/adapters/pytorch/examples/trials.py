"""Running one pass again on a changed batch, and saying where the batch's rows came from."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from ....agent.contract import Agent, Outcome, RecordedPass, RowSources, Suspect
from ....agent.faults import examples
from ....agent.faults.nonfinite.origins import TracedOp, entering
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ....schema.origin import Examples
from ....tensors.dtypes import Array
from ..recording.calls import HeldTensor
from ..replay.replay import Replay, Request
from ..replay.replayer import Replayer
from ..values import TorchValue
from .passes import Pass, as_given, content_of, names_by_content
from .rows import Rows

Replayed: TypeAlias = Sequence[tuple[str, Value, Moment]]

NO_ROWS = "no tensor with a row for each example was seen to go into the model"
_OTHER_INPUT = "the pass also has an input that came from no DataLoader, which may be to blame"


@dataclass(eq=False)
class TorchPass(RecordedPass):
    """A pass of the recording, as the agent runs trials on it. Without a `replayer` it cannot be run."""

    _agent: Agent
    given: Pass
    by_row: Rows
    _replayer: Replayer | None
    _bad: Suspect | None
    _parts: int  # The step has so many passes.
    _tensors: dict[str, Value] = field(default_factory=dict)
    _carrier: HeldTensor | None = None  # The tensor of the batch that brought the bad values in.

    @property
    def size(self) -> int:
        return self.by_row.size

    @property
    def can_run(self) -> bool:
        return self._replayer is not None and not self.given.has_side_door

    def rows(self, count: int) -> list[Array]:
        return [self.by_row.array(each, count).copy() for each in self.by_row.tensors]

    def run(self, batch: Sequence[Array], *, gradients: bool = False, outputs: bool = False) -> Outcome | None:
        if (replay := self._replay(self.by_row.in_place(batch), gradients, outputs)).failure:
            return None
        known = self._agent.listing.known
        shown = {name: it for name, it, _ in replay.tensors() if (info := known(name)) and info.kind == "activation"}
        loss = replay.loss and replay.loss / self._loss_scale
        return Outcome(loss, replay.gradient_norm, shown, self._has_fault(replay))

    @cached_property
    def _loss_scale(self) -> float:
        """A replay gives the loss as its backward pass was given it, which a scaler has multiplied."""
        if self._bad or not self.given.calls[-1].is_scaled:
            return 1.0
        return (self._replay({}).loss or math.nan) / (self.given.loss() or math.nan)

    def _replay(self, substitutes: Mapping[HeldTensor, Any], gradients: bool = False, shows: bool = False) -> Replay:
        assert self._replayer
        calls, bad = self.given.calls, self._bad
        with_backward = gradients or (bad is not None and bad.kind != "loss")
        request = Request(calls, with_backward, bad and bad.tensor, shows, calls[-1].moment, substitutes, gradients)
        return self._replayer.run(request)

    def _has_fault(self, replay: Replay) -> bool:
        if self._bad is None:
            return replay.has_raised_again
        if self._bad.tensor is None:  # The program has died of it.
            return bool((latest := replay.tracer.provenance.latest) and latest.flaws.nan)
        return replay.has_bad_gradient if self._bad.kind == "gradient" else replay.found is not None

    def name_tensors(self, replayed: Replayed) -> dict[str, Value]:
        """Name all that the pass was given, and the loaders' batches that it came from."""
        self._tensors = self.given.tensors({name: each for name, each, at in replayed if at == self.given.moment})
        for number, source in enumerate(dict.fromkeys(fits[0].batch for fits in self.by_row.sources.values()), 1):
            suffix = f"@{number}" if number > 1 else ""
            self._tensors |= {f"{name}{suffix}": TorchValue(each) for name, each in source.intact().items()}
        return self._tensors

    def blame(self, chain: list[TracedOp], source_of: Callable[[HeldTensor], object], is_sure: bool) -> Examples:
        """Find the guilty examples. `source_of` gives the op that made a tensor of the batch non-finite."""
        rows, origin = self.by_row, chain[0]
        if not rows.size:
            return examples.unknown(NO_ROWS)
        self._carrier = next((each for each in rows.tensors if source_of(each) in chain), None)
        if self._carrier and not (origin.is_data or origin.received):
            # The origin may be an op on one example or on the whole data set, but its values lie in the rows of this.
            value = Value(rows.array(self._carrier).reshape(rows.size, -1))
            return examples.find(self, [entering(value, value.flaws(), ())])
        return examples.find(self, chain, is_sure or origin.received, rows.axis)

    def row_sources(self, guilty: Sequence[int]) -> RowSources:
        indices, source = self.by_row.indices(guilty, self._carrier)
        is_fault = self._bad or self.given.is_cut_short
        if is_fault and indices and self._carrier not in self.by_row.sources and self._may_be_other_input(guilty):
            indices, source = None, _OTHER_INPUT
        tensors = self._tensors or self.name_tensors(())
        labels = (name for name in (LABELS, f"input.{LABELS}") if name in tensors)
        label = next((name for name in labels if tensors[name].shape[:1] == (self.size,)), "")
        return RowSources(indices, source, self.given.moment.part, self._parts, *self._best_to_show(), label)

    def _may_be_other_input(self, guilty: Sequence[int]) -> bool:
        """Return whether inputs that came from no loader may be to blame. One trial changes all rows but theirs."""
        if not (others := set(self.by_row.from_no_loader())) or not self.can_run:
            return bool(others)
        clean = [row for row in range(self.size) if row not in guilty] or [0]
        order = [clean[row % len(clean)] if row in guilty else row for row in range(self.size)]
        changed = self.by_row.in_place([each[order] for each in self.rows(self.size)])
        replay = self._replay({held: each for held, each in changed.items() if held not in others})
        return bool(replay.failure) or self._has_fault(replay)

    def _best_to_show(self) -> tuple[str, int]:
        """Return the name of the largest input that is neither a mask nor the labels, and the axis of its rows."""
        names = names_by_content(self._tensors)
        named = [
            (name, axis, each.tensor.numel())
            for each in self.by_row.tensors
            if each in self.given.inputs
            and (axis := self.by_row.axis_in(each)) is not None
            and (value := as_given(each))
            and (name := names.get(content_of(value)))
        ]
        best = max(named, key=lambda it: ("label" not in it[0] and "mask" not in it[0], it[2]), default=("", 0, 0))
        return best[:2]
