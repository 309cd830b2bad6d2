"""A model whose gradient one row can spoil, its data, and a way to run many faulty jobs in one process."""

import keras
import numpy as np
from keras import layers, ops

import tb_debugger_plugin as tbdbg


class Kink(layers.Layer):
    """A layer whose output stays finite, but whose gradient is NaN for a row whose first input is 77."""

    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones", name="gain")

    def call(self, x):
        return ops.tanh(x) + ops.sqrt(ops.square(self.gain * (x[:, :1] - 77))) / 77


def network(seed=0):
    keras.utils.set_random_seed(seed)
    dropouts = layers.Dropout(0.3), layers.Dropout(0.2, seed=seed)
    inner = Kink(), layers.Dense(8), layers.BatchNormalization(), *dropouts
    return keras.Sequential([keras.Input((4,)), *inner, layers.Dense(1)])


def data(count=44):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 4)).astype("float32"), rng.normal(size=(count, 1)).astype("float32")


def spoiled(*indices, value=77, count=44):
    """Return the data, with `value` as the first input of these examples."""
    x, y = data(count)
    x[list(indices), 0] = value
    return x, y


class Faults(dict):
    """Reports by name, each with its saved stop's batch and the shapes of its tensors."""

    def catch(self, name, train, *arguments, break_on="nonfinite", **options):
        """Call `train` in a checked block, keep the report of its fault, and return the stop in `stops/NAME`."""
        try:
            with tbdbg.check(break_on, save=f"stops/{name}"):
                train(*arguments, **options)
        except tbdbg.Fault as fault:
            stop = tbdbg.load(fault.report["saved"])
            self[name] = fault.report | {
                "batch": {key: each.tolist() for key, each in stop.batch.items()},
                "shapes": {key: list(each.shape) for key, each in stop.tensors.items()},
            }
            return stop
        raise AssertionError(f"{name} had no fault")


def state_of(model, optimizer):
    return [np.ravel(each.numpy()).tolist() for each in (*model.weights, *optimizer.variables)]
