"""However the debugger leaves, the call that is running ends as it would alone, and no later trace has a tap."""

from support.harness import PROGRAMS

WITHOUT_FAILURE = ["block", "detach", "adapter:FlaxModules"]  # The last is a load that is undone.
FAILURES = [
    "tracing.taps:TapSpec",  # In a rule of the tap, half way through a trace.
    "private:trace",
    "origins.checks:Checks.check",  # The step has run, with its effects.
    "tracing.tape:Tape.note",
]


def test_nothing_is_left_behind(warm):
    process = warm("jax", PROGRAMS / "jax" / "detaching.py", *WITHOUT_FAILURE, *FAILURES)
    process.expects_debugger_to_fail = True
    assert process.result() == {way: [True, False, way in FAILURES] for way in (*WITHOUT_FAILURE, *FAILURES)}


def test_a_library_that_has_moved_something_is_a_gap_and_its_steps_are_still_checked(warm, script):
    source = """
        import flax.linen as nn, jax, optax
        import tb_debugger_plugin as tbdbg

        own = nn.Module._call_wrapped_method
        nn.Module._call_wrapped_method = lambda self, fun, args, kwargs, more=None: own(self, fun, args, kwargs)
        del optax.scale_by_zoom_linesearch
        with tbdbg.check():
            print(jax.grad(lambda w: nn.Sequential([abs]).apply({}, w))(-2.0))
    """
    process = warm("jax", script(source))
    assert process.finish() == "-1.0\n"
    assert "flax.linen has moved" in process.stderr and "optax has moved" in process.stderr
    assert "It saw no gradient" not in process.stderr
