"""Three steps of gradient descent on a bare tree: `bare_descent.py donating|jit|eager|apart [inside|between]`.

The second argument says where it calls `tbdbg.breakpoint`: inside the model, or between steps 1 and 2.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np

import tb_debugger_plugin as tbdbg


def predict(params, row):
    hidden = tbdbg.watch("hidden", row * params["layers"][0]["w"])
    if "inside" in sys.argv:
        tbdbg.breakpoint()
    return hidden.sum()  # total


def loss_of(params, batch):
    return jnp.square(jax.vmap(predict, (None, 0))(params, batch["x"])).mean()


def descend(params, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)


def fused(params, batch):
    return descend(params, jax.grad(loss_of)(params, batch))


def apart(params, batch):
    return jitted_descend(params, gradients_of(params, batch))


gradients_of = jax.jit(jax.grad(loss_of))
jitted_descend = jax.jit(descend)
step = {"donating": jax.jit(fused, donate_argnums=0), "jit": jax.jit(fused), "eager": fused, "apart": apart}[
    sys.argv[1]
]
params = {"layers": [{"w": jnp.array([1.0, 2.0])}]}
for at in range(3):
    params = step(params, {"x": np.arange(6.0).reshape(3, 2) + at})
    if at == 1 and "between" in sys.argv:
        tbdbg.breakpoint()
print(json.dumps(params["layers"][0]["w"].tolist()))
