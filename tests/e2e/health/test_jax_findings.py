"""Health finds each silent bug in a jitted step, with its line, and says nothing of the same step without the bug."""

import pytest

JOB = """
from functools import partial
import flax.linen as nn, jax, jax.numpy as jnp, numpy as np, optax
bias, activate, last, cut, rate = 0, nn.relu, lambda x: x, lambda x: x, 1e-3
criterion, tag = optax.softmax_cross_entropy_with_integer_labels, lambda at: 0
validation = np.ones((4, 6), "float32")
{change}
class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16, bias_init=nn.initializers.constant(bias))(x)  # first
        return last(nn.Dense(3)(cut(activate(x))))
def loss_of(params, x):
    return criterion(Net().apply(params, x), x[:, :3].argmax(1)).mean()  # loss
@partial(jax.jit, static_argnums=3)
def step(params, state, x, tag):
    updates, state = optimizer.update(jax.grad(loss_of)(params, x), state)
    return optax.apply_updates(params, updates), state
optimizer, params = optax.adam(rate), jax.jit(Net().init)(jax.random.key(0), validation)
state, evaluate = optimizer.init(params), jax.jit(loss_of)
for at, x in enumerate(np.random.default_rng(0).normal(size=(steps, 32, 6)).astype("float32")):
    params, state = step(params, state, x, tag(at))  # step
    evaluate(params, validation)
"""
BUGS = {
    "dead-relu": ("bias = -20", "# first"),
    "saturated": ("bias, activate = 20, nn.tanh", "# first"),
    "double-softmax": ("last = nn.softmax", "# loss"),
    "broadcast-loss": ("criterion = lambda out, y: (out[:, :1] - y) ** 2  # target", "# target"),
    "no-gradient": ("cut = jax.lax.stop_gradient", "# first"),
    "never-changes": ("rate = 0.0", "# first"),
    "retracing": ("tag, steps = lambda at: at, 6", "# step"),
    "unused-nonfinite": ("validation[1] = 0; activate = lambda x: x / (validation_gap(x))  # gap", "# gap"),
}
PRELUDE = "steps, validation_gap = 70, lambda x: (x.var(1, keepdims=True) > 1e-3) * 1.0"


@pytest.mark.parametrize("rule", BUGS)
def test_a_silent_bug_is_found_with_its_line(check_jax, tmp_path, rule):
    change, mark = BUGS[rule]
    found = check_jax(PRELUDE, JOB.format(change=change), flags=["--strict"], status=4).found
    finding = next(each for each in found["findings"] if each["rule"] == rule)
    assert (tmp_path / "train.py").read_text().splitlines()[finding["line"] - 1].endswith(mark)
    assert not found["gaps"]


def test_their_look_alikes_are_not(check_jax):
    process = check_jax(
        PRELUDE, JOB.format(change="bias, activate, tag = 20, nn.gelu, lambda at: at % 6"), flags=["--strict"]
    )
    assert "checked 70 updates and 70 evaluation batches: no NaN or Inf reached" in process.stderr
