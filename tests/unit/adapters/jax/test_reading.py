"""The parts that read pytrees, jaxprs and arrays, on their own."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tb_debugger_plugin.agent.values import Value

pytestmark = pytest.mark.xdist_group("jax")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)

NAMES = ["w", "mean", "square", "average", "x"]


@seeded
@given(st.lists(st.integers(0, 2) | st.text("ab./~[] 0", min_size=1), max_size=4))
def test_a_path_is_read_back_as_its_keys(jax, keys):
    from tb_debugger_plugin.adapters.jax import paths

    tree = 1.0
    for key in reversed(keys):
        tree = [*[None] * key, tree] if isinstance(key, int) else {key: tree}
    assert paths.leaves_with_paths(tree) == [(tuple(map(str, keys)), 1.0)]


@seeded
@given(st.permutations(NAMES), st.permutations(NAMES), st.sampled_from([0, 0.01]), st.sampled_from([0.5, 0.9]))
def test_state_of_one_shape_is_paired_in_whatever_order_it_goes_in_and_comes_out(
    jax, analyzed, taken, returned, decay, rate
):
    jnp = jax.numpy

    def step(*arguments):
        old = dict(zip(taken, arguments, strict=True))
        gradient = jax.grad(lambda w: jnp.sin(w * old["x"]).sum())(old["w"]) + decay * old["w"]
        new = {"mean": rate * old["mean"] + (1 - rate) * gradient, "square": 0.99 * old["square"] + gradient**2}
        new["w"] = old["w"] * 0.999 - 0.1 * new["mean"] / jnp.sqrt(new["square"])
        new |= {"average": 0.9 * old["average"] + 0.1 * new["w"], "x": old["x"].sum()}
        return [new[name] for name in returned]

    function = analyzed(step, *[jnp.ones(3)] * 5)
    assert function.role == "step"
    assert {taken[a]: returned[b] for a, b in function.roles.pairs.items()} == {each: each for each in NAMES[:4]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "int32"])
def test_an_array_on_a_device_is_reduced_there_to_what_numpy_gives(jax, dtype):
    from tb_debugger_plugin.adapters.jax import values

    array = jax.numpy.arange(12).reshape(3, 4).astype(dtype)
    for each in (array, array.at[1, 1].set(-np.inf) if values.is_inexact(array.dtype) else -array):
        there, here = values.DeviceValue(each), Value(np.asarray(each))
        assert there.flaws() == here.flaws() and there.snapshot().equals(here)
        assert np.isclose(there.norm(), here.norm()) and there.take(1, 1).equals(here.take(1, 1))
        assert there.every(2, 1).equals(here.every(2, 1))


def test_a_random_key_is_described_by_its_data(jax):
    import tb_debugger_plugin as tbdbg

    assert tbdbg.describe(jax.random.key(0)).startswith("uint32 [2]")


@pytest.mark.parametrize("element", [1.0, np.nan, np.inf])
def test_the_sum_of_squares_of_a_large_array_misses_no_element(jax, element):
    """XLA reduces a large array with other kernels than a small one."""
    from tb_debugger_plugin.adapters.jax.values import sum_of_squares

    array = np.ones((777, 129), np.float32)
    array[-1, -1] = element
    np.testing.assert_allclose(jax.jit(sum_of_squares)(array), array.size * element)


def test_the_summary_adds_up_the_passes_of_a_loop_and_of_a_function_that_is_called_twice(jax, analyzed):
    from tb_debugger_plugin.adapters.jax.running.summary import gradient_norms, read_summary
    from tb_debugger_plugin.adapters.jax.running.variants import Selection, Variant

    gradient = jax.jit(jax.grad(lambda w, x: (w * x).sum()))

    def step(w, xs):
        looped = jax.lax.map(lambda x: gradient(w, x), xs[:2]).sum(0)
        return w - looped - gradient(w, xs[2])

    arguments = [jax.numpy.ones(1), jax.numpy.array([[1.0], [2.0], [2.0]])]
    function = analyzed(step, *arguments)
    summary = Variant(function, Selection()).run(arguments).summary
    assert read_summary(function, summary).loss == 5
    assert np.linalg.norm(gradient_norms(summary)) == pytest.approx(3)
