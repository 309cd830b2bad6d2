"""Small Keras jobs for the experiments. A line that one should name ends in a comment with the job's name."""

from functools import partial

import keras
import numpy as np
from examining import examine_each
from keras import layers, ops

ROWS, LENGTH, WORDS, WIDTH = 8, 12, 20, 16
JOBS = {}
models = []
rng = np.random.default_rng(0)


def text():
    ids = rng.integers(WORDS, size=(ROWS, LENGTH + 1))
    return ids[:, :-1], ids[:, 1:]


def sentences():
    mask = np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (ROWS, 1))
    return rng.integers(1, WORDS, mask.shape) * mask, rng.integers(WORDS, size=ROWS)


def with_masks():
    ids, labels = sentences()
    return (ids, ids > 0), labels


def vectors():
    return rng.normal(size=(ROWS, WIDTH)).astype("float32"), rng.integers(WORDS, size=ROWS)


def fit(model, x, y, loss=None, **options):
    models.append(model)
    model.compile("sgd", loss or keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
    model.fit(x, y, batch_size=ROWS, verbose=0)


def job(batch, mask_zero=False, **options):
    """Register a model whose function comes between an embedding, if the batch is of tokens, and a head."""

    def register(function):
        def run():
            keras.utils.set_random_seed(0)
            x, y = batch()
            inputs = keras.tree.map_structure(lambda each: keras.Input(each.shape[1:], dtype=each.dtype.name), x)
            h, *more = keras.tree.flatten(inputs)
            h = layers.Embedding(WORDS, WIDTH, mask_zero=mask_zero)(h) if "int" in h.dtype else h
            fit(keras.Model(inputs, layers.Dense(WORDS)(function(h, *more))), x, y, **options)

        JOBS[function.__name__] = run
        return function

    return register


@job(text)
def causal(h):
    return h + layers.MultiHeadAttention(2, 8, dropout=0.1)(h, h, use_causal_mask=True)


@job(text)
def no_causal_mask(h):
    return h + layers.MultiHeadAttention(2, 8)(h, h)  # origin of no_causal_mask


@job(text, run_eagerly=True)
def same_padding(h):
    return layers.Conv1D(WIDTH, 3, padding="same")(layers.Dropout(0.1)(h))  # origin of same_padding


@job(text)
def reshaped(h):
    h = layers.Reshape((WIDTH, LENGTH))(h)  # origin of reshaped
    return layers.Permute((2, 1))(h)


@job(sentences, mask_zero=True)
def masked_lstm(h):
    return layers.LSTM(4, dropout=0.1)(h)


@job(sentences, mask_zero=True)
def mask_dropped(h):
    return layers.GlobalMaxPooling1D()(h)  # origin of mask_dropped


@job(with_masks)
def mask_ignored(h, mask):
    lengths = ops.sum(ops.cast(mask, "float32"), axis=1, keepdims=True)
    return ops.sum(h, axis=1) / lengths  # origin of mask_ignored


@job(vectors)
def always_dropping(x):
    return Always()(layers.Dense(WIDTH)(x))


@job(vectors)
def sampling(x):
    return Sampling()(layers.BatchNormalization()(layers.Dense(WIDTH)(x)))


class Always(layers.Layer):
    def __init__(self):
        super().__init__()
        self.drop = layers.Dropout(0.5, seed=1)

    def call(self, x):
        return self.drop(x, training=True)  # origin of always_dropping


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.seeds)


def softmax_over_rows(**options):
    softmax = layers.Softmax(axis=0)  # origin of softmax_over_rows, eager_softmax
    model = keras.Sequential([layers.Dense(WORDS), layers.BatchNormalization(), softmax])
    fit(model, *vectors(), "sparse_categorical_crossentropy", **options)


class Square(keras.Model):
    """Its table has as many rows as the batch, and it keeps what it has computed."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = layers.Embedding(WORDS, WIDTH), layers.Dense(WORDS)
        self.table = rng.normal(size=(ROWS, WIDTH)).astype("float32")

    def call(self, ids):
        self.pooled = ops.mean(ops.tanh(ops.add(self.embed(ids), self.table)), axis=1)
        self.add_loss(ops.mean(self.pooled**2))
        return self.head(self.pooled)


def fingerprint():
    layers = models[-1]._flatten_layers()
    kept = [[id(each) for each in (*vars(layer).values(), *layer._losses)] for layer in layers]
    return kept, [ops.convert_to_numpy(each).tobytes() for each in models[-1].variables]


JOBS["softmax_over_rows"] = partial(softmax_over_rows, steps_per_execution=2)
JOBS["eager_softmax"] = partial(softmax_over_rows, run_eagerly=True)
JOBS["square"] = lambda: fit(Square(), text()[0][:, :ROWS], vectors()[1], run_eagerly=True)

examine_each(JOBS, at_update=1, fingerprint=fingerprint)
