"""This looks at TensorFlow's losses, gradients and variables for the fault policy, and follows a bad one back."""

import bisect
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import tensorflow as tf

from ....agent.console import warn
from ....agent.contract import Agent, FailedStep, OriginTrace, Suspect
from ....agent.faults.examples import Blame, blame
from ....agent.faults.origins import (
    ARMED_LATE,
    REPLAY_DIFFERS,
    UNKNOWN_OP,
    chain_to,
    entering,
    next_order,
    relabel_after,
    unseen,
)
from ....agent.stacks import current_stack
from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from ...common.identity import IdentityMap
from .. import devices, private
from ..graphs.functions import VARIABLE_WRITES
from ..values import TensorValue, assign_variable, read_variable
from .datasets import Datasets
from .earlier_state import before_writes
from .entries import Called, Dropped, Executed, flaws_of, numbers_of
from .guilty_batch import Batches
from .journal import Journal
from .passes import Pass
from .provenance import Provenance
from .raised import FailedCall, rows_that_raise
from .replay import Replay, Shown
from .rerun import CannotReplay
from .trials import Trial

_NOT_REPRODUCED = (
    "Running the step again did not reproduce the fault, so its origin is unknown. The step depends on something "
    "that cannot be replayed, such as random draws inside a loop."
)
_NOT_ALL_SHOWN = "This step's tensors were too large to keep them all. Set a breakpoint on one to see its value."


class Written(NamedTuple):
    """This stands for a variable in a `Suspect`."""

    handle: Any
    earlier: Any  # This is its value before the write, or None if that is not known.


class CallRollback:
    """It takes back what a compiled function wrote to its variables."""

    def __init__(self, called: Called, may_be_kept: bool) -> None:
        """Unless the update `may_be_kept`, its memory is freed as soon as it is taken back."""
        self._called, self._may_be_kept = called, may_be_kept
        self._later: dict[int, Any] = {}

    def take_back(self) -> None:
        handles = self._called.inputs
        with private.unobserved():
            for place, earlier in self._called.earlier.items():
                if not (self._may_be_kept or earlier.dtype.is_integer):
                    continue
                later = read_variable(handles[place], earlier.dtype.as_datatype_enum)
                self._later[place] = later if devices.is_accelerator(earlier.backing_device) else devices.on_host(later)
            for place, earlier in self._called.earlier.items():
                assign_variable(handles[place], earlier)

    def finish(self, keep_update: bool) -> None:
        with private.unobserved():
            for place, value in self._later.items():
                if keep_update or value.dtype.is_integer:  # Seeds and counters move on, as after a skipped overflow.
                    assign_variable(self._called.inputs[place], value)


class _Examined(NamedTuple):
    """This is what going through the journal has given."""

    provenance: Provenance
    calls: list[Called]  # These were replayed.
    shown: Shown
    caveat: str
    may_be_xla: bool  # The replay differs from a call that XLA compiled.
    starts: list[tuple[int, Executed | Called]]  # Each entry's traced ops have an `order` above this.
    batches: dict[Called, dict[str, Any]]


class OriginFinder:
    """It examines the journal's eager ops, and replays its function calls, only once something has gone wrong."""

    def __init__(self, agent: Agent, journal: Journal, handle_names: IdentityMap[str], datasets: Datasets) -> None:
        self._agent, self._journal, self._handle_names, self._datasets = agent, journal, handle_names, datasets
        self.batches = Batches(agent, journal, handle_names)

    def weight(self, handle: Any, earlier: Any) -> Suspect:
        return Suspect("weight", self._handle_names.get(handle) or "a weight", Written(handle, earlier))

    def updated_weights(self, handles: Sequence[Any]) -> list[Suspect]:
        """These are the suspects after an eager update."""
        earlier = {id(handle): value for handle, value in self._journal.earlier_values()}
        return [self.weight(handle, earlier.get(id(handle))) for handle in handles]

    def written_weights(self) -> list[Suspect]:
        written, self._journal.written = self._journal.written, {}
        return [self.weight(handle, None) for handle in written.values() if self._handle_names.get(handle)]

    def first_nonfinite(self, suspects: Sequence[Suspect]) -> Suspect | None:
        self._journal.has_trained = True
        for suspect in suspects:
            if _spoiled(*suspect.tensor) is not None if suspect.kind == "weight" else flaws_of(suspect.tensor):
                return suspect
        return None

    def restore(self) -> None:
        """Moving averages and metrics took the NaN or the spike in during the forward pass."""
        entries = self._journal.since_guilty_pass()
        changed = {id(each.inputs[0]): each.inputs[0] for each in entries if _is_models_write(each)}
        for key, earlier in before_writes(entries).items():
            if key in changed and earlier.dtype.is_floating:
                with private.unobserved():
                    assign_variable(changed[key], earlier)
        for handle, earlier in self._journal.earlier_values():
            if _spoiled(handle, earlier) is None:
                continue
            if isinstance(earlier, Dropped):
                name = self._handle_names.get(handle) or "a variable"
                warn(f"{name} keeps its NaN or Inf: the step was too large to keep what it held before.")
            else:
                with private.unobserved():
                    assign_variable(handle, earlier)

    def stop_ended(self) -> None:
        self._agent.listing.notice("replayed", "")

    def find_origin(self, bad: Suspect) -> OriginTrace:
        handle, tensor = (bad.tensor.handle, _spoiled(*bad.tensor)) if bad.kind == "weight" else (None, bad.tensor)
        with private.unobserved():
            examined = self._examine(self._agent.setup.shows_faults, tensor)
            provenance, calls, shown, caveat = examined[:4]
            flaws = flaws_of(tensor)
            end = (
                provenance.source_of(tensor) if handle is None else provenance.of_variable(handle, tensor, flaws, None)
            )
            is_lost = end is None or (handle is not None and not end.entered and not end.causes() and bool(caveat))
            if end is None and not calls:
                end = entering(numbers_of(tensor), flaws, current_stack())
                caveat = "" if self._journal.is_on else ARMED_LATE
            elif end is None or is_lost:
                phase: Any = "backward" if bad.kind in ("gradient", "weight") else "forward"
                end = unseen(UNKNOWN_OP, phase, current_stack(), numbers_of(tensor), flaws, f"It reached {bad.name}.")
                caveat = caveat if caveat not in ("", REPLAY_DIFFERS) else _NOT_REPRODUCED
            if handle is not None:  # The loss and the gradients were finite, so these ops are the update's.
                relabel_after(end, -1, "optimizer")
            if bad.kind != "value":
                self._agent.listing.notice("replayed", _NOT_ALL_SHOWN if shown.has_overflowed and not caveat else "")
            trace = OriginTrace(end, caveat, _named_tensors(calls, {} if caveat else shown.tensors))
            trace = self._with_batch(trace, examined, None if bad.kind == "value" else tensor)
            is_last_use = self._agent.setup.ends_at_fault and bad.kind != "value"
            return self._datasets.traced_back(trace, bad.kind != "value", is_last_use)

    def trace_failure(self, error: BaseException) -> OriginTrace | None:
        is_tensorflows_check = isinstance(error, tf.errors.InvalidArgumentError) and "Tensor had" in str(error)
        with private.unobserved():
            examined = self._examine(self._agent.setup.shows_faults)
            end, calls, caveat = examined.provenance.latest, examined.calls, examined.caveat
            if end is not None and (end.flaws.nan or chain_to(end)[0].computed):
                trace = OriginTrace(end, tensors=_named_tensors(calls, {} if caveat else examined.shown.tensors))
                return self._datasets.traced_back(
                    self._with_batch(trace, examined, None), may_shuffle=True, may_run_python=True
                )
            if is_tensorflows_check and calls and calls[-1].has_raised:
                cause = "A check inside a tf.function found it."
                return OriginTrace(unseen(UNKNOWN_OP, "forward", (), None, Flaws(nan=True), cause), caveat)
        return None

    def failed_step(self, error: BaseException) -> FailedStep | None:
        self._journal.guilty_from = None
        calls = (each for each in reversed(self._journal.entries) if isinstance(each, Called) and each.error)
        causes = [id(each) for each in (error, error.__cause__) if each]
        called = next((each for each in calls if each.error and id(each.error()) in causes), None)
        with private.unobserved():
            if called is None:
                return FailedStep(batch=batch) if (batch := self.batches.of_open_pass()) else None
            shown = Shown()
            rerun = FailedCall(called, shown if self._agent.setup.shows_faults else None)
            rerun.run()
            guilty = self.batches.pass_with(called, {called: rerun.batch})
            batch, found = self.batches.batch_of(guilty), None
            if op := rerun.op:
                found = self.batches.examples_of(guilty, batch, partial(rows_that_raise, called, op, guilty))
            return FailedStep(_named_tensors((), shown.tensors if op else {}), batch, op, found)

    def shown_pass(self, entry: Executed | Called) -> tuple[Pass, list[tuple[str, Value, Moment]]]:
        """Gives the pass that the entry is part of, and the named tensors that its compiled calls computed."""
        shown, batches = Shown(), {}
        for called in self.batches.pass_with(entry, {}).entries:
            if isinstance(called, Called) and called.function.roles:
                replay = Replay(called, Provenance(self._handle_names.get), shown)
                if _run(replay, called.exported[called.checked[0]] if called.checked else None):
                    shown.tensors.clear()
                batches[called] = replay.batch
        return self.batches.pass_with(entry, batches), _named_tensors((), shown.tensors)

    def _with_batch(self, trace: OriginTrace, examined: _Examined, suspect: Any) -> OriginTrace:
        """Without a `suspect`, the pass is not run again to test which rows are to blame."""
        chain = chain_to(trace.end)
        # Ops after the first gradient op may only add this pass's gradients to those of later ones.
        telling = next((op for op in chain if op.phase == "backward"), chain[-1])
        place = bisect.bisect(examined.starts, telling.order, key=lambda each: each[0])
        guilty = self.batches.pass_with(examined.starts[place - 1][1] if place else None, examined.batches)
        batch = self.batches.batch_of(guilty)

        def to_blame(size: int) -> Blame:
            if trace.caveat and chain[0].phase != "input":
                return Blame(why_not="the origin is not known for sure")
            return blame(chain, size, Trial(guilty, suspect) if suspect is not None and guilty.by_row else None)

        return trace._replace(batch=batch, examples=self.batches.examples_of(guilty, batch, to_blame))

    def _examine(self, shows: bool, suspect: Any = None) -> _Examined:
        """Goes through the journal, and replays its calls. Asking XLA takes compilations, so that comes second."""
        if not (examined := self._go_through(shows, suspect, asks_xla=False)).may_be_xla:
            return examined
        del examined
        return self._go_through(shows, suspect, asks_xla=True)

    def _go_through(self, shows: bool, suspect: Any, asks_xla: bool) -> _Examined:
        provenance, calls, shown, caveat, may_be_xla = Provenance(self._handle_names.get), [], Shown(), "", False
        entries, starts, batches = list(self._journal.entries), [], {}
        for entry in entries:
            starts.append((next_order(), entry))
            if not isinstance(entry, Called):
                provenance.add(entry)
            elif entry.function.roles or entry.has_raised or any(map(flaws_of, entry.outputs)):
                calls.append(entry)
                provenance.caller = current_stack() if entry is entries[-1] and entry.is_running else ()
                replay = Replay(entry, provenance, shown if shows else None, asks_xla)
                caveat = _run(replay, suspect if entry is entries[-1] else None) or caveat
                may_be_xla |= replay.met_xla and not replay.is_reproduced
                batches[entry] = replay.batch
                shown.is_settled |= any(entry.exported[key] is suspect for key in entry.checked)
        return _Examined(provenance, calls, shown, caveat, may_be_xla, starts, batches)


def _is_models_write(entry: Executed | Called) -> bool:
    return isinstance(entry, Executed) and entry.setting.in_model and entry.type.startswith(VARIABLE_WRITES)


def _named_tensors(
    calls: Sequence[Called], replayed: dict[str, tuple[Value, Moment]]
) -> list[tuple[str, Value, Moment]]:
    """The real calls returned their inputs, labels and loss, which take the place of the replay's."""
    real = {
        name: (TensorValue(tensor), called.moment)
        for called in calls
        if called.moment.batch is None
        for name, tensor in called.named.items()
    }
    later = {name: each for name, each in replayed.items() if name in real and each[1] != real[name][1]}
    return [(name, value, moment) for name, (value, moment) in (replayed | real | later).items()]


def _spoiled(handle: Any, earlier: Any) -> Any:
    """Gives the variable's value if it has newly become non-finite, and else None."""
    if (dtype := private.variable_dtype(handle)) is None:
        return None
    with private.unobserved():
        value = read_variable(handle, dtype)
    flaws = flaws_of(value)
    return value if flaws and flaws != flaws_of(earlier) else None


def _run(replay: Replay, suspect: Any) -> str:
    """Gives a caveat, if there is one."""
    try:
        replay.run(suspect)
    except (CannotReplay, tf.errors.OpError) as error:
        return f"The step could not be run again to find the origin: {getattr(error, 'message', error)}."
    return _NOT_REPRODUCED if not replay.is_reproduced else "" if replay.agrees else REPLAY_DIFFERS
