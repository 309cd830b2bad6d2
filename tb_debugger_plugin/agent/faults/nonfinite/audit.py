"""The audit of the state: whatever route a NaN or an Inf has taken, it shows in a weight or a buffer."""

import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from ....schema.catalog import STEP_START, user_line
from ....schema.control import Breakpoint
from ....schema.health import Finding
from ....schema.origin import Origin
from ....tensors.limits import MIB
from ....tensors.summary import blocks
from ...contract import FindsModels, TracesState
from ...program import Program
from ...values import Flaws, State, Value
from .origins import UNKNOWN_OP, TracedOp, bad_rows, chain_to, entering, listed, unseen

_FIRST_MODELS = 8
_FREE_CHECKPOINTS = 16  # After so many, a program that saves all the time is audited for this share of its time.
_CHECKPOINT_SHARE = 0.005
# Unlike other buffers, these never hold a NaN as a placeholder.
_STATISTICS = re.compile(r"(running|moving)_(mean|var)|batch_stats")
_UNWATCHED = "The op that wrote it was not watched."
_COPIED = "This line wrote it, and no op was seen to compute it."
_KEPT_BYTES = 64 * MIB
_NOT_AUDITED = "Some weights and buffers could not be looked at: {}."


@dataclass
class _Known:
    """What earlier audits have found of one tensor."""

    shape: tuple[int, ...]
    meant: Flaws  # It came with these, as a mask or a running minimum does.
    good_at: int | None = None  # The latest step at which it had no others.
    is_reported: bool = False
    is_released: bool = False  # Its model is gone. Two adapters may each report that.


class _Found(NamedTuple):
    """A tensor with flaws that it had not before."""

    item: State
    flaws: Flaws
    good_at: int | None


class Spoiled(NamedTuple):
    """The tensors that one audit has found newly non-finite, with what is known of the first."""

    names: list[str]
    is_trained: bool
    text: str
    how: str  # What is said of its origin, where `end` does not lead to the op that computed it.
    step: int
    end: TracedOp

    def finding(self, origin: Origin) -> Finding:
        how = self.how or f"{origin.headline}: {origin.cause}"
        line = user_line(origin.stack)
        return Finding("nonfinite_state", self.names[0], f"{self.text} {how}", self.step, line, Breakpoint(STEP_START))


class StateAudit:
    """Compares every weight and buffer with what it held before. It keeps no tensor."""

    def __init__(self, program: Program) -> None:
        self.waiting: list[Spoiled] = []  # The policy has yet to answer these.
        self.has_new_models = False
        self.most_seen = 0  # One audit has looked at so many tensors.
        self._program = program
        self._known: dict[str, _Known] = {}
        self._sampled_step: int | None = None
        self._models = 0
        self._checkpoints, self._next_checkpoint = 0, 0.0

    def model_added(self) -> None:
        """Ask for `meet_new_models`, ever less often in a program that makes many."""
        self._models += 1
        self.has_new_models |= self._models <= _FIRST_MODELS or self._models.bit_count() == 1

    def meet_new_models(self) -> None:
        """Note what their buffers came with, ahead of the first call that could change them."""
        self.has_new_models = False
        known = {name for name, each in self._known.items() if not each.is_released}
        self._look(each for each in self._program.state() if each.kind == "buffer" and each.name not in known)

    def block_began(self) -> None:
        """Excuse what is spoiled already in models that have not been called, which earlier tests may have left."""
        waiting = list(self.waiting)
        self._look(self._unlisted(), is_last_chance=True)
        self.waiting = waiting

    def step_sampled(self) -> None:
        moment = self._program.steps.moment
        if moment.batch is None and moment.step != self._sampled_step:
            self._sampled_step = moment.step
            self._look(self._everything())

    def checkpoint_saved(self) -> None:
        self._checkpoints += 1
        if (began := time.monotonic()) >= self._next_checkpoint or self._checkpoints <= _FREE_CHECKPOINTS:
            self.look_at_all()
            self._next_checkpoint = began + (time.monotonic() - began) / _CHECKPOINT_SHARE

    def model_released(self, state: Iterable[State]) -> None:
        """Take a last look at a model, whose names may then pass to another."""
        for name in self._look(state, is_last_chance=True, is_release=True):
            self._known[name].is_released = True

    def look_at_all(self) -> None:
        self._look(self._everything(), is_last_chance=True)

    def reported(self, name: str) -> None:
        """Note a weight that has been a fault by another way."""
        if known := self._known.get(name):
            known.is_reported = True

    def take(self) -> list[Spoiled]:
        waiting, self.waiting = self.waiting, []
        return sorted(waiting, key=lambda each: each.is_trained)

    def date(self, end: TracedOp) -> None:
        """Correct an origin which says that a weight or buffer came with its value, if it was seen without."""
        first = chain_to(end)[0]
        known = self._known.get(first.entered.rpartition(" ")[2]) if first.is_data else None
        if known and known.good_at is not None and not (known.meant or known.is_released):
            when = _when(known.good_at, self._program.steps.moment.step)
            first.cause = f"T{first.entered[1:]} became {_kind_of(first.flaws)} {when}{_rows_of(first.output)}."
            first.cause += f" {_UNWATCHED} This line is where it was next used."
            first.op = first.kernel = UNKNOWN_OP
            first.phase, first.is_unseen = "forward", True

    def _everything(self) -> Iterator[State]:
        return chain(self._program.state(), self._unlisted())

    def _unlisted(self) -> Iterator[State]:
        for adapter in FindsModels.among(self._program.adapters):
            yield from adapter.unlisted_state()

    def _look(self, state: Iterable[State], is_last_chance: bool = False, is_release: bool = False) -> list[str]:
        """Audit these, and return their names. What is bad at first sight is left for its own step to explain."""
        program, names = self._program, []
        found: dict[bool, list[_Found]] = {}
        with program.lock, program.error_boundary.attempt("look at the weights and buffers") as attempt:
            for item in state:
                if item.kind in ("weight", "buffer") and (value := item.read()).dtype != "string":
                    if new := self._compare(item, value, is_last_chance, is_release):
                        found.setdefault(item.trained and program.steps.backward_passes > 0, []).append(new)
                    names.append(item.name)
            self.waiting += [self._spoiled(group, is_trained) for is_trained, group in found.items()]
        if attempt.failure:
            program.findings.add_gap("audit", _NOT_AUDITED.format(attempt.failure))
        self.most_seen = max(self.most_seen, len(names))
        return names

    def _compare(self, item: State, value: Value, is_last_chance: bool, is_release: bool) -> _Found | None:
        if item.known_as in self._known:
            self._known[item.name] = replace(self._known[item.known_as])
        flaws, known = value.flaws(), self._known.get(item.name)
        if is_new := known is None or known.shape != value.shape or (known.is_released and not is_release):
            known = self._known[item.name] = _Known(value.shape, flaws if _is_meant(item, flaws) else Flaws())
        assert known is not None
        meant = known.meant
        new = Flaws(flaws.nan > meant.nan, flaws.pos_inf > meant.pos_inf, flaws.neg_inf > meant.neg_inf)
        if new == Flaws(neg_inf=True) and not (item.trained or known.is_reported) and _is_mask(item.name, value):
            known.meant, new = flaws, Flaws()
        if not new:
            known.good_at, known.is_reported = self._program.steps.moment.step, False
        if not new or known.is_reported or (is_new and not is_last_chance):
            return None
        known.is_reported = True
        return _Found(item, new, known.good_at)

    def _spoiled(self, group: list[_Found], is_trained: bool) -> Spoiled:
        (first, flaws, good_at), names = group[0], [each.item.name for each in group]
        step, value = self._program.steps.moment.step, first.read()
        what = f"The {listed(first.kind if all(each.item.kind == first.kind for each in group) else 'tensor', names)}"
        rows = _rows_of(value) if len(names) == 1 else ""
        if good_at is None:
            text = f"{what} already held {_kind_of(flaws)} when first seen{rows}."
        else:
            text = f"{what} became {_kind_of(flaws)} {_when(good_at, step)}{rows}."
        ends = (each.trace_state(first) for each in TracesState.among(self._program.adapters))
        end = next(filter(None, ends), None)
        if end and not chain_to(end)[0].entered:
            return Spoiled(names, is_trained, text, "", step, end)
        stack, kept = end.stack if end else (), value.snapshot() if value.nbytes <= _KEPT_BYTES else None
        how = _COPIED if stack else _UNWATCHED
        if good_at is None and not stack:
            end = entering(kept, flaws, stack, f"the {first.kind} {first.name}")
        else:
            end = unseen(UNKNOWN_OP, "optimizer" if is_trained else "forward", stack, kept, flaws, "")
        end.cause = f"{text} {how}"
        return Spoiled(names, is_trained, text, how, step, end)


def _is_meant(item: State, flaws: Flaws) -> bool:
    """Return whether a tensor may come with these: a buffer may be a placeholder, and a weight a mask or a bound."""
    if item.kind == "buffer" and not (item.began_finite and flaws.nan) and not _STATISTICS.search(item.name):
        return True
    return not (flaws.nan or (flaws.pos_inf and flaws.neg_inf))


def _is_mask(name: str, value: Value) -> bool:
    """Return whether it has just one other number besides -Inf."""
    numbers = (number for piece in blocks(value.numpy()) for number in np.unique(piece)[:3].tolist())
    return not _STATISTICS.search(name) and len(set(numbers)) == 2


def _kind_of(flaws: Flaws) -> str:
    return "NaN" if flaws.nan else "Inf"


def _when(good_at: int, step: int) -> str:
    return f"at step {step}" if good_at >= step else f"between steps {good_at} and {step}"


def _rows_of(value: Value | None) -> str:
    rows = bad_rows(value.numpy()) if value and value.shape else []
    return f", in {listed('row', rows)}" if value and 0 < len(rows) < value.shape[0] else ""
