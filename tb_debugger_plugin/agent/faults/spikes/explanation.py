"""The explanation of a spike: the data or the weights, which layer went first, and what the updates did."""

import itertools
import math
import statistics
import zlib
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from msgspec import structs

from ....schema.catalog import Catalog, Line, user_line
from ....schema.origin import Examples, Origin, RecentStep, SpikeFacts
from ....tensors.dtypes import Array
from ...contract import ReplayedPass
from ...health.history import FACTOR, Departure, History
from ...health.sampler import scale_of
from ...stacks import current_stack
from .. import examples
from ..diagnosis import NOT_EXPLAINED, Fault, link_at
from ..trials import run_on
from .guilty_rows import Excess, calm_level, find_excess
from .normal import Level
from .rule import Spike

_WORDS = {"loss": "loss", "gradient_norm": "gradient norm"}
_REMEDIES = {
    "data": "Skip this update, and mend or drop the data.",
    "weights": "Skipping will not undo it. Resume from step {sound} or earlier, with a lower learning rate.",
    "unknown": "Skip this update. If the next batch spikes too, it is the weights.",
}
_DIFFERS = "running the pass again gave other numbers"
_NO_TRIALS = "the trials on parts of the batch failed or took too long"
_OR_THE_LOSS = "No layer's output has jumped, though, so look also for a change in how the loss is computed."
_FEW_ROWS = 1 / 8  # Up to this share of a batch may well be corrupt examples.


class Evidence(NamedTuple):
    """All that is known of the run besides the spike's own numbers."""

    step: int
    replayed: ReplayedPass
    earlier_batch: tuple[int, list[Array]] | None  # This one trained well, at that step.
    history: History
    recent: Sequence[RecentStep]
    catalog: Catalog
    complete: Callable[[Examples], Examples]  # Adds the indices that a library knows.


class Cause(NamedTuple):
    """What an explanation says of whether the spike may be a new kind of data."""

    blame: Literal["data", "weights", "unknown"]
    is_broad: bool = False  # More than a few rows of the batch carry it.
    example: int | None = None  # If a few rows do: the worst one's index in the data set, or else a hash of it.


class _Culprit(NamedTuple):
    blame: Literal["data", "weights", "unknown"]
    text: str
    excess: Excess = Excess()
    why_no_example: str = ""


def described(spike: Spike) -> str:
    word, usual = _WORDS[spike.measure], f"{spike.usual:.3g}"
    if spike.shape == "sudden":
        return f"The {word} jumped to {spike.value:.4g}. It was about {usual}, and at most {spike.highest:.3g} lately."
    return f"The {word} had settled at about {usual}, and has climbed to {spike.value:.4g} since step {spike.since}."


def new_normal(spike: Spike, step: int, level: Level) -> str:
    word, ceiling = _WORDS[spike.measure], level.loss if spike.measure == "loss" else level.norm
    return (
        f"Spikes in the data have kept coming since step {level.since}, so they are this run's new normal. "
        f"From step {step} on, where the {word} is {spike.value:.4g}, one of up to {ceiling:.3g} is let through."
    )


def explain(spike: Spike, evidence: Evidence, rank: int | None) -> tuple[Fault, Cause]:
    replayed, kind_of = evidence.replayed, evidence.catalog.kind_of
    values = {name: value for name, value, _ in replayed.tensors}
    values = {**(replayed.batch.tensors if replayed.batch else {}), **values}
    floats = {name: each for name, each in values.items() if "float" in each.dtype}
    now = {name: scale_of(each) for name, each in floats.items() if kind_of(name) in ("input", "activation")}
    jump = evidence.history.first_departure(evidence.step, now, is_sudden=True) if now else None
    culprit = _data_or_weights(spike, evidence, jump if jump and kind_of(jump.name) == "input" else None)
    departure = jump
    has_now = any(kind_of(name) == "activation" for name in now)
    cause = Cause(culprit.blame)
    if culprit.blame == "weights":
        departure = evidence.history.first_departure(evidence.step, now, is_sudden=False) or jump
        # An earlier batch is run through the present loss, so it fails too if that has got a new term or factor.
        if spike.shape == "sudden" and jump is None and has_now and evidence.history.has_layers:
            culprit, cause = culprit._replace(text=f"{culprit.text} {_OR_THE_LOSS}"), Cause("unknown")
    is_layer = departure is not None and kind_of(departure.name) != "input"
    layer = departure.name if departure and is_layer else ""
    info = evidence.catalog.tensors.get(layer) if culprit.blame == "weights" else None
    stack = info.stack if info and user_line(info.stack) else replayed.stack or current_stack()
    rate, ratio = _rate_course(evidence.recent), _ratio_course(evidence.history.update_ratios())
    facts = SpikeFacts(
        *spike,
        blame=culprit.blame,
        verdict=culprit.text,
        tensor=departure.name if departure else "",
        tensor_since=departure.since if departure else None,
        layers=_layer_text(departure, is_layer, evidence, has_now),
        updates=f"The learning rate {rate}. The update-to-weight ratio {ratio}.",
    )
    # The weights that gave the first high loss were spoilt by the update before it.
    sound = max(0, min(spike.since - 1, departure.after if departure else spike.since))
    remedy = _REMEDIES[culprit.blame].format(sound=sound)
    origin = _origin(facts, stack, layer, rank)
    origin = structs.replace(origin, cause=described(spike), remedy=remedy, examples=_examples(culprit, evidence))
    return Fault(origin, {}, replayed.tensors, replayed.batch), _with_rows(
        cause, culprit.excess, replayed, origin.examples
    )


def unexplained(spike: Spike, failure: str, rank: int | None) -> Fault:
    """Return what is known of a spike whose explanation has failed."""
    origin = _origin(SpikeFacts(*spike), current_stack(), "", rank)
    caveat = NOT_EXPLAINED.format(failure)
    return Fault(structs.replace(origin, cause=described(spike), remedy=_REMEDIES["unknown"], caveat=caveat), {})


def from_another_rank(spike: Spike | None, step: int, rank: int | None) -> Fault:
    """Return the fault of a rank whose own loss is ordinary. It stops so that all ranks apply the update, or none."""
    facts = SpikeFacts(*(spike or Spike("sudden", "loss", 0, 0, 0, step)))
    cause = "This rank's own loss is ordinary, but the other's gradients are averaged into its update."
    return Fault(structs.replace(_origin(facts, current_stack(), "", rank), cause=cause, received=True), {})


def _origin(facts: SpikeFacts, stack: tuple[Line, ...], layer: str, rank: int | None) -> Origin:
    link = link_at("spike", "forward" if facts.measure == "loss" else "backward", stack, layer)
    return Origin("", (link,), "", "", 0, 0, stack=stack, rank=rank, kind="spike", spike=facts)


def _data_or_weights(spike: Spike, evidence: Evidence, odd_input: Departure | None) -> _Culprit:
    """Put the blame. An earlier batch tests the weights first, since bad ones too may fail on only a few rows."""
    replayed, word = evidence.replayed, _WORDS[spike.measure]
    recorded, gradients = None if replayed.why_not else replayed.recorded, spike.measure != "loss"
    again = recorded.run(recorded.rows(recorded.size), gradients=gradients) if recorded else None
    whole = again.of(spike.measure) if again else None
    # A loss is the sum over the step's passes. A gradient norm may have been measured in part, or still be scaled.
    share = 1 / replayed.passes if spike.measure == "loss" else (whole or 0) / spike.value
    if not (recorded and whole and math.isfinite(whole) and whole > spike.highest * share):
        why_not = replayed.why_not or ("this batch is not above the usual" if spike.shape == "gradual" else _DIFFERS)
        return _by_signs(spike, odd_input, Excess(), why_not)
    calm = calm_level(spike.usual * share, spike.highest * share, whole)
    step, batch = evidence.earlier_batch or (0, [])
    on_earlier = run_on(recorded, batch, gradients) if batch else None
    earlier = on_earlier.of(spike.measure) if on_earlier else None
    result = f"on the batch of step {step}, the present weights give a {word} of {(earlier or 0) / share:.3g}"
    # A slow climb raises what the run has shown lately, so that says nothing of an earlier batch.
    limit = calm if spike.shape == "sudden" else calm_level(spike.usual * share, -math.inf, whole)
    if earlier is not None and not earlier <= limit:
        return _Culprit("weights", f"It is the weights: even {result}.", why_no_example="other batches fail too")
    if earlier is None and spike.shape == "gradual":
        return _by_signs(spike, odd_input, Excess(), "no earlier batch could be run to compare with")
    excess = find_excess(recorded, spike.measure, whole, calm)
    spread = _spread(excess, recorded.size)
    if earlier is not None:
        return _Culprit("data", f"It is the data: {result}. {spread}".strip(), excess, _NO_TRIALS)
    if excess.rows and not excess.is_widespread and recorded.size > 1:
        return _Culprit("data", f"It looks like the data: on its other rows, the {word} is as usual. {spread}", excess)
    culprit = _by_signs(spike, odd_input, excess, "no earlier batch could be run to compare with")
    return culprit._replace(text=f"{culprit.text} {spread}".strip(), why_no_example=_NO_TRIALS)


def _with_rows(cause: Cause, excess: Excess, replayed: ReplayedPass, named: Examples | None) -> Cause:
    if (recorded := replayed.recorded) is None or not (excess.rows or excess.is_widespread):
        return cause
    if excess.is_widespread or len(excess.rows) > max(1, _FEW_ROWS * recorded.size):
        return cause._replace(is_broad=True)
    if named and named.worst_first and (index := named.worst_first[0].index) is not None:
        return cause._replace(example=index)
    row = excess.rows[0]
    return cause._replace(example=zlib.crc32(b"".join(each[row:].tobytes() for each in recorded.rows(row + 1))))


def _spread(excess: Excess, size: int) -> str:
    if excess.is_widespread:
        return "Rows all over this batch carry the excess."
    if not excess.rows or size == 1:
        return ""
    rows = f"{len(excess.rows):,} of this batch's {size:,} rows"
    if not excess.is_narrowed:
        return f"The excess lies among {rows}, and the search ended before it could tell which."
    return f"{rows} {'carries' if len(excess.rows) == 1 else 'carry'} {excess.share:.0%} of the excess."


def _by_signs(spike: Spike, odd_input: Departure | None, excess: Excess, why_not: str) -> _Culprit:
    """Put the blame where no trial has settled it."""
    if odd_input:
        return _Culprit("data", f"It looks like the data: {odd_input.name} is far out of its range.", excess, why_not)
    if spike.shape == "gradual":
        return _Culprit("weights", "It looks like the weights, since it has lasted for many batches.", excess, why_not)
    return _Culprit("unknown", f"It may be the data or the weights: {why_not}.", excess, why_not)


def _examples(culprit: _Culprit, evidence: Evidence) -> Examples:
    rows, recorded = culprit.excess.rows, evidence.replayed.recorded
    if not (rows and recorded):
        return examples.unknown(culprit.why_no_example)
    if recorded.why_no_example:
        return examples.unknown(recorded.why_no_example)
    found = evidence.complete(examples.named(rows, recorded.row_sources(rows)))
    if culprit.excess.is_widespread:
        return examples.reworded(found, "One of the worst is")
    return found if culprit.excess.is_narrowed else examples.reworded(found, "It is among")


def _layer_text(departure: Departure | None, is_layer: bool, evidence: Evidence, has_now: bool) -> str:
    if departure is None and not evidence.history.has_layers:
        return "The layers' usual ranges are not known, since their outputs were not sampled."
    if departure is None:
        return f"No layer's output {'is' if has_now else 'was, when last sampled,'} over {FACTOR} times its usual size."
    name, after, since, usual, scale, step = departure
    latest = "is now" if step == evidence.step else f"at step {step} was"
    change = f"Its root mean square {latest} {scale:.3g}, where {usual:.3g} is usual."
    if not is_layer and since == evidence.step:
        return f"The model's {name} is the first to be out of its usual range. {change}"
    when = f"at step {since}" if since == after + 1 else f"between steps {after} and {since}"
    return f"{'The output of' if is_layer else 'The'} {name} left its usual range first, {when}. {change}"


def _rate_course(recent: Sequence[RecentStep]) -> str:
    rates = [(each.step, each.learning_rate) for each in recent if each.learning_rate is not None]
    if not rates:
        return "is not known"
    (first_step, first), last = rates[0], rates[-1][1]
    for (_, before), (step, after) in reversed(list(itertools.pairwise(rates))):
        if after > FACTOR * before > 0:
            since = f", and is {last:.3g}" if last != after else ""
            return f"jumped from {before:.3g} to {after:.3g} at step {step}{since}"
    if math.isclose(first, last, rel_tol=0.01):
        return f"is {last:.3g}, as it was at step {first_step}"
    return f"has {'risen' if last > first else 'fallen'} from {first:.3g} at step {first_step} to {last:.3g}"


def _ratio_course(ratios: Sequence[tuple[int, float]]) -> str:
    if not ratios:
        return "was not sampled"
    step, last = ratios[-1]
    middle = min(ratios, key=lambda each: abs(each[0] - statistics.mean([ratios[0][0], step])))
    earlier = f"{middle[1]:.2g} at step {middle[0]}, and " if middle[0] != step else ""
    return f"was {earlier}{last:.2g} at step {step}, its latest sample"
