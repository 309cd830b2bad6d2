import contextlib

import pytest

from tb_debugger_plugin.adapters.common.patches import Patches


@pytest.fixture(scope="module")
def jax():
    """JAX, imported only by the worker that needs it."""
    return pytest.importorskip("jax")


@pytest.fixture(scope="module")
def analyzed(jax):
    """Gives the classified `TracedFunction` of a Python function on some arguments."""
    from tb_debugger_plugin.adapters.jax import private
    from tb_debugger_plugin.adapters.jax.analysis.function import function_from
    from tb_debugger_plugin.adapters.jax.analysis.roles import Hints
    from tb_debugger_plugin.adapters.jax.tracing.gradients import Gradients
    from tb_debugger_plugin.adapters.jax.tracing.taps import listen

    def analyze(fun, *arguments):
        patches = Patches()
        listen(patches, contextlib.nullcontext(), lambda: None)
        Gradients(contextlib.nullcontext(), patches, None)
        try:
            function = function_from(private.trace(jax.jit(fun), arguments, {})[0], is_users=True)
        finally:
            patches.undo()
        function.classify(Hints(), lambda *_: "")
        return function

    return analyze
