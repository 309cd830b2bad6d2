"""The PyTorch adapter's mode, driven without PyTorch."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tb_debugger_plugin.adapters.pytorch import mode as mode_module
from tb_debugger_plugin.adapters.pytorch.mode import EDITED, SEVERAL_THREADS, Mode
from tb_debugger_plugin.agent import log
from tb_debugger_plugin.agent.demand import Demand
from tb_debugger_plugin.agent.faults.nonfinite.origins import ARMED_LATE
from tb_debugger_plugin.schema.control import Plan

DECIDER = SimpleNamespace(follows_lines=False, plan=Plan("continue"))
QUIET = Demand(DECIDER, is_quiet=True)
BREAKPOINT = Demand(DECIDER, may_pause=True)
HEALTH = Demand(DECIDER, samples_health=True)
ON_EXCEPTION = Demand(DECIDER, replayable=True)
UNTIL_NAN = Demand(DECIDER, until_nan=True, replayable=True)
THREAD = 1


def following(demand, traces_every_op=False, announced=None):
    mode = Mode(THREAD, traces_every_op, ([] if announced is None else announced).append)
    mode.follow(demand, is_inside_model=False)
    return mode


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        (QUIET, (True, False, False)),
        (BREAKPOINT, (False, False, False)),
        (HEALTH, (False, True, False)),
        (ON_EXCEPTION, (False, True, False)),
        (UNTIL_NAN, (False, True, True)),
    ],
)
def test_the_demand_sets_the_level(demand, expected):
    mode = following(demand)
    mode.rest()
    assert (mode.is_idle, mode.is_recording, mode.is_checking) == expected


def test_the_recording_starts_over_only_when_its_purpose_changes():
    mode = following(QUIET)
    mode.rest()
    demands = [BREAKPOINT, HEALTH, ON_EXCEPTION, UNTIL_NAN, UNTIL_NAN, QUIET]
    assert [mode.follow(each, is_inside_model=False) for each in demands] == [False, True, False, True, False, True]


def test_a_checked_step_is_recorded_and_neither_traced_nor_run_eagerly():
    mode = following(UNTIL_NAN)
    assert mode.recorded_thread == THREAD
    assert not mode.wants_tracer(runs_compiled=False) and not mode.wants_eager(UNTIL_NAN)


def test_a_safe_update_only_stops_the_recording_and_leaves_the_switches_as_they_are():
    mode = following(UNTIL_NAN)
    mode.update_began(is_risky=False)
    assert mode.recorded_thread is None
    mode.update_ended()
    mode.step_ended()
    assert mode.recorded_thread == THREAD and mode.demand is UNTIL_NAN


@pytest.mark.parametrize("is_risky", [False, True])
@pytest.mark.parametrize("traces_every_op", [False, True])
def test_an_update_is_traced_exactly_if_it_is_risky(traces_every_op, is_risky):
    mode = following(UNTIL_NAN, traces_every_op)
    mode.update_began(is_risky)
    assert mode.wants_tracer(runs_compiled=False) == is_risky


def test_checking_that_begins_in_mid_step_traces_the_rest_of_that_step_unless_it_is_compiled():
    mode = following(BREAKPOINT)
    mode.training_pass_began()
    mode.follow(UNTIL_NAN, is_inside_model=False)
    assert mode.why_partial == ARMED_LATE
    assert mode.wants_tracer(runs_compiled=False) and not mode.wants_tracer(runs_compiled=True)
    mode.step_ended()
    assert not mode.wants_tracer(runs_compiled=False)


def test_the_experiments_leave_a_step_that_is_under_way_untraced():
    mode = following(BREAKPOINT)
    mode.follow(UNTIL_NAN._replace(decider=SimpleNamespace(plan=Plan("examine"))), is_inside_model=True)
    assert mode.why_partial and not mode.wants_tracer(runs_compiled=False)


def test_an_edit_makes_a_recorded_step_partial():
    recording, reporting = following(UNTIL_NAN), following(BREAKPOINT)
    recording.value_edited()
    reporting.value_edited()
    assert (recording.why_partial, reporting.why_partial) == (EDITED, "")


def test_giving_up_replays_is_announced_once_and_turns_compilation_off_while_checking():
    mode = following(UNTIL_NAN, announced=(announced := []))
    mode.give_up_replays("first")
    mode.give_up_replays("second")
    assert announced == ["first"]
    assert mode.wants_eager(UNTIL_NAN) and not mode.wants_eager(QUIET)


@pytest.mark.parametrize("can_trace", [False, True])
def test_no_thread_is_recorded_once_several_train(can_trace):
    mode = following(UNTIL_NAN, announced=(announced := []))
    mode.threads_collided(can_trace)
    assert mode.recorded_thread is None
    assert announced == [SEVERAL_THREADS] * can_trace


def test_a_replay_sets_an_update_aside_and_gives_it_back():
    mode = following(UNTIL_NAN)
    mode.update_began(is_risky=True)
    mode.replay_began(object())
    assert not mode.is_updating and mode.recorded_thread is None
    mode.replay_ended()
    assert mode.is_updating and mode.replay is None


def test_each_change_is_logged(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "is_on", True)
    monkeypatch.setattr(log, "note", lambda topic, text: lines.append(f"{topic}: {text}"))
    following(UNTIL_NAN).update_began(is_risky=False)
    assert lines == ["mode: pytorch checking: level changed", "mode: pytorch checking: update began"]


def test_no_other_module_writes_to_the_mode():
    nodes = [
        node
        for path in Path(mode_module.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    written = [
        ast.unparse(each.value) for each in nodes if isinstance(each, ast.Attribute) and type(each.ctx) is ast.Store
    ]
    assert "self" in written and not [each for each in written if each.endswith("mode")]


class AnyOrder(RuleBasedStateMachine):
    """Transitions in any order that the hooks allow, beside a tracer that changes only as the switches are set."""

    def __init__(self):
        super().__init__()
        self.announced = []
        self.mode = following(QUIET, announced=self.announced)
        self.is_tracer_on = False

    @precondition(lambda self: not self.mode.replay)
    @rule(demand=st.sampled_from([QUIET, BREAKPOINT, HEALTH, ON_EXCEPTION, UNTIL_NAN]), is_inside_model=st.booleans())
    def set_switches(self, demand, is_inside_model):
        self.mode.follow(demand, is_inside_model)
        self.is_tracer_on = self.mode.wants_tracer(runs_compiled=False)
        if not self.is_tracer_on:
            self.mode.rest()
        assert self.mode.is_idle == demand.is_quiet

    @precondition(lambda self: not self.mode.replay)
    @rule(
        name=st.sampled_from(
            ["wake", "training_pass_began", "gradients_computed", "update_ended", "step_ended", "value_edited"]
        )
    )
    def plain_event(self, name):
        getattr(self.mode, name)()

    @precondition(lambda self: not self.mode.replay)
    @rule(name=st.sampled_from(["update_began", "threads_collided"]), flag=st.booleans())
    def event_with_a_flag(self, name, flag):
        getattr(self.mode, name)(flag)

    @rule(thread=st.integers(1, 2))
    def take_over(self, thread):
        self.mode.thread_took_over(thread)

    @rule()
    def give_up(self):
        self.mode.give_up_replays("a reason")

    @rule()
    def begin_or_end_replay(self):
        self.mode.replay_ended() if self.mode.replay else self.mode.replay_began(object())

    @invariant()
    def each_level_includes_those_below(self):
        assert self.mode.is_checking <= self.mode.is_recording <= (not self.mode.is_idle)

    @invariant()
    def only_the_training_threads_own_step_is_recorded(self):
        mode = self.mode
        assert mode.recorded_thread == (
            mode.thread if mode.is_recording and not (mode.is_updating or mode.replay) else None
        )

    @invariant()
    def the_tracer_is_as_wanted_or_the_switches_are_due_to_be_set(self):
        mode = self.mode
        assert mode.replay or mode.demand is None or self.is_tracer_on == mode.wants_tracer(runs_compiled=False)

    @invariant()
    def nothing_is_traced_unless_it_is_checked(self):
        assert self.mode.is_checking or not self.mode.wants_tracer(runs_compiled=False)

    @invariant()
    def only_a_recorded_step_is_partial(self):
        assert self.mode.is_recording or not self.mode.why_partial

    @invariant()
    def replays_are_given_up_once_and_for_good(self):
        assert len(self.announced) == self.mode.traces_every_op


def test_the_invariants_hold_after_any_transitions():
    run_state_machine_as_test(seed(0)(AnyOrder), settings=settings(max_examples=100, deadline=None, database=None))
