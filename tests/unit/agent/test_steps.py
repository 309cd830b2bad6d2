"""The step's state machine is driven directly here, with no framework."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tb_debugger_plugin.agent.contract import ModelCall
from tb_debugger_plugin.agent.steps import UPDATES_TO_TAKE_OVER, Steps


class Optimizer:
    pass


class Program:
    """It plays words such as `train:net`, and notes the moment and the name of each model call and update."""

    def __init__(self, is_shown=True):
        self.steps, self.seen, self.crossed, self._optimizers = Steps(), [], [], {}
        if is_shown:
            self.steps.show()

    def play(self, text):
        for word in text.split():
            verb, _, name = word.partition(":")
            self.crossed += getattr(self, f"_{verb}")(name or "net") or ()
        return self

    def _note(self, name):
        moment = self.steps.moment
        suffix = f"e{moment.batch}" if moment.batch is not None else f"p{moment.part}" if moment.part else ""
        self.seen.append(f"{name}/{moment.step}{suffix}")

    def _call(self, call):
        crossed = self.steps.model_called(call)
        self._note(self.steps.names.name(call.model))
        return crossed

    def _train(self, name):
        return self._call(ModelCall(name, True))

    def _eval(self, name):
        return self._call(ModelCall(name, False, False))

    def _nograd(self, name):
        return self._call(ModelCall(name, False))

    def _evalmode(self, name):
        return self._call(ModelCall(name, True, False))

    def _evalpart(self, name):
        return self._call(ModelCall(name, False, False, has_weights=False))

    def _back(self, _):
        return self.steps.backward_began() + self.steps.backward_ended()

    def _make(self, name):
        self.steps.optimizer_made(self._optimizers.setdefault(name, Optimizer()))

    def _update(self, name):
        optimizer = self._optimizers.setdefault(name, Optimizer())
        crossed = self.steps.update_began(optimizer)
        self._note("update")
        self.steps.update_ended(optimizer)
        return crossed

    def _request(self, _):
        return self.steps.before_request() + self.steps.step_requested()

    def _raise(self, _):
        self.steps.pass_abandoned()


STEP = " train back update "
CASES = {
    "validation is counted apart and leaves the names alone": (
        f"make eval eval {STEP} eval eval {STEP}",
        "net/0e0 net/0e1 net/0 update/0 net/1e0 net/1e1 net/1 update/1",
    ),
    "accumulated batches are passes of one step, also across a validation": (
        f"make train back eval train back update {STEP}",
        "net/0 net/0e0 net/0p1 update/0p1 net/1 update/1",
    ),
    "a model called twice in a pass is numbered": ("make train train back update", "net/0 net@2/0 update/0"),
    "two optimizers of one pass share its step": (
        "make:a make:b" + " train back update:a update:b" * 2,
        "net/0 update/0 update/0 net/1 update/1 update/1",
    ),
    "an adversary's pass belongs to the next step": (
        "make:d make:g" + " train:d back update:d train:g back update:g" * 2,
        "d/0 update/0 g/1 update/1 d/1p1 update/1p1 g/2 update/2",
    ),
    "an optimizer that is made later takes over": (
        f"make {STEP} make:next train back update:next train back update:next",
        "net/0 update/0 net/1 update/1 net/2 update/2",
    ),
    "an evaluation batch may call several models": (
        "make eval:enc eval:dec eval:enc eval:dec",
        "enc/0e0 dec/0e0 enc/0e1 dec/0e1",
    ),
    "a part without weights may open a batch, and may recur in one": (
        "make" + " evalpart:flat eval:fc evalpart:act evalpart:act" * 2,
        "flat/0e0 fc/0e0 act/0e0 act@2/0e0 flat/0e1 fc/0e1 act/0e1 act@2/0e1",
    ),
    "a teacher within the forward pass is part of the step": (
        "make train eval:teacher eval:teacher back update",
        "net/0 teacher/0 teacher@2/0 update/0",
    ),
    "a teacher ahead of the forward pass is part of the step once that has been seen": (
        "make" + f" eval:teacher {STEP}" * 2 + " eval:teacher eval eval:teacher eval",
        "teacher/0e0 net/0 update/0 teacher/1 net/1 update/1 teacher/2 net/2e0 teacher/2e1 net/2e1",
    ),
    "a generator that samples first still gets its plain name when it trains": (
        "make nograd:g train:d back update nograd:g train:g train:d back update",
        "g/0e0 d/0 update/0 g/1 g/1 d/1 update/1",
    ),
    "a validation that forgot no_grad is one all the same": (
        f"make {STEP} evalmode evalmode {STEP}",
        "net/0 update/0 net/1e0 net/1e1 net/1 update/1",
    ),
    "a model that is left in eval mode is still seen to train": (
        f"make {STEP} eval" + " evalmode back update" * 2,
        "net/0 update/0 net/1e0 net/1e1 update/1 net/2 update/2",
    ),
    "a model that never leaves eval mode trains from its first call": (
        "make" + " evalmode back update" * 2,
        "net/0 update/0 net/1 update/1",
    ),
    "a saliency map in validation trains nothing": (
        f"make {STEP} evalmode back evalmode back {STEP}",
        "net/0 update/0 net/1e0 net/1e1 net/1 update/1",
    ),
    "a forward pass that is given up does not rename the next": (
        f"make train eval eval {STEP} train raise {STEP}",
        "net/0 net/0e0 net/0e1 net/0p1 update/0p1 net/1 net/1p1 update/1p1",
    ),
    "a call that only builds the models is no step": (f"train train:other make {STEP}", "net/0 other/0 net/0 update/0"),
    "without an optimizer each batch is a step": ("eval:a eval:b eval:a train:a back train:b", "a/0 b/0 a/1 a/2 b/3"),
    "hand-written updates have evaluation batches too": (
        "train back train back eval eval train back",
        "net/0 net/1 net/2e0 net/2e1 net/2",
    ),
    "steps that have been shown are not counted again": (f"eval eval make {STEP}", "net/0 net/1 net/2 update/2"),
    "the first request does not end a step a second time": ("back request train back request train", "net/1 net/2"),
    "requested steps of an adversarial loop count its rounds": (
        "make:d make:g" + " train:d back update:d train:g back update:g request" * 2 + " train:d",
        "d/0 update/0 g/1 update/1 d/1p1 update/1p1 g/1p2 update/1p2 d/2",
    ),
    "once a step is requested, nothing else ends one": (
        f"make {STEP} request {STEP} {STEP} request {STEP}",
        "net/0 update/0 net/1 update/1 net/1p1 update/1p1 net/2 update/2",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_each_call_and_update_has_its_moment_and_name(case):
    program, expected = CASES[case]
    assert Program().play(program).seen == expected.split()


def test_batches_that_nobody_saw_do_not_count_once_training_starts():
    assert Program(is_shown=False).play(f"eval eval eval make {STEP}").seen[-2:] == ["net/0", "update/0"]


def test_an_optimizer_that_carries_on_alone_takes_over():
    program = Program().play("make:a make:b train back update:a" + " train back update:b" * (UPDATES_TO_TAKE_OVER + 1))
    assert program.seen[-3:] == [f"update/1p{UPDATES_TO_TAKE_OVER - 1}", "net/2", "update/2"]


def test_next_step_is_the_one_that_evaluation_stands_ahead_of():
    assert Program().play("make" + " eval" * 12).steps.next_step == 0
    assert Program().play("make train back eval").steps.next_step == 1


WORDS = [
    f"{verb}:{name}" for verb in ("train", "eval", "nograd", "evalmode", "evalpart", "make", "update") for name in "ab"
]


@given(st.lists(st.sampled_from([*WORDS, "back", "request", "raise"]), max_size=40))
def test_whatever_happens_the_step_never_goes_back_and_begins_at_most_once(words):
    program, begun = Program(), []
    for word in words:
        before, program.crossed = program.steps.moment.step, []
        step = program.play(word).steps.moment.step
        assert step - before == program.crossed.count("step_ended") <= 2
        for boundary in program.crossed:
            begun += [before] * (boundary == "step_began")
            before += boundary == "step_ended"
        assert program.steps.is_evaluating == (program.steps.moment.batch is not None)
    assert len(begun) == len(set(begun))


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 3), st.integers(1, 2)), min_size=1, max_size=8))
def test_in_any_ordinary_job_steps_count_the_updates_and_no_name_is_numbered(steps):
    program, expected = Program().play("make:0 make:1"), []
    for step, (batches, passes, optimizers) in enumerate(steps):
        program.play(" eval" * batches + " train back" * passes + " update:0" + " update:1" * (optimizers - 1))
        labels = [f"{step}p{part}" if part else f"{step}" for part in range(passes)]
        expected += [f"net/{step}e{batch}" for batch in range(batches)]
        expected += [*(f"net/{label}" for label in labels), *[f"update/{labels[-1]}"] * optimizers]
    assert program.seen == expected
