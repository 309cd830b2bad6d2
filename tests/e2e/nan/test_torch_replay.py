"""A replay finds the origin however the step is written, and leaves the program as it found it."""

import json

import pytest
from support.harness import PROGRAMS, free_port
from support.simulated_gpu import SIMULATED

STEPS = PROGRAMS / "pytorch" / "replayed_steps.py"
KEPT = PROGRAMS / "pytorch" / "kept_state.py"


@pytest.mark.parametrize(
    "case",
    [
        "loss_in_an_attribute",
        "features_that_a_hook_collects",
        "distribution_that_a_module_returns",
        "function_that_computes_in_numpy",
        "batch_in_a_dataclass",
    ],
)
def test_a_gradient_is_followed_through_whatever_carries_it(check_fault, case):
    check_fault(STEPS, case, step=4, phase="backward", op="sqrt")


@pytest.mark.parametrize(
    "case",
    [
        "count_in_the_module",
        "pythons_and_numpys_generators",
        "dict_that_the_model_empties",
        "large_input_that_the_model_overwrites",
        "teacher_of_several_views",
        "teacher_without_gradients",
    ],
)
def test_a_replay_starts_from_the_state_that_the_step_did(check_fault, case):
    check_fault(STEPS, case, step=4, phase="forward")


@pytest.mark.parametrize("rows", [8, 100_000, 1_500_000])
@pytest.mark.parametrize("filled_by", ["copy", "assignment"])
def test_accumulated_batches_may_arrive_in_one_buffer(check_fault, rows, filled_by):
    check_fault(STEPS, "batches_in_one_buffer", rows, filled_by, step=1, phase="forward", op="sqrt")


def test_a_gans_generator_is_replayed_across_the_discriminators_update(check_fault):
    check_fault(STEPS, "gan", step=5, phase="backward", op="sqrt")


def test_a_fault_that_only_the_second_optimizer_of_a_pass_is_given_has_its_origin(check_fault):
    check_fault(STEPS, "two_optimizers_for_one_pass", step=4, phase="backward", op="sqrt")


def test_what_the_program_does_to_its_gradients_is_part_of_the_step(check_fault):
    check_fault(STEPS, "edited_gradients", step=4, phase="backward", op="div_")


def test_a_step_that_cannot_be_replayed_is_noticed_while_it_is_healthy(check_fault):
    assert "traces every op from now on" in check_fault(STEPS, "under_vmap", step=4, phase="backward")["text"]


def test_a_replay_that_differs_says_so_and_names_the_last_finite_module(check_fault):
    cause = "The last result known to be finite is that of Sequential at replayed_steps.py"
    report = check_fault(STEPS, "unrepeatable", step=3, phase="forward", cause=cause, caveat="--trace-ops")
    assert report["origin"]["op"] == "an unknown op"


def unattended(warm, *command):
    flags = f"--address=127.0.0.1:{free_port()}", "--no-wait", "--break-on=nonfinite"
    return warm("torch", "tb-debugger", "run", *flags, *command)


def test_after_a_replay_that_differs_the_next_fault_is_traced(warm):
    program = unattended(warm, STEPS, "unrepeatable")
    program.finish()
    assert program.stderr.index("born in an unknown op") < program.stderr.index("born in div (forward) at step 7")


def test_a_replay_leaves_no_trace(warm):
    path = PROGRAMS / "pytorch" / "side_effects.py"
    skipping_itself = warm("torch", path)
    debugged = unattended(warm, path, "updates")
    assert debugged.finish() == skipping_itself.finish()
    assert "born in sqrt (backward) at step 3" in debugged.stderr


def test_an_iterator_in_the_model_runs_twice_at_most_and_costs_the_trials_only_if_it_is_used(warm):
    program = warm("torch", "tb-debugger", "check", "--on-fault=skip", KEPT, "bad_batch", True, False)
    drawing, holding = map(json.loads, program.finish(3).splitlines())
    assert drawing == [11, 10, 1010, 11]
    assert holding[:3] == [0, 10, 1010]
    first, second = program.stderr.split("the same fault came again")
    assert "born in sqrt (forward) at step 4" in first
    assert "In the replay, Mixer.extra ran twice" in first
    assert "No example is named" in first
    assert "row 3 of the batch" in second


def test_a_run_that_ends_at_the_fault_has_its_trials_whatever_they_use_up(check_fault):
    text = check_fault(KEPT, "bad_batch", True, step=4, phase="forward", op="sqrt")["text"]
    assert "row 3 of the batch" in text
    assert "twice" not in text


def test_a_mere_finding_goes_without_a_replay_that_would_use_something_up(warm):
    program = warm("torch", "tb-debugger", "check", KEPT, "batches_that_the_program_skips")
    assert json.loads(program.finish())[:3] == [10, 10, 910]
    assert program.stderr.count("it uses Mixer.extra, which cannot be restored") == 2


@pytest.mark.parametrize("place", ["loop", "model", "module"])
def test_logits_that_the_loss_overwrites_unseen_are_no_sign_of_other_numbers(check_fault, place):
    report = check_fault(KEPT, "loss_that_overwrites_the_logits", place, step=4, phase="forward", op="div")
    assert "row 3 of the batch" in report["text"]


@pytest.mark.parametrize("optimizer", ["AdamW", "RMSprop"])
def test_a_healthy_step_reads_from_the_device_once(warm, optimizer):
    program = warm("torch", "tb-debugger", "check", STEPS, "count_reads", optimizer, SIMULATED)
    assert json.loads(program.finish()) == 6


def test_a_recording_holds_no_batch_for_long(warm):
    assert json.loads(warm("torch", "tb-debugger", "check", STEPS, "count_batches_alive").finish()) <= 7


@pytest.mark.parametrize("logging", ["cast", "in_place", "total", "module"])
def test_logging_after_the_update_keeps_no_graph_alive(warm, logging):
    program = warm("torch", "tb-debugger", "check", "--strict", STEPS, "count_outputs_alive", logging)
    assert json.loads(program.finish()) == 1


def test_a_recording_keeps_no_model_of_a_sweep_alive(warm):
    program = warm("torch", "tb-debugger", "check", PROGRAMS / "pytorch" / "sweep.py")
    assert program.finish().split() == ["0", "False", "False"]
