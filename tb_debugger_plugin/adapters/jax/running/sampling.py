"""This gives Health its sample of a step, while the step itself runs as any other does."""

import numpy as np

from ....agent.contract import Agent
from ....agent.values import Value
from ..analysis.listing import Namer
from ..analysis.program import Program
from ..values import value_of_array
from .call import Call
from .numbers import gradient_norms
from .variants import Result, Selection, unrolled


def sample_layers(agent: Agent, call: Call) -> None:
    """It runs the forward pass once more, which takes a third of the compiling that a second whole step would."""
    program, health = call.program, agent.health
    _examine(agent, program)
    for slot in program.layout.data:
        array = call.arguments[slot.place]
        if slot.kind == "input" and slot.name in program.listing.of_arguments and np.ndim(array):
            health.output(slot.name, value_of_array(array))
    sites = [*(each for each in program.sites if each.point.role == "tensor"), *program.habits.activations]
    if not (sites and program.can_run_silently):
        return
    namer = Namer()
    for met, turns in unrolled(call.sample(Selection(frozenset(each.point for each in sites), True, is_sample=True))):
        if any(turns) and program.passes > 1:  # The first micro-batch stands for all.
            continue
        value = value_of_array(met.values[0][turns] if turns else met.values[0])
        if met.point.role == "activation":
            health.activation(met.point.info.op, met.point.names, value)
        else:
            health.output(namer.name(met.point), value)


def _examine(agent: Agent, program: Program) -> None:
    for text, line in program.habits.double_softmax:
        agent.health.symptom("double_softmax", text, line)
    for each in program.habits.broadcasts:
        agent.health.check_broadcast(each.op, each.shapes, agent.moment.step, each.line)


def sample_gradients(agent: Agent, call: Call, result: Result) -> None:
    """Health wants only each gradient's norm, which the check has computed anyway."""
    program, place = call.program, call.program.books.scale
    names = [name for each in program.layout.passes for name in program.layout.weight_names[each.gradients.point]]
    norms = zip(names, gradient_norms(result.numbers), program.connected, strict=True)
    gradients = {f"{name}.grad": Value(np.asarray(norm)) for name, norm, is_connected in norms if is_connected}
    agent.health.updating(names, gradients, None if place is None else lambda: float(call.arguments[place]))
