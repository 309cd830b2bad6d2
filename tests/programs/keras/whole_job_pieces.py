"""What the whole jobs share. `SEED` in the environment sets their seed, and `LENGTH` scales their number of steps."""

import os

import keras
import numpy as np
from keras import layers

SEED = int(os.environ.get("SEED", 0))
LENGTH = float(os.environ.get("LENGTH", 1))

keras.utils.set_random_seed(SEED)
random = np.random.default_rng(SEED)


def pictures(count, size, channels=1):
    patterns = random.normal(size=(4, size, size, channels))
    labels = random.integers(4, size=count)
    return (0.5 * patterns[labels] + random.normal(size=(count, size, size, channels))).astype("float32"), labels


def sentences(count, length, words=40):
    # Nine words in ten are the successor of the word before, so there is something to learn and some noise.
    strides = np.where(random.random((count, length)) < 0.9, 1, random.integers(words, size=(count, length)))
    strides[:, 0] = random.integers(words, size=count)
    return strides.cumsum(1) % words


def language_model(length, words=40, width=16):
    tokens = keras.Input((length,), dtype="int32")
    x = layers.Embedding(words, width)(tokens)
    normal = layers.LayerNormalization()(x)
    x = x + layers.MultiHeadAttention(2, width // 2, use_bias=False)(normal, normal, use_causal_mask=True)
    x = x + layers.Dense(width)(layers.Dense(2 * width, activation="gelu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(words)(x))


cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
