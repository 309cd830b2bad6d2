"""The fit of `regression.py` in unusual settings, on TensorFlow: `regression_variants.py CASE [OPTIONS]`.

Each case imports `regression` only once its devices are set up, since that import builds the model.
"""

import sys

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import stand_in_for_an_accelerator, two_cpus
from tensorflow.python.ops import script_ops

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.adapters.tensorflow import devices, private
from tb_debugger_plugin.adapters.tensorflow.rollback import CallRollback
from tb_debugger_plugin.agent.faults.nonfinite import replays


def fit(after_batch=None, **compile_options):
    import regression

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)] if after_batch else []
    regression.fit(*callbacks, **compile_options)
    regression.print_result()


def two_steps_a_call():
    def stop_after_the_first_call(batch, logs):
        if batch < 2:
            tbdbg.breakpoint()

    fit(stop_after_the_first_call, steps_per_execution=2)


def mirrored():
    tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(two_cpus()))
    fit()


def with_little_room_for_a_replay():
    replays.SHOWN_BYTES = 150
    fit()


def counting_what_reaches_the_host():
    """Print for each step how often its graph called Python, and the size of the largest tensor that the host got."""
    stand_in_for_an_accelerator()
    calls = []
    sizes = []
    call = script_ops.FuncRegistry.__call__
    view = private.host_view

    def counted_call(registry, token, device, args):
        calls.append(token)
        sizes.extend(each.size for each in args if isinstance(each, np.ndarray))
        return call(registry, token, device, args)

    def counted_view(tensor):
        sizes.append(tensor.shape.num_elements())
        return view(tensor)

    def print_counts(batch, logs):
        print("step", batch, len(calls), max(sizes, default=0))
        calls.clear()
        sizes.clear()

    script_ops.FuncRegistry.__call__ = counted_call
    private.host_view = counted_view
    fit(print_counts)


def with_little_room_for_variables():
    """Print the shapes of the kernels whose copies are on the host, when an update is taken back."""
    stand_in_for_an_accelerator()
    devices.VARIABLE_BYTES = 59
    take_back = CallRollback.take_back

    def note(rollback):
        copies = rollback._call.earlier.values()
        print("host", [each.shape.as_list() for each in copies if each.ndim == 2 and "CPU:0" in each.backing_device])
        take_back(rollback)

    CallRollback.take_back = note
    fit()


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
