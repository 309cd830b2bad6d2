"""What only a trace can show of JAX is tried out when the adapter loads."""

import pytest

pytestmark = pytest.mark.xdist_group("jax")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("PARAMETERS", {"cond": ("arms",)}, "arms of cond"),
        ("PARAMETERS", {"loop": ()}, "primitive loop"),
        ("RECOMPUTED", "again", "scopes"),
        ("loop_from", lambda _, params: params["num_fixed"], "num_fixed"),
        ("differentiated_arguments", lambda _: None, "jax.grad"),
    ],
)
def test_an_assumption_that_does_not_hold_is_an_import_error(jax, monkeypatch, name, value, words):
    from tb_debugger_plugin.adapters.jax import private, probe

    monkeypatch.setattr(private, name, value)
    with pytest.raises(ImportError, match=words):
        probe.check_layout.__wrapped__()
