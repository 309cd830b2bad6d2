"""Steps that go wrong in step 2, by row 3 of its batch. Each guilty line ends in a comment with the phase.

`broken_steps.py CASE...` runs each in a checked block of its own, and prints the outcomes as JSON.
"""

import json
import sys
from functools import partial
from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import tb_debugger_plugin as tbdbg


def outcome(case):
    try:
        with tbdbg.check():
            case()
    except tbdbg.Fault as fault:
        report, origin = fault.report, fault.report["origin"]
        line = Path(origin["file"]).read_text().splitlines()[origin["line"] - 1]
        rows = [each["row"] for each in report["examples"] or ()]
        return report | {"line": line, "rows": rows, "text": str(fault)}
    return None


def batches():
    """Return four batches that are positive, except for one row of zeros."""
    x = np.random.default_rng(0).uniform(1, 2, (4, 8, 4)).astype("float32")
    x[2, 3] = 0
    return x


def descend(predict, wrap=jax.jit):
    @wrap
    def step(w, x):
        return w - 0.01 * jax.grad(lambda w: predict(w, x).mean())(w)

    w = jnp.ones(4)
    for x in batches():
        w = step(w, x)


def in_scan():
    def turn(total, column):
        return total + jnp.log(column), None  # forward

    descend(lambda w, x: lax.scan(turn, jnp.zeros(8), (x * w).T)[0])


def in_scan_backward():
    def turn(total, column):
        return total + jnp.sqrt(column), None  # backward

    descend(lambda w, x: lax.scan(turn, jnp.zeros(8), (x * w).T, reverse=True)[0])


def in_while_under_vmap():
    def halve(value):
        return value / 2 + 1e-3 * jnp.log(value)  # forward

    def turns(value):
        return lax.while_loop(lambda pair: pair[0] < 2 + (pair[1] > 1), lambda p: (p[0] + 1, halve(p[1])), (0, value))[
            1
        ]

    descend(lambda w, x: w[0] * jax.vmap(turns)(x[:, 0]))


def in_cond():
    def inverse(y):
        return 1 / y  # forward

    descend(lambda w, x: lax.cond(x.min() > 0.5, jnp.square, inverse, x @ w))


def in_vmap():
    def one(w, row):
        return row @ w / row.sum()  # forward

    descend(lambda w, x: jax.vmap(one, (None, 0))(w, x))


def in_remat():
    @jax.checkpoint
    def block(w, x):
        return jnp.linalg.norm(x * w, axis=1)  # backward

    descend(lambda w, x: jnp.tanh(block(w, x)))


def masked_in_remat():
    @jax.checkpoint
    def block(w, x):
        root = jnp.sqrt(x @ w - 1)  # forward
        return jnp.where(x[:, 0] > 0, root * root, 0)

    descend(block)


def in_custom_vjp():
    @jax.custom_vjp
    def same(y):
        return y

    def backward(y, gradient):
        return (gradient * y / y,)  # backward

    same.defvjp(lambda y: (y, y), backward)
    descend(lambda w, x: same(x @ w))


def in_custom_jvp():
    @jax.custom_jvp
    def square(y):
        return y * y

    @square.defjvp
    def rule(primals, tangents):
        slope = 2 * jnp.exp(jnp.log(primals[0])) + 0 / primals[0]  # backward
        return square(primals[0]), slope * tangents[0]

    descend(jax.jit(lambda w, x: square(x @ w)))


def in_a_function_that_is_jitted_and_called_twice():
    @jax.jit
    def logarithm(y):
        return jnp.log(y)  # forward

    descend(lambda w, x: logarithm(x @ w + 1) + logarithm(x @ w))


def in_a_library_function_that_was_traced_for_an_earlier_line():
    def predict(w, x):
        harmless = jnp.std(x * w + jnp.arange(4), axis=1)
        return harmless + jnp.std(x * w, axis=1)  # backward

    descend(predict)


def beside_a_masked_nan():
    def predict(w, x):
        harmless = jnp.where(x[:, 0] < 0, jnp.log(-x[:, 0] - 1), 0.0)
        return harmless + jnp.log(x @ w)  # forward

    descend(predict)


def a_fully_masked_row():
    def predict(w, x):
        scores = jnp.where(x > 0, x * w, -jnp.inf)
        return jax.nn.softmax(scores)[:, 0]  # forward

    descend(predict)


def a_label_out_of_range():
    def predict(w, x):
        labels = jnp.where(x[:, 0] > 0, 1, 4)
        return optax.softmax_cross_entropy_with_integer_labels(x * w, labels)  # forward

    descend(predict)


def without_jit():
    def predict(w, x):
        y = jax.nn.relu(x @ w) if w[0] > 0 else x @ w
        return jnp.log(y)  # forward

    descend(predict, wrap=lambda step: step)


def without_jit_around_a_jitted_loss():
    @jax.jit
    def predict(w, x):
        return jnp.sqrt(x @ w)  # backward

    descend(predict, wrap=lambda step: step)


def with_a_gradient_inside_the_loss():
    def predict(w, x):
        slopes = jax.vmap(jax.grad(lambda row: jnp.tanh(row @ w / 9)))(x)
        return slopes.sum(1) / x.sum(1)  # forward

    descend(predict)


def with_a_gradient_for_each_example():
    def loss(w, row):
        return jnp.log(row @ w)  # forward

    step, w = jax.jit(lambda w, x: w - 0.01 * jax.vmap(jax.grad(loss), (None, 0))(w, x).mean(0)), jnp.ones(4)
    for x in batches():
        w = step(w, x)


def log_loss(w, x):
    return jnp.log(x @ w).mean()  # forward


def with_micro_batches_in_a_scan():
    @jax.jit
    def step(w, x):
        total, _ = lax.scan(lambda total, x: (total + jax.grad(log_loss)(w, x), None), 0 * w, x.reshape(4, 2, 4))
        return w - 0.01 * total

    w = jnp.ones(4)
    for x in batches():
        w = step(w, x)


def one_step(w, x):
    loss, gradient = jax.value_and_grad(log_loss)(w, x)
    return w - 0.01 * gradient, loss


def with_an_epoch_in_a_jitted_scan():
    jax.jit(lambda w, epoch: lax.scan(one_step, w, epoch))(jnp.ones(4), batches())


def with_an_epoch_in_an_eager_scan():
    lax.scan(one_step, jnp.ones(4), batches())


def with_steps_in_a_while_loop():
    data = jnp.asarray(batches())
    jax.jit(lambda w, steps: lax.fori_loop(0, steps, lambda at, w: one_step(w, data[at])[0], w))(jnp.ones(4), 4)


def in_the_optimizer():
    @partial(jax.jit, donate_argnums=0)
    def step(w, x):
        gradient = jax.grad(lambda w: (x[3] * w).sum())(w)
        return w - 0.01 * gradient / jnp.abs(gradient)  # optimizer

    w = jnp.ones(4)
    for x in batches():
        w = step(w, x)


def in_a_projection_after_the_last_update():
    @jax.jit
    def step(w, x):
        gradient = jax.grad(lambda w: ((x[3] - 1) * w).sum())(w)
        return jnp.sqrt(w + 5 * gradient)  # optimizer

    w = jnp.ones(4)
    for x in batches()[:3]:
        w = step(w, x)


def in_an_update_that_is_a_call_of_its_own():
    @jax.jit
    def update(w, gradient):
        return w - 0.01 * gradient / jnp.linalg.norm(gradient)  # optimizer

    gradient_of, w = jax.jit(jax.grad(lambda w, x: (x[3] * w).sum())), jnp.ones(4)
    for x in batches():
        w = update(w, gradient_of(w, x))


def in_a_buffer_in_the_step_before():
    @jax.jit
    def step(w, stats, x):
        gradient = jax.grad(lambda w: (w * stats["level"]).sum())(w)
        return w - gradient, {"level": 0.9 * stats["level"] + jnp.log(x)}  # forward

    state = jnp.ones(2), {"level": jnp.ones(())}
    for x in (1.0, 0.0, 1.0):
        state = step(*state, x)


def in_equinox():
    @eqx.filter_jit(donate="all")
    def step(model, state, x):
        def loss(model):
            return (jax.vmap(model)(x) / x[:, :1]).mean()  # forward

        updates, state = optimizer.update(eqx.filter_grad(loss)(model), state)
        return eqx.apply_updates(model, updates), state

    model, optimizer = eqx.nn.MLP(4, 1, 5, 1, key=jax.random.key(0)), optax.adam(0.01)
    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for x in batches():
        model, state = step(model, state, jnp.asarray(x))


def in_linen_layers_that_are_scanned_and_recomputed():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            y = nn.Dense(4, use_bias=False)(x)
            return y / jnp.abs(y).sum(1, keepdims=True), None  # forward

    model = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    params = model.init(jax.random.key(0), batches()[0], None)

    @jax.jit
    def step(params, x):
        gradients = jax.grad(lambda params: model.apply(params, x, None)[0].mean())(params)
        return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)

    for x in batches():
        params = step(params, x)


def in_nnx_without_jit():
    from flax import nnx

    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    for x in batches():
        optimizer.update(model, nnx.grad(lambda model, x: (model(x) / x[:, :1]).mean())(model, x))  # forward


if __name__ == "__main__":
    print(json.dumps({name: outcome(globals()[name]) for name in sys.argv[1:]}))
