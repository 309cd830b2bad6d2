"""A job under `fit`, with validation, accumulation and a resume. `ordinary_record.py` has the options."""

import json

import keras
from ordinary_record import EPOCHS, first, note, options, parts, record, second, train_x, train_y, valid_x, valid_y


class Note(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs):
        note(train_x[batch], train_y[batch], model.get_weights(), training=True)  # before training

    def on_train_batch_end(self, batch, logs):
        del logs  # after training

    def on_test_batch_begin(self, batch, logs):
        note(valid_x[batch], valid_y[batch], model.get_weights(), training=False)  # before evaluation

    def on_test_batch_end(self, batch, logs):
        del logs  # after evaluation

    def on_test_end(self, logs):
        del logs  # after validation


inputs = keras.Input((3,))
z = keras.layers.Dense(5, use_bias=False, name="hidden")(inputs)
model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False, name="head")(z))
model.set_weights([first, second])
optimizer = keras.optimizers.Adam(0.05, gradient_accumulation_steps=parts if parts > 1 else None)
optimizer._iterations.assign(options["resumed"] * parts)
model.compile(optimizer, "mse")
train = train_x.reshape(-1, 3), train_y.reshape(-1, 1)
valid = valid_x.reshape(-1, 3), valid_y.reshape(-1, 1)
quietly = {"verbose": 0, "callbacks": [Note()]}
settings = {"validation_data": valid, "validation_batch_size": 2, "batch_size": 4, "shuffle": False, **quietly}
model.evaluate(*valid, batch_size=2, **quietly)
model.fit(*train, epochs=1, **settings)
model.fit(*train, epochs=EPOCHS - 1, **settings)
print(json.dumps(record))
