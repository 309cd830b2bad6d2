"""Small Keras jobs for the experiments. A line that one should name ends in a comment with the job's name."""

import keras
import numpy as np
from examining import examine_each
from keras import layers, ops

ROWS, LENGTH, WORDS, WIDTH = 8, 12, 20, 16
JOBS = {}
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


def fit(model, x, y, **options):
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), **options)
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
    return layers.LayerNormalization()(h + layers.MultiHeadAttention(2, 8, dropout=0.1)(h, h, use_causal_mask=True))


@job(text)
def no_causal_mask(h):
    return h + layers.MultiHeadAttention(2, 8)(h, h)  # origin of no_causal_mask


@job(text, jit_compile=keras.backend.backend() == "tensorflow")
def same_padding(h):
    return layers.Conv1D(WIDTH, 3, padding="same")(layers.Dropout(0.1)(h))  # origin of same_padding


@job(text)
def reshaped(h):
    h = layers.Reshape((WIDTH, LENGTH))(h)  # origin of reshaped
    return layers.Permute((2, 1))(h)


@job(text)
def backwards(h):
    return layers.Bidirectional(layers.GRU(4, return_sequences=True))(h)  # origin of backwards


@job(vectors)
def batch_norm(x):
    return layers.BatchNormalization()(layers.Dense(WIDTH)(x))


@job(sentences, mask_zero=True)
def masked_lstm(h):
    return layers.LSTM(4, dropout=0.1)(h)


@job(sentences, mask_zero=True)
def masked_pooling(h):
    return layers.GlobalAveragePooling1D()(h)


@job(sentences, mask_zero=True)
def mask_dropped(h):
    return layers.GlobalMaxPooling1D()(h)  # origin of mask_dropped


@job(with_masks)
def mask_ignored(h, mask):
    h = h + layers.MultiHeadAttention(2, 8)(h, h, attention_mask=mask[:, None])
    return ops.mean(h, axis=1)  # origin of mask_ignored


@job(vectors)
def always_dropping(x):
    return Always()(layers.Dense(WIDTH)(x))


@job(vectors)
def wired_to_drop(x):
    return layers.Dropout(0.5)(layers.Dense(WIDTH)(x), training=True)  # origin of wired_to_drop


@job(vectors)
def sampling(x):
    return Sampling()(layers.Dense(WIDTH)(x))


class Always(layers.Layer):
    def __init__(self):
        super().__init__()
        self.drop = layers.Dropout(0.5)

    def call(self, x):
        return self.drop(x, training=True)  # origin of always_dropping


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.seeds)


def softmax_over_rows():
    model = keras.Sequential(
        [
            layers.Dense(WIDTH),
            layers.BatchNormalization(),
            layers.Softmax(axis=0),  # origin of softmax_over_rows
            layers.Dense(WORDS),
        ]
    )
    fit(model, *vectors(), run_eagerly=True)


JOBS["softmax_over_rows"] = softmax_over_rows

examine_each(JOBS, at_update=1)
