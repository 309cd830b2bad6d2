"""This gives a fault the batch of the pass that went wrong, and the examples in it that are to blame."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ....agent.contract import Batch, OriginTrace
from ....agent.faults import examples
from ....agent.faults.origins import TracedOp, chain_to, entering
from ....agent.values import Flaws, Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ....schema.origin import Examples
from ..loaders import Loaded, Loaders
from ..replay.entries import Entry, Held, Made
from ..replay.recording import Recording
from ..restoring.settings import PassSettings
from ..values import TorchValue
from .indices import Indices
from .passes import Pass, as_given, name_among
from .rows import Rows

# It runs these entries again with other tensors in the place of some. It answers as an `examples.Trial` does.
Rerun: TypeAlias = Callable[[Sequence[Entry], Mapping[Held, Any]], bool | None]
Replayed: TypeAlias = Sequence[tuple[str, Value, Moment]]


class Means(NamedTuple):
    """These are the ways to learn which rows are to blame."""

    source_of: Callable[[Held], TracedOp | None]  # It gives the op that made a tensor of the batch non-finite.
    rerun: Rerun | None
    is_origin_sure: bool


class Witness:
    """It reads the recording and the loaders' latest batches, so it must be asked before the step is let go."""

    def __init__(self, recording: Recording, loaders: Loaders) -> None:
        self._recording, self._loaders = recording, loaders
        self._latest: tuple[int, PassSettings] | None = None

    def settings_at(self, moment: Moment) -> PassSettings | None:
        """Gives those of the latest batch that was asked for, if that is of this step."""
        return self._latest[1] if self._latest and self._latest[0] == moment.step else None

    def guilty_entry(self, suspect: Any, end: TracedOp) -> Entry | None:
        """Gives the last entry of the pass that went wrong, unless that cannot be told."""
        entries, chain = self._recording.entries, chain_to(end)
        if isinstance(suspect, Made | Held):
            return next((each for each in entries if suspect in (*each.results, *each.inputs)), None)
        passes = [each for each in entries if any(loss is not None for loss in each.losses)]
        if own := [each for each in passes if any(loss is suspect for loss in each.losses)]:
            return own[0]
        if passes and (len(passes) == 1 or chain[0].received):
            return passes[-1]
        first = next((op for op in chain if op.phase == "backward" and not op.is_unseen), None)
        return next((each for each in passes if first and first.order < each.ended_at), None)

    def of_failure(self, given: Pass, replayed: Replayed, rerun: Rerun | None) -> tuple[Batch, Examples | None]:
        """With `rerun`, it looks for rows that make the pass raise, such as one with a label that is out of range."""
        rows = Rows(given, list(self._loaders.batches))
        batch = self._batch(given, rows, replayed)
        if rerun is None or not rows.size:
            return batch, None
        raised = TracedOp("", "", "forward", (), Flaws(), None)
        found = _examples([raised], given, rows, batch, Means(lambda held: None, rerun, True), parts=1)
        return batch, found if found.worst_first else None

    def of_spike(
        self, given: Pass, replayed: Replayed, parts: int
    ) -> tuple[Rows, Batch, Callable[[examples.Blame], Examples]]:
        """Gives the pass's rows, its batch, and a function that names the examples in some of those rows."""
        rows = Rows(given, list(self._loaders.batches))
        batch = self._batch(given, rows, replayed)
        return rows, batch, lambda blame: _described(blame, rows.indices(blame.rows, None), given, rows, batch, parts)

    def completed(self, trace: OriginTrace, given: Pass, means: Means, parts: int) -> OriginTrace:
        """Gives the trace its batch and its examples. `parts` counts the step's passes."""
        rows = Rows(given, list(self._loaders.batches))
        batch = self._batch(given, rows, trace.tensors)
        return trace._replace(batch=batch, examples=_examples(chain_to(trace.end), given, rows, batch, means, parts))

    def _batch(self, given: Pass, rows: Rows, replayed: Replayed) -> Batch:
        met = {name: value for name, value, moment in replayed if moment == given.moment}
        tensors = given.tensors(met, self._recording.classes)
        sources: dict[Loaded, None] = dict.fromkeys(fits[0].batch for fits in rows.sources.values())
        for number, source in enumerate(sources, 1):
            suffix = f"@{number}" if number > 1 else ""
            tensors |= {f"{name}{suffix}": TorchValue(each) for name, each in source.intact().items()}
        self._latest = given.moment.step, _settings(given, tensors)
        # The program may go on, and die of this fault only after it has filled the same memory again.
        return Batch({name: each.snapshot() for name, each in tensors.items()}, given.moment, given.generators())


def _settings(given: Pass, tensors: Mapping[str, Value]) -> PassSettings:
    raw = {name: each.raw for name, each in tensors.items()}
    return PassSettings(
        {device: str(dtype) for device, dtype in given.autocast().items()},
        {name: list(each.stride()) for name, each in raw.items() if _is_permuted(each)},
        [name for name, each in raw.items() if each.is_cpu],
    )


def _is_permuted(tensor: Any) -> bool:
    """Says whether it fills its memory without gaps or overlaps, but in another order, as `channels_last` does."""
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return order != sorted(order) and bool(tensor.permute(order).is_contiguous())


def _examples(chain: list[TracedOp], given: Pass, rows: Rows, batch: Batch, means: Means, parts: int) -> Examples:
    if not rows.size:
        return examples.unknown("no tensor with a row for each example was seen to go into the model")
    origin, axis = chain[0], rows.axis
    carrier = next((each for each in rows.tensors if means.source_of(each) in chain), None)
    if carrier and not (origin.is_data or origin.received):
        # The origin may be an op on one example or on the whole data set, but its values lie in the rows of this.
        value = Value(rows.array(carrier).reshape(rows.size, -1))
        chain, axis = [entering(value, value.flaws(), ())], 0
    elif not (means.is_origin_sure or origin.received):
        return examples.unknown("the origin is not known for sure")
    rerun = None if given.has_side_door else means.rerun
    trial = (lambda chosen: rerun(given.entries, rows.rearranged(chosen))) if rerun else None
    blame = examples.blame(chain, rows.size, trial, axis)
    indices = rows.indices(blame.rows, carrier) if blame.rows else Indices(None, "")
    # One trial shows whether the loader's rows are to blame, or those beside them.
    if indices.of_rows and carrier not in rows.sources and (strangers := rows.strangers()):
        clean = [row for row in range(rows.size) if row not in blame.rows] or [0]
        chosen = [clean[row % len(clean)] if row in blame.rows else row for row in range(rows.size)]
        if rerun is None or rerun(given.entries, rows.rearranged(chosen, but=strangers)) is not False:
            indices = Indices(None, "the pass also has an input that came from no DataLoader, which may be to blame")
    return _described(blame, indices, given, rows, batch, parts)


def _described(blame: examples.Blame, indices: Indices, given: Pass, rows: Rows, batch: Batch, parts: int) -> Examples:
    labels = (name for name in (LABELS, f"input.{LABELS}") if name in batch.tensors)
    tensor, axis = _best_to_show(given, rows, batch)
    return examples.described(
        blame,
        indices.of_rows,
        indices.source,
        part=given.moment.part,
        parts=parts,
        tensor=tensor,
        axis=axis,
        labels=next((name for name in labels if batch.tensors[name].shape[:1] == (rows.size,)), ""),
    )


def _best_to_show(given: Pass, rows: Rows, batch: Batch) -> tuple[str, int]:
    """Gives the name of the largest input that is neither a mask nor the labels, and the axis of its rows."""
    named = [
        (name, axis, each.tensor.numel())
        for each in rows.tensors
        if each in given.inputs
        and (axis := rows.axis_in(each)) is not None
        and (name := name_among(batch.tensors, as_given(each)))
    ]
    best = max(named, key=lambda each: ("label" not in each[0] and "mask" not in each[0], each[2]), default=("", 0, 0))
    return best[:2]
