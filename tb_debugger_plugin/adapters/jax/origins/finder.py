"""The account of a fault or a spike: its origin, its tensors, its batch and its examples."""

import math
from typing import Any

import numpy as np
from msgspec import structs

from ....agent.contract import Agent, OriginTrace, ReplayedPass, Suspect
from ....agent.contract.reruns import NO_ROWS
from ....agent.faults import examples
from ....agent.faults.nonfinite import replays
from ....agent.faults.nonfinite.origins import chain_to, unseen
from ....agent.stacks import current_stack
from ....agent.values import Value
from ....schema.moment import Moment
from .. import stacks
from ..values import value_of_array
from .checks import CheckedCall, Evidence
from .replay import Replay
from .reruns import RecordedCall

_EAGER_UPDATE = (
    "The gradients were finite, and the update spoiled {}. Its ops were not watched: it ran outside jax.jit, "
    "or in a form that the debugger does not know for an update."
)
_JIT_IT = "To have the op and its line named, add the step to the weights in a jitted function that returns them."
_EDITED = "A tensor of this step was edited, and the step has no such value without that edit."
_ONLY_COMPILED = "Run one op at a time, the step is finite. Compiled, its ops are fused and round in another way."
_MASKED_BY_XLA = "The loss is finite only when compiled, as XLA turns a product with a mask into a selection."


def find_origin(agent: Agent, suspect: Suspect) -> OriginTrace:
    evidence: Evidence = suspect.tensor
    value = value_of_array(evidence.array)
    if (checked := evidence.checked) is None:
        cause = _EAGER_UPDATE.format(suspect.name)
        op = unseen("the update", "optimizer", current_stack(), value, value.flaws(), cause)
        return OriginTrace(op, remark=_JIT_IT, is_only_tried=True)
    call = checked.call
    replay = Replay(call, agent.setup.spill, agent.setup.shows_faults, checked.spoiled)
    if evidence.spec is None:
        end = replay.sources_of_results()[evidence.place]
        part = max(0, call.function.passes - 1)
    else:
        replay.run_passes()
        found = ((sources[evidence.place], part) for spec, part, sources in replay.seen if spec is evidence.spec)
        end, part = next((each for each in found if each[0]), (None, 0))
    replays.tell_overflow(agent, replay.has_overflowed)
    moment, recorded, tensors = _pass_of(agent, checked, replay, part)
    end = end or replays.unknown_origin(suspect, value, current_stack(), _EDITED if call.is_edited else _ONLY_COMPILED)
    caveat = remark = ""
    if _differs(checked, replay):  # The loss that is shown must be the one that the program got.
        tensors = [each for each in tensors if each[0] != "loss"]
        tensors += [("loss", Value(np.asarray(checked.loss, np.float32)), moment)] if call.function.passes == 1 else []
        caveat, remark = (replays.DIFFERS, "") if math.isfinite(replay.loss) else ("", _MASKED_BY_XLA)
    guilty = examples.find(recorded, chain_to(end))
    return OriginTrace(end, caveat, tensors, remark, recorded.batch(), guilty, is_only_tried=True)


def _pass_of(agent: Agent, checked: CheckedCall, replay: Replay, part: int) -> tuple[Moment, RecordedCall, list[Any]]:
    """Return one of the call's passes with its tensors. The agent has counted them only if they were inspected."""
    moment = structs.replace(agent.moment, part=checked.first_pass + part)
    tensors = [(name, value, moment) for name, value, own in replay.tensors if own == part]
    return moment, RecordedCall(checked.call, moment, part), tensors


def _differs(checked: CheckedCall, replay: Replay) -> bool:
    first = checked.loss
    if first is None or checked.call.function.optimizer.scale is not None:
        return False
    return math.isfinite(first) and not math.isclose(first, replay.loss, rel_tol=replays.TOLERANCE, abs_tol=1e-6)


def replay_pass(agent: Agent, checked: CheckedCall) -> ReplayedPass:
    """Return the call's pass with the highest loss. All its passes are run again together, so they count as one."""
    call = checked.call
    replay = Replay(call, agent.setup.spill, keeps_tensors=True)
    replay.run_passes()
    losses = [(float(value.numpy().mean()), part) for name, value, part in replay.tensors if name == "loss"]
    _, recorded, tensors = _pass_of(agent, checked, replay, max(losses, default=(0, 0))[1])
    stack = (*current_stack(), *stacks.beyond_here(call.function.roles.passes[0].weights.spec.stack))
    why_not = "" if recorded.size else NO_ROWS
    return ReplayedPass(why_not, recorded.batch(), tensors, stack, passes=checked.first_pass + 1, recorded=recorded)
