"""The pairing of one recording's steps and passes with the other's."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

from ..saved.run_format import Entry, RecordedStep, Role
from ..saved.runs import StoredRun
from .tensors import Tensor, averaged, joined

UPDATED: tuple[Role, ...] = ("updated_weight", "updated_buffer")
FORWARD: tuple[Role, ...] = ("input", "labels", "output", "loss")


class NothingInCommon(ValueError):
    """The error for recordings that cannot be compared. The message says why."""


class Step(NamedTuple):
    """One recorded step, with every weight and buffer as it was when the step began."""

    recorded: RecordedStep
    state: dict[str, Tensor]
    passes: list[list[Tensor]]

    @property
    def number(self) -> int:
        return self.recorded.number

    @property
    def program_step(self) -> int:
        return self.number if self.recorded.program_step is None else self.recorded.program_step

    def weight_fingerprints(self) -> list[str]:
        return sorted(each.entry.fingerprint for each in self.state.values() if is_weight(each))


class PassPair(NamedTuple):
    """A pass of each run."""

    a: list[Tensor]
    b: list[Tensor]
    is_merged: bool = False  # The runs split their batches differently, so each side is all of a step's passes.
    is_cut: bool = False  # One of them stops short, so a tensor that it lacks is not missing.


def steps_of(run: StoredRun) -> list[Step]:
    def tensor(entry: Entry) -> Tensor:
        given = tensor(Entry("input", f"{entry.name}.input", entry.given)) if entry.given else None
        return Tensor(entry, run.digest(entry.fingerprint), partial(run.digested, entry.fingerprint), given)

    steps, state = [], dict[str, Tensor]()
    for recorded in run.contents.steps:
        state = state | {each.name: tensor(each) for each in recorded.start}
        steps.append(Step(recorded, state, [list(map(tensor, each)) for each in recorded.passes]))
        state = state | {each.name: each for part in steps[-1].passes for each in part if each.entry.role in UPDATED}
    return steps


def paired_steps(a: list[Step], b: list[Step]) -> list[tuple[Step, Step]]:
    """Pair the steps. A resumed run counts from 0 again, so equal weights are better evidence than equal numbers."""
    by_number, by_program = b[0].number - a[0].number, b[0].program_step - a[0].program_step
    overlapping = range(1 - len(b), len(a))
    counted = [shift for shift in (by_program, by_number) if shift in overlapping]
    weights = [[step.weight_fingerprints() for step in run] for run in (a, b)]
    shifts = [shift for shift in (by_number, by_program) if shift in overlapping] + sorted(overlapping, key=abs)
    same = (each for each in shifts if weights[0][max(0, each)] == weights[1][max(0, -each)] != [])
    if (shift := next(same, counted[0] if counted else None)) is None:
        raise NothingInCommon(
            f"A has {span_of(a)} and B has {span_of(b)}, and no step of one begins with the weights of a step of "
            "the other. Record the same steps of both with --steps"
        )
    return list(zip(a[max(0, shift) :], b[max(0, -shift) :], strict=False))


def span_of(steps: list[Step]) -> str:
    return f"step {steps[0].number}" if len(steps) == 1 else f"steps {steps[0].number} to {steps[-1].number}"


def paired_passes(a: Step, b: Step) -> list[PassPair]:
    if len(a.passes) != len(b.passes) and not (a.recorded.is_cut or b.recorded.is_cut):
        return [PassPair(_merged(a.passes), _merged(b.passes), is_merged=True)]
    last_whole = min(len(each.passes) - each.recorded.is_cut for each in (a, b))
    pairs = enumerate(zip(a.passes, b.passes, strict=False))
    return [PassPair(first, second, is_cut=place >= last_whole) for place, (first, second) in pairs]


def _merged(passes: list[list[Tensor]]) -> list[Tensor]:
    """Merge a step's passes. Losses and layers' gradients depend on the size of the micro-batch, and are left out."""
    parts: dict[tuple[Role, str], list[Tensor]] = defaultdict(list)
    for tensor in (tensor for each in passes for tensor in each):
        parts[tensor.entry.role, tensor.name].append(tensor)
    merged: list[Tensor | None] = []
    for (role, _), tensors in parts.items():
        if role in UPDATED:
            merged.append(tensors[-1])
        elif role == "weight_gradient":
            merged.append(averaged(tensors))
        elif role not in ("loss", "output_gradient"):
            merged.append(joined(tensors))
    return [each for each in merged if each]


def is_weight(tensor: Tensor) -> bool:
    return tensor.entry.role in ("weight", "updated_weight")
