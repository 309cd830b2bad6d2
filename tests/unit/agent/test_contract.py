"""The contract serves a framework without mutable state, which checks after the update and replays on a fault."""

from types import SimpleNamespace

import numpy as np
import pytest

from tb_debugger_plugin.agent.contract import HasMutableState, Job, ModelCall, OriginTrace, Replays, Suspect, Update
from tb_debugger_plugin.agent.faults.nonfinite.origins import Flow, TracedOp
from tb_debugger_plugin.agent.faults.options import FaultOptions
from tb_debugger_plugin.agent.session import Session
from tb_debugger_plugin.agent.stops.pauses import Pauses, Release
from tb_debugger_plugin.agent.values import State, Value
from tb_debugger_plugin.schema import messages
from tb_debugger_plugin.tensors.queries import Shape


class Functional(HasMutableState):
    """A step is a pure function from a weight and a batch to a new weight."""

    def __init__(self, agent):
        self.agent, self.restores = agent, 0

    @np.errstate(all="ignore")
    def step(self, weight, batch):
        agent, self._batch, self._before = self.agent, batch, weight
        self._current = weight
        agent.model_called(ModelCall("model", records_gradients=True))
        agent.backward_began()
        agent.update_began(self)
        gradient = np.log2(batch)
        self._current = self._after = weight - gradient
        agent.faults.loss_computed(self, weight * gradient)
        suspects = [Suspect("gradient", "w.grad", gradient)], [Suspect("weight", "w", self._after)]
        agent.faults.check(self, Update(*suspects, rollback=self))
        agent.backward_ended()
        agent.update_ended(self)
        return self._current

    def take_back(self):
        self._current = self._before

    def finish(self, keep_update):
        self._current = self._after if keep_update else self._before

    def state(self):
        yield State("w", "weight", lambda: Value(self._current))

    def watch(self, name, tensor):
        return False

    def defer(self, request):
        return False

    def program_ended(self):
        pass

    def snapshot_buffers(self):
        pass

    def written_weights(self):
        return ()

    def roll_back_buffers(self):
        self.restores += 1

    def first_nonfinite(self, suspects):
        return next((each for each in suspects if Value(each.tensor).flaws()), None)

    @np.errstate(all="ignore")
    def find_origin(self, suspect):
        batch, replayed = Value(self._batch), Value(np.log2(self._batch))
        return OriginTrace(
            TracedOp("log", "log", "forward", (), replayed.flaws(), replayed, [Flow(batch.flaws(), batch)])
        )


def train(respond, job=None):
    """Gives the final weight and, for each fault, its step, its cause and the weight that a stop would show."""
    session, faults = Session(FaultOptions(frozenset({"nonfinite"})), detach=lambda: None), []

    def pause_at(stop, fault):
        faults.append((session.moment.step, fault.origin.cause, next(session.program.state()).read().numpy().item()))
        return respond()

    adapter, weight = Functional(session), np.ones(1)
    session.program.set_adapters([adapter])
    session.control.pause_at, session.program.job = pause_at, job
    session.program.publisher.connect(SimpleNamespace(is_up=True, send=lambda message: None))
    session.optimizer_made(adapter)
    try:
        for batch in (2, 0, 2):
            weight = adapter.step(weight, np.array([batch]))
    except KeyboardInterrupt:
        weight = adapter._current
    assert not session.error_boundary.error
    return weight.item(), faults, adapter.restores


@pytest.mark.parametrize("release", [each for each in Release if each is not Release.LET_THROUGH])
def test_however_a_stop_ends_the_bad_update_is_dropped(release):
    assert train(lambda: release) == (-1, [(1, "log of 0: 1 of 1 inputs are 0.", 0)], 1)


def test_only_letting_it_through_applies_it():
    weight, _, restores = train(lambda: Release.LET_THROUGH)
    assert (weight, restores) == (np.inf, 0)


def test_an_exception_at_the_stop_leaves_the_state_clean():
    def interrupt():
        raise KeyboardInterrupt

    assert train(interrupt)[::2] == (0, 1)


def test_ranks_that_share_bad_gradients_all_drop_the_update():
    assert train(lambda: Release.RESUMED, Job("job", 1, 2))[0] == -1


def test_a_request_for_a_stop_that_is_over_is_refused():
    class Publisher(list):
        send = list.append

    Pauses(sent := Publisher()).deliver(messages.Ask(7, 1, 1, "", Shape()))
    assert sent == [messages.Reply(7, error="that stop is over")]


def test_buffers_are_copied_anew_when_the_count_of_steps_begins_again():
    session, copies = Session(FaultOptions(frozenset({"nonfinite"})), detach=lambda: None), []
    adapter = Functional(session)
    adapter.snapshot_buffers = lambda: copies.append(session.moment.step)
    session.program.set_adapters([adapter])
    with session.checking(session.setup.options):
        session.backward_began()
        session.backward_ended()  # With no model and no optimizer, this ends a step.
        session.optimizer_made(adapter)
        session.model_called(ModelCall("model", records_gradients=True))
        assert copies == [0, 0]


def test_an_adapter_that_forgets_a_method_of_a_protocol_that_it_declares_cannot_be_made():
    class Forgetful(Functional, Replays):
        def latest_pass(self):
            return None

    with pytest.raises(TypeError, match="replay_pass"):
        Forgetful(agent=None)
