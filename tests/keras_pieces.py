"""These are pieces of Keras and TensorFlow programs that run many faulty jobs in one process."""

START = """
import json, sys
import keras, numpy as np
from keras import layers, ops
import tb_debugger_plugin as tbdbg
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
results = {}

def data(count=44):
    rng = np.random.default_rng(0)
    return rng.normal(size=(count, 4)).astype("float32"), rng.normal(size=(count, 1)).astype("float32")

def fault(train, name, break_on="nonfinite"):
    try:
        with tbdbg.check(break_on, save=f"stops/{name}"):
            train()
    except tbdbg.Fault as error:
        stop = tbdbg.load(error.report["saved"])
        results[name] = error.report | {"batch": {key: each.tolist() for key, each in stop.batch.items()}}
        results[name]["shapes"] = {key: list(each.shape) for key, each in stop.tensors.items()}
        return stop
    raise AssertionError(f"{name} had no fault")
"""
END = "print(json.dumps(results))"

# Its loss stays finite, but the gradient is NaN for a row whose first input is 77.
KINKED = """
class Kink(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(), initializer="ones", name="gain")
    def call(self, x):
        return ops.tanh(x) + ops.sqrt(ops.square(self.gain * (x[:, :1] - 77))) / 77

def network(seed=0):
    keras.utils.set_random_seed(seed)
    return keras.Sequential([keras.Input((4,)), Kink(), layers.Dense(8), layers.BatchNormalization(),
                             layers.Dropout(0.3), layers.Dropout(0.2, seed=seed), layers.Dense(1)])
"""

MODULE = """
class Net(tf.Module):
    def __init__(self, seed=0):
        self.noise = tf.random.Generator.from_seed(seed)
        self.kernels = [tf.Variable(self.noise.normal(shape)) for shape in ([4, 8], [8, 1])]
        self.gain, self.mean = tf.Variable(1.0), tf.Variable(tf.zeros(8), trainable=False)
    def __call__(self, x):
        hidden = (tf.tanh(x) + tf.sqrt(tf.square(self.gain * (x[:, :1] - 77))) / 77) @ self.kernels[0]
        self.mean.assign(0.5 * self.mean + 0.5 * tf.reduce_mean(hidden, 0))
        hidden += self.noise.normal(tf.shape(hidden)) * tf.random.get_global_generator().normal([8])
        return (hidden - self.mean) @ self.kernels[1]
"""

LOOP = """
def loop(model, optimizer, x, y, wrap=lambda step: step, losses=None):
    options = {"training": True} if isinstance(model, keras.Model) else {}
    @wrap
    def step(rows, targets):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(rows, **options) - targets))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss
    for start in range(0, len(x), 8):
        loss = step(tf.constant(x[start : start + 8]), tf.constant(y[start : start + 8]))
        if losses is not None:
            losses.append(float(loss))
"""
