"""What a stop shows and lets one change, in the places that are JAX's own."""

import numpy as np
import pytest
from flavours import FLAVOURS, expected
from support.harness import Refused

BARE = """
import json
import jax, jax.numpy as jnp, numpy as np
import tb_debugger_plugin as tbdbg
def predict(params, row):
    hidden = tbdbg.watch("hidden", row * params["layers"][0]["w"])
    {inside}
    total = hidden.sum()  # total
    return total
def loss_of(params, batch):
    return jnp.square(jax.vmap(predict, (None, 0))(params, batch["x"])).mean()
def descend(params, gradients):
    return jax.tree.map(lambda weight, gradient: weight - 0.01 * gradient, params, gradients)
def step(params, batch):
    return descend(params, jax.grad(loss_of)(params, batch))
params, step = {{"layers": [{{"w": jnp.array([1.0, 2.0])}}]}}, {step}
for at in range(3):
    params = step(params, {{"x": np.arange(6.0).reshape(3, 2) + at}})
    {between}
print(json.dumps(params["layers"][0]["w"].tolist()))
"""
X, W = np.arange(6.0).reshape(3, 2), np.array([1.0, 2.0])
APART = "lambda params, batch, a=jax.jit(jax.grad(loss_of)), b=jax.jit(descend): b(params, a(params, batch))"


def bare(step="jax.jit(step, donate_argnums=0)", inside="", between=""):
    return BARE.format(step=step, inside=inside, between=between)


def descended(w, steps):
    for at in steps:
        w = w - 0.01 * 2 * ((X + at) @ w) @ (X + at) / 3
    return w


@pytest.mark.parametrize("step", ["jax.jit(step)", "step"], ids=["jit", "eager"])
def test_watch_and_breakpoint_work_under_grad_and_vmap(debug, board, step):
    program = debug("jax", bare(step, inside="tbdbg.breakpoint()"))
    board.next_stop()
    for at in range(3):
        stop = board.go("continue")
        assert (stop["reason"], stop["step"], board.line_at(stop)) == ("call", at, "tbdbg.breakpoint()")
        np.testing.assert_allclose(board.value("hidden"), (X + at) * descended(W, range(at)), rtol=1e-4)
        np.testing.assert_allclose(board.value("layers/0/w"), descended(W, range(at)), rtol=1e-4)
    board.command("continue")
    np.testing.assert_allclose(program.result(), descended(W, range(3)), rtol=1e-4)


def test_an_input_and_a_weight_are_named_by_their_paths_and_can_be_set(debug, board):
    program = debug("jax", bare(between="at == 1 and tbdbg.breakpoint()"))
    board.next_stop()
    board.go("to_tensor", tensors=["batch/x"])
    board.assign("batch/x", "...", "`batch/x` + 5")
    assert board.go("to_tensor", tensors=["layers/0/w.grad"])["step"] == 0
    np.testing.assert_allclose(W - 0.01 * board.value("layers/0/w.grad"), descended(W, [5]), rtol=1e-4)
    board.go("next_step")
    board.go("to_tensor", tensors=["optimizer.after_step"])
    board.assign("layers/0/w", "[0]", "7")
    assert board.go("continue")["reason"] == "call"
    edited = [7, descended(W, [5, 1])[1]]
    np.testing.assert_allclose(board.value("layers/0/w"), edited, rtol=1e-4)
    assert board.watch("params['layers'][0]['w'][0]") == "7"
    with pytest.raises(Refused, match="cannot be changed in place"):
        board.assign("layers/0/w", "[0]", "1")
    board.command("continue")
    np.testing.assert_allclose(program.result(), descended(np.array(edited), [2]), rtol=1e-4)


def test_where_the_update_is_a_call_of_its_own_a_weight_is_set_after_it(debug, board):
    program = debug("jax", bare(APART))
    board.next_stop()
    with pytest.raises(Refused, match="update is made outside this call"):
        board.assign("layers/0/w", "...", "0")
    board.go("to_tensor", tensors=["optimizer.before_step"])
    board.assign("layers/0/w.grad", "...", "0")
    assert board.go("to_tensor", tensors=["optimizer.after_step"])["step"] == 0
    np.testing.assert_allclose(board.value("layers/0/w"), W)
    board.assign("layers/0/w", "...", "3")
    board.command("continue")
    np.testing.assert_allclose(program.result(), descended(np.full(2, 3.0), [1, 2]), rtol=1e-4)


def test_a_weight_that_is_set_in_the_middle_of_a_pass_serves_the_rest_of_it(debug, board):
    debug("jax", FLAVOURS["linen"].source)
    board.next_stop()
    board.go("to_tensor", tensors=["hidden"])
    for name in ("hidden/kernel", "head/kernel"):
        board.assign(name, "...", "1")
    board.go("to_tensor", tensors=["head"])
    np.testing.assert_allclose(board.value("head"), 2 * expected()[0][0]["hidden"].sum(1, keepdims=True), rtol=1e-4)


def test_a_breakpoint_on_a_line_inside_jit_stops_at_every_step(debug, board, tmp_path):
    program = debug("jax", bare())
    board.next_stop()
    board.break_on_line(tmp_path / "train.py", "# total")
    for at in range(2):
        stop = board.go("continue")
        assert (stop["reason"], stop["step"]) == ("line", at) and board.line_at(stop).endswith("# total")
        assert list(board.variables()) == ["ReduceSum"]
        assert board.watch("ReduceSum[1]", "predict") == f"{(X + at)[1] @ descended(W, range(at)):.6g}"
    board.command("detach")
    np.testing.assert_allclose(program.result(), descended(W, range(3)), rtol=1e-4)


def test_each_turn_of_a_loop_has_its_own_tensor_and_gradient(debug, board):
    source = """
    import flax.linen as nn, jax, jax.numpy as jnp
    class Double(nn.Module):
        def __call__(self, x):
            return 2 * x
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.Dense(1, use_bias=False, kernel_init=nn.initializers.ones)(x)
            turn = lambda layer, x, _: (layer(x), None)
            x, _ = nn.scan(turn, length=3)(Double(name="double"), x, None)
            return nn.cond(x.sum() > 0, lambda layer, x: layer(x), lambda layer, x: x, Double(name="branch"), x)
    step = jax.jit(lambda params, x: jax.tree.map(jnp.add, params, jax.grad(lambda p: Net().apply(p, x).sum())(params)))
    step({"params": {"Dense_0": {"kernel": jnp.ones((1, 1))}}}, jnp.ones((1, 1)))
    """
    debug("jax", source)
    board.next_stop()
    board.break_at("double", "branch", "double.grad")
    seen = [(name := board.go("continue")["tensor"], board.value(name).item()) for _ in range(7)]
    forward = [("double", 2), ("double@2", 4), ("double@3", 8), ("branch", 16)]
    assert seen == [*forward, ("double@3.grad", 2), ("double@2.grad", 4), ("double.grad", 8)]


def test_health_shows_each_layer_and_weight_of_a_step(debug, board):
    debug("jax", FLAVOURS["nnx"].source, arguments=["steps=60000"])
    board.next_stop()
    board.get("tab/health")
    board.go("steps", steps=3)
    health = board.get("tab/health")
    step, row = expected()[0][health["steps"][0]], next(each for each in health["rows"] if each["layer"] == "hidden")
    norm = np.linalg.norm(step["weight.grad"])
    wanted = [np.sqrt(np.mean(step["hidden"] ** 2)), norm, 0.001 * norm / np.linalg.norm(step["weight"])]
    shown = [row[series][0] for series in ("activation_scale", "gradient_norm", "update_ratio")]
    assert shown == pytest.approx(wanted, rel=1e-3)


def test_after_attaching_to_a_resumed_job_its_own_step_is_shown(warm, script, board):
    source = f"""
    import jax, jax.numpy as jnp, optax
    import tb_debugger_plugin as tbdbg
    @jax.jit
    def step(w, state):
        updates, state = optimizer.update(jax.grad(lambda w: (w**2).sum())(w), state)
        return optax.apply_updates(w, updates), state
    w, optimizer = jnp.ones(2), optax.adam(0.1)
    state = optax.tree_utils.tree_set(optimizer.init(w), count=jnp.int32(1200))
    tbdbg.attach({board.address!r})
    for _ in range(3):
        w, state = step(w, state)
    """
    warm("jax", script(source))
    stops = board.next_stop(), board.go("steps", steps=2)
    assert [(each["step"], each["program_step"]) for each in stops] == [(0, 1200), (2, 1202)]
