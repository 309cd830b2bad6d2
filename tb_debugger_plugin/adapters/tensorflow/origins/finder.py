"""Run until NaN in TensorFlow: finding the origin of a bad loss, gradient or weight, and undoing its update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ....agent.faults.origins import ARMED_LATE, Fault, TracedOp, diagnose, entering, relabel_after
from ....agent.session import Session
from ....agent.stacks import current_stack
from ...identity import IdentityMap
from .. import private
from ..values import TensorValue, assign_variable, read_variable
from .journal import Journal
from .provenance import Taints, flaws_of
from .replay import Called, CannotReplay, Replay

Named = tuple[str, Any]

_NOT_REPRODUCED = (
    "Running the step again did not reproduce the fault, so its origin is unknown. The step depends on something "
    "that cannot be replayed, such as random draws inside a loop."
)
_DIFFERS = "Running the step again gave the fault but other numbers, so the origin shown may not be the first run's."


class Guard:
    def __init__(self, session: Session, journal: Journal, handle_names: IdentityMap[str]) -> None:
        self.losses: list[Named] = []  # Not looked at yet.
        self._session, self._journal, self._handle_names = session, journal, handle_names

    def before_update(self, gradients: Sequence[Named], can_skip: bool = True) -> bool:
        """For an update that has not run. Returns whether to skip it."""
        suspects, self.losses = [*self.losses, *gradients], []
        if self.check_hand_updates() or not self._session.guard or not suspects:
            return False
        self._session.checks += 1
        if (bad := _first_bad(suspects)) is None:
            return False
        fault = self._diagnose(*bad)
        if not can_skip or self._is_alone(gradients):
            fault.forbid_skip()
        skip = self._session.fault(fault)
        if skip:
            self._mend_variables()
        return skip

    def check_hand_updates(self) -> bool:
        """Whether eager code has spoiled a weight itself, as a hand-written update or a constraint can."""
        written, self._journal.written = self._journal.written, {}
        for handle in written.values() if self._session.guard else ():
            if (name := self._handle_names.get(handle)) and (value := self._spoiled(handle, None)) is not None:
                self._session.fault(self._diagnose(name, value, handle))
                return True
        return False

    def after_update(self, handles: Sequence[Any]) -> None:
        """For an eager update."""
        if self._session.guard:
            earlier = {id(handle): value for handle, value in self._journal.earlier_values()}
            for handle in handles:
                if (value := self._spoiled(handle, earlier.get(id(handle)))) is not None:
                    self._session.fault(self._diagnose(self._handle_names.get(handle) or "a weight", value, handle))
                    return

    def after_function(self, called: Called, gradients: Sequence[Named], weights: Sequence[int]) -> None:
        """For a function that has applied its update, and whose sum was not finite. It is taken back for the stop."""
        bad, handle = _first_bad([*self.losses, *gradients]), None
        self.losses = []
        for place in weights if bad is None else ():
            if (value := self._spoiled(called.inputs[place], called.earlier[place])) is not None:
                handle = called.inputs[place]
                bad = self._handle_names.get(handle) or "a weight", value
                break
        if bad is None:
            return
        fault = self._diagnose(*bad, handle, can_undo=True)
        if fault.origin.weights_changed:
            self._session.fault(fault)
            return
        if handle is None and self._is_alone(gradients):
            fault.forbid_skip()
        with private.unobserved():
            later = {
                p: read_variable(called.inputs[p], was.dtype.as_datatype_enum) for p, was in called.earlier.items()
            }
            for place, value in called.earlier.items():
                assign_variable(called.inputs[place], value)
        skip = self._session.fault(fault)
        with private.unobserved():
            for place, value in later.items():
                if not skip or value.dtype.is_integer:  # Seeds and counters move on, as after a skipped overflow.
                    assign_variable(called.inputs[place], value)
        if skip:
            self._mend_variables()

    def _is_alone(self, gradients: Sequence[Named]) -> bool:
        """Whether the other ranks saw nothing, and would go on without this one."""
        return self._session.job is not None and _first_bad(gradients) is None

    def _mend_variables(self) -> None:
        """Moving averages and metrics took the NaN in during the forward pass."""
        for handle, earlier in self._journal.earlier_values():
            if self._spoiled(handle, earlier) is not None:
                with private.unobserved():
                    assign_variable(handle, earlier)

    @staticmethod
    def _spoiled(handle: Any, earlier: Any) -> Any:
        """The variable's value if it has newly become non-finite, else None."""
        if (dtype := private.variable_dtype(handle)) is None:
            return None
        with private.unobserved():
            value = read_variable(handle, dtype)
        flaws = flaws_of(value)
        return value if flaws and flaws != flaws_of(earlier) else None

    def _diagnose(self, name: str, tensor: Any, handle: Any = None, can_undo: bool = False) -> Fault:
        taints, replays, caveat = Taints(self._handle_names.get), [], ""
        with private.unobserved():
            for entry in self._journal.entries:
                if not isinstance(entry, Called):
                    taints.add(entry)
                elif entry.function.roles or any(map(flaws_of, entry.outputs)):
                    replays.append(replay := Replay(entry))
                    caveat = self._replay(replay, taints) or caveat
            flaws = flaws_of(tensor)
            end = taints.source_of(tensor) if handle is None else taints.of_variable(handle, tensor, flaws, None)
            is_lost = end is None or (handle is not None and not end.entered and not end.causes() and bool(caveat))
            if end is None and not replays:
                end = entering(TensorValue(tensor), flaws, current_stack())
                caveat = "" if self._journal.is_on else ARMED_LATE
            elif end is None or is_lost:
                phase: Any = "forward" if name == "loss" else "backward"
                end = TracedOp("an unknown op", "an unknown op", phase, current_stack(), flaws, TensorValue(tensor))
                end.cause, caveat = f"It reached {name}.", caveat if caveat not in ("", _DIFFERS) else _NOT_REPRODUCED
            if handle is not None:  # The loss and the gradients were finite, so these ops are the update's.
                relabel_after(end, -1, "optimizer")
            wired_at = self._session.wired_at
            return diagnose(end, name, wired_at, caveat=caveat, has_updated=handle is not None, can_undo=can_undo)

    @staticmethod
    def _replay(replay: Replay, taints: Taints) -> str:
        """Returns a caveat, if there is one."""
        caveat = ""
        try:
            replay.run()
        except (CannotReplay, tf.errors.OpError) as error:
            caveat = f"The step could not be run again to find the origin: {getattr(error, 'message', error)}."
        for op in replay.ops:
            taints.add(op)
        for real, replayed in replay.pairs:
            taints.same(real, replayed)
            if bool(flaws_of(real)) != bool(flaws_of(replayed)):
                caveat = caveat or _NOT_REPRODUCED
        return caveat or ("" if all(_agree(*pair) for pair in replay.pairs) else _DIFFERS)


def _first_bad(tensors: Sequence[Named]) -> Named | None:
    return next(((name, tensor) for name, tensor in tensors if flaws_of(tensor)), None)


@np.errstate(all="ignore")
def _agree(real: Any, replayed: Any) -> bool:
    """Up to the rounding that fusing ops changes."""
    if not real.dtype.is_floating:
        return True
    one, other = TensorValue(real).numbers(), TensorValue(replayed).numbers()
    if one.shape != other.shape:
        return False
    both = np.isfinite(one) & np.isfinite(other)
    return bool(np.abs(one - other)[both].max(initial=0) <= 0.05 * np.abs(one[both]).max(initial=0) + 1e-4)
