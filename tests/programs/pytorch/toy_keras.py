"""The toy regression in Keras. It needs `KERAS_BACKEND=torch`."""

import keras
from cases import run_case
from keras import layers
from toy import x, y


class Root(layers.Layer):
    def call(self, z):
        return keras.ops.sqrt(z + 50)  # origin


def healthy():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((4,)), Root(), layers.Dense(8), layers.Dropout(0.2), layers.Dense(1)])
    model.compile("adam", "mse")
    print(model.fit(x.flatten(0, 1).numpy(), y.flatten(0, 1).numpy(), 8, shuffle=False, verbose=0).history)


def forward_fault():
    x[5, 3] = -100
    healthy()


if __name__ == "__main__":
    run_case(globals())
