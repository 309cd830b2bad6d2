"""In every framework, `diff` finds each planted bug where it is, and nothing where there is none."""

import re
from pathlib import Path

import pytest
from support.compared_jobs import JOBS, PLANTS, line_named

every_framework = pytest.mark.parametrize("framework", JOBS)


def assert_names_line(answer, recording, name):
    first = answer.report["first"]
    assert Path(first["file"]) == recording.program
    assert first["line"] == line_named(recording.program, name)
    assert f"{first['file']}:{first['line']}:" in answer.text


@every_framework
@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_a_planted_bug_is_the_first_difference(baseline, record, diff, framework, plant):
    answer = diff(baseline(framework), changed := record(framework, plant.option))
    assert (answer.status, answer.where[:2]) == (3, (plant.step, plant.phase))
    assert re.fullmatch(plant.tensor, answer.where[2])
    assert answer.report["details"]["cause"] == plant.cause
    assert all(words in answer.text for words in plant.words.split("|"))
    if plant.line:
        assert_names_line(answer, changed, plant.line)


@every_framework
def test_an_optimizer_that_has_lost_its_state_makes_another_update(baseline, record, diff, framework):
    answer = diff(baseline(framework), changed := record(framework, "--lose-state"))
    assert answer.where[:2] == (2, "optimizer")
    assert "The update differs." in answer.text and "B's optimizer had no running averages" in answer.text
    assert_names_line(answer, changed, "update")


@every_framework
def test_bfloat16_is_a_difference_only_in_the_layer_that_cancels(baseline, record, diff, framework):
    assert diff(baseline(framework), record(framework, "--bfloat16")).where is None
    answer = diff(
        record(framework, "--shift=cancelling"), coarse := record(framework, "--shift=cancelling", "--bfloat16")
    )
    assert answer.where == (0, "forward", "shift")
    assert "in bfloat16: it loses precision" in answer.text and "input agreed, with a relative error" in answer.text
    assert_names_line(answer, coarse, "shift")


@every_framework
def test_a_rerun_is_bit_identical_and_reordered_arithmetic_is_no_difference(baseline, record, diff, framework):
    rerun = diff(baseline(framework), record(framework))
    assert (rerun.status, rerun.report["first"], rerun.report["identical"]) == (0, None, True)
    assert "The runs are bit-identical." in rerun.text

    answer = diff(baseline(framework), reordered := record(framework, "--shift=reordered"))
    assert (answer.status, answer.report["first"], answer.report["identical"]) == (0, None, False)
    assert "first bits differ at step 0, forward pass, shift" in answer.text
    assert diff(baseline(framework), reordered, tolerance=0).where == (0, "forward", "shift")


@every_framework
def test_another_dropout_mask_is_another_random_draw(record, diff, framework):
    answer = diff(
        record(framework, "--dropout=0.3", steps="1"), record(framework, "--dropout=0.3", "--other-mask", steps="1")
    )
    assert answer.where[:2] == (0, "forward") and answer.where[2].endswith("drop")
    assert "This is another random draw." in answer.text


@pytest.mark.parametrize("framework", ["keras-torch", "jax"])
def test_keras_is_compared_across_backends(baseline, record, diff, framework):
    on_tensorflow = baseline("tensorflow")
    same = diff(on_tensorflow, record(framework, program=JOBS["tensorflow"]))
    assert (same.status, same.report["identical"]) == (0, False)
    unmatched = [line for title, lines in same.report["sections"].items() if "Not matched" in title for line in lines]
    assert all(each.startswith("labels") for each in unmatched)  # An older Keras leaves them as NumPy arrays.
    epsilon = record(framework, PLANTS["epsilon"].option, program=JOBS["tensorflow"])
    assert diff(on_tensorflow, epsilon).where[1:] == ("forward", "norm")
    decay = record(framework, PLANTS["weight decay"].option, program=JOBS["tensorflow"])
    assert diff(on_tensorflow, decay).where[:2] == (0, "optimizer")


@pytest.mark.parametrize("framework", ["tensorflow", "jax"])
def test_keras_fits_an_rnn_several_steps_a_call_with_validation(baseline, record, diff, framework):
    fit = "--loop=fit", "--rnn"
    one_by_one = baseline("tensorflow", *fit, steps="1:5")
    answer = diff(
        one_by_one, record(framework, *fit, "--steps-per-execution=2", program=JOBS["tensorflow"], steps="1:5")
    )
    assert answer.status == 0 and "in steps 1 to 4." in answer.text


def test_a_keras_model_that_is_given_numpy_arrays_has_its_data_compared(record, diff):
    tape = "--loop=tape"
    answer = diff(record("tensorflow", tape), record("tensorflow", tape, PLANTS["reshuffle"].option))
    assert answer.where[:2] == (2, "input") and "other data" in answer.text
