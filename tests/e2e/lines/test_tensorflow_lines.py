"""Breakpoints on lines in TensorFlow: eager, and on the ops that a line has put into a graph."""

import json

import numpy as np
import pytest
from support.harness import PROGRAMS, Refused

GATED = PROGRAMS / "keras" / "gated_fit.py"
X = np.arange(16, dtype="float32").reshape(4, 2, 2) / 10


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"steps_per_execution": 2}])
def test_in_a_graph_a_line_stops_once_a_step_with_the_results_of_its_ops(board, debug, warm, options):
    process = debug("tensorflow", GATED, arguments=[json.dumps(options)])
    board.next_stop()
    board.break_on_line(GATED, "doubled + 1.0", condition="AddV2.max() > 2")
    for step in (1, 2, 3):
        stop = board.go("continue")
        assert (stop["reason"], stop["step"], stop["can_step"]) == ("line", step, False)
        assert board.line_at(stop) == "gated = keras.ops.tanh("
        assert list(board.variables()) == ["Tanh", "AddV2"]
        np.testing.assert_allclose(board.value("=Tanh"), np.tanh(X[step] * 2 + 1), rtol=1e-6)
    assert "only symbols" in board.listing()["note"]
    assert board.variables(function="<module>")["x"]["shape"] == [8, 2]
    with pytest.raises(Refused, match="only from a stop in eager Python code"):
        board.command("step_over")
    board.command("continue")
    assert process.finish() == warm("tensorflow", GATED, json.dumps(options)).finish()


def test_at_a_tensor_in_a_graph_the_frames_say_that_they_hold_only_symbols(board, debug):
    debug("tensorflow", GATED, arguments=["{}", "rectified"])
    board.next_stop()
    board.go("to_tensor", tensors=[next(name for name in board.tensors() if name.endswith("r"))])
    listing = board.listing()
    assert not listing["variables"] and "only symbols" in listing["note"]


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_an_eager_keras_layer_stops_and_steps_and_shows_its_weights(board, debug, framework):
    debug(framework, GATED, arguments=['{"run_eagerly": true}'])
    board.next_stop()
    board.break_on_line(GATED, "doubled = ")
    assert board.go("continue")["step"] == 0
    assert board.line_at(board.go("step_over")) == "gated = keras.ops.tanh("
    np.testing.assert_allclose(board.value("=doubled"), X[0] * 2)
    assert board.line_at(board.go("step_over")) == "return gated"
    assert board.watch("model._layers[-1]._kernel.shape", "<module>") == "[2, 1]"
    assert board.go("continue")["step"] == 1


def test_a_function_without_a_model_stops_at_each_turn_of_its_loop_and_not_while_it_is_traced(board, debug):
    path = PROGRAMS / "tensorflow" / "power_loop.py"
    process = debug("tensorflow", path)
    board.next_stop()
    board.break_on_line(path, "return x * 3")
    board.break_on_line(path, "x = grown(x)", action="log", message="Mul")
    for wanted in ("6", "18", "54"):
        assert board.line_at(board.go("continue")) == "return x * 3"
        assert board.watch("Mul") == wanted
    board.command("continue")
    assert process.finish() == "54\n"
    assert board.log() == ["Mul = 6", "Mul = 18", "Mul = 54"]


@pytest.mark.parametrize("way", ["eager", "graph"], ids=["eager_tape", "nested"])
def test_lines_of_a_library_and_of_an_inner_function_stop_once_beside_run_until_nan(board, debug, way):
    path = PROGRAMS / "tensorflow" / "inner_function.py"
    debug("tensorflow", path, flags=["--break-on=nonfinite"], arguments=[way])
    board.next_stop()
    board.break_on_line(board.get("tab/files", text="keras core/dense.py")["paths"][0], "matmul(inputs, self.kernel)")
    board.break_on_line(path, "return tf.reduce_mean")
    board.break_on_line(path, "optimizer.apply(")
    for step in range(3):
        stops = [board.go("continue") for _ in range(3)]
        assert [each["stack"][-1]["function"] for each in stops] == ["call", "loss_of", "train"]
        assert {each["step"] for each in stops} == {step}
    board.clear_breakpoints()
    stop = board.go("continue")
    assert (stop["reason"], stop["origin"]["chain"][0]["op"]) == ("nonfinite", "Log")
    assert board.value("=d.input").tolist() == [[1, 1]] * 4


def test_stepping_off_the_end_of_a_callback_never_lets_training_run_away(board, debug):
    path = PROGRAMS / "keras" / "callback_fit.py"
    debug("tensorflow", path)
    board.next_stop()
    board.break_on_line(path, 'print("batch"')
    board.go("continue")
    board.clear_breakpoints()
    stops = [board.go("step_over") for _ in range(4)]
    assert [(each["step"], each["stack"][-1]["function"]) for each in stops] == [
        (1, "on_train_batch_end"),
        (2, "on_train_batch_end"),
        (3, "on_epoch_end"),
        (3, "on_train_batch_end"),
    ]
    assert board.go("step_out")["step"] == 5
    board.break_on_line(path, 'print("hello"')
    assert board.go("continue")["step"] == 6
    assert board.go("step_over")["text"] == "Stopped at step 7, as the library has trained on without returning"


def test_a_breakpoint_set_at_a_stop_in_a_graph_holds_from_the_next_line_on(board, debug):
    path = PROGRAMS / "keras" / "ordinary_tape.py"
    debug("tensorflow", path, arguments=["compiled=1"])
    board.next_stop()
    board.go("to_tensor", tensors=["input"])
    board.break_on_line(path, "# after evaluation")
    assert board.go("continue")["batch"] == 0
