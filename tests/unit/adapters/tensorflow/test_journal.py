"""The journal's transitions and queries, on records that hold no tensors."""

import copy
import threading
from types import SimpleNamespace

from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tb_debugger_plugin.adapters.tensorflow.recording.journal import Journal
from tb_debugger_plugin.adapters.tensorflow.recording.records import RecordedOp
from tb_debugger_plugin.agent import log
from tb_debugger_plugin.schema.moment import Moment

OTHER_THREAD = -1


def op(is_flawed=False, thread=None, in_model=False):
    context = SimpleNamespace(in_model=in_model)
    return RecordedOp("Bad" if is_flawed else "Good", [], [], context, None, thread or threading.get_ident())


def is_flawed(record):
    return record.type == "Bad"


def journal_with(*records, on_drop=lambda carried: None):
    journal = Journal(is_flawed, on_drop)
    journal.turn(True)
    for record in records:
        journal.add(record)
    return journal


def test_an_ended_step_stays_for_a_second_optimizer_until_the_next_pass_begins():
    drops = []
    journal = journal_with(trained := op(), on_drop=drops.append)
    journal.end_step()
    journal.add(loaded := op())
    assert journal.unbroken() == [trained, loaded] and journal.current_step() == [loaded] and not drops
    journal.begin_pass(is_evaluation=False)
    assert journal.records == [loaded] and drops == [[loaded]]


def test_the_passes_of_one_step_add_up():
    journal = journal_with(first := op())
    journal.end_pass(Moment())
    journal.begin_pass(is_evaluation=False)
    journal.add(second := op())
    assert journal.current_step() == [first, second]
    assert first.ends_pass == Moment() and second.ends_pass is None


def test_a_step_without_a_model_drops_the_one_before_it():
    journal = journal_with(op())
    journal.end_step()
    journal.add(second := op())
    journal.end_step()
    assert journal.records == [second] and not journal.current_step()


def test_an_evaluation_batch_keeps_only_flawed_records_and_the_last():
    journal = journal_with(op(), bad := op(is_flawed=True), op(), last := op())
    journal.begin_pass(is_evaluation=True)
    assert journal.records == [bad, last] and journal.unbroken() == [last]


def test_a_flawed_batch_that_another_thread_has_prepared_outlives_the_step():
    ahead = op(is_flawed=True, thread=OTHER_THREAD)
    journal = journal_with(op(is_flawed=True), ahead, op(thread=OTHER_THREAD), op(True, OTHER_THREAD, in_model=True))
    journal.end_step()
    journal.begin_pass(is_evaluation=False)
    assert journal.records == [ahead] and not journal.unbroken() and not journal.unreviewed()


def test_records_are_unreviewed_until_they_are_marked():
    journal = journal_with(first := op())
    assert journal.unreviewed() == journal.unreviewed() == [first]
    journal.mark_reviewed()
    journal.add(second := op())
    assert journal.unreviewed() == [second]


def test_a_check_holds_its_gradients_and_an_update_uses_up_the_losses():
    journal = journal_with()
    journal.add_loss("loss")
    call = SimpleNamespace(function=SimpleNamespace(differentiates=True))
    journal.begin_check(["gradient"], call)
    assert journal.gradients == ["gradient"] and journal.checked_call is call
    journal.end_check(was_update=False)
    assert journal.losses == ["loss"] and not journal.gradients and journal.checked_call is None
    journal.begin_check(["gradient"])
    journal.end_check(was_update=True)
    assert not journal.losses


def test_the_programs_writes_count_only_once_it_has_trained():
    journal = journal_with()
    journal.add_write("loaded", is_in_model=False)
    journal.begin_check([], SimpleNamespace(function=SimpleNamespace(differentiates=False)))
    journal.add_write("loaded after an evaluation", is_in_model=False)
    journal.add_write("a moving mean", is_in_model=True)
    journal.begin_check(["gradient"])
    journal.add_write("clipped", is_in_model=False)
    assert journal.take_writes(lambda each: each == "clipped") == ["clipped"]
    assert list(journal.written.values()) == ["a moving mean"]


def test_each_change_of_mode_is_logged_once(monkeypatch):
    lines = []
    monkeypatch.setattr(log, "note", lambda topic, text: lines.append(f"{topic}: {text}"))
    journal = journal_with(op())
    for on in (True, False, False):
        journal.turn(on)
    assert lines == ["mode: tensorflow: recording", "mode: tensorflow: not recording"] and not journal.records


class AnyOrderOfTransitions(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.journal = journal_with(on_drop=self.dropped)
        self.added = []
        self.in_this_step = []
        self.guilty = None

    def dropped(self, carried):
        assert list(carried) in ([], self.journal.records)
        self.guilty = None

    @rule(is_bad=strategies.booleans(), thread=strategies.sampled_from([None, OTHER_THREAD]))
    def add(self, is_bad, thread):
        self.journal.add(record := op(is_bad, thread))
        self.added.append(record)
        self.in_this_step.append(record)

    @rule(is_evaluation=strategies.booleans())
    def begin_pass(self, is_evaluation):
        self.journal.begin_pass(is_evaluation)
        assert not self.journal.has_step_ended

    @rule()
    def end_step(self):
        self.journal.end_step()
        self.in_this_step = []
        assert self.journal.has_step_ended and not self.journal.current_step()

    @rule()
    def prune(self):
        self.journal.prune()
        assert all(map(is_flawed, self.journal.records[:-1]))

    @rule()
    def review(self):
        self.journal.mark_reviewed()
        assert not self.journal.unreviewed()

    @precondition(lambda self: self.journal.unbroken())
    @rule(data=strategies.data())
    def blame(self, data):
        self.guilty = data.draw(strategies.sampled_from(self.journal.unbroken()))
        self.journal.blame([self.guilty])

    @rule()
    def restart(self):
        self.journal.turn(False)
        assert not self.journal.records
        self.journal.turn(True)
        self.in_this_step = []

    @invariant()
    def records_stay_in_order(self):
        assert self.journal.records == [each for each in self.added if each in self.journal.records]

    @invariant()
    def none_is_missing_among_the_unbroken(self):
        for latest in (self.journal.unbroken(), self.journal.current_step()):
            start = self.added.index(latest[0]) if latest else 0
            assert latest == self.added[start : start + len(latest)]

    @invariant()
    def no_flawed_record_of_this_step_is_dropped(self):
        assert all(each in self.journal.records for each in self.in_this_step if is_flawed(each))

    @invariant()
    def blame_lasts_until_records_are_dropped(self):
        assert self.journal.since_guilty_pass()[:1] == ([self.guilty] if self.guilty else [])

    @invariant()
    def queries_change_nothing(self):
        journal = self.journal
        before = {name: copy.copy(each) for name, each in vars(journal).items() if not callable(each)}
        for query in (journal.unbroken, journal.current_step, journal.unreviewed, journal.since_guilty_pass):
            query().clear()
        assert before.items() <= vars(journal).items()


TestAnyOrderOfTransitions = AnyOrderOfTransitions.TestCase
TestAnyOrderOfTransitions.settings = settings(max_examples=50, stateful_step_count=20)
