"""Programs that show how much memory the debugger takes, and where: `memory_use.py CASE [ARGUMENT]`."""

import atexit
import ctypes
import json
import resource
import sys

import keras
import numpy as np
import tensorflow as tf
from cpu_devices import stand_in_for_an_accelerator
from keras import layers
from msgspec.structs import astuple
from ways import WRAPS

from tb_debugger_plugin.adapters.tensorflow import devices, private
from tb_debugger_plugin.adapters.tensorflow.values import TensorValue
from tb_debugger_plugin.agent.values import Value


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def a_long_chain(way):
    """Print how far the peak grows. The 160 intermediates take 8 MiB each, and the backward pass needs none."""
    weight = tf.Variable(1.0)

    @WRAPS[way]
    def train(batch):
        with tf.GradientTape() as tape:
            z = tf.sqrt(batch)  # origin
            for _ in range(80):
                z = tf.abs(z - 1)
            loss = tf.reduce_mean(z) * weight
        weight.assign_sub(tape.gradient(loss, weight))

    batch = tf.ones((1 << 8, 1 << 13))
    before = peak_mib()
    atexit.register(lambda: print(peak_mib() - before))
    train(batch)
    train(batch)
    train(-batch)


def an_eager_fit_with_no_room_for_its_tensors():
    devices.JOURNAL_BYTES = 0
    inner = layers.Dense(512, name="hidden"), layers.BatchNormalization(), layers.Lambda(lambda z: z + 1, name="shift")
    model = keras.Sequential([keras.Input((3,)), *inner, layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    x = np.ones((8, 3), "float32")
    x[5] = np.nan
    model.fit(x, np.ones((8, 1), "float32"), 4, shuffle=False, verbose=0)
    print(json.dumps(all(np.isfinite(each).all() for each in model.get_weights())))


def measuring(place):
    """Print a small tensor's measures beside NumPy's, and what measuring 128 MiB takes and reads on the host."""

    def measure(value, clean):
        of_clean = clean.is_finite(), clean.norm(), clean.norm(clean), clean.equals(clean)
        return [*astuple(value.summary())[:-1], value.flaws().nan, *of_clean]

    def tensors(count):
        return [tf.tile(tf.constant(each, tf.bfloat16), [count]) for each in (spoilt, row)]

    if place == "accelerator":
        stand_in_for_an_accelerator()
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # Each temporary is then mapped by itself, and unmapped when freed.
    row = np.random.default_rng(0).normal(3, size=1 << 16)
    spoilt = np.concatenate([row[3:], [np.nan, -np.inf, 0]])
    small = tensors(3)
    ours = measure(*map(TensorValue, small))
    numpys = measure(*(Value(each.numpy()) for each in small))
    large = tensors(1024)
    read = [0]
    view = private.host_view
    private.host_view = lambda tensor: read.append(tensor.shape.num_elements()) or view(tensor)
    before = peak_mib()
    measure(*map(TensorValue, large))
    print(json.dumps([ours, numpys, peak_mib() - before, max(read)]))


def keeping_past_the_budget():
    def keep():
        return TensorValue(tf.fill([100], 2.0)).snapshot()

    stand_in_for_an_accelerator()
    devices.KEPT_BYTES = 1000
    kept = [keep() for _ in range(3)]
    places = [each.is_on_device for each in kept]
    del kept[0]
    print(json.dumps([*places, keep().is_on_device, kept[-1].norm()]))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
