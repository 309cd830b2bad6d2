"""A copy of a graph that fails lets training go on, and an error of the program's own reaches the program."""

import pytest

START = """
import json, sys, keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(0)
x, y = np.random.normal(size=(16, 3)).astype("float32"), np.ones((16, 1), "float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4, name="hidden"), keras.layers.Dropout(0.5),
                          keras.layers.BatchNormalization(), keras.layers.Dense(1)])
"""
# These put a fault into the debugger's own part of the graph, in place of its sum.
SABOTAGE = """
from tb_debugger_plugin.adapters.tensorflow import private
from tb_debugger_plugin.adapters.tensorflow.graphs import definitions, step_numbers
calls = iter(range(100))
def fails_in_third_call():
    if next(calls) == 2:
        raise MemoryError
    return np.zeros(5, np.float32)
def total(numbers, checked, weights):
    definition, tensors = numbers._definition, [*(each for _, each in checked), *weights]
    after = ["^" + reference.partition(":")[0] for reference, _ in tensors]
    if {fails_at_once}:
        node = definitions.add_node(definition, "L2Loss", [definitions.add_constant(definition, 0, tf.int8)], T=6)
    else:
        node = definitions.add_node(definition, "PyFunc", after, Tin=[], Tout=[1])
        node.attr["token"].s = private.host_function_token(fails_in_third_call)
    return node.name + ":output:0", 1
step_numbers.StepNumbers.add = total
"""
FIT = """
model.compile("adam", "mse", {})
history = model.fit(x, y, 4, shuffle=False, verbose=0).history
weights = [each.ravel().tolist() for each in model.get_weights()]
print(json.dumps([history["loss"], [int(model.optimizer.iterations)], *weights]))
"""
EFFECTS = """
optimizer, count, noted = keras.optimizers.SGD(0.1, momentum=0.5), tf.Variable(0), []
optimizer.build(model.trainable_weights)
table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)
batches = iter(tf.data.Dataset.from_tensor_slices(x).batch(4))
@tf.function
def step():
    if count.assign_add(1) > 1:
        tf.numpy_function(lambda: noted.append(1), [], [])
    key = tf.constant(0, tf.int64)
    table.insert(key, table.lookup(key) + 1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(next(batches), training=True) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return loss
losses = [float(step()) for _ in range(4)]
counts = [int(count), len(noted), int(table.lookup(tf.constant(0, tf.int64)))]
print(json.dumps([losses, counts, *(w.ravel().tolist() for w in model.get_weights())]))
"""


def assert_same(program, plain):
    for ours, theirs in zip(program.result(), plain.result(), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("fails_at_once", "training"),
    [(True, FIT.format("")), (False, FIT.format("")), (False, FIT.format("jit_compile=True")), (False, EFFECTS)],
    ids=["before it starts", "after its update", "under XLA", "after many effects"],
)
def test_a_copy_that_fails_detaches_once_and_nothing_is_lost_or_done_twice(warm, script, fails_at_once, training):
    path = script(START, SABOTAGE.format(fails_at_once=fails_at_once), training)
    program = warm("tensorflow", "tb-debugger", "check", path)
    program.expects_debugger_to_fail = True
    assert_same(program, warm("tensorflow", path))
    assert program.stderr.count("debugger failed and has detached") == 1
    assert "own graph has finished the call" in program.stderr and "not checked in full" in program.stderr


def test_what_only_xla_lets_pass_goes_on_when_a_breakpoint_takes_the_function_out(board, debug, warm, script):
    source = """
    x = np.array([1, 2, 0, 7, 1, 2])
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(3, 1, name="table")])
    y = y[:6]
    """
    pieces = START, source, FIT.format("jit_compile=True").replace("x, y, 4", "x, y, 2")
    program = debug("tensorflow", *pieces)
    program.expects_debugger_to_fail = True
    board.next_stop()
    board.break_at("table", condition="step < 0")
    board.command("continue")
    assert_same(program, warm("tensorflow", script(*pieces)))
    assert program.stderr.count("debugger failed and has detached") == 1


def test_what_only_xla_lets_pass_goes_on_when_a_loop_of_steps_is_taken_apart(warm, script):
    source = """
    weight, optimizer = tf.Variable([1.0, 2.0]), keras.optimizers.SGD(0.1)
    optimizer.build([weight])
    @tf.function(jit_compile=True)
    def epoch():
        for step in tf.range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(weight**2) * tf.gather([1.0, 2.0], step)
            optimizer.apply([tape.gradient(loss, weight)], [weight])
    epoch(), epoch()
    print(json.dumps([weight.numpy().tolist(), [int(optimizer.iterations)]]))
    """
    program = warm("tensorflow", "tb-debugger", "check", path := script(START, source))
    program.expects_debugger_to_fail = True
    assert_same(program, warm("tensorflow", path))
    assert program.stderr.count("debugger failed and has detached") == 1


@pytest.mark.parametrize("jit_compile", [False, True])
def test_the_programs_own_errors_reach_it_once_and_leave_the_debugger_attached(warm, script, jit_compile):
    source = f"""
    count, noted, errors = tf.Variable(0), [], []
    batches = iter(tf.data.Dataset.from_tensor_slices(x[:11]).batch(4))
    @tf.function(jit_compile={jit_compile})
    def forward(batch, rows):
        return tf.reshape(model(batch), [rows])  # The last batch is too short.
    @tf.function
    def step(rows, is_fine):
        effects = [count.assign_add(1), tf.numpy_function(lambda: noted.append(1) or 0, [], tf.int64)]
        with tf.control_dependencies(effects):
            batch = next(batches)
        with tf.control_dependencies([batch]):
            tf.Assert(is_fine, ["refused"])
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(forward(batch, rows))
        return tape.gradient(loss, model.trainable_weights)
    for is_fine in (False, True, True, True):
        try:
            step(tf.constant(4), tf.constant(is_fine))
        except tf.errors.OpError as error:
            errors.append([type(error).__name__, "in step" in str(error) or "in forward" in str(error)])
    print(json.dumps([errors, int(count), len(noted)]), flush=True)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x)) * np.nan
    tape.gradient(loss, model.trainable_weights)
    """
    path = script(START, source)
    plain = warm("tensorflow", path)
    assert [kind for kind, _ in plain.result()[0]] == ["InvalidArgumentError"] * 2 + ["OutOfRangeError"]
    assert warm("tensorflow", "tb-debugger", "check", path).finish(3) == plain.stdout
