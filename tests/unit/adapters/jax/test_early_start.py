"""A short checked step is started before it is reported. Nothing may come of that if the step then turns out other."""

import weakref

import numpy as np
import pytest

pytestmark = pytest.mark.xdist_group("jax")


@pytest.fixture
def next_call(jax, analyzed, monkeypatch):
    """Gives the second call of a step on w = 1 and x = 2, started early if it may be, and the runs of its variant."""
    from tb_debugger_plugin.adapters.jax.running import variants
    from tb_debugger_plugin.adapters.jax.running.call import Call

    monkeypatch.setattr(variants, "_SHORT_STEP_SECONDS", 3600)
    runs, run = [], variants.Variant.run

    def noting_run(*given):
        result = run(*given)
        runs.append(weakref.ref(result.outputs(False)[0]))
        return result

    monkeypatch.setattr(variants.Variant, "run", noting_run)

    def make(effect=lambda: None):
        def step(w, x):
            effect()
            return w - jax.grad(lambda w: (w * x).sum())(w)

        arguments = jax.numpy.ones(2), jax.numpy.full(2, 2.0)
        function = analyzed(step, *arguments)
        first, call = (Call(function, list(arguments), list) for _ in range(2))
        first.wait_for(first.start_checked())
        runs.clear()
        call.start_early()
        return call, runs

    return make


def new_weights(call):
    return call.start_checked().outputs(True)[0].tolist()


def test_the_early_run_is_the_only_one(next_call):
    call, runs = next_call()
    assert len(runs) == 1
    assert new_weights(call) == [-1, -1] and len(runs) == 1


def test_an_edit_after_the_early_start_is_not_lost(next_call):
    call, _ = next_call()
    call.edit_argument(0, np.full(2, 5.0))
    assert new_weights(call) == [3, 3]


@pytest.mark.parametrize("way", ["checked", "unchecked", "inspected", "interpreted"])
def test_the_call_does_not_hold_the_early_result_once_it_is_computed(next_call, way):
    from tb_debugger_plugin.adapters.jax.running.variants import Gatherer, Selection

    call, runs = next_call()
    selection = Selection(call.function.checked_specs)
    assert runs[0]() is not None
    {
        "checked": call.start_checked,
        "unchecked": call.run_original,
        "inspected": lambda: call.start(selection),
        "interpreted": lambda: call.interpret(Gatherer(call.function, (), selection)),
    }[way]()
    assert runs[0]() is None


def test_a_step_that_prints_is_not_started_early(jax, next_call):
    _, runs = next_call(lambda: jax.debug.print("step"))
    assert not runs
