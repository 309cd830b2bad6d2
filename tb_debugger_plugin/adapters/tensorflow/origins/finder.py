"""This looks at TensorFlow's losses, gradients and variables for the fault policy, and follows a bad one back."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ....agent.contract import Suspect, Trace
from ....agent.faults.origins import ARMED_LATE, REPLAY_DIFFERS, UNKNOWN_OP, chain_to, entering, relabel_after, unseen
from ....agent.stacks import current_stack
from ....agent.values import Flaws, Value
from ....schema.moment import Moment
from ...identity import IdentityMap
from .. import private
from ..values import TensorValue, assign_variable, read_variable
from .datasets import Datasets
from .journal import Journal
from .provenance import Provenance, flaws_of
from .replay import Called, CannotReplay, Replay

_NOT_REPRODUCED = (
    "Running the step again did not reproduce the fault, so its origin is unknown. The step depends on something "
    "that cannot be replayed, such as random draws inside a loop."
)


class Written(NamedTuple):
    """This stands for a variable in a `Suspect`."""

    handle: Any
    earlier: Any  # This is its value before the write, or None if that is not known.


class CallRollback:
    """It takes back what a compiled function wrote to its variables."""

    def __init__(self, called: Called) -> None:
        self._called = called
        self._later: dict[int, Any] = {}

    def take_back(self) -> None:
        handles = self._called.inputs
        with private.unobserved():
            for place, earlier in self._called.earlier.items():
                self._later[place] = read_variable(handles[place], earlier.dtype.as_datatype_enum)
            for place, earlier in self._called.earlier.items():
                assign_variable(handles[place], earlier)

    def finish(self, keep_update: bool) -> None:
        with private.unobserved():
            for place, value in self._later.items():
                if keep_update or value.dtype.is_integer:  # Seeds and counters move on, as after a skipped overflow.
                    assign_variable(self._called.inputs[place], value)


class OriginFinder:
    """It examines the journal's eager ops, and replays its function calls, only once something has gone wrong."""

    def __init__(self, journal: Journal, handle_names: IdentityMap[str], datasets: Datasets, only_checks: bool) -> None:
        self._journal, self._handle_names = journal, handle_names
        self._datasets, self._only_checks = datasets, only_checks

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
        """Moving averages and metrics took the NaN in during the forward pass."""
        for handle, earlier in self._journal.earlier_values():
            if _spoiled(handle, earlier) is not None:
                with private.unobserved():
                    assign_variable(handle, earlier)

    def find_origin(self, bad: Suspect) -> Trace:
        handle, tensor = (bad.tensor.handle, _spoiled(*bad.tensor)) if bad.kind == "weight" else (None, bad.tensor)
        with private.unobserved():
            provenance, replays, caveat = self._examine()
            flaws = flaws_of(tensor)
            end = (
                provenance.source_of(tensor) if handle is None else provenance.of_variable(handle, tensor, flaws, None)
            )
            is_lost = end is None or (handle is not None and not end.entered and not end.causes() and bool(caveat))
            if end is None and not replays:
                end = entering(TensorValue(tensor), flaws, current_stack())
                caveat = "" if self._journal.is_on else ARMED_LATE
            elif end is None or is_lost:
                phase: Any = "backward" if bad.kind in ("gradient", "weight") else "forward"
                end = unseen(UNKNOWN_OP, phase, current_stack(), TensorValue(tensor), flaws, f"It reached {bad.name}.")
                caveat = caveat if caveat not in ("", REPLAY_DIFFERS) else _NOT_REPRODUCED
            if handle is not None:  # The loss and the gradients were finite, so these ops are the update's.
                relabel_after(end, -1, "optimizer")
            trace = Trace(end, caveat, list(_named_tensors(replays, is_faithful=not caveat)))
            return self._datasets.traced_back(trace, bad.kind != "value", self._only_checks and bad.kind != "value")

    def trace_failure(self, error: BaseException) -> Trace | None:
        is_tensorflows_check = isinstance(error, tf.errors.InvalidArgumentError) and "Tensor had" in str(error)
        with private.unobserved():
            provenance, replays, caveat = self._examine()
            end = provenance.latest
            if end is not None and (end.flaws.nan or chain_to(end)[0].computed):
                return self._datasets.traced_back(Trace(end), may_shuffle=True, may_run_python=True)
            if is_tensorflows_check and replays and replays[-1].called.has_raised:
                cause = "A check inside a tf.function found it."
                return Trace(unseen(UNKNOWN_OP, "forward", (), None, Flaws(nan=True), cause), caveat)
        return None

    def _examine(self) -> tuple[Provenance, list[Replay], str]:
        """Goes through the journal, and replays its calls. The last result is a caveat, if there is one."""
        provenance, replays, caveat = Provenance(self._handle_names.get), [], ""
        entries = list(self._journal.entries)
        for entry in entries:
            if not isinstance(entry, Called):
                provenance.add(entry)
            elif entry.function.roles or entry.has_raised or any(map(flaws_of, entry.outputs)):
                replays.append(replay := Replay(entry))
                provenance.caller = current_stack() if entry is entries[-1] and entry.is_running else ()
                caveat = _replay(replay, provenance) or caveat
        return provenance, replays, caveat


def _named_tensors(replays: Sequence[Replay], is_faithful: bool) -> Iterator[tuple[str, Value, Moment]]:
    """The real call returned its inputs, labels and loss. The rest is shown only if the replay agrees with it."""
    for replay in replays:
        called = replay.called
        for name, tensor in ((replay.named if is_faithful else {}) | called.named).items():
            if called.moment.batch is None:
                yield name, TensorValue(tensor), called.moment


def _spoiled(handle: Any, earlier: Any) -> Any:
    """Gives the variable's value if it has newly become non-finite, and else None."""
    if (dtype := private.variable_dtype(handle)) is None:
        return None
    with private.unobserved():
        value = read_variable(handle, dtype)
    flaws = flaws_of(value)
    return value if flaws and flaws != flaws_of(earlier) else None


def _replay(replay: Replay, provenance: Provenance) -> str:
    """Gives a caveat, if there is one."""
    caveat = ""
    try:
        replay.run()
    except (CannotReplay, tf.errors.OpError) as error:
        caveat = f"The step could not be run again to find the origin: {getattr(error, 'message', error)}."
    for op in replay.ops:
        provenance.add(op)
    for real, replayed in replay.pairs:
        provenance.same(real, replayed)
        if bool(flaws_of(real)) != bool(flaws_of(replayed)):
            caveat = caveat or _NOT_REPRODUCED
    return caveat or ("" if all(_agree(*pair) for pair in replay.pairs) else REPLAY_DIFFERS)


@np.errstate(all="ignore")
def _agree(real: Any, replayed: Any) -> bool:
    """They may differ by the rounding that fusing ops changes."""
    if not real.dtype.is_floating:
        return True
    one, other = TensorValue(real).numbers(), TensorValue(replayed).numbers()
    if one.shape != other.shape:
        return False
    both = np.isfinite(one) & np.isfinite(other)
    return bool(np.abs(one - other)[both].max(initial=0) <= 0.05 * np.abs(one[both]).max(initial=0) + 1e-4)
