"""Loops of many shapes report to a session, and each of their lines says which moment it belongs to."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tb_debugger_plugin.agent.contract import ModelCall, NamesLayers
from tb_debugger_plugin.agent.faults.options import FaultOptions
from tb_debugger_plugin.agent.session import Session
from tb_debugger_plugin.schema.moment import Moment


class Job(NamesLayers):
    """It is its own model, optimizer and adapter."""

    def __init__(self):
        self.session = Session(FaultOptions(), detach=lambda: None)
        self.session.program.set_adapters([self])
        self.session.optimizer_made(self)

    def state(self):
        return ()

    def watch(self, name, tensor):
        return False

    def entry_points(self):
        return ()

    def names_of(self, layer):
        return ("net", "input") if layer is self else None

    def __call__(self, *_, trains=True, model="net"):
        self.session.model_called(ModelCall(model, trains, trains))

    def backward(self):
        self.session.backward_began()
        self.session.backward_ended()

    def update(self, optimizer=None):
        self.session.update_began(optimizer or self)
        self.session.update_ended(optimizer or self)

    def learn(self):
        self()
        self.backward()
        self.update()

    def at(self, step, batch=None, part=0):
        assert self.session.line_moments.here() == Moment(step, batch, part)


def validate(job, step, is_known, part=0):
    for batch in range(3):
        job.at(step, batch if batch or is_known else None, part)
        job(trains=False)
        job.at(step, batch, part)


def validation_after_each_epoch(job):
    for epoch in range(3):
        job.at(epoch * 2)
        for step in range(epoch * 2, epoch * 2 + 2):
            job.at(step)
            job.learn()
            job.at(step)
        job.at(step + 1)
        validate(job, step + 1, epoch)
        job.at(step + 1)


def validation_at_the_end_of_some_steps(job):
    for step in range(40):
        job.at(step)
        job.learn()
        for _ in range(2):
            job.at(step)
        if step % 7 == 1:
            job.at(step)
            validate(job, step + 1, step > 1)
            job.at(step)
        job.at(step)


def validation_ahead_of_accumulated_passes(job):
    for step in range(5):
        job.at(step)
        if step % 2 == 0:
            validate(job, step, step)
        job.at(step)
        for part in range(3):
            job.at(step, part=part)
            job()
            job.at(step, part=part)
            job.backward()
            job.at(step, part=part)
        job.update()
        job.at(step, part=2)


def validation_between_accumulated_passes(job):
    for number in range(9):
        step, part = divmod(number, 3)
        job.at(step, part=part)
        job()
        job.backward()
        if part == 2:
            job.update()
        if part == 1:
            validate(job, step, step, part)
        job.at(step, part=part)


def single_batches_within_the_training_loop(job):
    for step in range(6):
        job.at(step)
        if step % 3 == 0:
            job(trains=False)
        job.at(step)
        job.learn()
        if step % 3 == 1:
            job(trains=False)
        job.at(step)


def validation_in_a_comprehension(job):
    def score(step, batch):
        job.at(step, batch if batch or step > 1 else None)
        job(trains=False)

    def evaluate(step):
        scores = [score(step + 1, batch) for batch in range(2)]
        job.at(step)
        return scores

    for step in range(3):
        job.learn()
        evaluate(step)


def lone_calls_ahead_of_the_loops(job):
    job(trains=False)
    job.at(0)
    job()
    for epoch in range(3):
        job.at(epoch * 2)
        for _ in range(2):
            job.learn()


def one_loop_for_training_and_validation(job):
    for epoch in range(3):
        for trains in (True, False):
            for batch in range(2):
                step = epoch * 2 + (batch if trains else 2)
                job.at(step)
                job(trains=trains)
                if trains:
                    job.backward()
                    job.update()
                job.at(step, None if trains else batch)


def one_function_for_training_and_validation(job):
    def run_epoch(first, trains):
        for batch in range(2):
            is_known = not trains and (batch or first > 2)
            job.at(first + batch * trains, batch if is_known else None)
            job.learn() if trains else job(trains=False)

    for first in (0, 2, 4):
        run_epoch(first, True)
        run_epoch(first + 2, False)


def the_last_pass_in_a_branch_of_its_own(job):
    def forward(step, part):
        job.at(step, part=part)
        job()
        job.backward()

    for number in range(4):
        if number % 2 == 0:
            forward(*divmod(number, 2))
        else:
            forward(*divmod(number, 2))
            job.update()


def batches_made_by_a_generator_and_in_an_argument(job):
    def batches():
        for step in range(4):
            job.at(step)
            yield step

    for step in batches():
        job(job.at(step))
        job.backward()
        job.update()


def adversaries_that_take_turns(job):
    other = Job()
    for step in range(3):
        job.at(step, part=int(step > 0))
        job.learn()
        job.at(step, part=int(step > 0))
        job(model="generator")
        job.backward()
        job.update(other)
        job.at(step + 1)


def an_optimizer_without_a_model(job):
    for step in range(3):
        job.at(step)
        job.backward()
        job.update()
        job.at(step)


def steps_that_the_program_ends_itself(job):
    for step in range(3):
        job.at(step)
        job.learn()
        job.at(step)
        job.session.request_step()
        job.at(step + 1)


@pytest.mark.parametrize(
    "loop",
    [
        validation_after_each_epoch,
        validation_at_the_end_of_some_steps,
        validation_ahead_of_accumulated_passes,
        validation_between_accumulated_passes,
        single_batches_within_the_training_loop,
        validation_in_a_comprehension,
        lone_calls_ahead_of_the_loops,
        one_loop_for_training_and_validation,
        one_function_for_training_and_validation,
        the_last_pass_in_a_branch_of_its_own,
        batches_made_by_a_generator_and_in_an_argument,
        adversaries_that_take_turns,
        an_optimizer_without_a_model,
        steps_that_the_program_ends_itself,
    ],
)
def test_each_line_belongs_to_its_own_turn_of_the_loop(loop):
    with ThreadPoolExecutor() as pool:  # On this thread, pytest's own loops would be around it.
        pool.submit(lambda: loop(Job())).result()
