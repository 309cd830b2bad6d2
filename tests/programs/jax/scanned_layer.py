"""One step of a model that doubles its value in three turns of a scan, and once more in a branch."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Double(nn.Module):
    def __call__(self, x):
        return 2 * x


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.ones)(x)
        x, _ = nn.scan(lambda layer, x, _: (layer(x), None), length=3)(Double(name="double"), x, None)
        return nn.cond(x.sum() > 0, lambda layer, x: layer(x), lambda layer, x: x, Double(name="branch"), x)


step = jax.jit(lambda params, x: jax.tree.map(jnp.add, params, jax.grad(lambda p: Net().apply(p, x).sum())(params)))
step({"params": {"Dense_0": {"kernel": jnp.ones((1, 1))}}}, jnp.ones((1, 1)))
