"""What a stop shows, in the places that are TensorFlow's and Keras's own."""

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import BIN, PROGRAMS, Refused

CASES = PROGRAMS / "tensorflow" / "stopped_cases.py"
REGRESSION = PROGRAMS / "keras" / "regression_variants.py"


@pytest.mark.parametrize(("case", "count"), [("predicting", "step"), ("evaluating", "batch")])
def test_without_training_each_batch_is_a_step_or_with_an_optimizer_an_evaluation_batch(board, debug, case, count):
    program = debug("tensorflow", CASES, arguments=[case])
    board.next_stop()
    board.break_at("hidden")
    stops = [board.go("continue") for _ in range(3)]
    assert [(stop[count], stop["tensor"]) for stop in stops] == [(number, "net/hidden") for number in range(3)]
    assert board.source_line(stops[0]["stack"]).endswith("# made")
    assert board.watch("hidden/kernel.shape") == "[3, 4]"
    board.command("continue")
    program.finish()


def test_steps_per_execution_is_counted_when_idle_and_taken_apart_when_asked(board, debug):
    program = debug("tensorflow", REGRESSION, flags=["--no-wait"], arguments=["two_steps_a_call"])
    assert board.next_stop()["step"] == 2
    board.break_at("hidden")
    steps, weight = expected()
    for step in (2, 3):
        assert board.go("continue")["step"] == step
        np.testing.assert_allclose(board.value("hidden"), steps[step]["hidden"], rtol=1e-3)
    board.command("detach")
    np.testing.assert_allclose(program.result()["weight"], weight, rtol=1e-3)


def test_each_update_of_a_function_is_a_step_in_which_a_weight_can_be_set_and_validation_has_a_loss(board, debug):
    program = debug("tensorflow", CASES, arguments=["two_steps_a_call_and_a_validation"])
    board.next_stop()
    board.break_at("hidden")
    board.break_at("loss", action="log", message="loss")
    inputs = []
    for step in range(4):
        stop = board.go("continue")
        assert (stop["step"], stop["tensor"]) == (step, "net/hidden")
        inputs += board.value("input").tolist()
    board.assign("net/head/kernel", "", "0")
    board.assign("net/head/bias", "", "4")
    assert board.go("continue")["batch"] == 0
    board.command("continue")
    x, validation_loss = program.result()
    assert inputs == x[:16]
    logged = [float(each.split()[-1]) for each in board.log() if "loss" in each]
    assert logged[3:] == pytest.approx([9, validation_loss], rel=1e-3)


@pytest.mark.parametrize("framework", ["keras-torch", "jax"])
def test_a_log_point_on_the_loss_gives_a_validations_total_on_the_other_backends(board, debug, framework):
    program = debug(framework, PROGRAMS / "keras" / "validated_fit.py")
    board.next_stop()
    board.break_at("loss", action="log", message="loss")
    board.command("continue")
    validation_loss = program.result()
    board.wait(lambda _: len([each for each in board.log() if "loss" in each]) == 3)
    assert float([each for each in board.log() if "loss" in each][2].split()[-1]) == pytest.approx(
        validation_loss, 1e-3
    )


def test_a_weight_cannot_be_set_where_the_graph_has_run_on(board, debug):
    debug("tensorflow", CASES, arguments=["two_steps_a_call_and_a_validation"])
    board.next_stop()
    board.break_at("input", condition="step == 1")
    board.go("continue")
    assert board.go("to_tensor", tensors=["hidden"])["step"] == 1
    with pytest.raises(Refused, match="run on past this tensor"):
        board.assign("net/head/kernel", "", "0")


def test_a_subclassed_model_with_mixed_precision_and_an_embedding_shows_its_unscaled_loss(board, debug):
    debug("tensorflow", CASES, arguments=["subclassed_in_mixed_precision"])
    board.next_stop()
    board.go("to_tensor", tensors=["optimizer.before_step"])
    assert board.value("m/out@2").dtype == np.float16
    assert board.value("loss") == pytest.approx(np.mean((board.value("m/out@2").astype(float) - 0.5) ** 2), rel=1e-2)
    assert board.value("m/table/embeddings.grad").any(axis=1).tolist() == [False, True, False, True, False]


def test_recurrence_attention_preprocessing_and_validation_survive_every_request_at_once(board, debug, warm):
    plain = warm("tensorflow", CASES, "recurrence_and_attention")
    program = debug("tensorflow", CASES, arguments=["recurrence_and_attention"])
    board.next_stop()
    board.get("tab/health")
    assert board.go("steps", steps=4)["step"] == 4
    assert board.value("both.grad").shape == (2, 4, 4)
    (scores,) = (name for name in board.tensors() if name.startswith("attention/softmax") and "grad" not in name)
    assert board.live_frame([scores])["frame"]["sections"][0]["picture"]["shape"] == [2, 4, 4]
    board.get("tab/health")
    board.command("until_nonfinite")
    np.testing.assert_allclose(program.result(), plain.result(), rtol=1e-3)
    assert "debugger failed" not in program.stderr


def test_watch_and_breakpoint_work_inside_graph_loops_and_gradients_stay_right(board, debug):
    program = debug("tensorflow", CASES, arguments=["watching_in_a_graph_loop"])
    board.next_stop()
    board.break_at("power", "branch")
    seen = [(name := board.go("continue")["tensor"], float(board.value(name))) for _ in range(4)]
    assert seen == [("power", 2), ("power", 4), ("branch", 5), ("power", 10)]
    assert board.source_line(board.go("continue")["stack"]).endswith("# here")
    assert (board.value("half").dtype.name, board.value("text").item()) == ("bfloat16", b"10.000000")
    board.command("continue")
    assert program.result() == 13


def test_seeded_random_ops_go_on_with_the_same_numbers_and_python_code_is_not_run_again(board, debug, warm):
    plain = warm("tensorflow", CASES, "seeded_draws")
    program = debug("tensorflow", CASES, flags=["--no-wait"], arguments=["seeded_draws"])
    board.next_stop()
    board.go("to_tensor", tensors=["hidden"])
    board.go("continue")
    board.command("detach")
    np.testing.assert_allclose(program.result(), plain.result(), rtol=1e-6)


def test_leaving_xla_is_announced_and_live_does_not_need_it(board, debug):
    flavour = FLAVOURS["tf-xla"]
    debug(flavour.framework, flavour.path, flags=["--no-wait", "--break-on=nonfinite"], arguments=["steps=1000000"])
    board.wait_for_status("running")
    board.live_frame(["hidden"])
    assert not board.state()["program"]["notices"]
    board.break_at("hidden")
    board.next_stop()
    assert "XLA is off" in board.state()["program"]["notices"][0]


def test_a_model_trained_before_attaching_is_seen_saves_and_is_left_unhooked(board, warm):
    program = warm("tensorflow", CASES, "attaching_after_training", board.address)
    board.next_stop()
    assert board.go("to_tensor", tensors=["hidden"])["tensor"] == "net/hidden"
    board.command("continue")
    assert program.result() is True


def test_mirrored_replicas_each_show_their_shard_and_make_one_step(board, debug):
    program = debug("tensorflow", REGRESSION, arguments=["mirrored"])
    board.next_stop()
    board.go("next_step")
    board.go("to_tensor", tensors=["optimizer.before_step"])
    assert board.go("next_step")["step"] == 2
    steps, weight = expected()
    np.testing.assert_allclose([*board.value("hidden"), *board.value("hidden@2")], steps[1]["hidden"], rtol=1e-3)
    board.command("until_nonfinite")
    np.testing.assert_allclose(program.result()["weight"], weight, rtol=1e-3)


def test_an_unsupported_backend_is_named_and_not_called_clean(spawn, script):
    script("from types import SimpleNamespace\nbackend = SimpleNamespace(backend=lambda: 'numpy')", name="keras.py")
    program = spawn(BIN / "tb-debugger", "check", script("import keras\nprint('trained')"))
    assert program.finish() == "trained\n"
    assert "numpy backend, which the debugger does not support" in program.stderr
    assert "not checked in full" in program.stderr


def test_a_private_name_that_has_moved_is_noticed_without_touching_the_program(warm):
    as_it_is, *said = warm("tensorflow", PROGRAMS / "tensorflow" / "private_api.py").result()
    assert as_it_is is None
    assert [each.split("'")[-2] for each in said] == [
        "func_graph_from_py_func",
        "_trainable_variables",
        "_function_cache",
    ]
