"""The origin is found through every kind of control flow, in each phase, and however the step is put together."""

import pytest

# Each has the op that it must name, and words of the cause.
CONTROL_FLOW = {
    "in_scan": ("log", "log of 0"),
    "in_scan_backward": ("sqrt", "infinite at 0"),
    "in_while_under_vmap": ("log", "log of 0"),
    "in_cond": ("div", "division by 0"),
    "in_vmap": ("div", "division of 0 by 0"),
    "in_remat": ("norm", "infinite at 0"),
    "masked_in_remat": ("sqrt", "a mask or a selection drops"),
    "in_custom_vjp": ("div", "division by 0"),
    "in_custom_jvp": ("div", "division by 0"),
    "in_a_function_that_is_jitted_and_called_twice": ("log", "log of 0"),
    "in_a_library_function_that_was_traced_for_an_earlier_line": ("std", "infinite at 0"),
    "beside_a_masked_nan": ("log", "log of 0"),
    "a_fully_masked_row": ("softmax", "fully masked row"),
    "a_label_out_of_range": ("take_along_axis", "index out of range"),
}
KINDS_OF_STEP = {
    "without_jit": ("log", "log of 0"),
    "without_jit_around_a_jitted_loss": ("sqrt", "infinite at 0"),
    "with_a_gradient_inside_the_loss": ("div", "division by 0"),
    "with_a_gradient_for_each_example": ("log", "log of 0"),
    "with_micro_batches_in_a_scan": ("log", "log of 0"),
    "with_an_epoch_in_a_jitted_scan": ("log", "log of 0"),
    "with_an_epoch_in_an_eager_scan": ("log", "log of 0"),
    "with_steps_in_a_while_loop": ("log", "log of 0"),
    "in_the_optimizer": ("div", "division of 0 by 0"),
    "in_a_projection_after_the_last_update": ("sqrt", "negative"),
    "in_an_update_that_is_a_call_of_its_own": ("div", "division of 0 by 0"),
    "in_equinox": ("div", "division by 0"),
    "in_linen_layers_that_are_scanned_and_recomputed": ("div", "division of 0 by 0"),
}


@pytest.mark.parametrize("cases", [CONTROL_FLOW, KINDS_OF_STEP], ids=["control flow", "kinds of step"])
def test_the_step_the_phase_the_line_and_the_row_are_named(run_cases, cases):
    for name, report in run_cases("broken_steps.py", *cases).items():
        op, cause = cases[name]
        origin = report["origin"]
        assert report["line"].endswith(f"# {origin['phase']}"), name
        assert (report["step"], origin["op"], report["weights_changed"], report["caveat"]) == (2, op, False, None), name
        assert cause in report["cause"], name
        has_no_rows = origin["phase"] == "optimizer" or name == "with_steps_in_a_while_loop"
        assert report["rows"] == ([] if has_no_rows else [3]), name


EAGER_UPDATE = """
import jax, jax.numpy as jnp, numpy as np, optax
w, gradient_of = jnp.ones(2), jax.jit(jax.grad(lambda w, x: w @ x))
for x in np.array([[1, 1], [1, 2], [0, 1], [1, 1]], "float32"):
    gradient = gradient_of(w, x)
    w = {}
"""


@pytest.mark.parametrize(
    ("update", "is_too_late"), [("w - gradient / abs(gradient)", True), ("optax.apply_updates(w, 1 / gradient)", False)]
)
def test_an_update_outside_jit_is_blamed_without_claiming_to_know_the_op(check_jax, update, is_too_late):
    report = check_jax(EAGER_UPDATE.format(update), status=3).report
    assert (report["step"], report["origin"]["phase"], report["weights_changed"]) == (2, "optimizer", is_too_late)
    assert "outside jax.jit" in report["cause"] and "No op computed" not in report["cause"]


def test_a_nan_in_the_batch_names_its_argument_and_its_row(check_jax):
    source = """
    import jax, numpy as np
    @jax.jit
    def step(w, batch):
        return w - jax.grad(lambda w: ((batch["x"] @ w - batch["y"]) ** 2).mean())(w)  # step
    step(np.ones(2, "float32"), {"x": np.ones((3, 2)), "y": np.array([1, np.nan, 1])})
    """
    report = check_jax(source, status=3).report
    assert (report["origin"]["phase"], report["examples"][0]["row"]) == ("input", 1)
    assert "batch/y" in report["cause"] and report["origin"]["source"].endswith("# step")


@pytest.mark.parametrize(("x", "phase"), [(-1, "forward"), (1, "optimizer")])
def test_the_update_is_replayed_only_if_the_fault_is_in_it(check_jax, x, phase):
    source = f"""
    import jax, jax.numpy as jnp
    jax.config.update("jax_log_compiles", True)
    @jax.jit
    def step(w, x):
        return jnp.arcsin(w + jax.grad(lambda w: w * jnp.sqrt(x))(w))
    step(1.0, {x}.0)
    """
    process = check_jax(source, status=3)
    assert process.report["origin"]["phase"] == phase
    assert ("jit(asin)" in process.stderr) == (phase == "optimizer")


def test_keras_names_the_example_and_keeps_its_weights_at_a_fault_in_the_first_step(check_jax):
    source = """
    import keras, numpy as np
    x = np.random.default_rng(0).uniform(1, 2, (20, 3))
    x[13, 1] = np.inf
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("adam", "mse")
    try:
        model.fit(x, np.ones(20), batch_size=20, verbose=0)
    finally:
        print(model.get_weights()[0].ravel())
    """
    process = check_jax(source, status=3)
    assert process.report["examples"][0]["index"] == 13 and process.stdout == "[1. 1. 1.]\n"


def test_an_exception_while_tracing_is_a_fault_with_its_line(check_jax):
    source = """
    import flax.linen as nn, jax, numpy as np
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(1)(x)  # raises
    gradient_of = jax.grad(lambda params, x: Net().apply(params, x).sum())
    step = jax.jit(lambda params, x: jax.tree.map(jax.numpy.subtract, params, gradient_of(params, x)))
    params = Net().init(jax.random.key(0), np.ones((2, 3)))
    for width in (3, 3, 4):
        params = step(params, np.ones((2, width)))
    """
    report = check_jax(source, flags=["--break-on=exception"], status=3).report
    assert (report["kind"], report["step"]) == ("exception", 2) and report["origin"]["source"].endswith("# raises")
