"""Jobs from which the debugger detaches, mostly by a planted error: `detaching.py JOB:FUNCTION:CALL ...`.

The debugger's FUNCTION raises at that CALL. It prints, for each case, how the job differs from one that ran alone.
"""

import gc
import json
import pkgutil
import sys
import threading
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import two_cpus
from tensorflow.python.eager import context

import tb_debugger_plugin as tbdbg

strategy = tf.distribute.MirroredStrategy(two_cpus())
x = np.linspace(1, 2, 24, dtype="float32").reshape(12, 2)


def network():
    keras.utils.set_random_seed(0)
    rows = keras.Input((2,))
    return keras.Model(rows, keras.layers.Dense(1)(keras.layers.Dropout(0.5)(rows * 2)))


def fit(**options):
    model = network()
    model.compile(keras.optimizers.SGD(0.01, momentum=0.5), "mse", **options)
    model.fit(x, x[:, :1], 4, shuffle=False, verbose=0)
    return model, model.train_function


def eager():
    return fit(run_eagerly=True)


def many_steps():
    return fit(steps_per_execution=3)


def replicas():
    with strategy.scope():
        return eager()


def on_a_thread():
    done = []
    thread = threading.Thread(target=lambda: done.extend(eager()))
    thread.start()
    thread.join()
    return done


def graphs():
    gc.collect()
    return [each for each in gc.get_objects() if issubclass(type(each), tf.Graph)]


def outcome_of(job):
    """Return the model's weights, and the names of all that it and the ops of its graphs consist of."""
    before = graphs()
    model, _ = kept = job()
    made = [each for each in graphs() if not any(each is old for old in before)]
    ops = sorted(op.type for each in made if "step" in getattr(each, "name", "") for op in each.get_operations())
    attributes = [sorted(vars(each)) for each in (model, model.optimizer, *model.layers)]
    return kept, [each.ravel().round(5).tolist() for each in model.get_weights()], ops, attributes


def leftovers():
    tf.ones(()) + 1
    attributes = (each for each in gc.get_referents(*graphs()) if isinstance(each, dict))  # `vars` refuses a graph.
    found = [name for each in attributes for name in map(str, each) if "tb_debugger" in name]
    found += [name for name in map(str, context.context().list_function_names()) if "tb_debugger" in name]
    found += map(repr, context.context().op_callbacks)
    hooked = keras.Layer.__init__, tf.GradientTape.gradient, threading.Thread._bootstrap_inner
    return found + [repr(each) for each in hooked if "tb_debugger" in each.__code__.co_filename]


def planted(function, call):
    owner, _, name = f"tb_debugger_plugin.adapters.{function}".rpartition(".")
    original, calls = getattr(owner := pkgutil.resolve_name(owner), name), []

    def fails(*args, **kwargs):
        calls.append(1)
        if len(calls) >= call:
            raise RuntimeError("planted")
        return original(*args, **kwargs)

    return mock.patch.object(owner, name, fails)


def differences(case, plain={}):  # noqa: B006
    name, function, call = case.split(":")
    job = globals()[name]
    if name not in plain:
        plain[name] = outcome_of(job)[1:]
    with planted(function, int(call)), tbdbg.check():
        kept, *outcome = outcome_of(job)
    pairs = zip(("weights", "ops", "attributes"), outcome, plain[name], strict=True)
    return [what for what, ours, theirs in pairs if ours != theirs] + leftovers()


def later_blocks_check_the_same_trace_and_draw_on():
    tf.random.set_seed(0)
    weight, traces = tf.Variable(1.0), []

    @tf.function
    def step(divisor):
        traces.append(1)
        with tf.GradientTape() as tape:
            loss = weight * tf.random.uniform((), seed=1) / divisor
        return tape.gradient(loss, weight)

    with tbdbg.check():
        draws = [step(tf.ones(()))]
    draws.append(step(tf.ones(())))
    with tbdbg.check():
        draws.append(step(tf.ones(())))
    tf.random.set_seed(0)
    plain = tf.function(lambda: tf.random.uniform((), seed=1))
    goes_on = [float(each) for each in draws] == [float(plain()) for _ in draws]
    try:
        with tbdbg.check():
            step(tf.zeros(()))
    except tbdbg.Fault as fault:
        return [goes_on, fault.report["origin"]["op"], len(traces)]


if __name__ == "__main__":
    print(
        json.dumps(
            [{case: differences(case) for case in sys.argv[1:]}, later_blocks_check_the_same_trace_and_draw_on()]
        )
    )
