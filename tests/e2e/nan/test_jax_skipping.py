"""A skipped update leaves the state as if its batch had never come, whatever was donated and whichever call updates."""

import json

import numpy as np
import pytest

SETUP = """
import json, sys
from functools import partial
import jax, jax.numpy as jnp, numpy as np, optax
rng = np.random.default_rng(0)
width, optimizer = {width}, optax.sgd(0.01, momentum=0.9)
params = {{"w": jnp.asarray(rng.normal(size=(width, width)) / width, "float32"), "b": jnp.zeros(width)}}
state, batches = optimizer.init(params), list(rng.uniform(1, 2, (5, 8, width)).astype("float32"))
batches[2][3] = 0
if sys.argv[1:]:
    del batches[2]
def loss_of(params, x):
    return jnp.square(jnp.log(x) @ params["w"] + params["b"] - 1).mean()
def update(params, state, gradients):
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(params, updates), state
def fused(params, state, x):
    return update(params, state, jax.grad(loss_of)(params, x))
"""
LOOP = """
step = {}
for x in batches:
    before = params["w"]
    params, state = step(params, state, x)
shardings = [str(each.sharding) for each in jax.tree.leaves((params, state))]
print(json.dumps([params["w"][:2, :2].tolist(), params["b"][:2].tolist(), before.is_deleted(), shardings]))
"""
DONATING = "jax.jit(fused, donate_argnums=(0, 1))"
APART = "lambda params, state, x, a=jax.jit(jax.grad(loss_of)), b=jax.jit({}): {}"
SHARDED = """
from jax.sharding import NamedSharding, PartitionSpec
mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.{},))
whole, by_rows = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
params, state = jax.device_put((params, state), whole)
batches = jax.device_put(batches, by_rows)
"""
WITH_SHARDINGS = "jax.jit(fused, in_shardings=(whole, whole, by_rows), out_shardings=whole, donate_argnums=(0, 1))"
DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
LARGE = 1500  # Such a state is too large to be held twice, so it is really donated.
CASES = {
    "donated": (4, "", DONATING),
    "donated and large": (LARGE, "", DONATING),
    "ahead of time": (4, "", f"{DONATING}.lower(params, state, batches[0]).compile()"),
    "apart": (4, "", APART.format("update, donate_argnums=(0, 1)", "b(params, state, a(params, x))")),
    "optimizer apart": (
        4,
        "finish = lambda params, updates, state: (optax.apply_updates(params, updates), state)",
        APART.format("optimizer.update", "finish(params, *b(a(params, x), state))"),
    ),
    "sharded": (4, SHARDED.format("Auto"), WITH_SHARDINGS),
    "sharded explicitly and large": (LARGE, SHARDED.format("Explicit") + "jax.set_mesh(mesh)", DONATING),
}


@pytest.mark.parametrize("name", CASES)
def test_training_goes_on_as_if_the_bad_batch_had_not_come(check_jax, warm, script, name):
    width, more, step = CASES[name]
    source = SETUP.format(width=width), more, LOOP.format(step)
    without = warm("jax", script(*source), "without the bad batch", env=DEVICES)
    process = check_jax(*source, flags=["--on-fault=skip"], status=3, env=DEVICES)
    *weights, was_donated, shardings = json.loads(process.stdout)
    *wanted, _, plain_shardings = without.result()
    for each, expected in zip(weights, wanted, strict=True):
        np.testing.assert_allclose(each, expected, rtol=1e-4)
    assert (was_donated, shardings) == (width == LARGE, plain_shardings)
    assert (process.report["step"], process.report["origin"]["op"]) == (2, "log")
    assert [each["row"] for each in process.report["examples"]] == [3]
    assert "checked 5 updates: trained on past 1 fault" in process.stderr and not process.found["gaps"]


@pytest.mark.parametrize(
    "step",
    [
        DONATING,
        APART.format("update", "b(params, state, a(params, x))"),
        APART.format(
            "update", "b(params, state, g) if np.isfinite((g := a(params, x))['b']).all() else (params, state)"
        ),
    ],
    ids=["fused", "apart", "never updating"],
)
def test_a_program_that_drops_its_own_bad_update_has_a_finding_and_no_fault(check_jax, step):
    guarded = "optimizer = optax.apply_if_finite(optimizer, 5); state = optimizer.init(params)"
    (finding,) = check_jax(SETUP.format(width=4), guarded, LOOP.format(step)).found["findings"]
    assert (finding["rule"], finding["step"]) == ("unused-nonfinite", 2)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (
            "lambda *given: jax.tree.map(lambda a: a[0], jax.pmap(fused)(*jax.tree.map(lambda a: a[None], given)))",
            "pmap",
        ),
        ("jax.jit(jax.shard_map(fused, mesh=mesh, in_specs=PartitionSpec(), out_specs=PartitionSpec()))", "shard_map"),
    ],
)
def test_what_cannot_be_seen_is_a_gap(check_jax, step, words):
    mesh = SHARDED.format("Auto") if words == "shard_map" else ""
    process = check_jax(SETUP.format(width=4), mesh, LOOP.format(step), flags=["--strict"], status=4, env=DEVICES)
    assert words in process.found["gaps"][0] and "no NaN or Inf reached" not in process.stderr
