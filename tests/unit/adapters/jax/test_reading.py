"""The parts that read pytrees, jaxprs and arrays, on their own."""

SOURCE = """
import jax, jax.numpy as jnp, numpy as np
from hypothesis import given, settings, strategies as st
from tb_debugger_plugin.adapters.jax import paths, private, values
from tb_debugger_plugin.adapters.jax.analysis.roles import Hints
from tb_debugger_plugin.adapters.jax.analysis.function import function_from
from tb_debugger_plugin.agent.values import Value
import tb_debugger_plugin as tbdbg
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
"""


def test_a_path_is_read_back_as_its_keys(warm, script):
    check = """
    @seeded
    @given(st.lists(st.integers(0, 2) | st.text("ab./~[] 0", min_size=1), max_size=4))
    def check(keys):
        tree = 1.0
        for key in reversed(keys):
            tree = [*[None] * key, tree] if isinstance(key, int) else {key: tree}
        assert paths.leaves_with_paths(tree) == [(tuple(map(str, keys)), 1.0)]
    check()
    """
    warm("jax", script(SOURCE, check)).finish()


def test_state_of_one_shape_is_paired_in_whatever_order_it_goes_in_and_comes_out(warm, script):
    check = """
    NAMES = ["w", "mean", "square", "average", "x"]
    @seeded
    @given(st.permutations(NAMES), st.permutations(NAMES), st.sampled_from([0, 0.01]), st.sampled_from([0.5, 0.9]))
    def check(given, returned, decay, rate):
        def step(*arguments):
            old = dict(zip(given, arguments))
            gradient = jax.grad(lambda w: jnp.sin(w * old["x"]).sum())(old["w"]) + decay * old["w"]
            new = {"mean": rate * old["mean"] + (1 - rate) * gradient, "square": 0.99 * old["square"] + gradient**2}
            new["w"] = old["w"] * 0.999 - 0.1 * new["mean"] / jnp.sqrt(new["square"])
            new |= {"average": 0.9 * old["average"] + 0.1 * new["w"], "x": old["x"].sum()}
            return [new[name] for name in returned]
        function = function_from(private.trace(jax.jit(step), [jnp.ones(3)] * 5, {})[0], is_users=True)
        function.classify(Hints(), lambda *_: "")
        assert function.role == "step"
        assert {given[a]: returned[b] for a, b in function.roles.pairs.items()} == {each: each for each in NAMES[:4]}
    with tbdbg.check():
        check()
    """
    warm("jax", script(SOURCE, check)).finish()


def test_an_array_on_a_device_is_reduced_there_to_what_numpy_gives(warm, script):
    check = """
    for dtype in ("float32", "bfloat16", "complex64", "int32"):
        array = jnp.arange(12).reshape(3, 4).astype(dtype)
        for each in (array, array.at[1, 1].set(-np.inf) if values.is_inexact(array.dtype) else -array):
            there, here = values.DeviceValue(each), Value(np.asarray(each))
            assert there.flaws() == here.flaws() and there.snapshot().equals(here)
            assert np.isclose(there.norm(), here.norm()) and there.take(1, 1).equals(here.take(1, 1))
            assert there.every(2, 1).equals(here.every(2, 1))
    assert tbdbg.describe(jax.random.key(0)).startswith("uint32 [2]")
    """
    warm("jax", script(SOURCE, check)).finish()
