"""Health's sample of a step, which is taken while the step itself runs as any other does."""

import numpy as np

from ....agent.contract import Agent
from ....agent.values import Value
from ...common.measuring import looked_at_loss
from ..analysis.descriptions import TapNames
from ..values import value_of_array
from .call import Call
from .summary import gradient_norms
from .variants import Result, unrolled


def sample_layers(agent: Agent, call: Call) -> None:
    """Sample a second forward pass, which takes a third of the compiling that a second whole step would."""
    function = call.function
    looked_at_loss(agent)
    for text, line in function.health.double_softmax:
        agent.health.symptom("double_softmax", text, line)
    for shapes, line in function.health.broadcasts:
        agent.health.check_broadcast("sub", shapes, agent.moment.step, line)
    for slot in function.roles.data:
        array = call.arguments[slot.place]
        if slot.kind == "input" and slot.name in function.descriptions.of_arguments and np.ndim(array):
            agent.health.output(slot.name, value_of_array(array))
    taps = [*(each for each in function.taps if each.spec.role == "tensor"), *function.health.activations]
    is_worth_a_pass = agent.health.data.wants_scores or any(each.spec.names or each.spec.info.name for each in taps)
    if not (taps and is_worth_a_pass and function.can_skip_effects):
        return
    tap_names = TapNames()
    for tapped, at in unrolled(call.sample(frozenset(each.spec for each in taps))):
        if any(at) and function.passes > 1:  # The first micro-batch stands for all.
            continue
        value = value_of_array(tapped.of_iteration(at)[0])
        if tapped.spec.role == "activation":
            agent.health.activation(tapped.spec.info.op, tapped.spec.names, value)
        else:
            agent.health.output(tap_names.take(tapped.spec), value)


def sample_gradients(agent: Agent, call: Call, result: Result) -> None:
    """Hand Health each gradient's norm, which is all that it wants, and which the summary has anyway."""
    function = call.function
    place = call.function.optimizer.scale
    names = [name for each in function.roles.passes for name in function.roles.weight_names[each.gradients.spec]]
    norms = zip(names, gradient_norms(result.summary), function.connected, strict=True)
    gradients = {f"{name}.grad": Value(np.asarray(norm)) for name, norm, is_connected in norms if is_connected}
    agent.health.updating(names, gradients, None if place is None else lambda: float(call.arguments[place]))
