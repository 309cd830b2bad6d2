"""A small convolutional network on handwritten digits, trained with Keras's `fit`, with a planted bug.

The hand-written cross-entropy takes the log of a softmax. Once the network is sure of itself a
probability rounds to 0, and the loss is no longer a number.

    tb-debugger run demos/keras_digits.py
"""

import keras
from digits import data_set, parse_arguments
from keras import layers, ops

arguments = parse_arguments(__doc__)
keras.utils.set_random_seed(1)


def cross_entropy(labels, probabilities):
    log_probabilities = ops.log(probabilities)
    return -ops.sum(ops.one_hot(ops.cast(labels, "int32"), 10) * log_probabilities, axis=-1)


images = keras.Input((8, 8, 1))
features = layers.Conv2D(8, 3, padding="same", activation="relu", name="conv1")(images)
features = layers.Conv2D(16, 3, padding="same", activation="relu", name="conv2")(features)
features = layers.Flatten(name="flatten")(features)
probabilities = layers.Dense(10, activation="softmax", name="dense")(features)

model = keras.Model(images, probabilities, name="model")
loss = "sparse_categorical_crossentropy" if arguments.fixed else cross_entropy
model.compile(keras.optimizers.Adam(0.02), loss)

digits, labels = (each[: 28 * 64] for each in data_set())  # That is 28 whole batches.
model.fit(digits[..., None], labels, batch_size=64, epochs=arguments.steps // 28 + 1, verbose=2)
