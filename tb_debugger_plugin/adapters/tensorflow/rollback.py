"""Putting variables back as they were, so that a bad batch can be skipped."""

from typing import Any

from ...agent.console import warn
from ...agent.contract import Agent
from . import devices
from .capture.variables import Variables
from .graphs.functions import VARIABLE_WRITES
from .recording.earlier_values import before_writes, first_values
from .recording.journal import Journal
from .recording.records import RecordedCall, RecordedOp
from .values import FreedTensor, assign_variable, read_variable


class CallRollback:
    """The `Rollback` of what a compiled function wrote to its variables."""

    def __init__(self, agent: Agent, call: RecordedCall) -> None:
        self._agent, self._call = agent, call
        self._later: dict[int, Any] = {}

    def take_back(self) -> None:
        """Put the earlier values back. If nobody can choose to keep the update, its memory is freed at once."""
        may_be_kept = self._agent.job is not None or not self._agent.setup.never_lets_through
        handles = self._call.inputs
        for place, earlier in self._call.earlier.items():
            if may_be_kept or earlier.dtype.is_integer:
                later = read_variable(handles[place], earlier.dtype)
                self._later[place] = later if devices.is_accelerator(earlier.backing_device) else devices.on_host(later)
        for place, earlier in self._call.earlier.items():
            assign_variable(handles[place], earlier)

    def finish(self, keep_update: bool) -> None:
        for place, value in self._later.items():
            if keep_update or value.dtype.is_integer:  # Seeds and counters move on, as after a skipped overflow.
                assign_variable(self._call.inputs[place], value)


def roll_back_step(journal: Journal, variables: Variables, is_shared: bool) -> None:
    """Restore what the guilty pass's models wrote, such as moving averages, and any variable that the step spoiled.

    Where a batch `is_shared` among replicas, their passes are interleaved, and so all of them count as guilty.
    """
    records = journal.current_step() if is_shared else journal.since_guilty_pass()
    in_models = (each for each in records if isinstance(each, RecordedOp) and each.context.in_model)
    written = {id(each.inputs[0]): each.inputs[0] for each in in_models if each.type.startswith(VARIABLE_WRITES)}
    for key, value in before_writes(records).items():
        if key in written and value.dtype.is_floating:
            assign_variable(written[key], value)
    for earlier in first_values(journal.records).values():
        if earlier.spoiled() is None:
            continue
        if isinstance(earlier.value, FreedTensor):
            name = variables.handle_names.get(earlier.handle) or "a variable"
            warn(f"{name} keeps its NaN or Inf: the step was too large to keep what it held before.")
        else:
            assign_variable(earlier.handle, earlier.value)
