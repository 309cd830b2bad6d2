"""The listed attention weights are those that the framework's own kernel has used."""

import json

import numpy as np
import pytest
from gpt import GPT

from tb_debugger_plugin.agent.attention import AttentionWeights, Recipe
from tb_debugger_plugin.agent.values import Value
from tb_debugger_plugin.tensors.packing import Packed, unpack

# With the identity for its values, an attention gives its own weights, and so is its own reference.
TORCH = """
    import json, torch
    from torch import nn
    from torch.nn.functional import scaled_dot_product_attention as fused
    import tb_debugger_plugin as tbdbg
    torch.manual_seed(0)
    wanted = {}

    class Fused(nn.Module):
        def __init__(self, query, key, **options):
            super().__init__()
            self.query, self.key, self.options = nn.Parameter(torch.randn(query)), torch.randn(key), options
        def forward(self):
            values = torch.eye(self.key.shape[-2]).expand(*self.key.shape[:-1], -1)
            return fused(self.query, self.key, values, **self.options)

    class Multihead(nn.Module):
        def __init__(self, query, key, given={}, **options):
            super().__init__()
            self.inner = nn.MultiheadAttention(8, 2, **options)
            nn.init.normal_(self.inner.in_proj_bias) if options.get("bias", True) else None
            self.query, self.key, self.given = torch.randn(query), torch.randn(key), given
        def forward(self):
            self.inner(self.query, self.key, self.key, need_weights=False, **self.given)
            return self.inner.forward(self.query, self.key, self.key, average_attn_weights=False, **self.given)[1]

    allowed = torch.rand(3, 1, 4, 5) > 0.4
    allowed[1, 0, 2] = False
    padding, future = torch.arange(5) > torch.tensor([[4], [2], [3]]), torch.ones(4, 4).triu(1).bool()
    cases = nn.ModuleDict(dict(
        causal=Fused((3, 2, 4, 6), (3, 2, 5, 6), is_causal=True),
        masked=Fused((3, 2, 4, 6), (3, 2, 5, 6), attn_mask=allowed, scale=0.9),
        biased=Fused((3, 2, 4, 6), (1, 2, 5, 6), attn_mask=torch.randn(2, 4, 5)),
        grouped=Fused((3, 4, 4, 6), (3, 2, 5, 6), enable_gqa=True),
        headless=Fused((3, 4, 6), (3, 5, 6), attn_mask=allowed[:, 0]),
        windows=Fused((3, 2, 2, 4, 6), (3, 2, 2, 5, 6), attn_mask=torch.randn(2, 4, 5)),
        padded=Multihead((4, 3, 8), (5, 3, 8), dict(key_padding_mask=padding)),
        hinted=Multihead((3, 4, 8), (3, 4, 8), dict(attn_mask=future, is_causal=True), batch_first=True),
        by_head=Multihead((3, 4, 8), (3, 5, 6), dict(attn_mask=torch.randn(6, 4, 5)), batch_first=True, kdim=6, vdim=6),
        added=Multihead((4, 3, 8), (5, 3, 8), dict(key_padding_mask=padding), add_bias_kv=True, add_zero_attn=True),
        single=Multihead((4, 8), (5, 8), bias=False),
    ))
    class All(nn.Module):
        def __init__(self):
            super().__init__()
            self.cases = cases
        def forward(self):
            wanted.update({name: case() for name, case in self.cases.items()})
            return sum(each.square().sum() for each in wanted.values())
    model = All()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    model().backward()
    print(json.dumps({name: each.tolist() for name, each in wanted.items()}))
    optimizer.step()
"""


def test_pytorchs_weights_have_every_kind_of_mask_and_scale_and_outlast_the_update(board, debug):
    process = debug("torch", TORCH)
    board.next_stop()
    assert board.tensors()["cases.padded.inner.attention_weights"]["kind"] == "attention"
    board.go("to_tensor", tensors=["optimizer.after_step"])
    listed = {name.split(".")[1]: name for name, row in board.tensors().items() if row["kind"] == "attention"}
    wanted = json.loads(process.wait_for("causal"))
    assert listed.keys() == wanted.keys()
    for case, name in listed.items():
        shown = board.value(name)
        np.testing.assert_allclose(shown, np.reshape(wanted[case], shown.shape), atol=1e-5, err_msg=case)
        np.testing.assert_array_equal(board.value(name, "[-1]"), shown[-1])


KERAS = """
    import json
    import keras
    import numpy as np
    keras.utils.set_random_seed(0)
    tokens = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(9, 8, embeddings_initializer=keras.initializers.RandomNormal(stddev=2), name="e")(tokens)
    masked = keras.layers.Embedding(9, 8, mask_zero=True, embeddings_initializer="he_normal", name="m")(tokens)
    causal, padded = (keras.layers.MultiHeadAttention(2, 3, name=name) for name in ("causal", "padded"))
    outputs = [causal(x, x, use_causal_mask=True), padded(x, masked)]
    model = keras.Model(tokens, keras.layers.Add()(outputs))
    data = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 7, 8], [3, 3, 1, 2, 0]], "int32")
    x, masked = (model.get_layer(name)(data) for name in "em")
    scores = [causal(x, x, use_causal_mask=True, return_attention_scores=True)[1]]
    scores += [padded(x, masked, return_attention_scores=True)[1]]
    print(json.dumps([keras.ops.convert_to_numpy(each).tolist() for each in scores]))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    import tb_debugger_plugin as tbdbg
    tbdbg.attach(ADDRESS)
    model.fit(data, np.ones((3, 5, 8), "float32"), epochs=100_000, shuffle=False, verbose=0)
"""


@pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
def test_kerass_weights_are_its_own_scores_at_a_stop_and_in_live(board, warm, script, framework):
    process = warm(framework, script(KERAS.replace("ADDRESS", repr(board.address))))
    wanted = json.loads(process.wait_for("]]]]"))
    board.next_stop()
    board.go("to_tensor", tensors=["loss"])
    names = ["causal.attention_weights", "padded.attention_weights"]
    for name, scores in zip(names, wanted, strict=True):
        np.testing.assert_allclose(board.value(name), scores, atol=1e-5)
    np.testing.assert_array_equal(board.value("=padded.input"), board.value("e"))
    board.command("continue")
    frame = board.live_frame(names, batch_element=2)["frame"]
    for section, scores in zip(frame["sections"], wanted, strict=True):
        np.testing.assert_allclose(unpack(Packed(**section["picture"])), scores[2], atol=1e-5)


def test_one_example_of_weights_that_are_too_large_together_can_be_seen(board, debug):
    source = """
        import torch
        class Wide(torch.nn.Linear):
            def forward(self, x):
                return torch.nn.functional.scaled_dot_product_attention(x, x, super().forward(x), is_causal=True)
        Wide(1, 1)(torch.zeros(1100, 1, 512, 1))
    """
    debug("torch", source)
    board.next_stop()
    board.go("to_tensor", tensors=["output"])
    assert board.value("output.attention_weights", "[7, 0, 3, :5]").tolist() == [0.25] * 4 + [0]
    assert "one example at a time" in board.watch("output.attention_weights.max()")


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


def test_looking_for_attention_leaves_pytorchs_fast_path_in_place(board, debug):
    source = """
        import torch
        class Own(torch.nn.TransformerEncoderLayer):
            def forward(self, x):
                return super().forward(x)
        fused, calls = torch._transformer_encoder_layer_fwd, []
        torch._transformer_encoder_layer_fwd = lambda *arguments: calls.append(1) or fused(*arguments)
        with torch.no_grad():
            Own(8, 2, batch_first=True).eval()(torch.ones(1, 3, 8))
        print(len(calls))
    """
    process = debug("torch", source)
    board.next_stop()
    board.go("to_tensor", tensors=["output"])
    board.command("continue")
    assert process.finish() == "1\n"


def test_a_stop_that_check_saves_has_the_weights_the_layers_inputs_and_the_guilty_variables(warm, script, board):
    source = GPT.replace("y = F.scaled", "q = q * torch.tensor(1.0 - it).sqrt()\n        y = F.scaled")
    warm("torch", "tb-debugger", "check", "--save", board.logdir, script(source), 3).finish(3)
    (row,) = board.saved_stops(1).values()
    board.program = row["id"]
    assert board.variables()["q"]["shape"] == [3, 4, 12, 8] and board.watch("isnan(q).any()") == "False"
    assert np.isnan(board.value("h.0.attn.attention_weights")[..., 0]).all()
    np.testing.assert_array_equal(board.value("=h.0.attn.input"), board.value("=x"))
    np.testing.assert_allclose(board.value("=h.0.input"), board.value("=wte + wpe"))
