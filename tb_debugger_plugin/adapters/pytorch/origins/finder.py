"""This follows a bad PyTorch tensor back: through a replay of the step, or through ops that were traced as they ran."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from ....agent.console import warn
from ....agent.contract import Agent, FailedStep, Nesting, OriginTrace, Suspect
from ....agent.faults import examples, origins
from ....agent.faults.origins import TracedOp, chain_to
from ....agent.stacks import current_stack, resolved
from ....agent.values import Flaws, Value
from ....schema.catalog import Line, user_line
from .. import private
from ..batches.passes import Pass
from ..batches.witness import Means, Witness
from ..compiler import Compiler
from ..loaders import Loaders
from ..models import Models
from ..replay.entries import Entry, Held, Made
from ..replay.guard import Guard
from ..replay.player import Replay
from ..replay.recording import Recording
from ..replay.replayer import Replayer
from ..values import TorchValue, is_readable
from .provenance import Provenance
from .tracer import Tracer

ELSEWHERE = object()  # As a suspect's tensor, it stands for one that only another rank has.

_NOT_REPRODUCED = "Running the step again did not reproduce the fault, so its origin is unknown."
_NOT_KEPT = "The ops that made it were not watched, so its true origin may lie further back."
_OTHER_DRAWS = (
    "Compiled code rounds and draws random numbers in its own way. The step was run again eagerly, and gave the fault "
    "but other numbers, so this may not be the first run's origin."
)
_ONLY_COMPILED = (
    "It exists only under torch.compile: run eagerly, the same step is finite. Compiled code fuses ops, which changes "
    "rounding, and draws other random numbers."
)
SEVERAL_THREADS = "several threads train at once"
_INTERLEAVED = "Several threads train at once, so ops may have been missed, and the true origin may lie further back."
# An error with these words may be one example's doing. A wrong shape is the whole batch's.
_ABOUT_VALUES = re.compile(r"out of (range|bounds)|between 0 and 1|class values|invalid values|negative", re.IGNORECASE)
_ALONE = "its weights are sharded, and the other ranks are not replaying"


class OriginFinder(Replayer):
    """It replays by default. It has ops traced from the next step on once a replay has proved not to be enough."""

    def __init__(
        self, agent: Agent, nesting: Nesting, parts: tuple[Models, Tracer, Recording, Compiler, Loaders]
    ) -> None:
        models, tracer, self._recording, compiler, self._loaders = parts
        super().__init__(agent, nesting, models, tracer, compiler)
        self.witness = Witness(self._recording, self._loaders)
        self.traces_ops = agent.setup.traces_ops
        self.late_start = ""  # The rest of this step is traced, since the recording lacks something. This says what.
        self.all_ranks_replay: Callable[[], bool] | None = None  # It is set while the ranks are at an update.
        self.prepared: tuple[str, OriginTrace] | None = None  # This gradient was followed back ahead of its update.
        self.backward_ended = 0  # Ops are numbered in the order they ran, and later ones work on gradients.

    def trace_from_now_on(self, reason: str) -> None:
        if not self.traces_ops:
            self.traces_ops = True
            text = f"Run until NaN traces every op from now on, which is slower, because {reason}."
            self._agent.listing.notice("tracing", text)
            warn(text)

    def find_origin(self, bad: Suspect) -> OriginTrace:
        if self.prepared and self.prepared[0] == bad.name and not self._recording.backward_passes:
            return self.prepared[1]
        self._tracer.pending.settle()
        is_traced = self.traces_ops or self.late_start
        replay = None if is_traced or self._obstacle() else self._run(bad.tensor, self._needs_backward(bad))
        trace = self._from_tracing(bad) if is_traced else self._from_replay(bad, replay)
        return self._completed(trace, bad, replay, self.witness.guilty_entry(bad.tensor, trace.end))

    def trace_failure(self) -> OriginTrace | None:
        self._tracer.pending.settle()
        end, entries = self._tracer.provenance.latest, self._recording.entries
        replay = self._run(None, with_backward=True) if entries and self._may_replay else None
        end = (replay and replay.tracer.provenance.latest) or end or self._latest_bad_input()
        if end is None or not (end.flaws.nan or chain_to(end)[0].computed or end.flaws.pos_inf):
            return None
        trace = OriginTrace(end, tensors=replay.tensors() if replay and not replay.differs else ())
        last = next((each for each in reversed(entries) if each.has_raised), None)
        return self._completed(trace, Suspect("value", "", None), replay, last)

    def failed_step(self, error: BaseException) -> FailedStep | None:
        """A device that has failed or is full cannot run the step again, and a loader's error has no batch."""
        moment, entries = self._agent.moment, self._recording.entries
        last = _failing_entry([each for each in entries if each.moment == moment])
        if last is None or private.is_from_loader(error) or private.has_broken_device(error):
            return None
        given, replay = Pass(entries, last, is_cut_short=True), None
        is_compiled = last.has_raised and last.is_compiled
        has_room = not isinstance(error, MemoryError | torch.OutOfMemoryError)
        can_replay = self._may_replay and not self.late_start and has_room
        if can_replay and (self._agent.setup.shows_faults or is_compiled):
            replay = self.new(entries[: entries.index(last) + 1], None)
            replay.only_moment = moment
            self.play(replay, with_backward=False)
        tensors = replay.tensors(only_batch=replay.differs) if replay else ()
        step = FailedStep(
            tensors, op=replay.tracer.provenance.raised if replay and is_compiled and replay.has_raised_again else None
        )
        is_of_values = last.has_raised and _ABOUT_VALUES.search(str(error.args[:1]))
        with _unless_it_fails():
            if given.calls:
                batch, found = self.witness.of_failure(
                    given, tensors, self.raises_again if can_replay and is_of_values else None
                )
                step = step._replace(batch=batch, examples=found)
        return step

    @property
    def _may_replay(self) -> bool:
        """Says whether this process can run the step again by itself."""
        return not (self.traces_ops or self._models.is_sharded or self._models.threads.are_several)

    def why_no_trials(self) -> str:
        """Says why a pass of this step cannot be run again on other rows, if it cannot."""
        if self.late_start:
            return "this step was recorded only in part"
        if self._models.is_sharded:
            return "its weights are sharded, so one rank cannot run the step again"
        return "" if self._may_replay else "ops are traced as they run, and no step is run again"

    def _completed(self, trace: OriginTrace, bad: Suspect, replay: Replay | None, last: Entry | None) -> OriginTrace:
        """Adds what is known of the data. `last` is the last entry of the pass that went wrong."""
        provenance = (replay.tracer if replay else self._tracer).provenance
        if last is not None:
            is_sure = trace.caveat in ("", _OTHER_DRAWS)
            can_rerun = replay is not None and is_sure and self._may_replay and not replay.failure
            means = Means(
                lambda held: provenance.source_of(held.real() if replay else held.tensor),
                partial(self.recurs, bad) if can_rerun else None,
                is_sure,
            )
            parts = self._agent.moment.part + 1 if last.moment.batch is None else 1
            with _unless_it_fails():
                trace = self.witness.completed(trace, Pass(self._recording.entries, last), means, parts)
        elif self._recording.entries:
            trace = trace._replace(examples=examples.unknown("it is not known which pass of the step went wrong"))
        return self._loaders.traced_back(trace, self.new_tracer)

    def _latest_bad_input(self) -> TracedOp | None:
        """A module may have refused its input before any op ran on it."""
        for entry in reversed(self._recording.entries):
            for tensor in (each.real() for each in entry.inputs):
                if tensor is not None and is_readable(tensor) and (flaws := TorchValue(tensor).flaws()).nan:
                    return self._tracer.provenance.explain(tensor, flaws, resolved(entry.stack))
        return None

    def _from_tracing(self, bad: Suspect) -> OriginTrace:
        provenance = self._tracer.provenance
        if bad.tensor is ELSEWHERE:
            return OriginTrace(provenance.sent or _received(None))
        tensor = bad.tensor.tensor if isinstance(bad.tensor, Held) else _real(bad)
        with private.unobserved():
            end = provenance.explain(private.local_shard(tensor), TorchValue(tensor).flaws(), current_stack())
        end = _own_doing(end, provenance) or end
        if bad.kind == "gradient":
            origins.relabel_after(end, self.backward_ended, "backward")
        if self._models.threads.are_several:
            return OriginTrace(end, _INTERLEAVED)
        return OriginTrace(end, self.late_start or _NOT_KEPT * chain_to(end)[0].is_unseen)

    def _obstacle(self) -> str:
        """Says why the step cannot be run again, if it cannot."""
        if self._models.is_sharded and not (self.all_ranks_replay and self.all_ranks_replay()):
            return _ALONE
        return SEVERAL_THREADS if self._models.threads.are_several else ""

    def _is_of_gradients(self, bad: Suspect) -> bool:
        return bad.kind == "gradient" or getattr(bad.tensor, "entry", None) in self._gradient_entries()

    def _needs_backward(self, bad: Suspect) -> bool:
        return self._is_of_gradients(bad) or self.all_ranks_replay is not None

    def _from_replay(self, bad: Suspect, replay: Replay | None) -> OriginTrace:
        if replay is None:
            return self._unknown(bad, f"The step cannot be run again to find the origin: {self._obstacle()}.")
        is_shared, is_of_gradients = self._agent.job is not None and bad.kind != "loss", self._is_of_gradients(bad)
        end = _own_doing(replay.found, replay.tracer.provenance)
        compiled = [entry for entry in self._recording.entries if entry.is_compiled]
        if end is not None:
            return self._reproduced(bad, end, replay, bool(compiled))
        if replay.failure:
            return self._unknown(bad, f"The step could not be run again to find the origin: {replay.failure}.", replay)
        if is_shared or bad.tensor is ELSEWHERE:
            return OriginTrace(_received(_value(bad)), tensors=replay.tensors(only_batch=replay.differs))
        if compiled and (end := self._only_compiled(bad, replay, compiled[-1], is_of_gradients)):
            return OriginTrace(end, tensors=replay.tensors(only_batch=True))
        return self._unknown(bad, _NOT_REPRODUCED, replay)

    def _gradient_entries(self) -> list[Entry]:
        return [entry for entry in self._recording.entries if entry.needs_gradients]

    def _reproduced(self, bad: Suspect, end: TracedOp, replay: Replay, is_compiled: bool) -> OriginTrace:
        if bad.kind == "gradient" and replay.backward_ended:
            origins.relabel_after(end, replay.backward_ended, "backward")
        caveat = ""
        if chain_to(end)[0].is_unseen:
            caveat = _NOT_KEPT + self._fall_back(bad)
        elif replay.differs:
            caveat = _OTHER_DRAWS if is_compiled else origins.REPLAY_DIFFERS + self._fall_back(bad)
        return OriginTrace(end, caveat, replay.tensors(only_batch=replay.differs))

    def _unknown(self, bad: Suspect, caveat: str, replay: Replay | None = None) -> OriginTrace:
        entries, value = self._recording.entries, _value(bad)
        known = [(entry, flaws) for entry in entries if (flaws := _real_flaws(entry)) is not None]
        first_bad = next((entry for entry, flaws in known if flaws.nan or flaws.pos_inf), None)
        earlier = entries[: entries.index(first_bad)] if first_bad else entries
        finite = [entry for entry, flaws in known if not flaws and entry in earlier]
        modules = [entry for entry in finite if entry.role == "call"] or finite
        cause = f"It reached {bad.name}."
        cause += f" The last result known to be finite is that of {_placed(modules[-1])}." if modules else ""
        cause += f" The first known not to be is that of {_placed(first_bad)}." if first_bad else ""
        stack = resolved(first_bad.stack) if first_bad else current_stack()
        phase: Any = "backward" if bad.kind == "gradient" and not first_bad else "forward"
        end = origins.unseen(origins.UNKNOWN_OP, phase, stack, value, value.flaws() if value else Flaws(True), cause)
        return OriginTrace(end, caveat + self._fall_back(bad), replay.tensors(only_batch=True) if replay else ())

    def _fall_back(self, bad: Suspect) -> str:
        """Gives the sentence that says how to learn more. A mere finding is not worth slowing the run for."""
        if self._agent.setup.ends_at_fault or bad.kind == "value":
            return " Run again with --trace-ops to watch every op as it runs."
        self.trace_from_now_on("a replay did not show where a fault came from")
        return " Every op is traced from now on, so the next fault will have its exact origin."

    def _only_compiled(self, bad: Suspect, eager: Replay, last: Entry, with_backward: bool) -> TracedOp | None:
        """Runs the step once more as it was compiled. In a job that could start collective ops, so it is left out."""
        end = None
        if self._agent.job is None:
            replay = self._run(bad.tensor, with_backward, compiled_after=eager.guard)
            if replay.found is None:
                return None
            end = replay.first_bad_compiled
        if end is None:
            name, value = f"torch.compile({last.name})", _value(bad)
            phase: Any = "backward" if with_backward else "forward"
            end = TracedOp(name, name, phase, resolved(last.stack), value.flaws() if value else Flaws(True), value)
        end.cause = _ONLY_COMPILED if self._agent.job is None else _ONLY_COMPILED.replace("It exists", "It may exist")
        return end

    def _run(self, suspect: Any, with_backward: bool, compiled_after: Guard | None = None) -> Replay:
        guard = compiled_after or Guard(self.all_ranks_replay or (lambda: False), saves=not self._models.is_sharded)
        replay = self.new(self._recording.entries, suspect, guard)
        replay.tracer.is_tracing = compiled_after is None
        return self.play(replay, with_backward)


@contextmanager
def _unless_it_fails() -> Iterator[None]:
    """The fault is still reported without its batch, which may be too large to copy."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Exception as error:
        warn(f"the debugger failed to read the batch of the fault: {type(error).__name__}: {error}")


def _failing_entry(entries: list[Entry]) -> Entry | None:
    """A handler may have run a few ops since. If a module has run since, the program had recovered from that error."""
    latest = next((each for each in reversed(entries) if each.has_raised or each.role != "op"), None)
    return latest if latest and latest.has_raised else next(reversed(entries), None)


def _real(bad: Suspect) -> Any:
    return bad.tensor.real() if isinstance(bad.tensor, Made | Held) else bad.tensor


def _value(bad: Suspect) -> Value | None:
    return None if bad.tensor is ELSEWHERE else TorchValue(_real(bad)).snapshot()


def _received(value: Value | None) -> TracedOp:
    return origins.entering(value, value.flaws() if value else Flaws(nan=True), current_stack(), received=True)


def _own_doing(end: TracedOp | None, provenance: Provenance) -> TracedOp | None:
    """What this rank put into a collective op may have come back to it, or have landed in another rank's shard."""
    return end if end and not chain_to(end)[0].received else provenance.sent or end


def _real_flaws(entry: Entry) -> Flaws | None:
    """Gives None if no floating-point result of the real call is left to look at."""
    reals = [(each, each.real()) for each in entry.results if not entry.needs_gradients]
    intact = [real for each, real in reals if real is not None and each.version == private.version(real)]
    found = [TorchValue(each).flaws() for each in intact if each.is_floating_point() and is_readable(each)]
    return max(found, key=bool, default=None)


def _placed(entry: Entry) -> str:
    line: Line | None = user_line(resolved(entry.stack))
    return f"{entry.name} at {os.path.basename(line.file)}:{line.line}" if line else entry.name
