"""A small convolutional network on handwritten digits, in JAX with Flax and Optax, with a planted bug.

The hand-written cross-entropy takes the log of a softmax. Once the network is sure of itself a
probability rounds to 0, and the loss is no longer a number.

    tb-debugger run demos/jax_digits.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from digits import batches, parse_arguments

arguments = parse_arguments(__doc__)


class Network(nn.Module):
    @nn.compact
    def __call__(self, images):
        features = nn.relu(nn.Conv(8, (3, 3), name="conv1")(images))
        features = nn.relu(nn.Conv(16, (3, 3), name="conv2")(features))
        return nn.Dense(10, name="dense")(features.reshape(len(images), -1))


def cross_entropy(logits, labels):
    probabilities = nn.softmax(logits)
    log_probabilities = jnp.log(probabilities)
    return -(jnp.eye(10)[labels] * log_probabilities).sum(-1)


model, optimizer = Network(), optax.adam(0.05)
loss_function = optax.softmax_cross_entropy_with_integer_labels if arguments.fixed else cross_entropy


def loss_of(params, images, labels):
    return loss_function(model.apply({"params": params}, images), labels).mean()


@jax.jit(donate_argnames=("params", "state"))
def train_step(params, state, images, labels):
    loss, gradients = jax.value_and_grad(loss_of)(params, images, labels)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


params = model.init(jax.random.key(0), jnp.zeros((1, 8, 8, 1)))["params"]
state = optimizer.init(params)

for step, (images, labels) in enumerate(batches(arguments.steps)):
    params, state, loss = train_step(params, state, images[..., None], labels)
    if step % 20 == 0:
        print(f"step {step}: loss {loss:.4f}", flush=True)
