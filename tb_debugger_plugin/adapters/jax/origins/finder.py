"""This gives the agent the account of a fault: its origin, its tensors, its batch and its examples."""

import math
from typing import Any, Literal

import numpy as np
from msgspec import structs

from ....agent.contract import Agent, OriginTrace, ReplayedPass, Suspect, Update
from ....agent.faults import examples
from ....agent.faults.origins import REPLAY_DIFFERS, UNKNOWN_OP, TracedOp, chain_to, unseen
from ....agent.stacks import current_stack
from ....agent.values import Value
from ....schema.moment import Moment
from .. import lines
from ..running.call import Call
from ..values import value_of_array
from .batches import NOT_SEEN, Rows
from .checks import Evidence
from .replay import Replay

_EAGER_UPDATE = (
    "The gradients were finite, and the update spoiled {}. Its ops were not watched: it ran outside jax.jit, "
    "or in a form that the debugger does not know for an update."
)
_JIT_IT = "To have the op and its line named, add the step to the weights in a jitted function that returns them."
_EDITED = "A tensor of this step was edited, and the step has no such value without that edit."
_ONLY_COMPILED = "Run one op at a time, the step is finite. Compiled, its ops are fused and round in another way."
_MASKED_BY_XLA = "The loss is finite only when compiled, as XLA turns a product with a mask into a selection."
_CLOSE_ENOUGH = 0.05


def find_origin(agent: Agent, suspect: Suspect) -> OriginTrace:
    evidence: Evidence = suspect.tensor
    value, call = value_of_array(evidence.array), evidence.call
    if call is None:
        cause = _EAGER_UPDATE.format(suspect.name)
        return OriginTrace(
            unseen("the update", "optimizer", current_stack(), value, value.flaws(), cause),
            remark=_JIT_IT,
            is_only_tried=True,
        )
    replay = Replay(call, keeps_tensors=agent.setup.shows_faults)
    if evidence.point is None:
        end, part = replay.sources_of_results()[evidence.place], max(0, call.program.passes - 1)
    else:
        replay.run_passes()
        found = ((each.sources[evidence.place], each.part) for each in replay.seen if each.point is evidence.point)
        end, part = next((each for each in found if each[0]), (None, 0))
    moment = _moment_of(agent, call, part)
    rows, tensors = Rows(call, moment, part), _tensors_of(replay, part, moment)
    if end is None:
        phase: Any = {"gradient": "backward", "weight": "optimizer"}.get(suspect.kind, "forward")
        cause = _EDITED if call.is_edited else _ONLY_COMPILED
        end = unseen(UNKNOWN_OP, phase, current_stack(), value, value.flaws(), cause)
    caveat = remark = ""
    if _differs(call, replay):  # The loss that is shown must be the one that the program got.
        tensors = [each for each in tensors if each[0] != "loss"]
        tensors += [("loss", Value(np.asarray(call.loss, np.float32)), moment)] if call.program.passes == 1 else []
        caveat, remark = (REPLAY_DIFFERS, "") if math.isfinite(replay.loss) else ("", _MASKED_BY_XLA)
    return OriginTrace(end, caveat, tensors, remark, rows.batch(), _examples(rows, end), is_only_tried=True)


def _moment_of(agent: Agent, call: Call, part: int) -> Moment:
    """The agent has counted the call's passes only if they were told one by one."""
    return structs.replace(agent.moment, part=call.first_part + part)


def _tensors_of(replay: Replay, part: int, moment: Moment) -> list[tuple[str, Value, Moment]]:
    return [(name, value, moment) for name, value, own in replay.tensors if own == part]


def _differs(call: Call, replay: Replay) -> bool:
    first = call.loss
    if first is None or call.program.books.scale is not None:
        return False
    return math.isfinite(first) and not math.isclose(first, replay.loss, rel_tol=_CLOSE_ENOUGH, abs_tol=1e-6)


def _examples(rows: Rows, end: TracedOp) -> Any:
    if not rows.size:
        return examples.unknown(NOT_SEEN)
    return rows.examples(examples.blame(chain_to(end), rows.size, lambda order: not rows.with_rows(order).is_finite))


def replay_pass(agent: Agent, call: Call, measure: Literal["loss", "gradient_norm"]) -> ReplayedPass:
    """All the call's passes are run again, so they count as one."""
    program = call.program
    replay = Replay(call, keeps_tensors=True)
    replay.run_passes()
    losses = [(float(value.numpy().mean()), part) for name, value, part in replay.tensors if name == "loss"]
    part = max(losses, default=(0, 0))[1]
    moment = _moment_of(agent, call, part)
    rows = Rows(call, moment, part)
    stack = (*current_stack(), *lines.beyond_here(program.layout.passes[0].weights.point.stack))
    found = ReplayedPass("", rows.batch(), _tensors_of(replay, part, moment), stack, rows.size, call.first_part + 1)
    if not rows.size:
        return found._replace(why_not=NOT_SEEN)

    def size_of(update: Update | None) -> float | None:
        return None if update is None else update.loss if measure == "loss" else update.norm

    return found._replace(
        measure=lambda order: size_of(rows.with_rows(order)),
        measure_kept=lambda kept: size_of(rows.with_copy(kept)),
        describe=rows.examples,
    )
