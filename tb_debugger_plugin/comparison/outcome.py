"""The answer that users see, gathered from a judgement."""

from collections.abc import Iterator

from ..saved.run_format import Role
from ..saved.runs import StoredRun
from ..schema.catalog import Line
from .backward import gradient_name
from .causes import Explanation
from .judging import Judgement
from .other_differences import sections_of
from .result import Difference, Excerpt, Outcome, Phase, Side
from .rounding import epsilon_of
from .steps import span_of
from .verdicts import Verdict

_NEIGHBOURS = 4
_PHASES: dict[Role, Phase] = {
    "weight": "initial",
    "buffer": "initial",
    "output_gradient": "backward",
    "weight_gradient": "backward",
    "updated_weight": "optimizer",
}
_PHASE_WORDS: dict[Phase, str] = {
    "initial": "starting weights",
    "input": "input",
    "forward": "forward pass",
    "backward": "backward pass",
    "optimizer": "update",
}
_MERGED = (
    "The runs split a step into different numbers of passes. Their micro-batches were joined where they are small "
    "enough to be kept whole. Their losses and their layers' gradients were not compared."
)


def outcome_of(judgement: Judgement) -> Outcome:
    first = _difference(judgement, judgement.first) if judgement.first else None
    inexact = [each for each in judgement.verdicts if not each.distance.is_identical and each.a and each.b]
    sections = sections_of(judgement)
    headline = ""
    if not (first or inexact):
        is_all = not (judgement.unmatched(0) or judgement.unmatched(1))
        headline = "The runs are bit-identical" + ("." if is_all else " in every tensor that could be matched.")
    elif not first:
        limit = "rounding" if judgement.tolerance is None else f"the tolerance of {judgement.tolerance:g}"
        earliest = next((each for each in inexact if each.distance.error), inexact[0])  # Else only dtypes differ.
        worst = max(inexact, key=lambda each: (each.role in ("output", "loss"), each.distance.error))
        headline = (
            f"No difference beyond {limit}. The first bits differ at {place_of(judgement, earliest)}. "
            f"The error reaches {worst.distance.error:.2g} at {place_of(judgement, worst)}."
        )
    a, b = (span_of(list(run)) for run in zip(*judgement.steps, strict=True))
    summary = f"Compared {len(judgement.verdicts):,} tensors in {a}" + ("." if a == b else f" of A and {b} of B.")
    return Outcome(first, not (first or inexact), headline, summary, tuple(_notices(judgement)), sections)


def phase_of(verdict: Verdict) -> Phase:
    return "input" if verdict.is_data else _PHASES.get(verdict.role, "forward")


def place_of(judgement: Judgement, verdict: Verdict) -> str:
    a, b = judgement.steps[verdict.step]
    step = f"step {b.number}" if a.number == b.number else f"step {a.number} of A and {b.number} of B"
    has_passes = len(a.passes) == len(b.passes) > 1 and phase_of(verdict) != "initial"
    part = f", pass {verdict.part}" if has_passes else ""
    return f"{step}{part}, {_PHASE_WORDS[phase_of(verdict)]}, {name_of(verdict, 1)}"


def name_of(verdict: Verdict, side: int) -> str:
    name = verdict.subjects[side].name
    return name if (verdict.a, verdict.b)[side] else gradient_name(name)


def sides_of(judgement: Judgement, verdict: Verdict) -> tuple[Side, Side]:
    def side(index: int) -> Side:
        run, tensor, entry = judgement.runs[index], (verdict.a, verdict.b)[index], verdict.subjects[index].entry
        dtype, shape = (tensor.digest.dtype, tensor.digest.shape) if tensor else ("", ())
        lines = _excerpt(run, entry.line), _excerpt(run, entry.library_line)
        step = judgement.steps[verdict.step][index].number
        return Side(step, name_of(verdict, index), entry.op, dtype, shape, *lines)

    return side(0), side(1)


def _difference(judgement: Judgement, verdict: Verdict) -> Difference:
    told = Explanation(judgement, verdict)
    place, sides = place_of(judgement, verdict), sides_of(judgement, verdict)
    return Difference(phase_of(verdict), told.cause, place, told.sentence, told.facts, verdict.error, *sides)


def _excerpt(run: StoredRun, line: Line | None) -> Excerpt | None:
    if line is None:
        return None
    lines = run.contents.sources.get(line.file) or run.contents.library_sources.get(line.file, [])
    first = max(1, line.line - _NEIGHBOURS)
    return Excerpt(line.file, line.line, first, tuple(lines[first - 1 : line.line + _NEIGHBOURS]))


def _notices(judgement: Judgement) -> Iterator[str]:
    start = max(
        (each.distance.error for each in judgement.verdicts if each.role == "weight" and not each.step), default=0
    )
    if start and any(each.number for each in judgement.steps[0]) and not judgement.first:
        yield f"The weights were up to {start:.2g} apart as the recordings begin. Earlier steps were not compared."
    yield from _lost_updates(judgement)
    if judgement.has_merged_passes:
        yield _MERGED
    for name, run, recorded in zip("AB", judgement.runs, judgement.recorded, strict=True):
        if len(recorded) > len(judgement.steps):
            yield f"{name} has {span_of(recorded)}, but the other run has only {len(judgement.steps):,} of those."
        if recorded[-1].recorded.is_cut:
            yield f"{name} ends in the middle of step {recorded[-1].number}, and the rest of that was not compared."
        yield from (f"{name}: {each}" for each in run.header.notices)


def _lost_updates(judgement: Judgement) -> Iterator[str]:
    """Yield notices of updates smaller than a weight's rounding. That is no difference, but it will never learn."""
    updates = [each for each in judgement.verdicts if each.role == "updated_weight"]
    for run, own, other in (("A", 0, 1), ("B", 1, 0)):
        coarser = [each for each in updates if epsilon_of(each.subjects[own]) > epsilon_of(each.subjects[other])]
        moved = {each.subjects[own].name for each in coarser if each.sources and each.subjects[own] not in each.sources}
        weights = (each.subjects[own] for each in coarser)
        stuck = {each.name: each for each in weights if each.name not in moved}
        if first := next(iter(stuck.values()), None):
            more = f" and {len(stuck) - 1:,} more" * (len(stuck) > 1)
            yield f"In {run}, {first.name}{more} never changed: the updates may be too small for {first.digest.dtype}."
