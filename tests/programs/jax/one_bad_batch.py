"""Five steps, of which the third has a row that makes the loss NaN. It prints the final state as JSON.

The options that shard need four devices: XLA_FLAGS=--xla_force_host_platform_device_count=4.
"""

import argparse
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("step", help="the name of the function that makes the step")
parser.add_argument("--large", action="store_true", help="a state too large to be held twice, so it is really donated")
parser.add_argument("--mesh", choices=["Auto", "Explicit"], help="shard the batches over an axis of this type")
parser.add_argument("--guarded", action="store_true", help="have the optimizer drop an update that is not finite")
parser.add_argument("--without-bad-batch", action="store_true")
options = parser.parse_args()

rng = np.random.default_rng(0)
width = 1500 if options.large else 4
params = {"w": jnp.asarray(rng.normal(size=(width, width)) / width, "float32"), "b": jnp.zeros(width)}
optimizer = optax.sgd(0.01, momentum=0.9)
if options.guarded:
    optimizer = optax.apply_if_finite(optimizer, 5)
state = optimizer.init(params)
batches = list(rng.uniform(1, 2, (5, 8, width)).astype("float32"))
batches[2][3] = 0
if options.without_bad_batch:
    del batches[2]
if options.mesh:
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType[options.mesh],))
    whole = NamedSharding(mesh, PartitionSpec())
    by_rows = NamedSharding(mesh, PartitionSpec("data"))
    params, state = jax.device_put((params, state), whole)
    batches = jax.device_put(batches, by_rows)
if options.mesh == "Explicit":
    jax.set_mesh(mesh)


def loss_of(params, x):
    return jnp.square(jnp.log(x) @ params["w"] + params["b"] - 1).mean()


def update(params, state, gradients):
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state


def fused(params, state, x):
    return update(params, state, jax.grad(loss_of)(params, x))


gradients_of = jax.jit(jax.grad(loss_of))


def donating():
    return jax.jit(fused, donate_argnums=(0, 1))


def ahead_of_time():
    return donating().lower(params, state, batches[0]).compile()


def with_shardings():
    return jax.jit(fused, in_shardings=(whole, whole, by_rows), out_shardings=whole, donate_argnums=(0, 1))


def apart(**jit_options):
    jitted_update = jax.jit(update, **jit_options)
    return lambda params, state, x: jitted_update(params, state, gradients_of(params, x))


def apart_and_donating():
    return apart(donate_argnums=(0, 1))


def optimizer_apart():
    transform = jax.jit(optimizer.update)

    def step(params, state, x):
        updates, state = transform(gradients_of(params, x), state)
        return optax.apply_updates(params, updates), state

    return step


def updating_only_if_finite():
    jitted_update = jax.jit(update)

    def step(params, state, x):
        gradients = gradients_of(params, x)
        return jitted_update(params, state, gradients) if np.isfinite(gradients["b"]).all() else (params, state)

    return step


def under_pmap():
    return lambda *given: jax.tree.map(lambda a: a[0], jax.pmap(fused)(*jax.tree.map(lambda a: a[None], given)))


def under_shard_map():
    return jax.jit(jax.shard_map(fused, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec()))


step = globals()[options.step]()
for x in batches:
    before = params["w"]
    params, state = step(params, state, x)
shardings = [str(each.sharding) for each in jax.tree.leaves((params, state))]
print(json.dumps([params["w"][:2, :2].tolist(), params["b"][:2].tolist(), before.is_deleted(), shardings]))
