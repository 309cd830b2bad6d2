"""The guilty example, number 53, in Keras. It needs `KERAS_BACKEND=torch`."""

import keras
from cases import run_case
from digits import dataset, digits, shuffled


def classifier():
    keras.utils.set_random_seed(0)
    scale = keras.layers.Lambda(lambda x: x / keras.ops.max(x, (1, 2, 3), keepdims=True))
    layers = [scale, keras.layers.Flatten(), keras.layers.Dropout(0.2), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((1, 8, 8)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def arrays():
    images, labels = digits()
    model = classifier()
    model.fit(images.numpy(), labels.numpy(), 16, verbose=0)


def validation_split():
    images, labels = digits()
    model = classifier()
    model.fit(images.double().numpy(), labels.numpy(), 16, validation_split=0.25, verbose=0)


def loader():
    data = dataset()
    model = classifier()
    model.fit(shuffled(data), verbose=0)


if __name__ == "__main__":
    run_case(globals())
