"""Attention weights are derived from their operands only on demand."""

import numpy as np

from tb_debugger_plugin.agent.attention import AttentionWeights, Recipe
from tb_debugger_plugin.agent.values import Value


def test_nothing_is_computed_until_numbers_are_asked_for():
    calls = []

    def unpack_parts(parts):
        calls.append(parts["query"].shape)
        return parts["query"], parts["query"], []

    recipe = Recipe((5, 2, 3, 3), unpack_parts, frozenset({"query"}), 1.0)
    weights = AttentionWeights(recipe, {"query": Value(np.ones((5, 2, 3, 4)))}).snapshot().element(1).on_host()
    assert not calls
    np.testing.assert_allclose(weights.numpy(), np.full((2, 3, 3), 1 / 3))
    assert calls == [(2, 3, 4)]
