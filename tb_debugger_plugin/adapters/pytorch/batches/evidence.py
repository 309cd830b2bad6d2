"""This adds to a trace the batch of the pass that went wrong, and the examples in it that are to blame."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ....agent.contract import Batch, Trace
from ....agent.faults import examples
from ....agent.faults.origins import TracedOp, chain_to, entering
from ....agent.values import Value
from ....schema.catalog import LABELS
from ....schema.moment import Moment
from ..loaders import Loaded
from ..replay.entries import Entry, Held, Made
from ..values import TorchValue
from .indices import Indices
from .passes import Pass, as_given, name_among
from .rows import Rows

# It runs these entries again with other tensors in the place of some. It answers as an `examples.Trial` does.
Rerun: TypeAlias = Callable[[Sequence[Entry], Mapping[Held, Any]], bool | None]


class Means(NamedTuple):
    """These are the ways to learn which rows are to blame."""

    source_of: Callable[[Held], TracedOp | None]  # It gives the op that made a tensor of the batch non-finite.
    rerun: Rerun | None = None
    is_origin_sure: bool = True


def guilty_entry(entries: Sequence[Entry], suspect: Any, end: TracedOp) -> Entry | None:
    """Gives the last entry of the pass that went wrong, unless that cannot be told."""
    if isinstance(suspect, Made | Held):
        return next((each for each in entries if suspect in (*each.results, *each.inputs)), None)
    passes = [each for each in entries if any(loss is not None for loss in each.losses)]
    if own := [each for each in passes if any(loss is suspect for loss in each.losses)]:
        return own[0]
    first = next((op for op in chain_to(end) if op.phase == "backward" and not op.is_unseen), None)
    later = (each for each in passes if first and first.order < each.ended_at)
    return passes[0] if len(passes) == 1 else next(later, None)


def batch_of(given: Pass, batches: Sequence[Loaded], replayed: Sequence[tuple[str, Value, Moment]]) -> Batch:
    rows = Rows(given, batches)
    return _batch(given, [fits[0].batch for fits in rows.sources().values()], replayed)


def _batch(given: Pass, sources: Sequence[Loaded], replayed: Sequence[tuple[str, Value, Moment]]) -> Batch:
    tensors = given.tensors({name: value for name, value, moment in replayed if moment == given.moment})
    for number, source in enumerate({id(each): each for each in sources}.values(), 1):
        suffix = f"@{number}" if number > 1 else ""
        tensors |= {f"{name}{suffix}": TorchValue(each) for name, each in source.intact().items()}
    return Batch(tensors, given.moment, given.generators())


def with_evidence(trace: Trace, given: Pass, batches: Sequence[Loaded], means: Means, parts: int) -> Trace:
    """`parts` counts the step's passes."""
    rows = Rows(given, batches)
    sources = rows.sources()
    batch = _batch(given, [fits[0].batch for fits in sources.values()], trace.tensors)
    chain = chain_to(trace.end)
    if not rows.size:
        return trace._replace(batch=batch, examples=examples.unknown("no tensor of the batch was seen to go in"))
    carrier = next((each for each in rows.tensors if means.source_of(each) in chain), None)
    if carrier and not (chain[0].is_data or chain[0].received):
        # The origin may be an op on one example or on the whole data set, but its values lie in the rows of this.
        value = Value(rows.array(carrier).reshape(rows.size, -1))
        chain = [entering(value, value.flaws(), ())]
    elif not (means.is_origin_sure or chain[0].received):
        return trace._replace(batch=batch, examples=examples.unknown("the origin is not known for sure"))
    rerun = None if any(each.maker for e in given.entries for each in e.inputs if type(each) is Held) else means.rerun
    trial = (lambda chosen: rerun(given.entries, rows.rearranged(chosen))) if rerun else None
    blame = examples.blame(chain, rows.size, trial)
    indices = rows.indices(sources, blame.rows, carrier) if blame.rows else Indices(None, "")
    labels = (name for name in (LABELS, f"input.{LABELS}") if name in batch.tensors)
    found = examples.described(
        blame,
        indices.of_rows,
        indices.source,
        part=given.moment.part,
        parts=parts,
        tensor=name_among(batch.tensors, as_given(rows.tensors[0])),
        axis=rows.axis,
        labels=next((name for name in labels if batch.tensors[name].shape[:1] == (rows.size,)), ""),
    )
    return trace._replace(batch=batch, examples=found)
