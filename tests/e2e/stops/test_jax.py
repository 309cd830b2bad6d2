"""What a stop shows and lets one change, in the places that are JAX's own."""

import numpy as np
import pytest
from support.flavours import FLAVOURS, expected
from support.harness import PROGRAMS, Refused

BARE = PROGRAMS / "jax" / "bare_descent.py"
X = np.arange(6.0).reshape(3, 2)
W = np.array([1.0, 2.0])


def descended(w, steps):
    for at in steps:
        w = w - 0.01 * 2 * ((X + at) @ w) @ (X + at) / 3
    return w


@pytest.mark.parametrize("step", ["jit", "eager"])
def test_watch_and_breakpoint_work_under_grad_and_vmap(debug, board, step):
    program = debug("jax", BARE, arguments=[step, "inside"])
    board.next_stop()
    for at in range(3):
        stop = board.go("continue")
        assert (stop["reason"], stop["step"], board.line_at(stop)) == ("call", at, "tbdbg.breakpoint()")
        np.testing.assert_allclose(board.value("hidden"), (X + at) * descended(W, range(at)), rtol=1e-4)
        np.testing.assert_allclose(board.value("layers/0/w"), descended(W, range(at)), rtol=1e-4)
    board.command("continue")
    np.testing.assert_allclose(program.result(), descended(W, range(3)), rtol=1e-4)


def test_an_input_and_a_weight_are_named_by_their_paths_and_can_be_set(debug, board):
    program = debug("jax", BARE, arguments=["donating", "between"])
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
    program = debug("jax", BARE, arguments=["apart"])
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
    debug("jax", FLAVOURS["linen"].path)
    board.next_stop()
    board.go("to_tensor", tensors=["hidden"])
    for name in ("hidden/kernel", "head/kernel"):
        board.assign(name, "...", "1")
    board.go("to_tensor", tensors=["head"])
    np.testing.assert_allclose(board.value("head"), 2 * expected()[0][0]["hidden"].sum(1, keepdims=True), rtol=1e-4)


def test_a_breakpoint_on_a_line_inside_jit_stops_at_every_step(debug, board):
    program = debug("jax", BARE, arguments=["donating"])
    board.next_stop()
    board.break_on_line(BARE, "# total")
    for at in range(2):
        stop = board.go("continue")
        assert (stop["reason"], stop["step"]) == ("line", at) and board.line_at(stop).endswith("# total")
        assert list(board.variables()) == ["ReduceSum"]
        assert board.watch("ReduceSum[1]", "predict") == f"{(X + at)[1] @ descended(W, range(at)):.6g}"
    board.command("detach")
    np.testing.assert_allclose(program.result(), descended(W, range(3)), rtol=1e-4)


def test_each_turn_of_a_loop_has_its_own_tensor_and_gradient(debug, board):
    debug("jax", PROGRAMS / "jax" / "scanned_layer.py")
    board.next_stop()
    board.break_at("double", "branch", "double.grad")
    seen = [(name := board.go("continue")["tensor"], board.value(name).item()) for _ in range(7)]
    forward = [("double", 2), ("double@2", 4), ("double@3", 8), ("branch", 16)]
    assert seen == [*forward, ("double@3.grad", 2), ("double@2.grad", 4), ("double.grad", 8)]


def test_health_shows_each_layer_and_weight_of_a_step(debug, board):
    debug("jax", FLAVOURS["nnx"].path, arguments=["steps=60000"])
    board.next_stop()
    board.get("tab/health")
    board.go("steps", steps=3)
    health = board.get("tab/health")
    step, row = expected()[0][health["steps"][0]], next(each for each in health["rows"] if each["layer"] == "hidden")
    norm = np.linalg.norm(step["weight.grad"])
    wanted = [np.sqrt(np.mean(step["hidden"] ** 2)), norm, 0.001 * norm / np.linalg.norm(step["weight"])]
    shown = [row[series][0] for series in ("activation_scale", "gradient_norm", "update_ratio")]
    assert shown == pytest.approx(wanted, rel=1e-3)


def test_after_attaching_to_a_resumed_job_its_own_step_is_shown(warm, board):
    warm("jax", PROGRAMS / "jax" / "resumed_job.py", board.address)
    stops = board.next_stop(), board.go("steps", steps=2)
    assert [(each["step"], each["program_step"]) for each in stops] == [(0, 1200), (2, 1202)]
