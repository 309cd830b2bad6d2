"""Which updates the experiments get, and how the results of several passes are merged."""

from tb_debugger_plugin.agent import examiner
from tb_debugger_plugin.agent.faults.options import FaultOptions
from tb_debugger_plugin.agent.program import Program
from tb_debugger_plugin.schema.health import Examined


def test_each_pass_is_examined_once_and_one_that_could_not_be_is_owned_up_to(monkeypatch):
    outcomes = [("passed", "tried"), ("not_applicable", "no labels"), ("not_examined", "it is sharded"), ("passed", "")]
    monkeypatch.setattr(examiner, "examine", lambda *_: [Examined("sees_future", *outcomes.pop(0))])
    program = Program(FaultOptions(), lambda: None, has_server=False, is_observed=False)
    rounds = examiner.Examiner(program, lambda _: None)

    def update(optimizer, has_own_pass=True):
        program.steps.optimizer_id = optimizer
        program.steps.backward_passes += has_own_pass
        rounds.update_passed(None)

    update(1)
    assert rounds.results == []
    rounds.begin_round()
    update(1), update(4, has_own_pass=False), update(1), update(2)
    assert rounds.results == [Examined("sees_future", "passed", "tried")]
    update(3)
    assert rounds.results[1:] == [Examined("sees_future", "not_examined", "in another optimizer's pass, it is sharded")]
    rounds.begin_round()
    update(2)
    assert rounds.results == [Examined("sees_future", "passed")]
