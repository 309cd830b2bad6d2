"""A jitted function stays what it was, whenever it was made, and costs no compiling while nothing is asked for."""

import json

from flavours import DATA, FLAVOURS, LINEN

COUNTING = """
import jax
compiled, traced = [], []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, fun_name="", **__: event.endswith("backend_compile_duration") and compiled.append(fun_name)
)
"""


def test_while_nothing_is_asked_for_nothing_more_is_compiled(warm, script, debug, board):
    lowered = "train.lower(params, state, x[0], y[0]).as_text()"
    pieces = COUNTING, DATA, LINEN, f"print(json.dumps([list(compiled), before.is_deleted(), {lowered}]))"
    pieces = [
        each.replace("    params, state, loss =", "    before = params['head']['kernel']; params, state, loss =")
        for each in pieces
    ]
    plain, attached = warm("jax", script(*pieces)), debug("jax", *pieces, flags=["--no-wait"])
    assert attached.result() == plain.result() and plain.result()[1]
    assert board.wait_for_status("ended")["step"] == 6 and board.tensors()["hidden"]["shape"] == [4, 5]


def test_a_wrapped_function_keeps_its_attributes_and_its_errors(warm, script):
    source = '''
    import copy, inspect, json, weakref
    import jax, jax.numpy as jnp, numpy as np, pytest
    traces = []
    def double(x, *, times=2):
        """Doubles."""
        traces.append(times)
        return x * times
    class Holder:
        @jax.jit(static_argnums=0)
        def method(self, x):
            return x + 1
    f = jax.jit(double, static_argnames="times")
    assert (f(1), f(2), f(x=1, times=3), Holder().method(1), jax.vmap(f)(jnp.ones(2)).sum()) == (2, 4, 3, 2, 4)
    assert f.lower(1).compile()(5) == 10 and f.trace(1).jaxpr.eqns and f.eval_shape(np.ones(3)).shape == (3,)
    assert isinstance(f, jax.stages.Wrapped) and f.__wrapped__ is double and weakref.ref(f)() is f
    assert copy.deepcopy(f)(1) == 2
    f.clear_cache()
    f(1)
    errors = []
    failing = jax.jit(jax.grad(lambda w: w * jax.pure_callback(lambda: 1 / 0, jax.ShapeDtypeStruct((), "float32"))))
    wrong = lambda: f("text"), lambda: f(1, times=[]), lambda: jax.grad(f)(jnp.ones(2)), lambda: failing(1.0).item()
    for call in wrong:
        with pytest.raises(Exception) as caught:
            call()
        errors.append([type(caught.value).__name__, str(caught.value)[:30]])
    print(json.dumps([traces, errors, f.__name__, f.__doc__, f.__module__, str(inspect.signature(f)), f._cache_size()]))
    '''
    path = script(source)
    plain, checked = warm("jax", path), warm("jax", "tb-debugger", "check", path)
    assert checked.result() == plain.result()


def test_what_was_made_and_compiled_before_attaching_is_checked_and_is_let_go_after(warm, script):
    source = """
    import json
    from jax import jit, value_and_grad
    import jax.numpy as jnp
    import tb_debugger_plugin as tbdbg
    def main():
        gradient_of = value_and_grad(lambda w, x: jnp.log(w * x).sum())
        step, ops = jit(lambda w, x: w - gradient_of(w, x)[1]), []
        step(jnp.ones(2), jnp.ones(2))
        for _ in range(2):
            try:
                with tbdbg.check():
                    later = jit(lambda w, x: w - gradient_of(w, x)[1])
                    step(jnp.ones(2), jnp.zeros(2))
            except tbdbg.Fault as fault:
                ops.append(fault.report["origin"]["op"])
            ops += [bool(jnp.isnan(each(jnp.ones(2), jnp.zeros(2))).all()) for each in (step, later)]
        try:
            with tbdbg.check():
                later(jnp.ones(2), jnp.zeros(2))
        except tbdbg.Fault as fault:
            print(json.dumps([*ops, fault.report["origin"]["op"]]))
    main()
    """
    assert warm("jax", script(source)).result() == ["log", True, True, "log", True, True, "log"]


def test_a_print_inside_a_step_comes_once_though_the_step_is_run_again(check_jax):
    source = FLAVOURS["linen"].source.replace(
        "    updates, state =", "    jax.debug.print('loss {}', loss)\n    updates, state ="
    )
    process = check_jax("import sys; sys.argv.append('bad=2')", source, flags=["--on-fault=skip"], status=3)
    *prints, last = process.stdout.splitlines()
    assert len(prints) == len(json.loads(last)["losses"]) == 6
