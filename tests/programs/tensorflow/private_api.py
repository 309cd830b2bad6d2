"""Each use that the adapters make of TensorFlow's and Keras's private API, tried once. It prints `true`."""

import keras
import tensorflow as tf

from tb_debugger_plugin.adapters.keras import private as keras_private
from tb_debugger_plugin.adapters.tensorflow import private

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(1)])
layer = model.layers[0]
assert hasattr(keras_private.Operation, keras_private.LAYER_CALL) and layer in keras_private.children(model)
variable = keras_private.backend_variable(keras_private.own_weights(layer)[0])
assert private.variable_dtype(variable.handle) == tf.float32.as_datatype_enum


@tf.function
def square(z):
    z = z * z
    assert private.position_of(z.op) == private.tracing_graph().version
    return z


assert private.host_view(square(tf.constant(3.0))) == 9 and len(private.traces_of(square)) == 1
assert private.run_op("Neg", [tf.constant(1.0)], ["T", 1], 1)[0] == -1
assert private.gradient_registry.lookup("Neg") and private.op_definition("PyFunc").is_stateful
assert private.learning_rate_of(optimizer := keras.optimizers.SGD(0.5))[0] is keras_private.rate_variable(optimizer)
keras.random.normal(())
tf.random.get_global_generator()
assert keras_private.global_seed_states() and private.global_generator()
print("true")
