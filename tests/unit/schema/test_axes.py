"""The batch axis follows from the catalog, for the shapes that ordinary models give."""

import pytest

from tb_debugger_plugin.schema.axes import batch_axes
from tb_debugger_plugin.schema.catalog import Catalog, TensorInfo
from tb_debugger_plugin.schema.live import Wish
from tb_debugger_plugin.schema.moment import Moment
from tb_debugger_plugin.schema.section_parts import PartChooser


def given(*shape, name="input"):
    return TensorInfo(name, "input", shape=shape)


def layer(name, shape, *inputs, **fields):
    return TensorInfo(name, "activation", shape=shape, inputs=inputs, **fields)


def labels(*shape):
    return TensorInfo("labels", "labels", shape=shape)


MODELS = {
    "positions that broadcast": ([given(8, 8), layer("wpe", (1, 8, 32), op="Embedding")], [0, "none"]),
    "positions as wide as the batch": ([given(32, 9), layer("wpe", (9, 32), op="Embedding")], [0, "none"]),
    "as many positions as examples": (
        [given(8, 8), layer("wte", (8, 8, 4), "input", op="Embedding"), layer("wpe", (8, 4), op="Embedding")],
        [0, 0, "unknown"],
    ),
    "sizes that a graph does not know": (
        [given(-1, -1), layer("wte", (-1, -1, 4), "input"), layer("wpe", (-1, 4), op="Embedding")],
        [0, 0, "unknown"],
    ),
    "examples merged with positions": ([given(4, 7), layer("fc", (28, 4), "input")], [0, "none"]),
    "a sequence that is turned inside": ([given(4, 7), layer("block", (7, 4, 16), "input")], [0, 1]),
    "a tie across a transposition": (
        [given(4, 4, 3), layer("rnn", (4, 4, 6), "input", transposed=("input",), batch_axis=1)],
        ["unknown", 1],
    ),
    "a loop over a cell": ([given(7, 4, 3), layer("cell", (4, 6), "input", op="LSTMCell")], [1, 0]),
    "labels that tell": ([given(7, 4), layer("embed", (7, 4, 6), "input"), labels(4)], [1, 1]),
    "a batch of one with a label for each position": ([given(1, 7), labels(7)], [0]),
    "one token at a time": (
        [given(1, 4), layer("embed", (1, 4, 6), "input"), layer("gru", (1, 4, 6), "embed", batch_axis=1)],
        [1, 1, 1],
    ),
    "a time step ahead of the images": ([given(1), given(4, 3, 8, 8, name="input.1")], ["none", 0]),
    "two models with batches of their own": (
        [given(4, 2), layer("maker", (4, 3), "input"), given(8, 3, name="critic.input")],
        [0, 0, 0],
    ),
}


@pytest.mark.parametrize("model", MODELS)
def test_the_batch_axis_is_found_or_is_said_to_be_missing(model):
    tensors, wanted = MODELS[model]
    axes = batch_axes(tensors)
    assert [axes[each.name] for each in tensors if each.kind != "labels"] == wanted


def test_an_axis_that_had_the_batchs_size_only_by_chance_is_not_called_an_example():
    catalog = Catalog()
    for info in (given(4, 7), layer("expert", (4, 16), "input")):
        catalog.add(info)
    cutter = PartChooser(catalog)
    shapes = {"input": (3, 7), "expert": (9, 16)}
    shown = [cutter.blanks([Wish(name, 2)], shape, Moment())[0].shows for name, shape in shapes.items()]
    assert shown == ["example 2", "whole, batch axis unknown"]
