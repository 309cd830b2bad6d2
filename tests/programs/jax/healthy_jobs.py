"""Ordinary jobs of six updates. Each gives its losses and weights, which must be the same while it is checked.

`healthy_jobs.py JOB...` runs each in a checked block of its own, and prints the outcomes as JSON.
"""

import json
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
from flax.training import dynamic_scale, train_state
from jax import lax

import tb_debugger_plugin as tbdbg
from tb_debugger_plugin.launch.attachment import Attachment

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 16, 4)).astype("float32"), RANDOM.integers(3, size=(12, 16))
KEY = partial(jax.random.key, 0)


def outcome(job):
    def flat():
        return np.concatenate([np.ravel(each).astype(float) for each in jax.tree.leaves(job())])

    plain = flat()
    with tbdbg.check():
        checked, session = flat(), Attachment.current.session
        session.settle()
        seen = {
            "steps": session.moment.step,
            "evaluated": session.boundaries.evaluation_batches,
            "kinds": {name: each.kind for name, each in session.program.publisher.catalog.tensors.items()},
            "doubts": [
                *(each.text for each in session.program.findings.standing.values()),
                *session.program.findings.gaps.values(),
            ],
        }
    return seen | {"is_same": bool(np.allclose(plain, checked, rtol=1e-4, atol=1e-6))}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(x))
        return nn.Dense(3)(nn.Dropout(0.1, deterministic=not train)(nn.relu(x)))


class Plain(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, x):
        return nn.Dense(3)(nn.tanh(nn.Dense(self.width)(x)))


def plain_loss(params, x, y):
    return cross_entropy(Plain().apply(params, x), y)


def a_train_state_with_validation():
    class State(train_state.TrainState):
        batch_stats: dict
        key: jax.Array

    @partial(jax.jit, donate_argnums=0, static_argnames="train")
    def step(state, batch, train):
        def loss_of(params):
            variables, rngs = {"params": params, "batch_stats": state.batch_stats}, {"dropout": own}
            logits, changed = state.apply_fn(variables, batch["image"], train, mutable="batch_stats", rngs=rngs)
            return cross_entropy(logits, batch["label"]), changed

        key, own = jax.random.split(state.key)
        if not train:
            return state, loss_of(state.params)[0]
        (loss, changed), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
        return state.apply_gradients(grads=gradients, key=key, **changed), loss

    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0, 0.01, 3)))
    state, losses = State.create(apply_fn=Net().apply, tx=optimizer, key=KEY(), **Net().init(KEY(), X[0])), []
    for at in range(6):
        for train in (True, False)[: 1 + at % 2]:
            state, loss = step(state, {"image": X[at], "label": Y[at]}, train=train)
            losses.append(loss)
    return losses, state.params, state.batch_stats


def gradients_that_are_added_up_outside_jit():
    @jax.jit
    def update(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    gradients_of, params, optimizer = jax.jit(jax.grad(plain_loss)), Plain().init(KEY(), X[0]), optax.adamw(0.01)
    state = optimizer.init(params)
    for at in range(0, 12, 2):
        both = [gradients_of(params, X[at + part], Y[at + part]) for part in (0, 1)]
        params, state = update(params, state, jax.tree.map(jnp.add, *both))
    return params


def an_optimizer_that_is_jitted_apart_from_its_update():
    gradients_of, params, optimizer = jax.jit(jax.grad(plain_loss)), Plain().init(KEY(), X[0]), optax.adamw(0.01)
    state, transform = optimizer.init(params), jax.jit(optimizer.update)
    for x, y in zip(X[:6], Y, strict=False):
        updates, state = transform(gradients_of(params, x, y), state, params)
        params = optax.apply_updates(params, updates)
    return params


def optax_steps(optimizer, count):
    @jax.jit
    def step(params, state, x, y):
        updates, state = optimizer.update(jax.grad(plain_loss)(params, x, y), state, params)
        return optax.apply_updates(params, updates), state

    params = Plain().init(KEY(), X[0])
    state = optimizer.init(params)
    for at in range(count):
        params, state = step(params, state, X[at], Y[at])
    return params


def multi_steps():
    return optax_steps(optax.MultiSteps(optax.adam(0.01), 2), 12)


def a_frozen_layer():
    labels = {"params": {"Dense_0": "frozen", "Dense_1": "trained"}}
    return optax_steps(optax.multi_transform({"frozen": optax.set_to_zero(), "trained": optax.sgd(0.1)}, labels), 6)


def a_loss_scale_that_overflows_at_first():
    @jax.jit
    def step(w, scale, x):
        def loss_of(w):
            return jnp.square(x.astype("float16") @ w.astype("float16")).astype("float32").mean()

        scale, is_finite, _, gradient = scale.value_and_grad(loss_of)(w)
        return jnp.where(is_finite, w - 0.01 * gradient, w), scale

    w, scale = jnp.ones(4), dynamic_scale.DynamicScale(scale=jnp.float32(2**16))
    for x in X[:6]:
        w, scale = step(w, scale, x)
    assert scale.scale < 2**16 and w[0] != 1
    return w


def a_gan():
    class Critic(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(nn.relu(nn.Dense(5)(x)))

    def gap(critic, maker, x):
        return Critic().apply(critic, Plain().apply(maker, x)).mean() - Critic().apply(critic, x[:, :3]).mean()

    def descend(params, gradients):
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)

    criticize = jax.jit(lambda critic, maker, x: descend(critic, jax.grad(gap)(critic, maker, x)))
    make = jax.jit(lambda maker, critic, x: descend(maker, jax.grad(lambda m: -gap(critic, m, x))(maker)))
    maker, critic = Plain().init(KEY(), X[0]), Critic().init(KEY(), X[0, :, :3])
    for x in X[:6]:
        critic = criticize(critic, maker, x)
        maker = make(maker, critic, x)
    return maker, critic


def training_against_an_attack():
    @jax.jit
    def step(params, x, y):
        x = lax.fori_loop(0, 2, lambda _, x: x + 0.01 * jnp.sign(jax.grad(plain_loss, 1)(params, x, y)), x)
        return jax.tree.map(
            lambda weight, gradient: weight - 0.1 * gradient, params, jax.grad(plain_loss)(params, x, y)
        )

    params = Plain().init(KEY(), X[0])
    for x, y in zip(X[:6], Y, strict=False):
        params = step(params, x, y)
    return params


def a_line_search():
    @jax.jit
    def step(params, state):
        loss, gradients = jax.value_and_grad(loss_of := lambda w: jnp.square(X[0] @ w - 1).sum() + (w**4).sum())(params)
        updates, state = optimizer.update(gradients, state, params, value=loss, grad=gradients, value_fn=loss_of)
        return optax.apply_updates(params, updates), state

    params, optimizer = jnp.ones(4), optax.lbfgs()
    state = optimizer.init(params)
    for _ in range(6):
        params, state = step(params, state)
    return params


def epochs_in_nested_scans():
    def step(params, batch):
        loss, gradients = jax.value_and_grad(plain_loss)(params, *batch)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients), loss

    @jax.jit
    def train(key):
        return lax.scan(lambda params, _: lax.scan(step, params, (X[:3], Y[:3])), Plain().init(key, X[0]), length=2)

    return train(KEY())


def a_recurrent_network():
    model = nn.Sequential([nn.RNN(nn.GRUCell(5)), nn.Dense(1)])

    @jax.jit
    def step(params, x):
        gradients = jax.grad(lambda params: jnp.square(model.apply(params, x) - 1).mean())(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, params, gradients)

    params = model.init(KEY(), X[0].reshape(4, 4, 4))
    for x in X[:6]:
        params = step(params, x.reshape(4, 4, 4))
    return params


def nnx_with_metrics_and_validation():
    from flax import nnx

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
            self.dropout, self.last = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)

        def __call__(self, x):
            return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))

    @nnx.jit(donate_argnums=(0, 1))
    def train(model, optimizer, metrics, batch):
        loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(batch["x"]), batch["y"]))(model)
        metrics.update(loss=loss)
        optimizer.update(model, gradients)

    evaluate = nnx.jit(lambda model, batch: cross_entropy(model(batch["x"]), batch["y"]))
    model, metrics, losses = Model(nnx.Rngs(0)), nnx.MultiMetric(loss=nnx.metrics.Average("loss")), []
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for at in range(6):
        model.train()
        train(model, optimizer, metrics, {"x": X[at], "y": Y[at]})
        model.eval()
        losses += [evaluate(model, {"x": X[-1], "y": Y[-1]})] if at % 2 else []
    return losses, metrics.compute(), nnx.state(model, nnx.Param)


def equinox_with_validation():
    def loss_of(model, x, y):
        return cross_entropy(jax.vmap(model)(x), y)

    @eqx.filter_jit
    def step(model, state, x, y):
        updates, state = optimizer.update(eqx.filter_grad(loss_of)(model, x, y), state)
        return eqx.apply_updates(model, updates), state

    model, optimizer = eqx.nn.MLP(4, 3, 8, 1, key=KEY()), optax.adam(0.01)
    state, losses = optimizer.init(eqx.filter(model, eqx.is_array)), []
    for at in range(6):
        model, state = step(model, state, X[at], Y[at])
        losses += [eqx.filter_jit(loss_of)(model, X[-1], Y[-1])] if at % 2 else []
    return losses, eqx.filter(model, eqx.is_array)


def fit(optimizer="adam", batches=3, **options):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    inner = [layers.Dense(8, name="first"), layers.BatchNormalization(name="norm"), layers.ReLU(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input((4,)), *inner, layers.Dense(3, "softmax", dtype="float32")], name="net")
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    x, y = X[:batches].reshape(-1, 4), Y[:batches].ravel()
    return model.fit(x, y, 16, 2, 0, validation_data=(X[-1], Y[-1])).history, model.get_weights()


def keras_with_validation():
    return fit()


def keras_with_several_steps_in_a_call():
    return fit(steps_per_execution=2)


def keras_run_eagerly():
    return fit(run_eagerly=True)


def keras_adding_gradients_up():
    return fit(keras.optimizers.Adam(gradient_accumulation_steps=2), batches=6)


def keras_with_a_loss_scale():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        return fit(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=2.0**19))
    finally:
        keras.mixed_precision.set_global_policy("float32")


def keras_with_masks_and_attention():
    keras.utils.set_random_seed(0)
    layers, tokens = keras.layers, np.abs(X[:3] * 3).astype(int).reshape(-1, 4)
    embed = keras.Sequential([layers.Embedding(20, 4, mask_zero=True, name="embed")], name="inner")
    x = embed(given := keras.Input((4,), dtype="int32"))
    x = layers.LSTM(3)(layers.MultiHeadAttention(2, 2, name="attend")(x, x))
    model = keras.Model(given, x)
    model.compile("adam", "mse")
    return model.fit(tokens, np.ones((48, 3)), 16, 2, 0).history, model.get_weights()


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
