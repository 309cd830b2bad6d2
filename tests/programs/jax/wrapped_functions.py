"""Uses of jitted functions that wrapping them must not change: `wrapped_functions.py CASE` prints what it saw."""

import copy
import inspect
import json
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from jax import jit, value_and_grad

import tb_debugger_plugin as tbdbg


def compilations():
    """Return what the regression compiles, whether it donates its weights, and its lowered step."""
    compiled = []

    def note(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    from regression_linen import params, state, train, x, y

    for step in range(6):
        before = params["head"]["kernel"]
        params, state, loss = train(params, state, x[step], y[step])
        float(loss)
    return [list(compiled), before.is_deleted(), train.lower(params, state, x[0], y[0]).as_text()]


def error_of(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)[:30]]
    raise AssertionError("the call raised nothing")


def attributes_and_errors():
    traces = []

    def double(x, *, times=2):
        """Multiply."""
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
    assert jax.jit(jax.vmap(jax.jit(lambda x: x.reshape(3))))(jnp.ones((2, 3))).shape == (2, 3)
    f.clear_cache()
    f(1)
    failing = jax.jit(jax.grad(lambda w: w * jax.pure_callback(lambda: 1 / 0, jax.ShapeDtypeStruct((), "float32"))))
    wrong = lambda: f("text"), lambda: f(1, times=[]), lambda: jax.grad(f)(jnp.ones(2)), lambda: failing(1.0).item()
    errors = [error_of(call) for call in wrong]
    return [traces, errors, f.__name__, f.__doc__, f.__module__, str(inspect.signature(f)), f._cache_size()]


def made_before_attaching():
    """Return the op that each checked block blames, and whether the functions give their NaN outside it.

    `jit` and `value_and_grad` were imported by name, ahead of any hook.
    """
    gradient_of = value_and_grad(lambda w, x: jnp.log(w * x).sum())
    step = jit(lambda w, x: w - gradient_of(w, x)[1])
    step(jnp.ones(2), jnp.ones(2))
    seen = []
    for _ in range(2):
        try:
            with tbdbg.check():
                later = jit(lambda w, x: w - gradient_of(w, x)[1])
                step(jnp.ones(2), jnp.zeros(2))
        except tbdbg.Fault as fault:
            seen.append(fault.report["origin"]["op"])
        seen += [bool(jnp.isnan(each(jnp.ones(2), jnp.zeros(2))).all()) for each in (step, later)]
    try:
        with tbdbg.check():
            later(jnp.ones(2), jnp.zeros(2))
    except tbdbg.Fault as fault:
        seen.append(fault.report["origin"]["op"])
    return seen


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv.pop(1)]()))
