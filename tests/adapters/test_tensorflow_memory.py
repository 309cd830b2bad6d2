"""The TensorFlow and Keras adapters hold only so much memory, and only for so long."""

import pytest

START = """
import gc, json, weakref
import keras, numpy as np
from keras import layers
x, y = np.ones((8, 3), "float32"), np.ones((8, 1), "float32")
"""
FIT_TRIAL = """
def trial():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4, name="hidden"), layers.BatchNormalization(),
                              layers.Dropout(0.1), layers.Dense(1)])
    model.compile("adam", "mse", {})
    model.fit(x, y, 4, validation_data=(x, y), verbose=0)
    model.predict(x, verbose=0)
    return [model, *(each.value for each in model.variables + model.optimizer.variables)]
"""
FUNCTION_TRIAL = """
import tensorflow as tf, tb_debugger_plugin as tbdbg
def trial():
    weight = tf.Variable(tf.ones((3, 1)))
    @tf.function
    def train():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tbdbg.watch("hidden", x @ weight + tf.random.normal((8, 1), seed=1)))
        weight.assign_sub(tape.gradient(loss, weight))
    train(), train()
    return [weight]
"""
# TensorFlow frees a variable's memory with its handle. The last trial may be held until another step begins.
SWEEP = """
watch = lambda items: [weakref.ref(getattr(each, "handle", each)) for each in items]
trials = [watch(trial()) for _ in range(3)]
for _ in range(3):
    gc.collect()
print(json.dumps([sum(each() is not None for each in references) for references in trials[:-1]]))
"""
TRIALS = {
    "fit": ("tensorflow", FIT_TRIAL.format("")),
    "eager": ("tensorflow", FIT_TRIAL.format("run_eagerly=True")),
    "function": ("tensorflow", FUNCTION_TRIAL),
    "torch": ("keras-torch", FIT_TRIAL.format("")),
}


@pytest.mark.parametrize("mode", ["idle", "check", "breakpoint"])
@pytest.mark.parametrize("trial", TRIALS)
def test_a_sweep_keeps_no_earlier_model(request, warm, script, trial, mode):
    framework, source = TRIALS[trial]
    if mode == "check":
        program = warm(framework, "tb-debugger", "check", script(START, source, SWEEP))
    else:
        board, program = (
            request.getfixturevalue("board"),
            request.getfixturevalue("debug")(framework, START, source, SWEEP),
        )
        board.next_stop()
        if mode == "breakpoint":
            board.break_at("hidden", condition="step < 0")
        board.command("continue")
    assert program.result() == [0, 0]
