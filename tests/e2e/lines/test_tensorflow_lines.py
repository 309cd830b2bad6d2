"""Breakpoints on lines in TensorFlow: eager, and on the ops that a line has put into a graph."""

import json

import numpy as np
import pytest
from support.harness import Refused

KERAS = """
    import json, sys
    import keras
    import numpy as np
    class Gate(keras.layers.Layer):
        def call(self, x):
            doubled = x * 2.0
            gated = keras.ops.tanh(
                doubled + 1.0
            )
            return gated
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((2,)), Gate(name="gate"), keras.layers.Dense(1)])
    model.compile("sgd", "mse", **json.loads(sys.argv[1]))
    x = np.arange(16, dtype="float32").reshape(8, 2) / 10
    history = model.fit(x, x[:, :1], batch_size=2, shuffle=False, verbose=0)
    print(round(history.history["loss"][0], 5))
"""
X = np.arange(16, dtype="float32").reshape(4, 2, 2) / 10


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"steps_per_execution": 2}])
def test_in_a_graph_a_line_stops_once_a_step_with_the_results_of_its_ops(board, debug, warm, tmp_path, options):
    process = debug("tensorflow", KERAS, arguments=[json.dumps(options)])
    board.next_stop()
    board.break_on_line(tmp_path / "train.py", "doubled + 1.0", condition="AddV2.max() > 2")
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
    assert process.finish() == warm("tensorflow", tmp_path / "train.py", json.dumps(options)).finish()


def test_at_a_tensor_in_a_graph_the_frames_say_that_they_hold_only_symbols(board, debug):
    source = KERAS.replace("return gated", "return relu(gated)")
    debug("tensorflow", "import keras\nrelu = keras.layers.ReLU(name='r')", source, arguments=["{}"])
    board.next_stop()
    board.go("to_tensor", tensors=[next(name for name in board.tensors() if name.endswith("r"))])
    listing = board.listing()
    assert not listing["variables"] and "only symbols" in listing["note"]


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_an_eager_keras_layer_stops_and_steps_and_shows_its_weights(board, debug, tmp_path, framework):
    debug(framework, KERAS, arguments=['{"run_eagerly": true}'])
    board.next_stop()
    board.break_on_line(tmp_path / "train.py", "doubled = ")
    assert board.go("continue")["step"] == 0
    assert board.line_at(board.go("step_over")) == "gated = keras.ops.tanh("
    np.testing.assert_allclose(board.value("=doubled"), X[0] * 2)
    assert board.line_at(board.go("step_over")) == "return gated"
    assert board.watch("model._layers[-1]._kernel.shape", "<module>") == "[2, 1]"
    assert board.go("continue")["step"] == 1


def test_a_function_without_a_model_stops_at_each_turn_of_its_loop_and_not_while_it_is_traced(board, debug, tmp_path):
    process = debug(
        "tensorflow",
        """
        import tensorflow as tf
        import tb_debugger_plugin as tbdbg
        def grown(x):
            return x * 3
        @tf.function
        def power(x):
            for _ in tf.range(3):
                x = grown(x)
            return x
        tbdbg.breakpoint()
        print(int(power(tf.constant(2))))
        """,
    )
    board.next_stop()
    board.break_on_line(tmp_path / "train.py", "return x * 3")
    board.break_on_line(tmp_path / "train.py", "x = grown(x)", action="log", message="Mul")
    for wanted in ("6", "18", "54"):
        assert board.line_at(board.go("continue")) == "return x * 3"
        assert board.watch("Mul") == wanted
    board.command("continue")
    assert process.finish() == "54\n"
    assert board.log() == ["Mul = 6", "Mul = 18", "Mul = 54"]


CUSTOM = """
    import keras
    import tensorflow as tf
    keras.utils.set_random_seed(0)
    model, optimizer = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="d")]), keras.optimizers.Adam()
    @tf.function
    def loss_of(x, floor):
        shifted = tf.square(model(x)) + floor
        return tf.reduce_mean(tf.math.log(shifted))
    def train(x, floor):
        with tf.GradientTape() as tape:
            loss = loss_of(x, floor)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    train = WRAP(train)
    for floor in (1.0, 2.0, 3.0, -99.0):
        train(tf.ones((4, 2)), tf.constant(floor))
"""


@pytest.mark.parametrize("wrap", ["(lambda function: function)", "tf.function"], ids=["eager_tape", "nested"])
def test_lines_of_a_library_and_of_an_inner_function_stop_once_beside_run_until_nan(board, debug, tmp_path, wrap):
    debug("tensorflow", CUSTOM.replace("WRAP", wrap), flags=["--break-on=nonfinite"])
    board.next_stop()
    board.break_on_line(board.get("tab/files", text="keras core/dense.py")["paths"][0], "matmul(inputs, self.kernel)")
    board.break_on_line(tmp_path / "train.py", "return tf.reduce_mean")
    board.break_on_line(tmp_path / "train.py", "optimizer.apply(")
    for step in range(3):
        stops = [board.go("continue") for _ in range(3)]
        assert [each["stack"][-1]["function"] for each in stops] == ["call", "loss_of", "train"]
        assert {each["step"] for each in stops} == {step}
    board.clear_breakpoints()
    stop = board.go("continue")
    assert (stop["reason"], stop["origin"]["chain"][0]["op"]) == ("nonfinite", "Log")
    assert board.value("=d.input").tolist() == [[1, 1]] * 4
