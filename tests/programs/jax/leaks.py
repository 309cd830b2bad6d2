"""Small JAX jobs with and without leaks, each of which is examined. They share shapes, so few ops are compiled."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from examining import examine_each

ROWS, LENGTH, WORDS, WIDTH = 6, 10, 13, 8
rng = np.random.default_rng(0)
TEXTS = rng.integers(1, WORDS, (3, ROWS, LENGTH + 1), np.int32)
KEY = np.zeros(2, np.uint32)
JOBS = {}


def draw(*shape):
    return jax.device_put(rng.normal(size=shape).astype(np.float32))


def error(scores, text):
    return -(scores * jax.nn.one_hot(text[:, 1:], WORDS)).mean()


def train(loss, start, evaluate=None, evaluates_at=(1,), wrap=jax.jit):
    """Train twice. Only the first time is examined, which must make no difference."""

    @wrap
    def step(params, text):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, text))

    ends = []
    for _ in range(2):
        params = start
        for number, text in enumerate(TEXTS):
            if evaluate and number in evaluates_at:
                evaluate(params, text)
            params = step(params, text)
        ends.append([np.asarray(each).tobytes() for each in jax.tree.leaves(params)])
    assert ends[0] == ends[1]


class Block(nn.Module):
    ahead: int

    @nn.compact
    def __call__(self, h, _):
        mask = np.tri(LENGTH, k=self.ahead, dtype=bool)
        weights = nn.softmax(jnp.where(mask, h @ h.mT / 50, -1e9))  # origin of scanned_off_by_one
        return nn.Dense(WIDTH)(weights @ h), None


class Decoder(nn.Module):
    job: str
    train: bool = True

    @nn.compact
    def __call__(self, ids):
        h = nn.Embed(WORDS, WIDTH)(ids)
        if self.job.startswith("scanned"):
            layers = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
            h, _ = layers(int(self.job == "scanned_off_by_one"), name="blocks")(h, None)
        h = nn.Dropout(0.5, deterministic=not self.train)(h)  # origin of dropout_in_evaluation
        return nn.Dense(WORDS)(h)


def linen(job, evaluates_with=None, **options):
    def loss(params, text, train=True):
        return error(Decoder(job, train).apply(params, text[:, :-1], rngs={"dropout": KEY}), text)

    shapes = jax.eval_shape(Decoder(job, False).init, KEY, TEXTS[0, :, 1:])
    evaluate = None if evaluates_with is None else jax.jit(partial(loss, train=evaluates_with))
    train(loss, jax.tree.map(lambda each: draw(*each.shape), shapes), evaluate, **options)


JOBS["scanned"] = partial(linen, "scanned", evaluates_with=False)
JOBS["scanned_off_by_one"] = partial(linen, "scanned_off_by_one")
JOBS["teacher_at_every_step"] = partial(linen, "", evaluates_with=True, evaluates_at=(0, 1, 2))
JOBS["dropout_in_evaluation"] = partial(linen, "", evaluates_with=True)


def saliency(params, text):
    return jax.grad(lambda h: (h @ params["head"]).mean())(draw(ROWS, LENGTH, WIDTH))


def bare(middle, evaluate=None, **options):
    """The embedding is frozen and closed over. The loss is evaluated too."""
    embedding = draw(WORDS, WIDTH)

    def loss(params, text):
        return error(middle(embedding[text[:, :-1]]) @ params["head"] + params["bias"], text)

    start = {"head": draw(WIDTH, WORDS), "bias": draw(WORDS)}
    JOBS[middle.__name__] = partial(train, loss, start, evaluate or jax.jit(loss), **options)


@partial(bare, evaluate=saliency, wrap=lambda step: step)
def eager_over_rows(h):
    return jax.nn.softmax(h, axis=0)  # origin of eager_over_rows


@bare
def sampling(h):
    jax.debug.print("computed")
    return h * (jax.random.uniform(KEY, h.shape) < h)


@bare
def dropout_by_hand(h):
    return h * (jax.random.uniform(KEY, h.shape) < 0.5)  # origin of dropout_by_hand


def with_keras():
    import keras

    ids = keras.Input((LENGTH,), dtype="int32")
    h = keras.layers.Embedding(WORDS, WIDTH)(ids)
    h = keras.layers.Dropout(0.5)(h)
    h = keras.layers.Dropout(0.5)(h, training=True)  # origin of keras_always_drops
    model = keras.Model(ids, keras.layers.Dense(WORDS, kernel_initializer="ones")(h))
    model.compile(keras.optimizers.SGD(), lambda text, scores: error(scores, text.astype(int)))
    text = TEXTS.reshape(-1, LENGTH + 1)
    model.fit(text[:, :-1], text, batch_size=ROWS, verbose=0)


JOBS["keras_always_drops"] = with_keras

examine_each(JOBS)
